"""The row pipeline of `inputs`: streams, bad rows, empty rows and tables."""

import json
import math
import os
from pathlib import Path

import pandas as pd
import pytest
from harness import compute_reference_losses, get_error_message, run_cli, run_json, start_cli
from samples import LABELLED

import charrnn

NAMES, LABELS = ["bakoini", "kilov", "mais"], ["Russian", "Russian", "Greek"]
FRAME = pd.DataFrame({"id": [1, 2, 3], "name": NAMES, "language": LABELS})


@pytest.fixture
def labelled(trained):
    return trained(**LABELLED)


@pytest.mark.parametrize(
    ("arguments", "result_key"),
    [
        ("score", "bpc"),
        ("classify", "label"),
        ("predict", "candidates"),
        ("fill", "gaps"),
        ("sample --seeds -", "finish"),
    ],
)
def test_command_streams_pipe_and_continues_after_bad_rows(
    arguments, result_key, labelled, trained
):
    model = trained(steps=3, bidirectional=True) if arguments == "fill" else labelled
    process = start_cli(*arguments.split(), "-m", model.path, "--json")
    has_result = []
    for row in (b"ba_", b"caf\xe9_", b"k_", b"a\0_", b"m_"):
        process.stdin.buffer.write(row + b"\n")
        process.stdin.flush()
        has_result.append(
            json.loads(process.stdout.readline())[result_key] not in (None, [], "error")
        )
    rest, warnings = process.communicate()
    assert has_result == [True, False, True, False, True]
    assert (rest, process.returncode) == ("", 1)
    assert "line 2" in warnings and "line 4" in warnings


def test_bad_row_has_placeholder_in_plain_output(labelled):
    def get_stdout(*arguments):
        return run_cli(*arguments, "-m", labelled.path, stdin=b"ba\n\xe9\nki\n", status=1).stdout

    assert get_stdout("score").splitlines()[1] == "nan\t\ufffd"
    assert get_stdout("score", "-m", "demo").splitlines()[1] == "\tnan\t\ufffd"
    assert get_stdout("classify").splitlines()[1] == "\tnan\t\ufffd"
    assert get_stdout("predict").split("\n\n")[1] == 'nan\t""'


@pytest.mark.parametrize("bad", [b"\x92", b"\0", b"x" * 1_000_001], ids=len)
def test_rows_around_bad_line_are_scored(bad):
    Path("lines.txt").write_bytes(b"good\n" * 3000 + b"it" + bad + b"s\ngood\n")
    result = run_cli("score", "-m", "demo", "lines.txt", status=1)
    scores = [float(row.split()[0]) for row in result.stdout.splitlines()]
    assert scores == pytest.approx([scores[0]] * 3000 + [math.nan, scores[0]], nan_ok=True)
    assert "line 3001" in result.stderr


def test_unsatisfiable_seed_has_placeholder(trained):
    arguments = (
        "sample",
        "-m",
        trained(lines=True).path,
        "--seeds",
        "-",
        "--match",
        "[a-z]+",
        "-n",
        2,
    )
    result = run_cli(*arguments, "--json", stdin="ba\n9\nki\n", status=1)
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert [x["seed"] for x in rows] == ["ba", "ba", "9", "9", "ki", "ki"]
    assert [x["text"] is None for x in rows] == [False, False, True, True, False, False]
    plain = run_cli(*arguments, stdin="ba\n9\nki\n", status=1).stdout.splitlines()
    assert [line[:2] for line in plain] == ["ba", "ba", "", "", "ki", "ki"]


def test_score_streams_fifo():
    os.mkfifo("slow")
    process = start_cli("score", "-m", "demo", "slow")
    with Path("slow").open("w") as pipe:
        print("one line", file=pipe, flush=True)
        assert process.stdout.readline().endswith("\tone line\n")
    assert process.communicate() == ("", "")


@pytest.mark.parametrize(
    "call", [charrnn.score, charrnn.classify, lambda m, x: charrnn.generate(m, seeds=x, best=True)]
)
def test_generator_is_not_read_ahead(call, labelled):
    consumed = []
    results = call(labelled, (consumed.append(name) or name for name in NAMES))
    for count, result in enumerate(results, 1):
        assert consumed == NAMES[:count] and result[0] == consumed[-1]
    assert consumed == NAMES


def test_list_or_column_returns_list(labelled):
    frame = pd.DataFrame({"name": [*NAMES, None]}, index=[7, 5, 3, 1])
    frame = frame.assign(
        label=charrnn.classify(labelled, frame.name), score=charrnn.score(labelled, frame.name)
    )
    assert [x.label for x in frame.label] == ["Italian", "Russian", "Greek", None]
    assert [x.bpc < 99 for x in frame.score] == [True, True, True, False]
    assert charrnn.score(labelled, []) == charrnn.classify(labelled, ()) == []
    assert next(charrnn.score(labelled, NAMES[0])).bits == pytest.approx(frame.score[7].bits, 1e-4)


