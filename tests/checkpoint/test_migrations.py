"""Models and unfinished runs of every release open, resume and can be fine-tuned."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, compute_reference_losses, read_stored_split
from safetensors import safe_open

import charrnn

FIXTURES = ROOT / "tests/fixtures"


def test_format_1_run_opens_and_resumes():
    shutil.copytree(FIXTURES / "format-1", "run")
    assert charrnn.evaluate("run").loss == pytest.approx(2.83870, abs=1e-4)
    assert charrnn.train(out="run", resume=True).valid_loss == pytest.approx(2.581, abs=0.01)


def test_format_1_run_keeps_its_split_and_resumes_with_original_command():
    shutil.copytree(FIXTURES / "format-1", "run")
    train, valid = read_stored_split("run", "train"), read_stored_split("run", "valid")
    Path("book.txt").write_text(train + valid, encoding="utf-8")
    assert read_stored_split(charrnn.train("book.txt", init_from="run", steps=1), "valid") == valid
    resumed = charrnn.train("book.txt", out="run", resume=True, valid_fraction=0.1)
    assert resumed.steps > 20 and read_stored_split("run", "valid") == valid


@pytest.mark.parametrize("damage", ["missing", "truncated", "out of range"])
@pytest.mark.parametrize("part", ["train", "valid"])
def test_format_1_corpus_is_verified_without_checksums(part, damage):
    shutil.copytree(FIXTURES / "format-1", "run")
    path = Path(f"run/encoded-corpus/{part}.bin")
    content = path.read_bytes()[:-1]
    path.unlink()
    if damage != "missing":
        path.write_bytes(content if damage == "truncated" else content + b"\xff")
    with pytest.raises(charrnn.CharrnnError, match=f"{part}.bin is missing or damaged"):
        charrnn.sample("run", novel=True)
    with pytest.raises(charrnn.CharrnnError, match=f"{part}.bin is missing or damaged"):
        charrnn.train(out="run", resume=True)


def test_format_2_run_opens_and_resumes():
    """A labelled run with an n-gram embedding, interrupted within an epoch, and a word model."""
    shutil.copytree(FIXTURES / "format-2", "old")
    model = charrnn.load("old/run")
    [line] = charrnn.score(model, ["bakoini"], label="Italian")
    expected_nll = compute_reference_losses(model, "bakoini\n", 2).sum()
    assert line.bits == pytest.approx(expected_nll / np.log(2))
    assert charrnn.evaluate(model).loss == pytest.approx(1.85509, abs=1e-4)
    assert charrnn.train(out="old/run", resume=True).valid_loss == pytest.approx(1.502, abs=0.01)
    words = charrnn.evaluate("old/words.safetensors", text="The cat sees the river.")
    assert words.loss == pytest.approx(0.48400, abs=1e-4)


def assert_run_opens_and_resumes(fixture, loss, final_loss):
    shutil.copytree(fixture, "run")
    assert charrnn.evaluate("run").loss == pytest.approx(loss, abs=1e-4)
    assert charrnn.train(out="run", resume=True).valid_loss == pytest.approx(final_loss, abs=0.02)


@pytest.mark.parametrize(
    ("name", "loss", "final_loss"),
    [("text", 0.59668, 0.537), ("labels", 2.2453, 2.098), ("pairs", 1.56437, 1.257)],
)
def test_format_3_run_opens_and_resumes(name, loss, final_loss):
    """The runs have an n-gram embedding and a copy head, a linear head, and target words."""
    assert_run_opens_and_resumes(FIXTURES / "format-3" / name, loss, final_loss)


@pytest.mark.parametrize(
    ("name", "loss", "final_loss"),
    [("text", 0.79041, 0.71904), ("labels", 2.56196, 2.47753), ("pairs", 2.4089, 2.12218)],
)
def test_format_4_run_opens_and_resumes_to_finished_model(name, loss, final_loss):
    """The runs have line biases, absent cases, and two source columns."""
    assert_run_opens_and_resumes(FIXTURES / "format-4" / name, loss, final_loss)
    shutil.copy(FIXTURES / f"format-4/{name}.safetensors", "run/finished.safetensors")
    assert charrnn.evaluate("run/finished.safetensors").loss == pytest.approx(final_loss, abs=1e-4)


def test_format_4_model_keeps_text_format_and_source_columns():
    text, labels, pairs = (
        charrnn.load(FIXTURES / f"format-4/{name}.safetensors")
        for name in ("text", "labels", "pairs")
    )
    assert text.corpus.text_format.prefix == ".\n"
    assert text.corpus.text_format.line_biases[40:] == ((3.5, -8, 3.5, -8),)  # 40 columns
    assert all(name.istitle() for name in charrnn.samples(labels, count=20, rng_seed=0))
    assert charrnn.info(pairs)["settings"]["source_column"] == ["last", "first"]


def test_finished_format_4_run_of_lexicon_accepts_larger_budget():
    shutil.copytree(FIXTURES / "format-4/lexicon", "run")
    assert charrnn.evaluate("run").loss == pytest.approx(1.52349, abs=1e-4)
    result = charrnn.train(out="run", resume=True, steps=60)
    assert result.steps == 60 and result.valid_loss < 1.52


def test_packaged_model_of_format_3_keeps_text_format():
    assert "()" in charrnn.load("multilingual").corpus.text_format.pairs


def test_current_format_has_fixtures(book):
    with safe_open(charrnn.train(book, steps=1, hidden=4).model, "numpy") as file:
        number = json.loads(file.metadata()["charrnn"])["format"]
    assert max(path.name for path in FIXTURES.glob("format-*")) == f"format-{number}"


@pytest.mark.parametrize(
    "name",
    [
        "format-1/model.safetensors",
        "format-2/run/model.safetensors",
        "format-2/words.safetensors",
        "format-3/text/model.safetensors",
        "format-4/text.safetensors",
    ],
)
def test_report_shows_every_stored_curve_point(name):
    with safe_open(FIXTURES / name, "numpy") as file:
        stored = json.loads(file.metadata()["charrnn"])["results"]
    html = charrnn.report(FIXTURES / name, "report.html", text="a").read_text("utf-8")
    curves = json.loads(re.search('type="application/json">(.*?)</script>', html)[1])["curves"]
    for split in ("train", "valid"):
        losses = dict(stored[f"{split}_curve"])
        assert losses
        if split == "valid":  # the stored curve is subsampled
            losses[stored["best_step"]] = stored["valid_loss"]
        expected = [(step, nll / np.log(2)) for step, nll in sorted(losses.items())]
        np.testing.assert_allclose(curves[split], expected, atol=1e-3)
