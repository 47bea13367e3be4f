"""Checkpoints and the selection of the best model."""

import os
import resource
import stat
from pathlib import Path

import pytest
from harness import get_error_message, read_metrics
from samples import NAMES
from training_helpers import REGULARIZED, train_until_interrupt

import charrnn


def test_interrupt_between_validations_keeps_best_model():
    Path("list.txt").write_text("\n".join(NAMES.split()[::6]))
    settings = {
        "out": "run",
        "resume": True,
        "steps": 400,
        "dropout": 0,
        "hidden": 64,
        "valid_every": 50,
        "valid_fraction": 0.5,  # enough for the held-out loss to choose the model
    }
    losses = []
    for step in (60, 75, 90, 130, 260):
        train_until_interrupt(step, "list.txt", **settings)
        losses.append(charrnn.evaluate("run").loss)
    losses.append(charrnn.evaluate(charrnn.train(**settings).model).loss)
    assert losses == sorted(losses, reverse=True)


def test_corpus_copy_is_private_and_saves_keep_file_mode(book):
    def get_mode(name):
        return stat.S_IMODE(Path("run", name).stat().st_mode)

    charrnn.train(book, out="run", steps=2, hidden=8)
    assert get_mode("encoded-corpus/train.bin") == get_mode("encoded-corpus/valid.bin") == 0o600
    names = ["model.safetensors", "state.safetensors", "metrics.jsonl"]
    for name in names:
        os.chmod(Path("run", name), 0o640)  # noqa: PTH101
    charrnn.train(out="run", resume=True, steps=4)
    charrnn.train(book, out="run", force=True, steps=1, hidden=8)
    assert set(map(get_mode, names)) == {0o640}


def test_full_disk_keeps_last_checkpoint(book):
    charrnn.train(book, out="run", steps=20, **REGULARIZED)
    before = Path("run/model.safetensors").read_bytes()

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    assert "cannot write" in get_error_message(
        "train", "--resume", "-o", "run", "--steps", 40, preexec_fn=limit_file_size
    )
    assert Path("run/model.safetensors").read_bytes() == before
    assert charrnn.train(out="run", resume=True, steps=40).steps == 40


def test_resume_rewrites_finished_model_only_if_missing(book):
    model = charrnn.train(".", out=".", steps=2).model
    before, written = model.read_bytes(), model.stat().st_mtime_ns
    charrnn.train(".", out=".", resume=True)
    assert model.stat().st_mtime_ns == written
    model.unlink()
    charrnn.train(out=".", resume=True)
    assert model.read_bytes() == before


def test_best_model_is_kept_when_training_overfits():
    Path("list.txt").write_text("\n".join(NAMES.split()[::6]))
    settings = {"steps": 300, "valid_every": 20, "dropout": 0, "average": 0, "hidden": 64}
    Path("valid.txt").write_text("\n".join(NAMES.split()[3::6]))
    unregularized = {"weight_decay": 0, "embedding_decay": 0, "label_smoothing": 0, "lr": 0.04}
    result = charrnn.train("list.txt", valid="valid.txt", **settings, **unregularized)
    losses = [line["valid_loss"] for line in read_metrics(result.model.parent)]
    assert result.valid_loss == min(losses) < losses[-1] - 0.1
    assert charrnn.evaluate(result.model).loss == pytest.approx(min(losses), abs=1e-4)
