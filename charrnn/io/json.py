"""JSON and JSON Lines: streaming, locating the records, and `--append` output."""

import itertools
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec

from charrnn.config import RecordOptions
from charrnn.errors import CharrnnError, SettingError, format_option_name
from charrnn.io import columns, decoding
from charrnn.io.columns import ABSENT, MAX_RECORD_LENGTH, Results, Rows, TableOutput, get_field
from charrnn.io.sources import Document

Members = dict[Any, str]  # the text of each member of an object or array, including its head
_MAX_SEARCHED_RECORDS = 10_000  # a field that this many records lack is misspelt
_MAX_DEPTH = 3
_SEPARATORS = re.compile(r"[\s,\ufeff]*")
# A member's head is its indentation and any key. A comma may precede it.
_MEMBER = re.compile(r'(?:\s*,)?+(?P<head>\s*+(?:(?P<key>"(?:[^"\\]|\\.)*+")\s*:\s*)?)(?![\]}])')
_ARRAY_OF_SCALARS = re.compile(r"\[\s*[^\s\[{\]]")
# Numbers keep their text. Unlike msgspec, this decoder can stop after one value of a stream.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)

log = logging.getLogger(__name__)


class Element(msgspec.Struct, gc=False):
    """A top-level value, or an element of a top-level array."""

    value: Any
    raw_text: str
    line_number: int
    prefix: str  # the whitespace, commas and brackets before it
    error: str | None = None  # if set, `value` is None


class Route(NamedTuple):
    """The location of a column in each element."""

    container_path: str | None  # of the records; None if the element is itself a record
    field_path: str

    def get_container(self, value: Any) -> list[Any] | dict[str, Any] | None:
        container = None if self.container_path is None else get_field(value, self.container_path)
        return container if isinstance(container, list | dict) else None

    def get_records(self, value: Any) -> list[Any]:
        container = self.get_container(value)
        return [value] if container is None else _list_values(container)


def read(document: Document, names: Sequence[str], options: RecordOptions) -> Iterator[Rows]:
    """With no `names`, the records must be strings."""
    file, by_number = document.name, any(map(str.isdecimal, names))
    has_jsonl_suffix = document.path.suffix.lower() in (".jsonl", ".ndjson")
    is_jsonl = _is_json_lines(document, by_number, has_jsonl_suffix)
    batches = _parse_lines(document) if is_jsonl else _parse_values(document, by_number)
    if not (head := list(itertools.islice(batches, 1))):
        return
    elements = head[0][0][: columns.SAMPLE_RECORD_COUNT]
    sample = [element.value for element in elements] or [""]
    # The root is a file's only value, which may wrap the records.
    is_root = len(elements) == 1 and "[" not in elements[0].prefix and not has_jsonl_suffix

    def find_routes(is_root: bool) -> dict[str, Route]:
        return {name: _find_route(sample, name, is_root, document) for name in names or [""]}

    # A pipe waits for a second value only if that decides how the first is read.
    if is_root and find_routes(True) != find_routes(False):
        head += itertools.islice(batches, 1)
        is_root = not any(elements for elements, _ in head[1:])
    routes = find_routes(is_root)
    route = next(iter(routes.values()))
    if not names and isinstance(next(iter(route.get_records(sample[0])), ""), dict | list):
        raise columns.MissingColumnError(file, None, _list_usable_names(sample, is_root, document))
    if names and document.is_named and (key := _find_shadowed_list(sample[0], name := names[0])):
        is_list_read = route.container_path is not None
        option = f"{format_option_name('column')} {key}.{name}"
        hint = "The list is read." if is_list_read else f"To read the list instead, give {option}."
        log.info("%s has %s at the top and in its list %s. %s", file, name, key, hint)

    # Only JSON Lines files can be concatenated, so any other file gets a unique schema.
    schema = "jsonl" if is_jsonl else object()
    readers = [_ColumnReader(file, name, routes[name]) for name in names or [""]]
    pending, pending_count = [], 0  # rows wait while a name may be misspelt
    for elements, suffix in itertools.chain(head, batches):
        errors: dict[int, str] = {}
        cells = [reader.read_cells(elements, errors) for reader in readers]
        raw = RawJson(file, schema, route, elements, suffix)
        pending.append(Rows(cells, errors, raw.render if document.keep_raw else None))
        pending_count += len(cells[0])
        missing = [x.name for x in readers if x.was_absent and not x.was_present]
        if missing and pending_count > _MAX_SEARCHED_RECORDS:
            break
        if not missing:
            if len(set(map(len, cells))) > 1:
                raise CharrnnError(f"{file} has unequal numbers of {' and '.join(names)}.")
            yield from pending
            pending, pending_count = [], 0
    if missing:
        suggestions = _list_usable_names(sample, is_root, document)
        raise columns.MissingColumnError(file, min(missing, key=str.isdecimal), suggestions)


