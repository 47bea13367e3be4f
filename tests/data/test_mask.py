import dataclasses
import re
from pathlib import Path

import pytest
from harness import read_stored_split, run_cli
from samples import MASKED_LOG, TIME_PATTERN, generate_log

import charrnn
from charrnn.data import mask
from charrnn.data.mask import Mask

PLACEHOLDER = "\ufffc"
SLOW_PATTERN = r"(a|aa|\w\w)+\1$"


@pytest.fixture
def log_model(trained):
    return trained(**MASKED_LOG)


@pytest.mark.parametrize(
    ("patterns", "text", "masked"),
    [
        ([r"\d*"], "a12b 3", "a_b _"),
        (["ab", "bc", "d"], "abcd abx", "_ _x"),
        ([r"^\w+", r"\s+x"], "one two\nx three", "_ two\n_ three"),
        (["e\u0301"], "café", "caf_"),
    ],
)
def test_adjacent_matches_within_line_become_one_placeholder(patterns, text, masked):
    assert Mask(tuple(patterns)).apply(text) == masked.replace("_", PLACEHOLDER)


def test_every_job_applies_mask(log_model):
    original, variant = "10:11:12 ann saved id=12 ", "23:59:00 ann saved id=XYZ "
    assert not re.search(
        r":|id=\w",
        read_stored_split(log_model.path, "train") + read_stored_split(log_model.path, "valid"),
    )
    assert charrnn.predict(log_model, original) == charrnn.predict(log_model, variant)
    assert charrnn.evaluate(log_model, text=original) == charrnn.evaluate(log_model, text=variant)
    first, second = (charrnn.score(log_model, [x])[0] for x in (original, variant))
    assert first.bits == second.bits and second.text == variant
    first, second = (next(charrnn.generate(log_model, x, rng_seed=1)) for x in (original, variant))
    assert first[1:] == second[1:] and second.seed == variant
    for name in ("x.onnx", "x.mjs", "x.html"):
        with pytest.raises(charrnn.CharrnnError, match="mask"):
            charrnn.export(log_model, name)


def test_mask_spans_chunks_and_is_inherited(monkeypatch):
    monkeypatch.setattr("charrnn.io.sources._CHUNK_SIZE", 50)
    Path("app.log").write_text("\n".join(generate_log(100, 5)))
    settings = {"steps": 2, "hidden": "8", "valid_fraction": 0, "keep_repeats": True}
    pretrained = charrnn.train("app.log", mask=TIME_PATTERN, out="base", **settings)
    assert read_stored_split(pretrained, "train") == re.sub(
        TIME_PATTERN, PLACEHOLDER, Path("app.log").read_text()
    )
    charrnn.train("app.log", out="base", resume=True, steps=3)
    tuned = charrnn.train("app.log", init_from="base", out="tuned", **settings)
    assert charrnn.info(tuned.model)["mask"] == [TIME_PATTERN]


def test_fill_preserves_masked_text_and_positions(trained):
    model = dataclasses.replace(trained(steps=3, bidirectional=True), mask=Mask((r"\d+",)))
    original, variant = (charrnn.fill(model, f"{number} c_t") for number in (1, 12345))
    assert variant.text == "12345" + original.text[1:] and variant.gaps[0].position == 7
    assert original.gaps[0].candidates == variant.gaps[0].candidates


def test_cli_accepts_repeated_mask_option(book):
    run_cli(
        "train", book, "--mask", "cat", "--mask", "dog", "--steps", 1, "--hidden", 8, "-o", "run"
    )
    assert not re.search("cat|dog", read_stored_split("run", "train"))


@pytest.mark.parametrize(
    "pattern", ["(", "((a{999}){999}){999}", "(" * 40 + "a" + ")+" * 40, "a\n"]
)
def test_invalid_or_huge_pattern_is_rejected(pattern, log_model):
    with pytest.raises(charrnn.SettingError, match="mask"):
        charrnn.train(text="abc" * 100, mask=pattern, out="run")
    dataclasses.replace(log_model, mask=Mask((pattern,))).save(Path("x.safetensors"))
    with pytest.raises(charrnn.CharrnnError, match="mask"):
        charrnn.score("x.safetensors", ["a"])


def test_line_timeout_fails_only_its_row(log_model, monkeypatch):
    monkeypatch.setattr(mask, "_LINE_TIMEOUT", 0.05)
    model, slow_line = dataclasses.replace(log_model, mask=Mask((SLOW_PATTERN,))), "a" * 80 + "!"
    assert [x.bpc > 0 for x in charrnn.score(model, ["b", slow_line, "b"])] == [True, False, True]


@pytest.mark.parametrize("length", [20, 80])
def test_cumulative_timeout_stops_job(length, log_model, monkeypatch):
    """The shorter line is within the timeout of one line."""
    monkeypatch.setattr(mask, "_LINE_TIMEOUT", 0.1)
    monkeypatch.setattr(mask, "_MAX_OVERRUN", 0.15)
    model = dataclasses.replace(log_model, mask=Mask((SLOW_PATTERN,)))
    with pytest.raises(charrnn.CharrnnError, match="many lines"):
        charrnn.score(model, ["a" * length + "!"] * 5000)
