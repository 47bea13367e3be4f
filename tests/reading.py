"""Writes a file and reads it back through the readers."""

import bz2
import csv
import gzip
import io
import lzma
import unicodedata
from pathlib import Path
from typing import NamedTuple

import pytest
from samples import PROSE

from charrnn.config import RecordOptions
from charrnn.io import decoding, records, sources

ITEMS = ['say "hi", he said', "two\nlines", "a;b", "café", "007"]
VARIANTS = {
    "mark.txt": PROSE.encode("utf-8-sig"),
    "utf16.txt": PROSE.encode("utf-16"),
    "utf16be.txt": ("\ufeff" + PROSE).encode("utf-16-be"),
    "crlf.txt": PROSE.replace("\n", "\r\n").encode(),
    "cr.txt": PROSE.replace("\n", "\r").encode(),
    "decomposed.txt": unicodedata.normalize("NFD", PROSE).encode(),
    "book.gz": gzip.compress(PROSE.encode()),
    "book.BZ2": bz2.compress(PROSE.encode()),
    "book.xz": lzma.compress(PROSE.encode()),
}
NESTED = [
    {"tags": ["a"], "by": {"first": "Ann"}, "parts": [{"body": "x"}], "a.b": {"c": "1"}},
    {"tags": [], "by": None, "parts": [], "a.b": {"c": "2"}},
    {"tags": ["b", "c"], "by": {"first": "Cy"}, "parts": [{"body": "z"}], "a.b": {"c": "3"}},
]
NESTED_COLUMNS = {
    "tags": ["a", "", "b\nc"],
    "by.first": ["Ann", "", "Cy"],
    "parts.1.body": ["x", "", "z"],
    "a.b.c": ["1", "2", "3"],
}


class BadRow(NamedTuple):
    text: str
    error: str


def mark_bad_rows(rows):
    return [
        BadRow(decoding.sanitize(cell), rows.errors[index]) if index in rows.errors else cell
        for index, cell in enumerate(rows.columns[0])
    ]


def read_batches(content, name, chunk=None, lenient=False, encoding="utf-8", **options):
    """A small `chunk` size simulates a slow pipe. With no `content`, the file exists."""
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "_CHUNK_SIZE", chunk or sources._CHUNK_SIZE)
        documents = sources.Reader(encoding, lenient=lenient).iter_documents([name])
        if lenient:
            batches = records.read_rows(documents, RecordOptions(**options))
            return [records.Records(mark_bad_rows(rows)) for rows in batches]
        return list(records.read_items(documents, RecordOptions(**options), detect_tables=True))


def read_texts(content, name="data.csv", chunk=None, **options):
    return [row for batch in read_batches(content, name, chunk, **options) for row in batch.texts]


def read_items(content, name="data.csv", chunk=None, **options):
    rows = read_texts(content, name, chunk, **options)
    batches = records.trim_items([records.Records([x for x in rows if isinstance(x, str)])], "row")
    return [item for batch in batches for item in batch.texts]


def format_csv(header=("id", "Name"), rows=None, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows([header, *(rows or enumerate(ITEMS))])
    return file.getvalue()


def parse_suggested_columns(error):
    return str(error).partition("Its columns are: ")[2].split(", ")
