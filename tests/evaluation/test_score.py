import dataclasses
import math
import random
import re
import shutil
import unicodedata
from pathlib import Path

import msgspec
import numpy as np
import pytest
from harness import (
    ROOT,
    compute_reference_losses,
    get_error_message,
    read_stored_split,
    run_cli,
    run_json,
    run_on_terminal,
    start_cli,
)
from samples import LABELLED, MASKED_LOG, NAMES, PROSE, SURNAMES, TIME_PATTERN, generate_log

import charrnn

PLACEHOLDER = "\ufffc"


@pytest.fixture
def log_model(trained):
    return trained(**MASKED_LOG)


@pytest.mark.parametrize("state", ["carry", "reset"])
def test_line_scores_match_reference(state, trained):
    model, rng, text = trained(state=state), random.Random(0), PROSE.replace("\n", " ")
    lines = [*(text[: rng.choice([1, 9, 40, 41])] for _ in range(200)), "?Ж", text[:2500]]
    expected = {
        line: compute_reference_losses(model, line).sum() / math.log(2) for line in {*lines}
    }
    for line, result in zip(lines, charrnn.score(model, lines), strict=True):
        assert result.text == line
        assert result.bits == pytest.approx(expected[line], rel=1e-3, abs=1e-3)
        assert result.bpc == pytest.approx(result.bits / len(line))


def test_score_streams_rows_and_prefers_grammatical_order():
    lines = ["the will to power is the will to life", "", "power the is to life will to the will"]
    rows = []
    with start_cli("score", "-m", "demo") as process:
        for line in lines:
            print(line, file=process.stdin, flush=True)
            rows.append(process.stdout.readline().split("\t"))
            assert rows[-1][1] == line + "\n"
        process.stdin.close()
    assert float(rows[0][0]) < float(rows[2][0])


def test_rows_name_the_likeliest_model(trained):
    shutil.copy(trained().path, "prose.safetensors")
    arguments = ["score", "-m", "demo", "-m", "prose.safetensors"]
    lines = "A dog paints the moon.\nwhat is noble in the soul\n"
    assert [row["model"] for row in run_json(*arguments, stdin=lines)] == ["prose", "demo"]
    assert run_cli(*arguments, stdin=lines).stdout.startswith("prose\t")


def test_rows_echo_raw_lines():
    lines = ["one\rline", "cafe\u0301 ", "caf\u00e9 ", "a\u2028b\x0c", ""]
    rows = run_json("score", "-m", "demo", stdin="\r\n".join(lines) + "\r\n")
    assert [row["text"] for row in rows] == lines
    assert rows[1]["bits"] == pytest.approx(rows[2]["bits"])
    assert [row["text"] for row in run_json("score", "-m", "demo", stdin="a\rb\r")] == ["a", "b"]
    assert run_cli("score", "-m", "demo").stdout == ""


def test_token_bits_and_worst_span_match_reference(log_model):
    line = "10:00:00 ann opened id=ff 7ms"
    [result] = charrnn.score(log_model, [line], tokens=True)
    masked_line = f"{PLACEHOLDER} ann opened id={PLACEHOLDER} 7ms\n"
    bits = compute_reference_losses(log_model, masked_line) / math.log(2)
    assert [x.bits for x in result.tokens] == pytest.approx(bits, abs=1e-3)
    assert [x.text for x in result.tokens] == ["10:00:00", *" ann opened id=", "ff", *" 7ms", ""]
    spans = [(a, b) for a in range(len(bits) - 1) for b in range(a + 1, min(a + 12, len(bits)) + 1)]
    first, last = max(spans, key=lambda x: (bits[slice(*x)] - bits.mean()).sum())
    offsets = np.cumsum([0, *(len(x.text) for x in result.tokens)])
    assert (result.worst.start, result.worst.end) == (offsets[first], offsets[last])
    assert result.worst.bits == pytest.approx(bits[first:last].sum(), abs=1e-3)