def test_empty_text_has_no_score(labelled):
    for model, blank in (("demo", ""), (labelled.path, "  ")):
        rows = run_json("score", "-m", model, stdin=f"ba\n{blank}\nki\n")
        assert [x["bpc"] is None for x in rows] == [False, True, False]
        assert rows[1] == {"text": blank} | dict.fromkeys(
            ["bits", "bpc", "model", "worst", "percentile"]
        )
    assert run_cli("score", "-m", "demo", stdin="\n").stdout == "nan\t\n"
    assert all(math.isnan(x.bpc) for x in charrnn.score("demo", ["", None, math.nan, pd.NA]))


@pytest.mark.parametrize(
    ("file", "write"),
    [
        ("test.csv", lambda file: FRAME.to_csv(file, index=False)),
        ("test.txt", lambda file: FRAME.to_csv(file, index=False, sep="\t")),
        ("test.jsonl", lambda file: FRAME.to_json(file, orient="records", lines=True)),
        ("test", lambda file: FRAME.to_json(file, orient="records")),
        ("test.parquet", FRAME.to_parquet),
    ],
)
def test_table_is_read_by_training_columns(file, write, labelled):
    write(file)
    for call in (charrnn.score, charrnn.classify):
        assert [x.text for x in call(labelled, file=file)] == NAMES
    named = charrnn.evaluate(labelled, file, column="name", label_column="language")
    assert charrnn.evaluate(labelled, file) == named and named.label_accuracy == 2 / 3


@pytest.mark.parametrize("file", ["a.csv", "a.json", "a.parquet"])
def test_spaces_around_a_cell_are_not_scored(file):
    frame = pd.DataFrame({"id": [1, 2], "name": ["Anna Smith", "  Anna Smith\xa0"]})
    getattr(frame, f"to_{Path(file).suffix[1:]}")(file)
    clean, padded = charrnn.score("demo", file=file, column="name")
    assert padded.bits == pytest.approx(clean.bits, 1e-5)


def test_piped_table_is_distinguished_from_list(labelled):
    def score_texts(stdin, *arguments):
        return [x["text"] for x in run_json("score", "-m", labelled.path, *arguments, stdin=stdin)]

    table = FRAME.to_csv(index=False)
    assert score_texts(table) == NAMES
    assert score_texts(table, "--lines") == table.splitlines()
    assert score_texts("name\nkilov, jr\n") == ["name", "kilov, jr"]


def test_table_requires_text_column_but_not_label_column(labelled):
    FRAME.drop(columns="language").to_csv("test.csv")
    result = charrnn.evaluate(labelled, "test.csv")
    assert result == charrnn.evaluate(labelled, text="\n".join(NAMES))
    FRAME.rename(columns={"name": "surname"}).to_csv("other.csv")
    assert "surname" in get_error_message("classify", "-m", labelled.path, "other.csv", status=2)
    piped = Path("other.csv").read_text()
    assert "surname" in get_error_message("classify", "-m", labelled.path, stdin=piped, status=2)
    assert "--column" in get_error_message("classify", "-m", labelled.path, ".", status=2)


def test_models_with_different_columns_require_column_option(labelled, trained):
    FRAME.to_csv("test.csv")
    other = trained(**LABELLED | {"column": "language", "label_column": None, "steps": 1})
    with pytest.raises(charrnn.SettingError, match="different columns"):
        charrnn.score([labelled, other], file="test.csv")
    assert [x.text for x in charrnn.score([labelled, "demo"], file="test.csv")] == NAMES
    compared = run_json("evaluate", "-m", labelled.path, "-m", "demo", "test.csv")
    assert compared[1]["characters"] == len("".join(NAMES)) and "label_accuracy" in compared[0]


def test_each_row_is_scored_under_its_label(labelled):
    Path("test.csv").write_text("name,language\nkilov,Greek\nkilov,russian\nba,Welsh\nkilov,\n")
    result = run_cli(
        "score", "-m", labelled.path, "test.csv", "--label-column", "language", status=1
    )
    greek, russian, welsh, blank = (float(x.split()[0]) for x in result.stdout.splitlines())
    for actual, label in ((greek, "Greek"), (russian, "Russian")):
        text = "kilov" + labelled.tokenizer.eos_token
        losses = compute_reference_losses(labelled, text, labelled.get_label_id(label))
        assert actual == pytest.approx(losses.mean() / math.log(2), abs=2e-4)
    assert blank == pytest.approx(next(charrnn.score(labelled, "kilov")).bpc, abs=2e-4)
    assert math.isnan(welsh) and "row 3" in result.stderr and "'Welsh'" in result.stderr


def test_evaluate_with_lines_scores_lines_independently():
    [one], [twice] = (
        run_json("evaluate", "-m", "demo", "-", "--lines", stdin="one line\n" * n) for n in (1, 2)
    )
    assert twice["characters"] == 16 and twice["bpc"] == pytest.approx(one["bpc"], 1e-4)


@pytest.mark.parametrize(
    "arguments",
    ["train --column a --column b", "score --column a --label-column b --label-column c"],
)
def test_repeated_column_option_is_usage_error(arguments):
    assert "one column" in get_error_message(*arguments.split(), "test.csv", status=2)


def test_predict_reads_escapes_as_sample_does():
    user_text, literal = (run_json("predict", "-m", "demo", text) for text in ("end.\\n", "end.\n"))
    assert user_text == literal
