"""`--append`: the input table is written unchanged, with new columns."""

import csv
import datetime
import decimal
import io
import json
import re
import subprocess
from pathlib import Path

import hypothesis
import msgspec
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from harness import COMMAND, get_error_message, start_cli
from hypothesis import strategies as st
from samples import LABELLED

import charrnn
from charrnn.io import sources

NAMES = ["bakoini", "qqq#x", "kiloov"]
FRAME = pd.DataFrame({"id": [7, 8, 9], "name": NAMES}, index=[5, 3, 1])


@pytest.fixture
def model(trained):
    return trained(**LABELLED)


def run_append(model, content, name="table.csv", call=charrnn.classify, **options):
    if content is not None:
        Path(name).write_bytes(content.encode(errors="surrogateescape"))
    return "".join(call(model, file=name, append=True, **options))


def format_fields(model, text, delimiter=","):
    [actual] = charrnn.classify(model, [text])
    return f"{actual.label}{delimiter}{round(actual.probability, 4)}"


@pytest.mark.parametrize(
    ("table", "options"),
    [
        ('id,name,note|\r\n007,"kiloov","a ""b""\r\nc\nd"@\r\n1e3,kiloov,=1+1@\r\n', {}),
        ("\ufeffA title\n\nid;name|\n\n1,50; kiloov @\nid;name|\n\ufeff2\ufeff;kiloov@\n", {}),
        ('name\tnote|\nkiloov\t"open@\nkiloov\tsay "hi"@\n', {}),
        ("name,note|\rkiloov,e\u0301@\r", {}),
        ("1,kiloov@\n2,kiloov@\n", {"column": 2}),
        ("name,note|\nkiloov,x@,,\n", {}),
        ('name|\n"kiloov"@\n', {}),
    ],
)
@pytest.mark.parametrize("chunk", [3, 1 << 20])
def test_append_preserves_csv_text(table, options, chunk, model, monkeypatch):
    """In `table`, | stands for the new column names, and @ for the results."""
    monkeypatch.setattr(sources, "_CHUNK_SIZE", chunk)
    delimiter = next(x for x in ";\t," if x in table + ",")
    expected = table.replace("|", f"{delimiter}label{delimiter}probability")
    expected = expected.replace("@", delimiter + format_fields(model, "kiloov", delimiter))
    assert run_append(model, table.replace("|", "").replace("@", ""), **options) == expected


@hypothesis.settings(max_examples=25)
@hypothesis.given(
    rows=st.lists(st.tuples(*[st.text('a0 ,;"\r\n=é', max_size=5)] * 3), min_size=1, max_size=6),
    quoting=st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
    delimiter=st.sampled_from(",;"),
)
def test_append_preserves_arbitrary_fields(rows, quoting, delimiter, trained):
    rows, file = [("id", "name", "note"), *rows], io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(rows)
    output = io.StringIO(run_append(trained(**LABELLED), file.getvalue()), newline="")
    actual = list(csv.reader(output, delimiter=delimiter))
    assert [tuple(row[:3]) for row in actual] == rows and {*map(len, actual)} == {5}


def test_append_aligns_ragged_rows_with_header(model):
    expected_fields = format_fields(model, "kiloov")
    assert (
        run_append(model, "name,,\nkiloov")
        == f"name,,,label,probability\nkiloov,,,{expected_fields}\n"
    )
    expected_fields = format_fields(model, "kiloov, jr")
    assert run_append(model, "name\nkiloov, jr\n\n").split("\n")[1:] == [
        f'"kiloov, jr",{expected_fields}',
        ",,",
        "",
    ]


def test_colliding_column_name_gets_prefix(model):
    header = run_append(model, "name,Label,charrnn_label\nkiloov,x,y\n").split("\n")[0]
    assert header == "name,Label,charrnn_label,charrnn_charrnn_label,probability"
    lines = run_append(model, '{"name": "kiloov"}\n{"name": "ba", "label": 1}\n', "x.jsonl")
    assert [[*json.loads(x)][-2] for x in lines.splitlines()] == ["charrnn_label"] * 2