@pytest.mark.parametrize("settings", [{}, {"lines": True}, {"words": True}], ids=str)
@pytest.mark.parametrize("prefix", ["", "  \ufeff", unicodedata.normalize("NFD", "René ")])
def test_offsets_refer_to_raw_text(settings, prefix, trained):
    line = prefix + "The cat sees the 😀😀  "
    if settings.get("lines"):
        line = (prefix if prefix.startswith(" ") else "") + "bako😀😀  "
    [result] = charrnn.score(trained(**settings), [line], tokens=True)
    assert "".join(x.text for x in result.tokens) == line
    assert sum(x.bits for x in result.tokens) == pytest.approx(result.bits)
    assert "😀😀" in line[result.worst.start : result.worst.end] and result.worst.end <= len(line)
    unknown_tokens = [x.text for x in result.tokens if x.bits > 21 and "😀" in x.text]
    assert [x.strip() for x in unknown_tokens] == ["😀", "😀"]


def test_worst_span_is_independent_of_batch(trained):
    lines = ["", "The cat sees #", "a", "", "René paints the moon.", ""]
    for batched in charrnn.score(trained(), lines):
        [unbatched] = charrnn.score(trained(), [batched.text])
        assert (batched.worst is None) == (unbatched.worst is None) == (not batched.text)
        if batched.worst:
            assert batched.worst.start == unbatched.worst.start
            assert batched.worst.end == unbatched.worst.end


def test_outlier_rate_is_one_percent_at_every_length(log_model):
    scores = charrnn.score(log_model, generate_log(3000, 1, hour=23))
    percentiles = np.array([x.percentile for x in scores])
    is_long = np.array([x.text.count("ms") == 6 for x in scores])
    assert 0.003 < (percentiles >= 99).mean() < 0.025
    assert (percentiles >= 75).mean() == pytest.approx(0.25, abs=0.06)
    assert max((percentiles[x] >= 99).mean() for x in (is_long, ~is_long)) < 0.04


def test_one_changed_word_in_long_line_is_outlier(log_model):
    lines = [re.sub("ann|bob", "sol", x) for x in generate_log(100, 2) if x.count("ms") == 6]
    outliers = charrnn.score(log_model, lines, outliers=True)
    assert [x.text for x in outliers] == lines
    assert all(x.worst.start < 12 and x.worst.end > 9 for x in outliers)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_frequent_lines_tie_with_validation_copies(precision, trained):
    lines = ["all is well", "all is quiet", "a rarer one"]
    text = "\n".join(random.Random(0).choices(lines, [70, 25, 5], k=3000))
    model = trained(text, lines=True, steps=40)
    assert charrnn.score(model, lines, outliers=True, precision=precision) == []
    assert len(charrnn.score(model, ["all is wall"], outliers=True, precision=precision)) == 1


def test_labelled_texts_have_separate_quantiles(trained):
    model, languages = trained(**LABELLED), dict(SURNAMES)
    names = read_stored_split(model.path, "valid").split()
    Path("x.csv").write_text("a,b\n" + "".join(f"{x},{languages[x]}\n" for x in names))
    for options in ({}, {"label_column": "b"}):
        percentiles = [
            x.percentile for x in charrnn.score(model, file="x.csv", column="a", **options)
        ]
        assert np.percentile(percentiles, [20, 50, 80]) == pytest.approx([20, 50, 80], abs=4)
    assert charrnn.score(model, ["bakoini"], label="Greek")[0].percentile >= 99


def test_outliers_and_inliers_partition_rows(log_model):
    lines = [*generate_log(50, 3), "", "ROOT LOGIN"]
    outliers, inliers = (
        [x.text for x in charrnn.score(log_model, lines, percentile=80, **{option: True})]
        for option in ("outliers", "inliers")
    )
    assert outliers == [
        x.text for x in charrnn.score(log_model, lines) if (x.percentile or 0) >= 80
    ]
    assert (
        inliers == [x for x in lines if x not in outliers]
        and "" in inliers
        and "ROOT LOGIN" in outliers
    )
    for invalid_options in (
        {"percentile": 50},
        {"outliers": True, "inliers": True},
        {"percentile": 101},
    ):
        with pytest.raises(charrnn.SettingError):
            charrnn.score(log_model, lines, **invalid_options)


