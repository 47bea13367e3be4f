"""Items and labels from every format, bad rows, and streaming."""

import csv
import dataclasses
import gzip
import json
import os
import random
import signal
import sys
import tracemalloc
import types
from pathlib import Path, PurePath

import pandas as pd
import pytest
from harness import (
    ROOT,
    get_error_message,
    has_same_weights,
    read_stored_split,
    run_cli,
    run_json,
    start_cli,
)
from reading import BadRow, format_csv, mark_bad_rows, read_items, read_texts
from samples import NAMES, PROSE

import charrnn
from charrnn.config import RecordOptions
from charrnn.data.mask import Mask
from charrnn.io import records, sources
from charrnn.io.decoding import MAX_LINE_LENGTH

TINY_SETTINGS = {"steps": 3, "hidden": 8}
VERSES = ROOT / "tests/fixtures/verses"
LONG = b"x" * (MAX_LINE_LENGTH + 1)
COLUMN_T = {"column": "t"}


def mask_bad_rows(rows):
    return [None if isinstance(row, BadRow) else row for row in rows]


def test_every_format_trains_same_weights():
    verses = [x["verse"] for x in json.loads((VERSES / "verses.json").read_text())]
    pd.DataFrame({"body": [{"verse": verse} for verse in verses]}).to_parquet("verses.parquet")
    Path("strings.json.gz").write_bytes(gzip.compress(json.dumps(verses).encode()))
    Path("poems").mkdir()
    for number, verse in enumerate(verses):
        Path("poems", f"{number:02}.txt").write_text(verse + "\n")
    first = charrnn.train(items=pd.Series([*verses, None]), **TINY_SETTINGS).model
    for name, options in [
        (VERSES / "verses.txt", {"separator": r"\n\n"}),
        (VERSES / "verses.csv", {"column": "verse"}),
        (VERSES / "verses-excel.csv", {"column": "verse"}),
        (VERSES / "verses.json", {"column": "verse"}),
        (VERSES / "verses.jsonl", {"column": "body.verse"}),
        ("verses.parquet", {"column": "Body.verse"}),
        ("strings.json.gz", {}),
        *[("poems", {"files": True})] * (len(set(verses)) == len(verses)),
    ]:
        result = charrnn.train(name, **options, **TINY_SETTINGS)
        assert has_same_weights(first, result.model), name
        assert charrnn.train(name, out=result.model.parent, resume=True, **options) == result
    both = (read_stored_split(first, "train") + read_stored_split(first, "valid")).split("\0")[:-1]
    assert sorted(both) == sorted(verses)


@pytest.mark.parametrize("name", ["verses.csv", "verses-excel.csv", "verses.json", "verses.jsonl"])
def test_fuzzed_table_gives_items_or_short_error(name):
    good, rng, outcomes = (VERSES / name).read_bytes()[:900], random.Random(0), set()
    for _ in range(150):
        data = bytearray(good[: good.rfind(b"\n", 0, rng.randrange(900)) + 1] or good)
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(data))
            data[at : at + rng.randrange(3)] = rng.choices(
                b'",;\t\n\r{}[]:\\0\xff', k=rng.randrange(1, 3)
            )
        try:
            read_items(
                bytes(data),
                name,
                lenient=rng.random() < 0.5,
                column=rng.choice(["verse", "body.verse", "2"]),
            )
        except charrnn.CharrnnError as error:
            outcomes.add(len(str(error)) < 500)
    assert outcomes == {True}


def test_named_table_requires_option_and_table_in_directory_is_text():
    Path("data").mkdir()
    Path("data/a.csv").write_text(format_csv(rows=enumerate(NAMES.split())))
    Path("data/README.md").write_text("notes")
    assert "columns are: id, Name" in get_error_message("train", "data/a.csv", status=2)
    for name, options in [
        ("data", {}),
        ("data/a.csv", {"format": "text"}),
        ("data/a.csv", {"lines": True}),
    ]:
        assert "," in read_stored_split(charrnn.train(name, **options, **TINY_SETTINGS), "train")
    assert set(
        read_stored_split(charrnn.train("data", column="name", **TINY_SETTINGS), "train")
    ) == set(NAMES)


def test_score_streams_piped_table_in_order(trained):
    with start_cli("score", "-m", trained(lines=True).path, "--column", "name") as process:
        print("id,name", file=process.stdin)
        for row, echo in (("1,bado", "bado"), ("2,", ""), ('3,"a\nb"', "a\\nb")):
            print(row, file=process.stdin, flush=True)
            assert process.stdout.readline().split("\t")[1] == echo + "\n"
        process.stdin.close()