@dataclass
class _ColumnReader:
    file: str
    name: str
    route: Route
    was_present: bool = False
    was_absent: bool = False

    def read_cells(self, elements: list[Element], errors: dict[int, str]) -> list[str]:
        """Adds the rows that cannot be read to `errors`."""
        if self.route.container_path is None:  # the common case, in which every row has a string
            fields = [get_field(element.value, self.route.field_path) for element in elements]
            if set(map(type, fields)) == {str} and "\0" not in "".join(fields):
                self.was_present = True
                return fields
        cells, type_error = list[str](), None
        for element in elements:
            if element.error:
                errors[len(cells)] = element.error
                cells.append(element.raw_text.rstrip("\n"))
                continue
            for number, record in enumerate(self.route.get_records(element.value), 1):
                value = get_field(record, self.route.field_path)
                cell = value if isinstance(value, str) else columns.to_text(value)
                if cell is None or "\0" in cell:
                    location = f"line {element.line_number} of {self.file}"
                    if self.route.container_path is not None:
                        location = f"record {number} from {location}"
                    if cell is None:
                        error = columns.describe_non_text(
                            value, self.name or "the record", location
                        )
                        type_error = type_error or error
                    else:
                        error = f"{location} {decoding.find_error(cell)}"
                    errors[len(cells)] = error
                elif value is ABSENT:
                    self.was_absent = True
                else:
                    self.was_present = True
                cells.append(cell or "")
        if type_error and not self.was_present:  # the name is wrong, and not just one row
            raise CharrnnError(type_error)
        return cells


def _is_json_lines(document: Document, by_number: bool, has_jsonl_suffix: bool) -> bool:
    """With `by_number`, an array of scalars is one record."""

    def is_record(line: str) -> bool:
        try:
            value = _DECODER.decode(line)
        except (ValueError, RecursionError):
            return False
        return not isinstance(value, list) or bool(by_number and _ARRAY_OF_SCALARS.match(line))

    def classify_prefix(prefix: str) -> bool | None:
        first, *rest = (line.strip() for line in prefix.lstrip().split("\n", 2))
        if rest and (is_record(first) or (has_jsonl_suffix and first[-1] not in "[{]")):
            return True
        if first.startswith("[") or (rest and first[-1] in "[{:"):
            return False if rest or not by_number else None
        if len(first) > MAX_RECORD_LENGTH:  # only in JSON Lines can the next record be found
            with suppress(ValueError, RecursionError):
                return _DECODER.raw_decode(first)[1] > MAX_RECORD_LENGTH
            return True
        return is_record(rest[0]) if rest[1:] else None  # the first record may be invalid

    prefix = document.peek(lambda text: classify_prefix(text) is not None, 2 * MAX_RECORD_LENGTH)
    return bool(classify_prefix(prefix))


def _parse_lines(document: Document) -> Iterator[tuple[list[Element], str]]:
    line_number = 0
    for lines, errors, _ in document.read_lines(MAX_RECORD_LENGTH):
        elements = []
        for index, line in enumerate(lines[0]):
            line_number += 1
            if not line.strip():
                continue
            element = Element(None, line + "\n", line_number, "", errors.get(index))
            try:
                element.value = None if element.error else _DECODER.decode(line.rstrip(", "))
            except (ValueError, RecursionError) as error:
                reason = _describe_syntax_error(error)
                element.error = f"line {line_number} of {document.name} {reason}"
            elements.append(element)
        if elements:
            yield elements, ""


