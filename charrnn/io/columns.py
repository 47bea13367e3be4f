"""What the table formats share: batches of rows, column lookup, and the `--append` output."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from charrnn.errors import CharrnnError, SettingError, format_option_name
from charrnn.io import decoding

MAX_RECORD_LENGTH = 16_000_000
SAMPLE_RECORD_COUNT, MAX_KEYS = 200, 60
ABSENT: Any = object()
_MAX_LISTED_NAMES, _MAX_NAME_LENGTH = 30, 100

Values = Sequence[str | float | None]  # one row's value for each new column
Results = Sequence[Values | None]  # one entry for each row of a batch; None omits the row


@dataclass
class TableOutput:
    """The state of the table that `--append` writes, across batches and input files."""

    new_columns: Sequence[str]
    names: Sequence[str] = ()  # `new_columns`, renamed where they collide with existing columns
    schema: object = None
    line_end: str = "\n"
    has_previous_element: bool = False
    escaped_cell_count: int = 0

    def start_table(self, file: str, schema: object, existing_names: Iterable[str]) -> bool:
        """Returns whether `file` is the first table. Later tables must have its `schema`."""
        if self.schema is None:
            self.schema, self.names = schema, self.get_unique_names(existing_names)
            return True
        if self.schema != schema:
            raise CharrnnError(
                f"{file} differs in format or header from the previous file, but"
                f" {format_option_name('append')} writes one table. Give one file at a time."
            )
        return False

    def get_unique_names(self, existing_names: Iterable[str]) -> list[str]:
        names, reserved = [], {name.strip().casefold() for name in existing_names}
        for name in self.new_columns:
            while name in reserved:
                name = "charrnn_" + name
            names.append(name)
        return names


class Rows(NamedTuple):
    """A batch of rows. It may be empty, and only render a header or a bracket."""

    columns: list[list[str]]  # one list of cells for each requested column
    errors: dict[int, str]  # by row index; the cells of such a row hold its text, for display only
    render: Callable[[TableOutput, Results], str] | None = None
    """Returns the batch's input text with the results as new columns. It requires `keep_raw`."""

    def get_valid_columns(self) -> list[list[str]]:
        """Raises the first error, for a job that needs every row."""
        if self.errors:
            raise CharrnnError(self.errors[min(self.errors)])
        return self.columns


class MissingColumnError(SettingError):
    def __init__(self, file: str, name: str | None, header: Iterable[str], hint: str = "") -> None:
        # A name is listed whole or not at all, so that it can be copied.
        names = [*dict.fromkeys(filter(None, map(str.strip, header)))]
        listed = [name for name in names if len(name) <= _MAX_NAME_LENGTH][:_MAX_LISTED_NAMES]
        listing = ", ".join(listed if listed == names else [*listed, "..."]) or "none"
        message = f"{file} has no column {name}."
        if name is None:
            message = (
                f"{file} is a table. Name the text to learn with {format_option_name('column')}, or"
                f" learn its raw text with {format_option_name('format')} text."
            )
        super().__init__(f"{message} {hint or 'Its columns are: ' + listing}")


def find_column(header: Iterable[str], name: str) -> int | None:
    """Ignores letter case and surrounding whitespace."""
    key = _normalize_name(name)
    return next((index for index, cell in enumerate(header) if _normalize_name(cell) == key), None)


def _normalize_name(name: str) -> str:
    return decoding.normalize(name[:1000]).strip().casefold()


def parse_index(name: str, width: int) -> int | None:
    """Converts a one-based column number to an index."""
    return int(name) - 1 if name.isdecimal() and len(name) < 10 and 0 < int(name) <= width else None


def resolve_column(header: Sequence[str], name: str, width: int, file: str) -> int | None:
    """Returns the index of the column with this name, or else with this number."""
    index = find_column(header, name)
    if index is not None and find_column(header[index + 1 :], name) is not None:
        raise CharrnnError(f"{file} has two columns named {name}. Rename one.")
    return parse_index(name, width) if index is None else index


def split_path(path: str) -> Iterator[tuple[str, str]]:
    """Yields each split of `path` into a key and a subpath, since a key may contain dots."""
    yield path, ""
    yield from ((path[:i], path[i + 1 :]) for i in range(len(path) - 1) if path[i] == ".")


def get_field(record: Any, path: str) -> Any:
    """Returns the value at a path such as `a.1.b`, or `ABSENT`."""
    if isinstance(record, dict) and path in record:
        return record[path]
    if not (path and isinstance(record, dict | list)):
        return ABSENT if path else record
    for key, subpath in split_path(path):
        if isinstance(record, list):
            index = parse_index(key, len(record))
            value = ABSENT if index is None else record[index]
        elif (value := record.get(key, ABSENT)) is ABSENT:
            index = find_column(record, key)
            value = ABSENT if index is None else [*record.values()][index]
        # A field may be a list in some records and a single string in others.
        if value is None or (subpath == "1" and isinstance(value, str)):
            return value
        if value is not ABSENT and (value := get_field(value, subpath)) is not ABSENT:
            return value
    return ABSENT


def list_text_columns(records: list[Any]) -> list[str]:
    """Returns the first paths at which `records` hold only text."""
    records = [x for x in records[:SAMPLE_RECORD_COUNT] if isinstance(x, dict | list)]
    paths = [*dict.fromkeys(path for record in records for path in _list_text_paths(record))]
    return [path for path in paths[:MAX_KEYS] if is_text_column(records, path)]


def is_text_column(records: list[Any], path: str) -> bool:
    fields = [get_field(record, path) for record in records]
    return any(field is not ABSENT for field in fields) and None not in map(to_text, fields)


def _list_text_paths(value: Any, max_depth: int = 6) -> list[str]:
    """Only the first element of a nested list is visited."""
    paths = []
    for key, child in enumerate(value, 1) if isinstance(value, list) else value.items():
        if to_text(child) is not None:
            paths.append(str(key))
        elif max_depth and key != "":
            head = child[:1] if isinstance(child, list) else child
            subpaths = _list_text_paths(head, max_depth - 1)
            paths += [f"{key}.{subpath}" for subpath in subpaths if subpath]
    return paths


def to_text(value: Any) -> str | None:
    """Returns None for an object, and for a list that holds neither lines nor rich text."""
    if isinstance(value, list):
        if all(isinstance(line, str) for line in value):
            return "\n".join(line.removesuffix("\n") for line in value)
        return join_rich_text(value)
    if isinstance(value, dict):
        return None if value else ""
    if value is None or value is ABSENT or value != value:
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)


def join_rich_text(spans: list[Any]) -> str | None:
    """Joins a list such as `["a ", {"type": "bold", "text": "cup"}]`, as chat exports write it."""
    objects = [span for span in spans if isinstance(span, dict)]
    texts = [span.get("text", "") if isinstance(span, dict) else span for span in spans]
    is_markup = len(objects) < len(spans) or all("type" in tag and len(tag) <= 3 for tag in objects)
    is_text = any("text" in tag for tag in objects) and all(isinstance(text, str) for text in texts)
    return "".join(texts) if is_markup and is_text else None


def describe_non_text(value: Any, name: str, location: str) -> str:
    example = "".join(f", as in {name}.{path}" for path in _list_text_paths(value)[:1])
    return f"{name} in {location} is not text. Name a part of it{example}."