def test_multiline_items_are_sampled_and_scored(trained):
    verses = (VERSES / "verses.txt").read_text()
    model = trained(verses, separator=r"\n\n", steps=200)
    output = run_cli("sample", "-m", model.path, "-n", 5, "--novel", "--rng-seed", 0).stdout
    poems = output.removesuffix("\n").split("\n---\n")
    assert len(set(poems)) == 5 and any("\n" in poem for poem in poems)
    assert not set(poems) & set(verses.strip().split("\n\n"))
    rows = run_json("score", "-m", model.path, "--separator", r"\n\n", stdin=verses)
    result = charrnn.evaluate(model, text=verses)
    assert sum(row["bits"] for row in rows) == pytest.approx(result.bpc * result.characters, 1e-5)


def test_text_argument_equals_file_and_list_logs_hint(caplog, book):
    caplog.set_level("INFO", "charrnn")
    assert has_same_weights(
        *(
            charrnn.train(**x, **TINY_SETTINGS).model
            for x in ({"text": book.read_text()}, {"corpus": book})
        )
    )
    assert "`lines`" not in caplog.text
    charrnn.train(text=NAMES, **TINY_SETTINGS)
    assert caplog.text.count("`lines`") == 1
    for invalid_arguments in (
        {"items": "text"},
        {"items": pd.DataFrame()},
        {"items": ["a"], "labels": []},
    ):
        with pytest.raises(charrnn.SettingError, match="items"):
            charrnn.train(**invalid_arguments)


def test_train_shows_progress_bar_in_notebook(monkeypatch, capsys):
    charrnn.train(text=NAMES, **TINY_SETTINGS)
    assert capsys.readouterr() == ("", "")
    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    charrnn.train(text=NAMES, **TINY_SETTINGS)
    assert "100%" in capsys.readouterr().out


def test_multiline_item_keeps_first_line_indentation():
    drawings = ["    /\\\n   /  \\\n  /____\\", "      _\n   __( )>\n   \\___)"]
    content = "\n\n \n".join([*drawings, "  one line  "]) + "\n"
    assert read_items(content, "art.txt", separator=r"\n\n") == [*drawings, "one line"]
    assert read_items(format_csv(rows=enumerate(drawings)), column="name") == drawings
    Path("art.txt").write_text("\n\n".join(drawings * 6))
    model = charrnn.train("art.txt", separator=r"\n\n", valid_fraction=0, **TINY_SETTINGS).model
    assert set(read_stored_split(model, "train").split("\0")[:-1]) == set(drawings)
    scores = list(charrnn.score(model, file="art.txt", separator=r"\n\n", tokens=True))
    assert [token.text for token in scores[0].tokens] == [*drawings[0], ""]


def test_source_column_is_repeatable():
    tags = {"ed": "V;PST", "ing": "V;PTCP", "s": "V;3;SG"}
    rows = [(verb, verb + x, tags[x]) for verb in ("walk", "talk", "jump", "look") for x in tags]
    sources = [f"{verb} {tag}" for verb, _, tag in rows]
    pairs = [f"{verb} {tag}\t{form}" for verb, form, tag in rows]
    Path("inflect.tsv").write_text("".join("\t".join(row) + "\n" for row in rows))
    Path("inflect.toml").write_text("source_column = [1, 3]\ntarget_column = 2\n")
    settings = TINY_SETTINGS | {"valid_fraction": 0}
    columns = ["--source-column", 1, "--source-column", 3, "--target-column", 2]
    run_cli(
        "train", "inflect.tsv", *columns, "--steps=3", "--hidden=8", "--valid-fraction=0", "-o", "m"
    )
    assert sorted(read_stored_split("m", "train").splitlines()) == sorted(pairs)
    for options in ({"config": "inflect.toml"}, {"source_column": [1, "3"], "target_column": 2}):
        assert has_same_weights("m", charrnn.train("inflect.tsv", **options, **settings).model)
    charrnn.train(
        "inflect.tsv", out="m", resume=True, source_column=(1, 3), target_column=2, steps=4
    )

    for arguments in ([], columns[:4]):
        results = run_json("translate", "-m", "m", "inflect.tsv", *arguments)
        assert [result["text"] for result in results] == sources
    assert [result.text for result in charrnn.score("m", file="inflect.tsv")] == pairs
    assert charrnn.evaluate("m", "inflect.tsv") == charrnn.evaluate(
        "m", text="\n".join(pairs), lines=True
    )
    appended = "".join(charrnn.translate("m", file="inflect.tsv", append=True)).splitlines()
    assert [row[:4] for row in csv.reader(appended, delimiter="\t")] == [
        [*row, result.translation]
        for row, result in zip(rows, charrnn.translate("m", sources), strict=True)
    ]
    with pytest.raises(charrnn.SettingError, match="different columns"):
        charrnn.train("inflect.tsv", source_column=[1, 2], target_column=2)


