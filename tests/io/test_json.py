"""Locating and reading the records of JSON and JSON Lines files."""

import json
import random
from pathlib import Path

import pandas as pd
import pytest
from reading import NESTED, NESTED_COLUMNS, parse_suggested_columns, read_batches, read_texts

import charrnn

PEOPLE = [{"name": "Ann"}, {"name": "Bob"}]
MESSAGES = [
    {"id": 1, "type": "message", "from": "A", "text": "see you"},
    {"id": 2, "type": "message", "from": "B", "text": ["a ", {"type": "bold", "text": "cup"}]},
    {"id": 3, "type": "message", "from": "A", "text": [{"type": "link", "text": "a.org"}]},
]
CHAT = json.dumps({"name": "club", "messages": MESSAGES}, indent=1)


def to_jsonl(*values):
    return "".join(json.dumps(value) + "\n" for value in values)


def make_random_texts(rng, count):
    return ["".join(rng.choices('a,"\t\n {}[]\\é🙂', k=rng.randrange(6))) for _ in range(count)]


def test_json_dumps_output_round_trips():
    rng = random.Random(0)
    for _ in range(40):
        texts = make_random_texts(rng, rng.randint(2, 9))
        objects = [{"n": 1.5, "name": text} for text in texts]
        style = {"indent": rng.choice([None, 1]), "ensure_ascii": rng.random() < 0.5}
        for name, content in {
            "a.json": json.dumps(objects, **style),
            "wrapped.json": json.dumps({"name": "all", "data": objects}, **style),
            "nested.json": json.dumps({"result": {"data": objects}}, **style),
            "lists.json": json.dumps({"name": texts}, **style),
            "pages.json": "\n".join(json.dumps({"data": [x]}, **style) for x in objects),
            "a.jsonl": "\n".join(json.dumps(x, **style) for x in objects),
            "piped": to_jsonl(*objects),
        }.items():
            chunk, lenient = rng.choice([None, 3, 20]), rng.random() < 0.5
            assert read_texts(content, name, chunk, lenient=lenient, column="name") == texts, (
                content
            )


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table", "values"])
def test_pandas_json_round_trips(orient):
    rng = random.Random(orient)
    for count in [1, 2, 3, 12] * 3:
        frame = pd.DataFrame(
            {"name": make_random_texts(rng, count), "kind": make_random_texts(rng, count)}
        )
        if rng.random() < 0.5:
            frame.index = [f"row{number}" for number in range(count)]
        column, label = ("1", "2") if orient == "values" else ("name", "kind")
        content = frame.to_json(orient=orient, indent=rng.choice([0, 2]))
        [actual] = read_batches(content, "a.json", column=column, label_column=label)
        assert list(actual) == [frame["name"].tolist(), frame["kind"].tolist()], content


def test_pandas_series_needs_no_column():
    assert read_texts(pd.Series(["Ann", "Bob"]).to_json(), "a.json") == ["Ann", "Bob"]


