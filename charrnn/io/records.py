"""Reads documents as items and labels. A file's suffix selects its format."""

import importlib
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

from charrnn.config import RecordOptions
from charrnn.errors import SettingError, format_option_name
from charrnn.io import decoding, pairs, sources
from charrnn.io.columns import MissingColumnError, Rows, find_column
from charrnn.io.decoding import MAX_LINE_LENGTH
from charrnn.io.sources import Document

FORMAT_BY_SUFFIX = {
    ".csv": "csv",
    ".tsv": "csv",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".parquet": "parquet",
}
READER_MODULES = {"csv": "csv", "lexicon": "csv", "json": "json", "parquet": "parquet"}
"""For each format, the sibling module whose `read(document, names, options)` yields `Rows`."""
BATCH_SIZE = 8192
_JSON_OBJECT = re.compile(r'\s*\[?\s*\{\s*"')

log = logging.getLogger(__name__)


class Records(NamedTuple):
    """A batch of items, or one chunk of running text."""

    texts: list[str]
    labels: list[str] | None = None


def get_format(path: PurePath) -> str | None:
    if path.suffix.lower() in sources.DECOMPRESSORS:
        path = path.with_suffix("")
    return FORMAT_BY_SUFFIX.get(path.suffix.lower())


def read_running_text(documents: Iterable[Document], options: RecordOptions) -> Iterator[Records]:
    for document, chunk in sources.concatenate(_assign_labels(documents, options.label_by)):
        yield Records([chunk], None if document.label is None else [document.label])


def read_items(
    documents: Iterable[Document], options: RecordOptions, detect_tables: bool = False
) -> Iterator[Records]:
    """Yields every item, normalised but untrimmed, and raises at the first bad row."""
    for rows in read_rows(documents, options, detect_tables, normalize_lines=True):
        if rows.get_valid_columns()[0]:
            yield Records(*rows.columns)


def read_rows(
    documents: Iterable[Document],
    options: RecordOptions,
    detect_tables: bool = False,
    normalize_lines: bool = False,
) -> Iterator[Rows]:
    """Yields batches whose columns are the texts and any labels. By default a row is a line.

    With `detect_tables`, a named file is read by its suffix even if `options` has no column.
    """
    for document in _assign_labels(documents, options.label_by):
        table_format = options.format or get_format(document.path)
        if options.columns and not (table_format or document.is_named):
            log.info("left out %s, which is not a table", document.name)
            continue
        may_be_table = options.format or (detect_tables and document.is_named)
        if options.separator or options.files:
            batches = _split_items(document, options)
        elif options.columns or (may_be_table and table_format in READER_MODULES):
            batches = _read_table(document, options.columns, options)
            batches = (_clean_cells(rows, document.name, options) for rows in batches)
        elif normalize_lines:
            chunks = decoding.normalize_chunks(document.text)
            batches = document.read_parts(chunks, partial(str.split, sep="\n"), MAX_LINE_LENGTH)
        else:
            batches = document.read_lines()
        for rows in batches:
            if document.label is not None:
                rows.columns.append([document.label] * len(rows.columns[0]))
            yield rows


def _read_table(document: Document, names: list[str], options: RecordOptions) -> Iterator[Rows]:
    if not (table_format := options.format or get_format(document.path)):
        table_format = "json" if document.peek(str.strip).lstrip()[:1] in ("[", "{") else "csv"
    module = importlib.import_module(f"{__package__}.{READER_MODULES[table_format]}")
    yield from module.read(document, names, options)


def _clean_cells(rows: Rows, file: str, options: RecordOptions) -> Rows:
    """Normalises the cells of a table, and joins the columns of a pair into one text."""
    columns = [_clean_column(cells, file, rows.errors) for cells in rows.columns]
    if options.source_column:
        source_count = len(options.source_columns)
        texts = columns[0]
        if source_count > 1:
            texts = [*map(pairs.join_sources, zip(*columns[:source_count], strict=True))]
        if options.target_column:
            texts = [*map(pairs.join, texts, columns[-1])]
        for index in rows.errors:
            texts[index] = columns[0][index]
        columns = [texts]
    return rows._replace(columns=columns)


def _clean_column(cells: list[str], file: str, errors: dict[int, str]) -> list[str]:
    """Normalisation must follow parsing, since NFC maps the Greek question mark to a semicolon."""
    joined = "".join(cells)
    is_too_long = len(joined) > MAX_LINE_LENGTH and max(map(len, cells)) > MAX_LINE_LENGTH
    if not (is_too_long or decoding.find_error(joined)) and decoding.normalize(joined) == joined:
        return cells
    for index, cell in enumerate(cells):
        if index in errors:
            continue
        if "\0" in cell or len(cell) > MAX_LINE_LENGTH:
            location = f"the item in {file} that starts {cell[:100].lstrip()[:20]!r}"
            errors[index] = f"{location} {decoding.find_error(cell, MAX_LINE_LENGTH)}"
        else:
            cells[index] = decoding.normalize(decoding.validate_text(cell, file))
    return cells