def test_outliers_are_streamed_line_by_line(log_model):
    process = start_cli("score", "-m", log_model.path, "--outliers")
    for line in ("11:00:00 root opened id=1 7ms", "kernel panic"):
        print(f"12:00:00 ann opened id=abc 17ms\n{line}", file=process.stdin, flush=True)
        assert process.stdout.readline().endswith(f"\t{line}\n")
    assert process.communicate() == ("", "")


def test_terminal_highlights_worst_span(log_model):
    Path("new.log").write_text("11:00:00 ann \x1b opened id=1 7ms\n")
    output = run_on_terminal("score", "-m", log_model.path, "--outliers", "new.log")
    assert re.search("\x1b\\[31m\x1b\\[4m[^\x1b]*␛[^\x1b]*\x1b\\[0m", output)


def test_percentiles_come_from_model_file_or_run_directory(log_model):
    lines = generate_log(20, 4)
    expected = pytest.approx([x.percentile for x in charrnn.score(log_model, lines)], abs=1)
    shutil.copytree(log_model.path.parent, "run")
    results = msgspec.structs.replace(log_model.results, calibration=None)
    for path in ("run/model.safetensors", "old.safetensors"):
        dataclasses.replace(log_model, results=results).save(Path(path))
    for source in (shutil.copy(log_model.path, "copy.safetensors"), "run"):
        assert [x.percentile for x in charrnn.score(source, lines)] == expected
    [row] = run_json("score", "-m", "old.safetensors", "--tokens", stdin=lines[0])
    assert row["percentile"] is None and [*row["worst"]] == ["start", "end", "bits"]
    assert [*row["tokens"][0]] == ["text", "bits"]
    assert "run directory" in get_error_message(
        "score", "-m", "old.safetensors", "--inliers", stdin="a"
    )


@pytest.mark.parametrize("settings", [{}, {"lines": True}, {"mask": (TIME_PATTERN,)}], ids=str)
def test_outliers_warn_only_about_training_text(settings, trained, caplog):
    lines = generate_log(3000, 0)
    lines[900:960] = [f"10:15:{second:02} root login failed" for second in range(60)]
    model = trained("\n".join(lines) + "\n", steps=10, **settings)
    charrnn.score(model, generate_log(3000, 1), outliers=True)
    charrnn.score(model, lines)
    charrnn.score(model, [""], outliers=True)
    assert "has learnt this text" not in caplog.text
    charrnn.score(model, lines, outliers=True)
    assert caplog.text.count("has learnt this text") == 1


def test_small_validation_set_gives_no_percentiles(trained):
    small_model = trained(NAMES[:1000], lines=True, steps=3)
    for model in (small_model, ROOT / "tests/fixtures/format-1"):
        assert charrnn.score(model, ["ba"])[0].percentile is None
        with pytest.raises(charrnn.CharrnnError, match="fewer than"):
            charrnn.score(model, ["ba"], outliers=True)


@pytest.mark.parametrize("settings", [{}, {"lines": True}], ids=str)
def test_each_token_of_decomposed_line_composes_to_one_character(settings, trained):
    rng = random.Random(0)
    characters = ["a", "e", " ", "é", "ệ", "한", "글", "が", "Å"]
    lines = ["".join(rng.choices(characters, k=9)).strip() for _ in range(100)]
    decomposed_lines = [unicodedata.normalize("NFD", line) for line in lines]
    results = charrnn.score(trained(**settings), decomposed_lines, tokens=True)
    for line, result in zip(lines, results, strict=True):
        assert [unicodedata.normalize("NFC", x.text) for x in result.tokens if x.text] == [*line]
