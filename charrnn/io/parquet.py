"""Columns of a Parquet file, through pyarrow. Lists, structs and maps are read as in JSON."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from charrnn.config import RecordOptions
from charrnn.errors import CharrnnError
from charrnn.io import columns
from charrnn.io.columns import ABSENT, MissingColumnError, Results, Rows, TableOutput, to_text
from charrnn.io.sources import Document

_BATCH_SIZE = 4096


def read(document: Document, names: Sequence[str], options: RecordOptions) -> Iterator[Rows]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        message = f"{document.name} needs the parquet extra. Install it with: pip install pyarrow"
        raise CharrnnError(message) from error

    with tempfile.TemporaryFile() as copy:  # the index is at the end, and the input may be a pipe
        copy.writelines(document.data)
        if not copy.tell():
            return
        try:
            table = pyarrow.parquet.ParquetFile(copy, buffer_size=1 << 20)
            yield from _read_table(table, names, document)
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise CharrnnError(f"cannot read {document.name} as Parquet: {error}") from error


def _read_table(table: Any, names: Sequence[str], document: Document) -> Iterator[Rows]:
    file, header = document.name, table.schema_arrow.names
    paths = [_resolve_path(table, name, file) for name in names or [""]]
    selected = header if document.keep_raw else [*{column for column, _ in paths}]
    for column in selected:
        if header.count(column) > 1:  # even if given by number, since pyarrow selects by name
            raise CharrnnError(f"{file} has two columns named {column}. Rename one.")
    unseen_names, row_count = set(names), 0
    for batch in table.iter_batches(_BATCH_SIZE, columns=selected):
        cell_lists = []
        for name, (column, subpath) in zip(names, paths, strict=True):
            values = _read_values(batch, column, file)
            if subpath:
                values = [None if x is None else columns.get_field(x, subpath) for x in values]
            if any(value not in (ABSENT, None) for value in values):
                unseen_names.discard(name)
            elif name in unseen_names and ABSENT in values:
                raise _build_missing_column_error(table, name, file)
            cells: list[Any] = [cell if isinstance(cell, str) else to_text(cell) for cell in values]
            if None in cells:
                index = cells.index(None)
                location = f"row {row_count + index + 1} of {file}"
                raise CharrnnError(columns.describe_non_text(values[index], name, location))
            cell_lists.append(cells)
        row_count += len(batch)
        yield Rows(cell_lists, {}, partial(_render_jsonl, file, batch))


def _resolve_path(table: Any, name: str, file: str) -> tuple[str, str]:
    """Returns the top-level column and the path within it."""
    header = table.schema_arrow.names
    for key, subpath in columns.split_path(name) if name else ():
        if (index := columns.resolve_column(header, key, len(header), file)) is not None:
            return header[index], subpath
    raise _build_missing_column_error(table, name or None, file)


def _read_values(batch: Any, column: str, file: str) -> list[Any]:
    try:
        values: list[Any] = batch[column].to_pylist()
        return values if {*map(type, values)} == {str} else [*map(_to_json_types, values)]
    except (ValueError, OverflowError, KeyError) as error:
        cause = (
            "is not valid UTF-8" if isinstance(error, UnicodeError) else "cannot be read as text"
        )
        message = f"the column {column} of {file}, of type {batch[column].type}, {cause}: {error}"
        raise CharrnnError(f"{message}. Save it as strings.") from error


def _to_json_types(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # a map
        value = dict(value)
    if isinstance(value, dict):
        return {str(_to_json_types(key)): _to_json_types(child) for key, child in value.items()}
    if isinstance(value, list):
        return [*map(_to_json_types, value)]
    return value.decode() if isinstance(value, bytes) else value


def _build_missing_column_error(table: Any, name: str | None, file: str) -> MissingColumnError:
    header, usable_names = table.schema_arrow.names, []
    batch = next(table.iter_batches(columns.SAMPLE_RECORD_COUNT), None)
    for column in (column for column in header if batch and header.count(column) == 1):
        with suppress(CharrnnError):
            records = [{column: value} for value in _read_values(batch, column, file)]
            usable_names += columns.list_text_columns(records)
    return MissingColumnError(file, name, usable_names if batch else header)


def _render_jsonl(file: str, batch: Any, output: TableOutput, results: Results) -> str:
    header, cell_lists = batch.schema.names, []
    output.start_table(file, "jsonl", header)
    keys = [*header, *output.get_unique_names(header)]
    for column in batch.columns:
        try:
            cell_lists.append(column.to_pylist())
        except (ValueError, OverflowError):  # a time that Python's types cannot represent
            cell_lists.append(column.cast("string").to_pylist())
    records = [
        dict(zip(keys, (*row, *values), strict=True))
        for *row, values in zip(*cell_lists, results, strict=True)
        if values is not None
    ]
    encoder = msgspec.json.Encoder(enc_hook=_format_time, decimal_format="number")
    return encoder.encode_lines(records).decode()


def _format_time(value: Any) -> str:
    """Formats the pandas types that pyarrow returns for times with nanoseconds."""
    return str(value.isoformat() if hasattr(value, "isoformat") else value)
