"""Archives, directories, stdin and the built-in corpus."""

import bz2
import gzip
import lzma
import os
import random
import shutil
import tarfile
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from harness import read_stored_split, run_cli
from reading import VARIANTS
from samples import NAMES, PROSE

import charrnn
from charrnn.io import sources

TINY_SETTINGS = {"steps": 3, "hidden": 8}


def read_text(*paths, encoding="utf-8"):
    return "".join(sources.Reader(encoding).read(paths))


@pytest.mark.parametrize(
    "data",
    [
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        random.Random(0).randbytes(999),
        b"%PDF\xe2" + b"a" * 9000 + b"\0",
    ],
)
def test_binary_file_is_refused_if_named_and_skipped_in_directory(data, caplog):
    for name, content in {"b": b"two", "a": b"one", "c/d": b"three\n", "x.png": data}.items():
        Path("texts", name).parent.mkdir(parents=True, exist_ok=True)
        Path("texts", name).write_bytes(content)
    Path("texts/.hidden").write_text("secret")
    with pytest.raises(charrnn.CharrnnError, match=r"x\.png is not text"):
        charrnn.train("texts/x.png")
    assert read_text("texts") == "one\ntwo\nthree\n"
    assert "x.png" in caplog.text and "hidden" not in caplog.text


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a.tar", "a tar archive"),
        ("a.tar.gz", "a tar archive"),
        ("a.tgz", "gzip data"),
        ("gzip.csv", "gzip data"),
        ("zip.csv", "a zip file, workbook"),
        ("a.parquet.gzip", "a Parquet table"),
    ],
)
def test_binary_format_is_named_before_any_row_is_scored(name, cause):
    Path("a.csv").write_text("id,name\n1,Ann\n2,Bob\n")
    for path, mode in {"a.tar": "w", "a.tar.gz": "w:gz", "a.tgz": "w:gz"}.items():
        with tarfile.open(path, mode) as archive:
            archive.add("a.csv")
    Path("gzip.csv").write_bytes(gzip.compress(Path("a.csv").read_bytes()))
    with zipfile.ZipFile("zip.csv", "w") as archive:
        archive.write("a.csv")
    pd.read_csv("a.csv").to_parquet("a.parquet.gzip", compression="gzip")
    with pytest.raises(charrnn.CharrnnError, match=f"{name} is not text, but {cause}"):
        next(charrnn.score("demo", file=name, column="name"))


def test_zip_is_read_like_directory():
    with zipfile.ZipFile("texts.zip", "w") as archive:
        for name, content in {"b": "two", "a": "one", "__MACOSX/a": "x", "d/.e": "x"}.items():
            archive.writestr(name, content)
    assert read_text("texts.zip") == "one\ntwo"


@pytest.mark.parametrize("name", ["book.gz", "book.BZ2", "book.xz", "book.zip"])
def test_truncated_archive_error_names_file(name):
    Path(name).write_bytes(VARIANTS.get(name, b"PK\3\4")[:300])
    with pytest.raises(charrnn.CharrnnError, match=f"cannot read {name}"):
        read_text(name)


def test_archives_and_lines_over_limit_are_refused(monkeypatch):
    monkeypatch.setattr(sources, "MIN_SIZE_LIMIT", 1000)
    Path("bomb.gz").write_bytes(gzip.compress(b"a" * 3_000_000))
    with zipfile.ZipFile("bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a", "a" * 3_000_000)
    for name in ("bomb.gz", "bomb.zip"):
        with pytest.raises(charrnn.CharrnnError, match="100 times"):
            read_text(name)
    Path("long.txt").write_text("short\n" + "a" * 1_000_001)
    with pytest.raises(charrnn.CharrnnError, match=r"line 2 .*1,000,000"):
        charrnn.train("long.txt", lines=True)


def test_directory_excludes_charrnn_outputs_and_stderr(book, caplog):
    caplog.set_level("INFO", "charrnn")
    first = charrnn.load(charrnn.train(".", **TINY_SETTINGS).model)
    run_cli("report", "-o", "report.html")
    shutil.copy(first.path, "copy.safetensors")
    Path("log.txt").write_text("an earlier line of the log\n")
    stderr = os.dup(2)
    try:
        with Path("log.txt").open("a") as log:
            os.dup2(log.fileno(), 2)
        second = charrnn.load(charrnn.train(".", **TINY_SETTINGS).model)
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
    assert second.corpus == first.corpus and "left out" not in caplog.text


def test_run_from_stdin_resumes(book):
    run_cli("train", "-", "--steps", 3, "--hidden", 8, stdin=PROSE)
    result = charrnn.train(resume=True, steps=5)
    assert charrnn.evaluate("checkpoints/stdin").loss == pytest.approx(result.valid_loss, abs=1e-4)


def test_modified_file_is_read_again(book):
    charrnn.train(book, **TINY_SETTINGS)
    book.write_text(PROSE.replace("cat", "rat"), encoding="utf-8")
    assert "cat" not in read_stored_split(charrnn.train(book, **TINY_SETTINGS), "train")


def test_built_in_corpus_is_prose_without_duplicates():
    paragraphs = read_text("python-docs").splitlines()
    assert len(paragraphs) == len(set(paragraphs)) > 400
    assert all(x[0].isupper() and x[-1] == "." and not set(x) & set("|*=+>") for x in paragraphs)


def test_archive_over_limit_is_refused_before_scoring(monkeypatch):
    monkeypatch.setattr(sources, "MIN_SIZE_LIMIT", 3_000_000)
    monkeypatch.setattr("charrnn.evaluation.evaluate.evaluate", None)
    Path("bomb.gz").write_bytes(gzip.compress(b"a" * 4_000_000))
    with pytest.raises(charrnn.CharrnnError, match="100 times"):
        charrnn.evaluate("demo", "bomb.gz")


def test_validation_parquet_file_is_excluded_from_directory():
    Path("data").mkdir()
    for name, items in (("train", NAMES.split()), ("valid", ["bbb"] * 9)):
        pd.DataFrame({"n": items}).to_parquet(f"data/{name}.parquet")
    assert "bbb" not in read_stored_split(
        charrnn.train("data", column="n", valid="data/valid.parquet", **TINY_SETTINGS), "train"
    )


@pytest.mark.parametrize("module", [gzip, bz2, lzma], ids=["gz", "bz2", "xz"])
def test_compressed_input_is_decompressed_once(module, monkeypatch):
    path = Path("a." + {gzip: "gz", bz2: "bz2", lzma: "xz"}[module])
    path.write_bytes(module.compress(b"one\ntwo\n"))
    opened, open_file = [], module.open
    monkeypatch.setattr(module, "open", lambda file: opened.append(file) or open_file(file))
    assert [result.text for result in charrnn.score("demo", file=path)] == ["one", "two"]
    assert opened == [path]