@pytest.mark.parametrize(
    ("label", "field"),
    [
        *((x, "'" + x) for x in ("=1+1", "+A1", "-2+3", "@SUM(A1)", '=A("x,y")')),
        *((x, x) for x in ("-1", "+1.5", "-1e3", "-", "+", "a,b", "a=b", 'say "a"')),
    ],
)
def test_formula_label_is_escaped(label, field, model, caplog):
    caplog.set_level("INFO", "charrnn")
    corpus = msgspec.structs.replace(model.corpus, labels=("Greek", "Italian", label))
    model = type(model)(model.config, model.tokenizer, model.weights, corpus, model.results)
    table = run_append(model, "id,name\n=1,kiloov\n2,kiloov\n", column="name")
    assert list(csv.reader(io.StringIO(table)))[1][:3] == ["=1", "kiloov", field]
    assert (
        json.loads(run_append(model, '{"name": "kiloov"}\n', "x.jsonl", column="name"))["label"]
        == label
    )
    notices = [message for message in caplog.messages if "apostrophe" in message]
    assert len(notices) == (field != label)
    assert all("2 new cells" in notice and "JSON" in notice for notice in notices)


def test_append_preserves_bytes_of_bad_rows(model):
    rows = [b"id,name", b"caf\xe9,kiloov", b"1,kiloov,3", b"2,kiloov", b""]
    command = [*COMMAND, "classify", "-m", model.path, "--append"]
    result = subprocess.run(command, input=b"\n".join(rows), capture_output=True)
    added = [b",label,probability", b",,", b"", f",{format_fields(model, 'kiloov')}".encode(), b""]
    assert (
        result.stdout.split(b"\n") == [*map(bytes.__add__, rows, added)] and result.returncode == 1
    )


def test_append_preserves_jsonl_text(model):
    lines = ['{"n":1.10,"name":"kiloov", "s":"\\u00e9}","big":12345678901234567890123}', "{", "{}"]
    actual = run_append(model, "\n".join(lines), "x.jsonl", charrnn.score).splitlines()
    [score] = charrnn.score(model, ["kiloov"])
    assert actual[0].startswith(lines[0][:-1] + ", ")
    assert [*json.loads(actual[0]).values()][-2:] == pytest.approx(
        [score.bpc, score.percentile], 1e-3
    )
    assert actual[1:] == ["{", '{"bpc": null, "percentile": null}']


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table"])
@pytest.mark.parametrize(("option", "rows"), [("outliers", [1]), ("inliers", [0, 2])])
@pytest.mark.parametrize("indent", [0, 2])
def test_filter_preserves_json_orient(orient, option, rows, indent, model):
    FRAME.to_json("x.json", orient=orient, indent=indent)
    text = run_append(model, None, "x.json", charrnn.score, **{option: True})
    if orient == "table":
        text, orient = json.dumps(json.loads(text)["data"]), "records"
    actual = pd.read_json(io.StringIO(text), orient=orient)
    assert actual[["id", "name"]].values.tolist() == FRAME.iloc[rows].values.tolist()
    assert [*actual.bpc] == pytest.approx([charrnn.score(model, NAMES)[x].bpc for x in rows], 1e-4)


def test_pages_and_empty_results_are_valid_json(model):
    pages = [{"next": n, "data": [{"name": x}]} for n, x in enumerate(NAMES)]
    actual = json.loads(
        run_append(model, json.dumps(pages), "x.json", charrnn.score, outliers=True)
    )
    assert [(x["next"], len(x["data"])) for x in actual] == [(0, 0), (1, 1), (2, 0)]
    for table in ("[]", '[{"name": "kiloov"}]'):
        assert run_append(model, table, "x.json", charrnn.score, outliers=True) == "[]"


def test_parquet_is_written_as_jsonl(model):
    columns = {
        "name": ["kiloov"],
        "price": [decimal.Decimal("1.10")],
        "day": [datetime.date(2020, 1, 2)],
        "time": pyarrow.array([1], pyarrow.timestamp("ns")),
        "tags": [[{"a": None}]],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), "x.parquet")
    actual = json.loads(run_append(model, None, "x.parquet"), parse_float=str)
    time = "1970-01-01T00:00:00.000000001"
    assert [*actual.values()][:-1] == [
        "kiloov",
        "1.10",
        "2020-01-02",
        time,
        [{"a": None}],
        "Russian",
    ]