def test_lexicon_model_reads_dictionaries_and_word_lists():
    words = sorted(set(NAMES.split()))[:20]
    Path("a.dict").write_text(";;; comment\n" + "".join(f"{x} {' '.join(x)}\n" for x in words))
    columns = {"source_column": [1], "target_column": 2}
    model = charrnn.load(
        charrnn.train("a.dict", format="lexicon", **columns, **TINY_SETTINGS).model
    )
    assert model.settings["source_column"] == "1"
    assert charrnn.evaluate(model, "a.dict").characters == sum(2 * len(word) for word in words)
    Path("words.txt").write_text("new york\n")
    assert [x.text for x in charrnn.translate(model, file="words.txt")] == ["new york"]
    appended = "".join(charrnn.translate(model, file="a.dict", format="lexicon", append=True))
    assert [x.split("\t")[0] for x in appended.splitlines()] == Path(
        "a.dict"
    ).read_text().splitlines()


def test_mask_is_matched_once_for_each_row(trained, monkeypatch):
    model = dataclasses.replace(trained(lines=True), mask=Mask((r"\d+",)))
    matched, match_line = [], Mask._match_line
    monkeypatch.setattr(Mask, "_match_line", lambda *x: matched.append(x[1]) or match_line(*x))
    charrnn.score(model, [" ba12 ", "kie\u03013"], oddness=False)
    assert matched == ["ba12", "kié3"]


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("a.txt", b"a\ncaf\xe9\nb\n", {}, "line 2 of a.txt holds the byte 0xe9"),
        ("a.txt", b"a\nx\0y\nb", {}, "line 2 of a.txt holds a NUL"),
        ("a.txt", b"a\n" + LONG * 3 + b"\nb\n", {}, "line 2 of a.txt is longer"),
        ("a.txt", b"a--x\ny\xff--b", {"separator": "--"}, "item 2 of a.txt holds"),
        ("a.txt", b"a--" + LONG * 2 + b"--b", {"separator": "--"}, "item 2 of a.txt is longer"),
        ("a.csv", b"n,t\n1,a\n2,caf\xe9\n3,b\n", COLUMN_T, "line 3 of a.csv holds"),
        ("a.csv", b'n,t\n1,a\n2,"x\n\0"\n3,b\n', COLUMN_T, "line 4 of a.csv holds"),
        ("a.csv", b"n,t\n1,a\n2,x,y\n3,b\n", COLUMN_T, "line 3 of a.csv is broken"),
        ("a.csv", b'n,t\n1,a\n2,"cut\n3,"b"\n', COLUMN_T, "line 3 of a.csv is broken"),
        ("a.csv", b'n,t\n1,a\n2,"cut\n3,b\n', COLUMN_T, "never closed"),
        ("a.csv", b"n,t\n1,a\n2," + LONG + b"\n3,b\n", COLUMN_T, "longer than the limit"),
        ("piped", b'{"t":"a"}\n{"t":"cut\n{"t":"b"}\n', COLUMN_T, "line 2 of piped is not valid"),
        (
            "piped",
            b'{"t":"a"}\n2024-01-01 [x] up\n{"t":"b"}',
            COLUMN_T,
            "line 2 of piped is not valid",
        ),
        ("piped", b'{"t":"a"}\n{"t":"\xe9"}\n{"t":"b"}\n', COLUMN_T, "line 2 of piped holds"),
        ("piped", b'{"t":"a"}\n{"t":"\\u0000"}\n{"t":"b"}\n', COLUMN_T, "line 2 of piped holds"),
        (
            "piped",
            b'{"t":"a"}\n{"t":{"x":1}}\n{"t":"b"}\n',
            COLUMN_T,
            "line 2 of piped is not text",
        ),
        ("a.json", b'[{"t":"a"},\n{"t":"\xe9"},\n{"t":"b"}]', COLUMN_T, "line 2 of a.json holds"),
    ],
    ids=range(17),
)
def test_bad_row_keeps_index_if_lenient_and_raises_otherwise(
    name, content, options, cause, is_chunked
):
    chunk = len(content) // 9 + 1 if is_chunked else None
    rows = read_texts(content, name, chunk, lenient=True, **options)
    assert mask_bad_rows(rows) == ["a", None, "b"] and cause in rows[1].error
    assert b"\0" not in rows[1].text.encode() and len(rows[1].text) < 200
    with pytest.raises(charrnn.CharrnnError):
        read_texts(content, name, chunk, **options)