def _parse_values(document: Document, by_number: bool) -> Iterator[tuple[list[Element], str]]:
    """Yields elements and the text that ends the file. Invalid JSON is always fatal here."""
    buffer, prefix, line_number, in_array = "", "", 1, False
    for chunk in itertools.chain(document.text, [None]):
        buffer, at_end = buffer + (chunk or ""), chunk is None
        elements, offset, fatal_error = [], 0, None
        has_error = decoding.find_error(buffer, MAX_RECORD_LENGTH)
        while True:
            separator = _SEPARATORS.match(buffer, offset)[0]  # type: ignore[index]
            prefix += separator.replace("\ufeff", "")
            line_number += separator.count("\n")
            offset += len(separator)
            is_record = by_number and not in_array and _ARRAY_OF_SCALARS.match(buffer, offset)
            if buffer.startswith("]" if in_array else "[", offset) and not is_record:
                prefix, in_array, offset = prefix + buffer[offset], not in_array, offset + 1
                continue
            if offset == len(buffer):
                if at_end and in_array:
                    fatal_error = "is not valid JSON: the array is never closed."
                break
            try:
                value, end = _DECODER.raw_decode(buffer, offset)
            except (ValueError, RecursionError) as error:
                may_skip = in_array and document.lenient  # a long element is only a bad row
                # No token spans lines, so an error before the last line is not a truncation.
                if at_end or "\n" in buffer[getattr(error, "pos", 0) :]:
                    fatal_error = _describe_syntax_error(error)
                elif len(buffer) - offset > MAX_RECORD_LENGTH and not may_skip:
                    fatal_error = (
                        f"is longer than the limit of {MAX_RECORD_LENGTH:,} characters. Save its"
                        " items as an array or as JSON Lines."
                    )
                break
            if buffer[end - 1].isdigit() and len(buffer) - end < 3 and not at_end:
                break  # the number may continue in the next chunk
            element = Element(value, buffer[offset:end], line_number, prefix)
            if text_error := has_error and decoding.find_error(element.raw_text, MAX_RECORD_LENGTH):
                element.value = None
                element.error = f"the record at line {line_number} of {document.name} {text_error}"
            elements.append(element)
            line_number += element.raw_text.count("\n")
            offset, prefix = end, ""
        buffer, suffix = buffer[offset:], prefix if at_end and not fatal_error else ""
        if elements or suffix:
            yield elements, suffix
        if fatal_error:
            raise CharrnnError(f"the record at line {line_number} of {document.name} {fatal_error}")