def test_tables_in_directory_are_concatenated(model):
    Path("parts").mkdir()
    for name in "ab":
        Path("parts", f"{name}.csv").write_text(f"id,name\n{name},kiloov")
    expected_fields = format_fields(model, "kiloov")
    expected = (
        f"id,name,label,probability\na,kiloov,{expected_fields}\nb,kiloov,{expected_fields}\n"
    )
    assert run_append(model, None, "parts", column="name") == expected
    Path("parts/c.csv").write_text("name,id\nkiloov,c\n")
    with pytest.raises(charrnn.CharrnnError, match="one table"):
        run_append(model, None, "parts", column="name")


def test_append_streams_piped_table(model):
    process = start_cli("score", "-m", model.path, "--append", "--inliers")
    print("id,name\n01,kiloov", file=process.stdin, flush=True)
    assert process.stdout.readline() == "id,name,bpc,percentile\n"
    assert process.stdout.readline().startswith("01,kiloov,")
    print("02,qqq#x\n03,bakoini", file=process.stdin, flush=True)
    assert process.stdout.readline().startswith("03,bakoini,")
    assert process.communicate()[0] == ""


def test_append_requires_table(model):
    assert "--column" in get_error_message(
        "score", "-m", model.path, "--append", stdin="kiloov\n", status=2
    )
    with pytest.raises(charrnn.SettingError, match="`append` requires `file`"):
        charrnn.score(model, NAMES, append=True)


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("a.csv", "name,note|\nba,#,,\nkiloov,x@\n"),
        ("a.csv", 'name,note|\nba,"a\n#\nb,c\nd",,\nkiloov,x@\n'),
        ("a.jsonl", '{"name": "#"}\n{"name": "kiloov"@}\n'),
        ("piped", '{"name": "#"}\n{"name": "kiloov"@}\n'),
        ("a.jsonl", '{"name": "kiloov"@}\n{"name": "#"}\n'),
        ("a.json", '[{"name": "#"}, {"name": "kiloov"@}]'),
    ],
    ids=range(6),
)
def test_row_over_the_length_limit_is_written_back(name, template, model):
    [result] = charrnn.classify(model, ["kiloov"])
    added = f', "label": "{result.label}", "probability": {result.probability}'
    if name == "a.csv":
        added = "," + format_fields(model, "kiloov")
    long_cell = "0123456789" * 1_700_000
    content = template.replace(",,", "").replace("|", "").replace("@", "")
    Path(name).write_text(content.replace("#", long_cell))
    table = charrnn.classify(model, file=name, append=True)
    output = "".join(table).replace(long_cell, "#")[:1000]
    assert output == template.replace("|", ",label,probability").replace("@", added)
    assert table.failures == 1
    assert [x.label for x in charrnn.classify(model, file=name) if x.label] == [result.label]


@pytest.mark.parametrize("indent", [None, 2])
def test_wrapper_keeps_the_text_of_every_value(indent, model):
    record = {"name": "kiloov", "x": [float("nan"), -float("inf"), "NaN \ud83d é \\u"]}
    content = json.dumps({"n": 1.5, "k\ud83d": None, "data": [record] * 2}, indent=indent)
    output = run_append(model, content.replace("1.5", "1.50"), "x.json")
    restored, count = re.subn(r', "label": "\w+", "probability": [\d.]+', "", output)
    assert (restored, count) == (content.replace("1.5", "1.50"), 2)


@pytest.mark.parametrize(
    ("source", "mode"), [("d/x.csv", "a"), ("d/x.csv", "w"), ("-", "a"), ("d", "a"), ("d", "w")]
)
def test_stdout_that_is_an_input_file_is_refused(source, mode, model):
    Path("d").mkdir()
    (path := Path("d/x.csv")).write_text(content := "id,name\n1,kiloov\n")
    command = [*COMMAND, "score", "-m", model.path, source, "--column", "name", "--append"]
    with path.open() as stdin, path.open(mode) as stdout:
        process = subprocess.run(
            command, stdin=stdin, stdout=stdout, stderr=subprocess.PIPE, timeout=60
        )
    assert process.returncode == 1 and b"is also stdout" in process.stderr
    assert path.read_text() == (content if mode == "a" else "")