def _split_items(document: Document, options: RecordOptions) -> Iterator[Rows]:
    separator = decoding.normalize(options.separator or "")
    separator = separator.replace("\\n", "\n").replace("\\t", "\t")
    # A line of spaces counts as a blank line.
    pattern = re.compile(r"\n[^\S\n]*\n" if separator == "\n\n" else re.escape(separator))
    split = pattern.split if separator else lambda buffer: [buffer]
    chunks = decoding.normalize_chunks(document.text)
    for [parts], errors, _ in document.read_parts(chunks, split, MAX_LINE_LENGTH, unit="item"):
        indices = [index for index, part in enumerate(parts) if part.strip()]
        errors = {row: errors[index] for row, index in enumerate(indices) if index in errors}
        yield Rows([[decoding.trim(parts[index]) for index in indices]], errors)


def _assign_labels(documents: Iterable[Document], label_by: str | None) -> Iterator[Document]:
    for document in documents:
        if label_by == "folder" and document.is_top_level:
            log.info("left out %s, which is in no label's directory", document.name)
            continue
        if label_by:
            label = document.path.stem if label_by == "file" else document.path.parent.name
            if not label:
                option = format_option_name("label_by")
                raise SettingError(f"{option} is folder, but {document.name} is in no directory.")
            document.label = decoding.normalize(decoding.validate_text(label, document.name))
        yield document


def convert_values(
    name: str, values: Any, convert: Callable[[Any, str], str], batch_size: int = BATCH_SIZE
) -> Iterator[list[str]]:
    """Yields batches of the Python argument `name`, with `convert` applied to each value."""
    if getattr(values, "ndim", 1) != 1:
        raise SettingError(f"bad {name}: expected one column or list, got {type(values).__name__}")
    for batch in itertools.batched(values, batch_size):
        yield [convert(value, name) for value in batch]


def read_python_items(
    name: str, values: Any, labels: Any, convert: Callable[[Any, str], str]
) -> Iterator[Records]:
    """Yields the values of the Python argument `name` as normalised items for training."""
    streams = [convert_values(name, values, convert)]
    if labels is not None:
        streams.append(convert_values("labels", labels, decoding.from_python))
    for columns in itertools.zip_longest(*streams, fillvalue=list[str]()):
        if len(columns[0]) != len(columns[-1]):
            raise SettingError("items and labels differ in length. Give one label for each item.")
        rows = _clean_cells(Rows([*columns], {}), name, RecordOptions())
        yield Records(*rows.get_valid_columns())


def trim_items(
    batches: Iterable[Records], noun: str | None, has_pairs: bool = False
) -> Iterator[Records]:
    """Trims each item and skips those with an empty value, which a notice counts as `noun`."""
    skipped_count = 0
    for texts, labels in batches:
        items = list(map(decoding.trim if "\n" in "".join(texts) else str.strip, texts))
        if has_pairs:
            items = list(pairs.validate_pairs(filter(pairs.is_complete, items)))
        elif labels is None:
            items = list(filter(None, items))
        else:
            labels = list(map(str.strip, labels))
            is_complete = list(map(all, zip(items, labels, strict=True)))
            items = list(itertools.compress(items, is_complete))
            labels = list(itertools.compress(labels, is_complete))
        skipped_count += len(texts) - len(items)
        if items:
            yield Records(items, labels)
    if skipped_count and noun:
        plural = noun if skipped_count == 1 else noun + "s"
        log.info("skipped %s %s with an empty value", f"{skipped_count:,}", plural)


def is_table(document: Document, column: str) -> bool:
    """Detects a table's suffix, a JSON object or a header with `column`, by at most one line."""
    if get_format(document.path) or not document.is_named:
        return document.is_named
    prefix = document.peek_line()
    cells = re.split(r"[\t;,]", prefix.partition("\n")[0].replace('"', ""))
    is_header = len(cells) > 1 and not column.isdecimal() and find_column(cells, column) is not None
    return is_header or bool(_JSON_OBJECT.match(prefix))


def has_columns(document: Document, names: list[str], options: RecordOptions) -> bool:
    """Reads the first batch of `document` without consuming it."""
    try:
        next(_read_table(document.fork(), names, options), None)
    except MissingColumnError:
        return False
    return True