def _describe_syntax_error(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "is not valid JSON: it is nested too deeply."
    reason = error.msg.lower().removesuffix(" at")
    return f"is not valid JSON: {reason} at {error.doc[error.pos : error.pos + 30]!r}."


def _find_route(sample: list[Any], name: str, is_root: bool, document: Document) -> Route:
    """Finds the records at the top level, in a wrapper or pages, or in a pandas orient."""
    fields = (get_field(value, name) for value in sample)
    field = next((field for field in fields if field is not ABSENT), ABSENT)
    is_rich_text = isinstance(field, list) and columns.join_rich_text(field)
    if field is not ABSENT and (is_rich_text or not is_root):
        return Route(None, name)
    if name and isinstance(field, str):
        # In a directory, one file for each record is more common than one wrapper for each list.
        return Route(_find_shadowed_list(sample[0], name) if document.is_named else None, name)
    for value in (value for value in sample if isinstance(value, dict)):
        if not name:  # a pandas Series
            return Route("" if all(map(str.isdecimal, value)) else None, "")
        if (index := columns.find_column(_get_split_header(value), name)) is not None:
            return Route("data", str(index + 1))
        for key, subpath in columns.split_path(name):
            child = get_field(value, key)
            is_object = is_root and isinstance(child, dict) and (subpath or _is_columnar(value))
            is_container = is_object or isinstance(child, list)
            if is_container and (not subpath or _has_field(child, subpath)):
                return Route(key, subpath)
        containers = _list_containers(value, is_root)
        paths = [path for path, container in containers if _has_field(container, name)]
        nearest = [path for path in paths if len(path) == min(map(len, paths))]
        if len(nearest) > 1:
            choices = " or ".join(".".join([*path, name]) for path in nearest[:5])
            raise SettingError(f"{document.name} has several lists with {name}. Give {choices}.")
        if nearest:
            return Route(".".join(nearest[0]), name)
    return Route(None, name)


def _find_shadowed_list(value: Any, name: str) -> str | None:
    """If `value` has the field `name`, returns the key of its only list whose records have it."""
    if not (isinstance(value, dict) and isinstance(get_field(value, name), str)):
        return None
    keys = [key for key in value if isinstance(value[key], list) and _has_field(value[key], name)]
    return keys[0] if len(keys) == 1 else None


def _list_usable_names(sample: list[Any], is_root: bool, document: Document) -> list[str]:
    """Returns column names that work on `sample`."""

    def is_usable(name: str) -> bool:
        try:
            route = _find_route(sample, name, is_root, document)
        except SettingError:
            return False
        pages = (route.get_records(value)[:_MAX_SEARCHED_RECORDS] for value in sample)
        return columns.is_text_column([*itertools.chain(*pages)], route.field_path)

    first, names = sample[0], columns.list_text_columns(sample)
    if isinstance(first, dict):
        if is_root:
            unindexed = (name for name in names if not any(map(str.isdecimal, name.split("."))))
            names = _get_split_header(first) or [*list(first)[: columns.MAX_KEYS], *unindexed]
        for path, container in _list_containers(first, is_root):
            for name in columns.list_text_columns(_list_values(container)):
                names.append(name if is_usable(name) else ".".join([*path, name]))
    words = [name for name in dict.fromkeys(names) if not name.isdecimal()]
    return [*filter(is_usable, (words or names)[: 2 * columns.MAX_KEYS])]


def _list_values(container: list[Any] | dict[str, Any]) -> list[Any]:
    return container if isinstance(container, list) else list(container.values())


def _has_field(container: list[Any] | dict[str, Any], name: str) -> bool:
    records = _list_values(container)[:_MAX_SEARCHED_RECORDS]
    return any(get_field(record, name) is not ABSENT for record in records)


def _list_containers(
    value: Any, is_root: bool, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields each list in `value` and, if `is_root`, each object whose values are objects."""
    if isinstance(value, list):
        yield path, value
    elif isinstance(value, dict) and len(path) <= _MAX_DEPTH:
        if is_root and value and all(isinstance(child, dict) for child in value.values()):
            yield path, value
        for key in list(value)[: columns.MAX_KEYS]:
            yield from _list_containers(value[key], is_root, (*path, key))


def _get_split_header(value: Any) -> list[str]:
    """Returns the column names if `value` has pandas' `split` orient."""
    match value:
        case {"columns": list(names), "data": list()}:
            return [columns.to_text(name) or "" for name in names]
    return []


def _is_columnar(value: dict[str, Any]) -> bool:
    """Whether `value` has pandas' `columns` orient, in which every column has the same keys."""
    keys = [list(column) if isinstance(column, dict) else None for column in value.values()]
    return keys[0] is not None and keys.count(keys[0]) == len(keys)


class RawJson(NamedTuple):
    file: str
    schema: object
    route: Route
    elements: list[Element]
    suffix: str

    def render(self, output: TableOutput, results: Results) -> str:
        if not self.route.field_path and not self.route.container_path:
            option = format_option_name("append")
            raise SettingError(f"{self.file} is a list of texts, with no records for {option}.")
        pages = (self.route.get_records(element.value) for element in self.elements)
        records = (record for page in pages for record in page if isinstance(record, dict))
        keys = (key for record in records for key in record)
        output.start_table(self.file, self.schema, keys)
        parts, remaining = [], iter(results)
        for element in self.elements:
            brackets, bracket, separator = element.prefix.rpartition("[")
            parts.append(brackets + bracket)
            output.has_previous_element &= not bracket
            if (container := self.route.get_container(element.value)) is not None:
                container_results = list(itertools.islice(remaining, len(container)))
                rendered = self._render_wrapper(element, container, container_results, output)
            elif (values := next(remaining)) is not None:
                rendered = _extend_record(element.raw_text, element.value, values, output)
            else:
                continue
            parts.append(separator if output.has_previous_element else separator.replace(",", ""))
            parts.append(rendered)
            output.has_previous_element = True
        return "".join(parts) + self.suffix

    def _render_wrapper(
        self, element: Element, container: Any, results: Results, output: TableOutput
    ) -> str:
        path = next(_find_paths(element.value, container))

        def filter_rows(members: Members) -> Members:
            if len(members) != len(results):
                return members
            return dict(itertools.compress(members.items(), results))

        def extend_records(members: Members) -> Members:
            return {
                key: _extend_record(raw_text, container[key], values, output)
                for (key, raw_text), values in zip(members.items(), results, strict=True)
                if values is not None
            }

        def extend_columns(table: Members) -> Members:
            template = table[path[-1]]
            for index, name in enumerate(output.get_unique_names(table)):
                cells = (_encode(values and values[index]) for values in results)
                column = f' "{name}": ' + template.removeprefix(_get_head(template))
                table[name] = _update_members(column, [], partial(_replace_values, cells))
            return {key: _update_members(column, [], filter_rows) for key, column in table.items()}

        if not self.route.field_path:
            return _update_members(element.raw_text, path[:-1], extend_columns)
        rendered = _update_members(element.raw_text, path, extend_records)
        header = _get_split_header(element.value)
        if header and path == ["data"] and self.route.field_path.isdecimal():
            new_names = {name: f' "{name}"' for name in output.get_unique_names(header)}
            rendered = _update_members(rendered, ["columns"], lambda names: names | new_names)
            if "index" in element.value:
                rendered = _update_members(rendered, ["index"], filter_rows)
        return rendered


def _extend_record(raw_text: str, record: Any, values: columns.Values, output: TableOutput) -> str:
    """Adds keys to an object and elements to an array. Any other value is unchanged."""
    if not isinstance(record, dict | list):
        return raw_text
    members = [*map(_encode, values)]
    if isinstance(record, dict):
        collides = not record.keys().isdisjoint(output.names)  # unlike the first records
        names = output.get_unique_names(record) if collides else output.names
        members = [f'"{name}": {member}' for name, member in zip(names, members, strict=True)]
    end = len(raw_text.rstrip(", \t\r\n")[:-1].rstrip())
    return raw_text[:end] + (", " if record else "") + ", ".join(members) + raw_text[end:]


def _update_members(text: str, path: Sequence[Any], update: Callable[[Members], Members]) -> str:
    """Applies `update` to the array or object at `path`. Every other value keeps its text."""
    start = end = len(_get_head(text)) + 1
    if text[start - 1] not in "[{":
        return text
    members = Members()
    while match := _MEMBER.match(text, end):
        key = json.loads(match["key"]) if match["key"] else len(members)
        end = _DECODER.raw_decode(text, match.end())[1]
        members[key] = text[match.start("head") : end]
    if path:
        members[path[0]] = _update_members(members[path[0]], path[1:], update)
    return text[:start] + ",".join((members if path else update(members)).values()) + text[end:]


def _get_head(member: str) -> str:
    return _MEMBER.match(member)[0]  # type: ignore[index]


def _replace_values(values: Iterator[str], members: Members) -> Members:
    return {key: _get_head(member) + next(values) for key, member in members.items()}


def _find_paths(value: Any, target: Any) -> Iterator[list[str | int]]:
    if value is target:
        yield []
    elif isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from ([key, *path] for path in _find_paths(child, target))


def _encode(value: object) -> str:
    """NaN becomes null."""
    return msgspec.json.encode(value).decode()