@pytest.mark.parametrize(
    ("name", "content", "column", "expected"),
    [
        ("a.json", to_jsonl({"name": "my list", "data": PEOPLE}), "name", ["Ann", "Bob"]),
        ("a.jsonl", to_jsonl({"name": "Cy", "friends": PEOPLE}), "name", ["Cy"]),
        ("piped", to_jsonl(*[{"name": "Cy", "friends": PEOPLE}] * 2), "name", ["Cy", "Cy"]),
        ("piped", to_jsonl(*[{"name": "Cy", "all": PEOPLE}] * 2), "all.name", ["Ann", "Bob"] * 2),
        (
            "a.jsonl",
            to_jsonl({"data": PEOPLE}, {"data": []}, {"data": PEOPLE}),
            "name",
            ["Ann", "Bob"] * 2,
        ),
        ("a.json", json.dumps([{"data": PEOPLE}] * 2), "name", ["Ann", "Bob"] * 2),
        ("a.json", CHAT, "text", ["see you", "a cup", "a.org"]),
        ("a.json", to_jsonl(MESSAGES[1]), "text", ["a cup"]),
        ("a.jsonl", to_jsonl({"t": "a"}, {"t": ["b", "c"]}), "t.1", ["a", "b"]),
        ("a.jsonl", to_jsonl({"t": "a"}, {"t": ["b", "", "c"]}), "t", ["a", "b\n\nc"]),
        ("a.jsonl", to_jsonl({"t": ["b", "c"]}), "t", ["b\nc"]),
        ("a.json", json.dumps([{"t": ["a", "b"]}, {"t": ["c"]}]), "t", ["a\nb", "c"]),
        ("a.json", json.dumps({"cells": [{"t": ["a\n", "b"]}]}), "t", ["a\nb"]),
        ("a.jsonl", '{"text": "one\\n\u0301two"}\n', "text", ["one\n\u0301two"]),
        (
            "a.json",
            to_jsonl({"t": "a"}, {"replies": [{"t": "r"}]}, {"t": "c"}),
            "t",
            ["a", "", "c"],
        ),
        ("a.json", '{"data":[{"id":1},{"t":"x"}]}', "t", ["", "x"]),
        ("a.json", '{"t":1.10}{"t":true},{"t":null}', "t", ["1.10", "true", ""]),
        ("piped", '["ab","x"]\n["cd","y"]\n', "1", ["ab", "cd"]),
    ],
    ids=range(18),
)
def test_records_are_located_in_each_layout(name, content, column, expected):
    assert read_texts(content, name, column=column) == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (CHAT, ["name", "id", "type", "from", "text"]),
        (to_jsonl(*NESTED), [*NESTED_COLUMNS, "body"]),
        (to_jsonl({"data": PEOPLE}, {"data": PEOPLE}), ["data.1.name", "name"]),
        (json.dumps({"train": PEOPLE, "test": PEOPLE}), ["train.name", "test.name"]),
        *[
            (pd.DataFrame({"a": ["x", "y"], "b": [1, 2]}).to_json(orient=orient), ["a", "b"])
            for orient in ("columns", "index", "records", "split")
        ],
    ],
    ids=range(8),
)
@pytest.mark.parametrize("column", [None, "nothing"])
def test_suggested_columns_are_readable(content, expected, column):
    with pytest.raises(charrnn.SettingError) as caught:
        read_texts(content, "a.json", column=column)
    assert parse_suggested_columns(caught.value) == expected
    assert all(any(read_texts(None, "a.json", column=name)) for name in expected)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"name": "a"}\n{"name": "b"\n{"name": "c"}\n', "line 2"),
        ("a.json", '[{"name": {"first": "a"}}]', "name.first"),
        ("a.json", '{"data": [{"name": "a"}, {"name": [["b"], "c"]}]}', "record 2 .* name.1"),
        ("a.json", '[{"name": "a"},\n{"name": "b"}', "never closed"),
        ("a.json", '[{"name": "a\\u0000"}]', "NUL"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", json.dumps({"a": PEOPLE, "b": PEOPLE}), "a.name or b.name"),
        ("a.parquet", "not parquet", "as Parquet"),
    ],
    ids=range(8),
)
def test_error_names_cause(name, content, cause):
    with pytest.raises(charrnn.CharrnnError, match=cause):
        read_texts(content, name, column="name")


def test_shadowed_field_logs_notice(caplog):
    caplog.set_level("INFO", "charrnn")
    post = {"name": "Cy", "friends": PEOPLE}
    assert read_texts(to_jsonl(post, post), "a.json", column="name") == ["Cy", "Cy"]
    assert "friends.name" in caplog.text
    Path("posts").mkdir()
    Path("posts/1.json").write_text(to_jsonl(post))
    assert read_texts(None, "posts", column="name") == ["Cy"]
    assert read_texts(to_jsonl({"name": "Cy", "more": post}), "a.json", column="name") == ["Cy"]


@pytest.mark.parametrize(
    ("content", "excerpt"),
    [
        ('```json\n[{"name": "a"}]\n```\n', "```json"),
        ('// exported\n[\n{"name": "a"}\n]\n', "// exported"),
        ('{\n"data": [\n' + '{"name": "a"},\n' * 50 + "{'name': 'last'}\n]}\n", "'last'"),
    ],
    ids=["code fence", "comment", "far into a wrapper"],
)
def test_syntax_error_quotes_the_invalid_text(content, excerpt):
    with pytest.raises(charrnn.CharrnnError, match=f"not valid JSON: .*{excerpt}"):
        read_texts(content, "a.json", column="name")


def test_values_on_one_line_may_exceed_the_record_limit_together(monkeypatch):
    monkeypatch.setattr("charrnn.io.json.MAX_RECORD_LENGTH", 100)
    assert read_texts('{"t": "a"}' * 50, "a.json", 30, column="t") == ["a"] * 50
