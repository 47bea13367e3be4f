"""The run directory: locking, `force`, and files that charrnn did not write."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from forked import ForkedCli
from harness import get_error_message, has_same_weights, load_run, read_metrics, run_cli, wait_until
from samples import NAMES
from training_helpers import REGULARIZED, SMALL, read_model_bytes, train_until_interrupt

import charrnn
from charrnn.training import events


def test_force_keeps_old_model_until_run_finishes(book):
    charrnn.train(book, out="run", steps=100, **SMALL)
    old = read_model_bytes()
    Path("other.txt").write_text(NAMES)
    for _ in range(2):
        train_until_interrupt(45, "other.txt", out="run", force=True, steps=60, **SMALL)
        assert read_model_bytes() == old and charrnn.evaluate("run").characters
    charrnn.train(out="run", resume=True)
    assert has_same_weights("run", charrnn.train("other.txt", steps=60, **SMALL).model)
    assert [line["step"] for line in read_metrics("run")] == [20, 40, 60]
    assert not Path("run/.replacement").exists() and charrnn.evaluate("run").characters


def test_force_promotes_run_on_same_corpus_once_better(book):
    old = charrnn.train(book, out="checkpoints/run", steps=60, **SMALL).valid_loss
    train_until_interrupt(21, book, out="checkpoints/run", force=True, steps=300, **SMALL)
    assert charrnn.load().results.valid_loss == old
    train_until_interrupt(150, resume=True)
    assert charrnn.load().results.valid_loss < old and load_run("checkpoints/run").step == 150


def test_force_keeps_old_model_after_repeated_sigkill(book):
    charrnn.train(book, out="run", steps=100, **SMALL)
    old = read_model_bytes()
    for _ in range(2):
        options = ["-o", "run", "--force", "--time", "1h", "--lr", 1e-9, "--init-from=none"]
        child = ForkedCli("train", book, *options)
        wait_until(child.stderr.read_text)
        child.process.kill()
        assert child.wait()[2].startswith("Text") and read_model_bytes() == old


@pytest.mark.parametrize("move_count", range(6))
def test_promote_run_recovers_after_crash(move_count, book, monkeypatch):
    charrnn.train(book, out="run", steps=2, **SMALL)
    Path("other.txt").write_text(NAMES)
    replace, count = Path.replace, iter(range(99))

    def replace_or_crash(path, target):
        if ".incoming" in path.parts and next(count) == move_count:
            raise SystemExit
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "replace", replace_or_crash)
        charrnn.train("other.txt", out="run", force=True, steps=5, **SMALL)
    assert charrnn.sample("run", length=5)
    assert charrnn.train(out="run", resume=True).steps == charrnn.load("run").results.steps == 5
    assert charrnn.evaluate("run").characters


def test_starting_run_is_not_default_model(book):
    charrnn.train(book, steps=5, hidden=7)
    recorded = []

    def record_default_model(event):
        if isinstance(event, events.Started):
            recorded.append(charrnn.load().config.hidden)

    charrnn.train(book, steps=5, hidden=9, on_event=record_default_model)
    assert recorded == [(7,)] and charrnn.load().config.hidden == (9,)


def test_user_files_in_run_directory_are_kept(book):
    user_file = Path("run/encoded-corpus/notes.txt")
    user_file.parent.mkdir(parents=True)
    user_file.write_text("notes")
    with pytest.raises(charrnn.CharrnnError, match="diverged"):
        charrnn.train(book, out="run", steps=30, lr=1e9, **SMALL)
    for force in (False, True):
        charrnn.train(book, out="run", force=force, steps=2, hidden=8)
    assert user_file.read_text() == "notes"


@pytest.mark.parametrize(
    "name", ["model.safetensors", "state.safetensors", "metrics.jsonl", "encoded-corpus/train.bin"]
)
def test_foreign_files_are_reported_and_unchanged(name, book):
    charrnn.train(book, steps=1, hidden=7)
    foreign_file, content = (
        Path("checkpoints/foreign", name),
        safetensors.numpy.save({"x": np.zeros(3)}),
    )
    foreign_file.parent.mkdir(parents=True)
    foreign_file.write_bytes(content)
    for options in ({}, {"force": True}, {"resume": True}):
        with pytest.raises(charrnn.CharrnnError, match=f"{name} is another tool's"):
            charrnn.train(book, out="checkpoints/foreign", steps=1, **options)
    assert foreign_file.read_bytes() == content
    # Resuming would fail if any file of this run were taken for a foreign one.
    assert charrnn.load().name == charrnn.train(resume=True).model.parent.name == "book"


def test_report_overwrites_foreign_file_only_with_force():
    Path("index.html").write_text("<p>user")
    assert "--force" in get_error_message("report", "-m", "demo", "-o", "index.html")
    assert Path("index.html").read_text() == "<p>user"
    run_cli("report", "-m", "demo", "-o", "index.html", "--force", "--text", "one")
    run_cli("report", "-m", "demo", "-o", "index.html", "--text", "another")
    run_cli("report", "-m", "demo", "-o", "expected.html", "--text", "another")
    assert Path("index.html").read_text() == Path("expected.html").read_text()


def test_force_promotes_run_if_old_model_is_missing(book):
    charrnn.train(book, out="run", steps=1, **SMALL).model.unlink()
    train_until_interrupt(30, book, out="run", force=True, steps=99, **SMALL)
    assert charrnn.load("run").results.steps == 30


def test_existing_run_is_replaced_only_with_force(book):
    names = [charrnn.train(book, steps=1, hidden=8).model.parent.name for _ in range(3)]
    assert names == ["book", "book-2", "book-3"]
    before = Path("checkpoints/book/model.safetensors").read_bytes()
    with pytest.raises(charrnn.CharrnnError, match="`force`"):
        charrnn.train(book, out="checkpoints/book")
    with pytest.raises(charrnn.CharrnnError, match="no file"):
        charrnn.train("missing.txt", out="checkpoints/book", force=True)
    assert Path("checkpoints/book/model.safetensors").read_bytes() == before
    assert charrnn.train(book, out="checkpoints/book", force=True, steps=2, hidden=8).steps == 2
    assert len(read_metrics("checkpoints/book")) == 1


def test_failed_forced_run_restores_old_run(book, caplog):
    first = charrnn.train(book, out="run", steps=30, **REGULARIZED)
    with pytest.raises(charrnn.CharrnnError, match="lower `lr`"):
        charrnn.train(book, out="run", force=True, steps=30, lr=1e9, **REGULARIZED)
    assert charrnn.train(out="run", resume=True) == first
    assert charrnn.evaluate("run").loss == pytest.approx(first.valid_loss, abs=1e-4)
    charrnn.train(book, steps=1, lr=1e4, optimizer="sgd", hidden=16, context=0)
    assert "worse than guessing" in caplog.text