@pytest.mark.parametrize(
    ("content", "options"),
    [(b"caf\xe9\nb\n", {}), (b'{"t":"cut\n{"t":"b"}\n', COLUMN_T), (b"n,t\n1\n2,b\n", COLUMN_T)],
)
def test_lenient_reader_continues_after_bad_first_row(content, options):
    assert mask_bad_rows(read_texts(content, "piped", 4, lenient=True, **options)) == [None, "b"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Müller\nMeier\nSchulz\n".encode("cp1252") * 20, "cp1252"),
        (PROSE.encode("utf-16-le"), "utf-16-le"),
        (random.Random(0).randbytes(999), "not text"),
    ],
    ids=["cp1252", "utf-16", "binary"],
)
def test_wrong_encoding_is_fatal_even_if_lenient(content, cause):
    with pytest.raises(charrnn.CharrnnError, match=cause):
        read_texts(content, "a.txt", lenient=True)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
@pytest.mark.parametrize(
    ("options", "exchanges"),
    [
        ({}, [(b"a\n", ["a"]), (b"\xe9\n", [None]), (b"\n", [""]), (b"b\n", ["b"])]),
        (COLUMN_T, [(b"t\na\n", ["a"]), (b"b, c\n", ["b, c"])]),
        (COLUMN_T, [(b"n\tt\n1\ta\n", ["a"]), (b'2\t"Hi" he said\n', ['"Hi" he said'])]),
        (
            COLUMN_T,
            [(b'n,t\n1,"a\nb"\n', ["a\nb"]), (b'2,"' + b"\n3,c" * 100 + b"\n", [None, *"c" * 100])],
        ),
        ({"column": "2"}, [(b"1,a\n", ["a"]), (b"2\n", [None])]),
        (COLUMN_T, [(b'{"t":"a"}\n', ["a"]), (b'{"t":\n', [None]), (b'{"t":"b"}\n', ["b"])]),
        (COLUMN_T, [(b'{"d":[{"t":"a"}]}\n', ["a"]), (b'{"d":[{"t":"b"}]}\n', ["b"])]),
        (COLUMN_T, [(b'[{"t":"a"},\n', ["a"]), (b'{"t":"b"}]\n', ["b"])]),
    ],
    ids=range(8),
)
def test_read_rows_streams_from_pipe(options, exchanges):
    os.mkfifo("pipe")
    with Path("pipe").open("r+b", buffering=0) as writer:
        documents = sources.Reader(lenient=True).iter_documents(["pipe"])
        batches = records.read_rows(documents, RecordOptions(**options))
        non_empty = filter(None, map(mark_bad_rows, batches))
        previous_handler = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the reader waits"))
        signal.alarm(20)
        try:
            for sent, expected in exchanges:
                writer.write(sent)
                assert mask_bad_rows(next(non_empty)) == expected
        finally:
            signal.alarm(0)
            signal.signal(signal.SIGALRM, previous_handler)
            batches.close()


@pytest.mark.parametrize(
    ("first", "chunk", "options"),
    [
        ("", "a line\n" * 90 + "\0\n", {}),
        ("", "x" * 100_000, {}),
        ("n,t\n", '1,"a"\n' * 90 + "broken\n", COLUMN_T),
        ("", '{"t":"a"}\n' * 90 + "{\n", COLUMN_T),
    ],
    ids=["lines", "endless line", "csv", "json"],
)
def test_read_rows_uses_constant_memory(first, chunk, options):
    peaks = []
    for count in (40, 160):
        raw = iter([first + chunk, *[chunk] * count])
        document = sources.Document("log", PurePath("log"), raw, iter([]), lenient=True)
        tracemalloc.start()
        for _ in records.read_rows([document], RecordOptions(**options)):
            pass
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] * 1.1 + 30_000


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "other\nx\n", True),
        ("piped", 'id;"Name"\n1;Ann\n', True),
        ("piped", '[\n {"name": "Ann"}]', True),
        ("piped", "name\nAnn\n", False),
        ("piped", "Smith, John\n", False),
        ("piped", "[INFO] up\n", False),
    ],
)
def test_is_table_does_not_consume_document(name, content, expected):
    Path(name).write_text(content)
    for document in sources.Reader().iter_documents([name]):
        assert records.is_table(document, "name") == expected
        assert "".join(document.text) == content


@pytest.mark.parametrize("suffix", ["csv", "json", "parquet"])
def test_has_columns_does_not_consume_document(suffix):
    getattr(pd.DataFrame({"t": ["a", "b"], "kind": [1, 2]}), f"to_{suffix}")(f"a.{suffix}")
    options = RecordOptions(column="t")
    for document in sources.Reader().iter_documents([f"a.{suffix}"]):
        assert records.has_columns(document, ["t", "kind"], options)
        assert not records.has_columns(document, ["t", "no"], options)
        assert [batch.texts for batch in records.read_items([document], options)] == [["a", "b"]]


def test_items_after_overlong_whitespace_are_kept():
    content = b"a--" + b" " * (3 * MAX_LINE_LENGTH) + b"--b--c"
    assert read_texts(content, "a.txt", separator="--") == ["a", "b", "c"]
