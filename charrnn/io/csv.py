"""CSV, TSV and lexicon files: dialect and header detection, streaming, and `--append` output."""

import collections
import csv
import importlib.util
import io
import itertools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from charrnn.config import RecordOptions
from charrnn.errors import SettingError, format_option_name
from charrnn.io import columns, decoding
from charrnn.io.columns import MAX_RECORD_LENGTH, MissingColumnError, Results, Rows, TableOutput
from charrnn.io.sources import Document

Fields = tuple[str, ...]  # the garbage collector would scan a list for each row repeatedly
_SAMPLE_ROW_COUNT = 100
_MAX_TITLE_LINES = 6  # between a title that contains the column's name and the header
_BOM = "\ufeff"
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]\s*\S|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?%?")
_NEEDS_QUOTES = re.compile(r'[,;\t"\r\n]')  # another program may assume any of these delimiters
_ESCAPES = str.maketrans({"\t": "\\t", "\r": "\\r", "\n": "\\n"})
_LEXICON_COMMENT = re.compile(r"^\s*;;;.*|\s#.*")
_LEXICON_VARIANT = re.compile(r"(?<=.)\(\d+\)$")

# `field_size_limit` is module state, so a private instance leaves the process's limit unchanged.
_csv: Any = importlib.util.module_from_spec(_spec := importlib.util.find_spec("_csv"))  # type: ignore[arg-type]
_csv.__loader__.exec_module(_csv)
_csv.field_size_limit(2**31 - 1)

log = logging.getLogger(__name__)


class Dialect(NamedTuple):
    """Arguments of `csv.reader`."""

    delimiter: str
    quoting: Any = csv.QUOTE_MINIMAL
    skipinitialspace: bool = False


DIALECTS = {
    "tab": Dialect("\t"),
    "semicolon": Dialect(";"),
    "comma": Dialect(","),
    "unquoted-tab": Dialect("\t", csv.QUOTE_NONE),
}
_DETECTED_DIALECTS = ("tab", "semicolon", "comma")  # a tie goes to the rarest within values


class Parsed(NamedTuple):
    rows: list[Fields]
    offsets: list[int]  # the index of each row's first line, then that of the first unparsed line
    errors: dict[int, str]  # by row index; such a row is one line, as one field


class RawRow(NamedTuple):
    text: str
    fields: Fields | None  # None if they do not match the header, so that no field can be added
    is_data: bool  # False for a header or a blank line, which has no entry in the results


def read(document: Document, names: Sequence[str], options: RecordOptions) -> Iterator[Rows]:
    batches = document.split(document.text, _split_lines, MAX_RECORD_LENGTH)
    if options.format == "lexicon":
        unknown_name = next((name for name in names if name not in ("1", "2")), None)
        if unknown_name or not names:
            raise MissingColumnError(document.name, unknown_name, ["1", "2"])
        lexicon = _Lexicon(document, names, DIALECTS["unquoted-tab"], (), 2)
        yield from lexicon.read(batches, is_quoting_known=True)
        return
    lines: list[str] = []
    for batch in itertools.chain(batches, [[]]):
        lines += batch
        if table := _detect_table(_remove_boms(lines), names, options.dialect, document, not batch):
            table.preamble, body = "".join(lines[: table.line_count]), lines[table.line_count :]
            yield from table.read(itertools.chain([body], batches), bool(options.dialect))
            return


def _split_lines(buffer: str) -> list[str]:
    """Keeps the line ends, as `csv.reader` needs. A final CR may be half of a CRLF."""
    lines = io.StringIO(buffer, newline="").readlines()
    return lines if lines and not lines[-1].endswith("\n") else [*lines, ""]


def _remove_boms(lines: list[str]) -> list[str]:
    """Files that were joined with `cat` have byte order marks in the middle."""
    return [line.replace(_BOM, "") for line in lines] if _BOM in "".join(lines) else lines


def _parse(lines: list[str], dialect: Dialect, at_end: bool, max_rows: int | None = None) -> Parsed:
    """Unless `at_end`, a last row with an open quote stays unparsed."""
    rows, offsets, errors = parsed = Parsed([], [0], {})
    while (start := offsets[-1]) < len(lines) and len(rows) != max_rows:
        remaining = map(lines.__getitem__, range(start, len(lines))) if start else lines
        reader = _csv.reader(remaining, strict=True, **dialect._asdict())
        try:
            for row in itertools.islice(reader, max_rows and max_rows - len(rows)):
                rows.append(tuple(row))
                offsets.append(start + reader.line_num)
        except _csv.Error as error:
            is_open = "end of data" in str(error)
            if is_open and not at_end:
                break
            errors[len(rows)] = "a quote is never closed" if is_open else str(error)
            rows.append((lines[offsets[-1]],))
            offsets.append(offsets[-1] + 1)
    return parsed


@dataclass
class _Table:
    """Parses the lines below the header, and writes them back for `--append`."""

    document: Document
    names: Sequence[str]  # of the columns to read
    dialect: Dialect
    header: Fields  # empty if the columns are selected by number
    width: int
    line_count: int = 0  # of the lines above `buffer`
    preamble: str = ""  # the titles and the header
    buffer: list[str] = field(default_factory=list)  # the lines that are not parsed yet

    def read(self, batches: Iterator[list[str]], is_quoting_known: bool) -> Iterator[Rows]:
        """Unless `is_quoting_known`, the first quoted field decides the quoting."""
        file, width = self.document.name, self.width
        indices = [columns.resolve_column(self.header, name, width, file) for name in self.names]
        for at_end in self._fill_buffer(batches):
            lines = _remove_boms(self.buffer)
            parsed = self.parse(lines, self.dialect, at_end)
            if not is_quoting_known:
                complete = lines[: parsed.offsets[-1]]
                if len(complete) < len(lines) < _SAMPLE_ROW_COUNT and '"' in "".join(complete):
                    continue  # whether the open quote closes is evidence too
                if dialect := _detect_quoting(complete, self):
                    self.dialect, is_quoting_known = dialect, True
                    parsed = self.parse(lines, dialect, at_end)
            rows, errors, raw_rows = self._check_rows(parsed)
            self.line_count += parsed.offsets[-1]
            del self.buffer[: parsed.offsets[-1]]
            cells = [[row[index] for row in rows] for index in indices if index is not None]
            yield Rows(cells, errors, partial(self._render, raw_rows))

    def parse(self, lines: list[str], dialect: Dialect, at_end: bool) -> Parsed:
        """A single column is not split: its delimiter is the BOM, which no line contains."""
        delimiter = _BOM if self.width == 1 else dialect.delimiter
        return _parse(lines, dialect._replace(delimiter=delimiter), at_end)

    def is_valid_row(self, row: Fields) -> bool:
        """Allows blank rows, and rows whose width differs only by trailing blank fields."""
        min_width = max((i for i, name in enumerate(self.header, 1) if name), default=self.width)
        return not "".join(row[self.width if len(row) >= min_width else 0 :]).strip()

    def _fill_buffer(self, batches: Iterator[list[str]]) -> Iterator[bool]:
        """Yields False when `buffer` may have complete rows, and True to end an open quote."""
        delimiter, expected_counts = self.dialect.delimiter, [self.width - 1] * _SAMPLE_ROW_COUNT
        for batch in batches:
            may_close_quote = not self.buffer or any('"' in line for line in batch)
            self.buffer += batch
            if may_close_quote:
                yield False
            # A stream stops waiting for a closing quote after many lines that look like rows.
            counts = [line.count(delimiter) for line in self.buffer[-_SAMPLE_ROW_COUNT:]]
            has_rows = self.document.lenient and self.width > 1 and counts == expected_counts
            is_too_long = sum(map(len, self.buffer)) > MAX_RECORD_LENGTH
            if has_rows or (is_too_long and not self.document.keep_raw):
                yield True
        yield True

    def _check_rows(self, parsed: Parsed) -> tuple[list[Fields], dict[int, str], list[RawRow]]:
        """Returns the rows of data at full width, their errors, and the rows for `_render`."""
        header = self.header if self.width > 1 else None  # concatenated files repeat it
        has_errors = parsed.errors or decoding.find_error("".join(self.buffer), MAX_RECORD_LENGTH)
        is_regular = set(map(len, parsed.rows)) <= {self.width} and header not in parsed.rows
        if is_regular and not (has_errors or self.document.keep_raw):
            return parsed.rows, {}, []

        rows, errors, raw_rows = list[Fields](), {}, []
        for index, row in enumerate(parsed.rows):
            start, stop = parsed.offsets[index : index + 2]
            raw_text = "".join(self.buffer[start:stop])
            # In a single column, an empty line is an empty cell.
            is_blank = self.width not in (1, len(row)) and not "".join(row).strip()
            if is_blank or row == header:
                raw_rows.append(RawRow(raw_text, None if is_blank else row, is_data=False))
                continue
            syntax_error = parsed.errors.get(index)
            if not (syntax_error or len(row) == self.width or self.is_valid_row(row)):
                syntax_error = f"it has {len(row)} fields, where the table has {self.width}"
            raw_rows.append(RawRow(raw_text, None if syntax_error else row, is_data=True))
            if error := (has_errors or syntax_error) and self._find_error(
                start, stop, syntax_error
            ):
                errors[len(rows)] = error
                row = (raw_text.rstrip("\r\n"),) * self.width
            rows.append(row + ("",) * (self.width - len(row)))
        return rows, errors, raw_rows

    def _find_error(self, start: int, stop: int, syntax_error: str | None) -> str | None:
        lines, line_number = self.buffer[start:stop], self.line_count + start + 1
        for offset, line in enumerate(lines):
            if error := decoding.find_error(line, MAX_RECORD_LENGTH):
                return f"line {line_number + offset} of {self.document.name} {error}"
        error = decoding.find_error("".join(lines), MAX_RECORD_LENGTH)
        if syntax_error:
            option = format_option_name("dialect")
            error = f"is broken: {syntax_error}. Check its quotes and delimiters, or give {option}."
            error += "" if self.header else " " + _get_format_hint()
        return error and f"the row at line {line_number} of {self.document.name} {error}"

    def _render(self, rows: list[RawRow], output: TableOutput, results: Results) -> str:
        lines, remaining, delimiter = [], iter(results), self.dialect.delimiter
        if output.start_table(
            self.document.name, (self.header, self.width, delimiter), self.header
        ):
            if self.document.has_bom:  # Excel needs it to detect UTF-8
                lines.append(_BOM)
            if self.header:
                rows = [RawRow(self.preamble, self.header, is_data=False), *rows]
        for text, fields, is_data in rows:
            if (values := next(remaining) if is_data else output.names) is None:
                continue
            line = text.rstrip("\r\n")
            output.line_end = text[len(line) :] or output.line_end
            if fields is not None:
                if (
                    self.width == 1
                    and fields
                    and delimiter in fields[0]
                    and line.endswith(fields[0])
                ):
                    line = line.removesuffix(fields[0]) + _quote(fields[0])
                # The new fields follow the last column, however many blank fields the row has.
                surplus_count = max(1, len(fields)) - self.width
                line, *surplus = line.rsplit(delimiter, max(0, surplus_count))
                new_fields = [self._format_field(value, output) for value in values]
                line = delimiter.join([line, *[""] * -surplus_count, *new_fields, *surplus])
            lines.append(line + output.line_end)
        return "".join(lines)

    def _format_field(self, value: str | float | None, output: TableOutput) -> str:
        if not isinstance(value, str):
            return "" if value is None or value != value else str(round(value, 4))
        has_quoting = self.dialect.quoting != csv.QUOTE_NONE
        # A spreadsheet removes an unescaped opening quote.
        displayed = value if has_quoting else value.lstrip('"')
        if _FORMULA.match(displayed) and not _NUMBER.fullmatch(displayed):
            value = "'" + value
            output.escaped_cell_count += 1
        if not has_quoting:
            return value.translate(_ESCAPES)
        return _quote(value) if _NEEDS_QUOTES.search(value) else value


class _Lexicon(_Table):
    def parse(self, lines: list[str], dialect: Dialect, at_end: bool) -> Parsed:
        """Each line has a word, whitespace and a pronunciation, which are columns 1 and 2."""
        rows = list[Fields]()
        for line in lines:
            word, *phones = _LEXICON_COMMENT.sub("", line).split() or [""]
            rows.append((_LEXICON_VARIANT.sub("", word), " ".join(phones)) if word else ())
        return Parsed(rows, [*range(len(lines) + 1)], {})


def _quote(value: str) -> str:
    return '"' + value.replace('"', '""') + '"'


def _get_format_hint() -> str:
    return (
        f"For a pronouncing dictionary, give {format_option_name('format')} lexicon. If sources and"
        " targets are in two files, join them first: paste SOURCES TARGETS > pairs.tsv"
    )


def _detect_table(
    lines: list[str], names: Sequence[str], dialect: str | None, document: Document, at_end: bool
) -> _Table | None:
    """Tries each dialect on `lines`. Returns None if more lines are needed."""
    if not any(map(str.strip, lines)):
        return None
    samples = {}
    for name in [dialect] if dialect else _DETECTED_DIALECTS:
        candidate = DIALECTS[name]._replace(skipinitialspace=True)
        samples[name] = _parse(lines, candidate, at_end, _SAMPLE_ROW_COUNT)
    at_end = at_end or any(len(sample.rows) == _SAMPLE_ROW_COUNT for sample in samples.values())
    is_tsv = document.path.suffix.lower() == ".tsv"
    if match := _find_header(lines, samples, lambda row: _has_names(row, names)):
        line_count, header, spaced_dialect = match
        # A title may contain the name too, but only a header has a row directly below it.
        if not (at_end or "".join(lines[line_count:][:1]).strip(",;\t\r\n")):
            return None
        table = _Table(document, names, spaced_dialect, header, len(header), line_count)
    else:
        scores = {name: _measure_regularity(sample) for name, sample in samples.items()}
        if not dialect:
            unquoted = _parse(lines, DIALECTS["unquoted-tab"], at_end, _SAMPLE_ROW_COUNT)
            scores["tab"] = max(scores["tab"], _measure_regularity(unquoted))
            if is_tsv and (scores["tab"][0] or list(names) == ["1"]):
                scores = {"tab": scores["tab"]}
        best = max(scores, key=scores.__getitem__)
        table = _Table(document, names, DIALECTS[best], (), width=scores[best][2])
        if not names or any(columns.parse_index(name, table.width) is None for name in names):
            if not at_end:
                return None
            raise _build_missing_column_error(lines, {best: samples[best]}, table)
        for other in (name for name in scores if name != best and scores[name][:2] == (True, 1)):
            log.warning(
                f"{document.name} has regular columns with a {best} and with a {other}. The {best}"
                f" is used. For the other, give {format_option_name('dialect')} {other}."
            )
    if table.width == 1 and not dialect:  # the delimiter is only for the appended columns
        table.dialect = DIALECTS["tab" if is_tsv else "comma"]
    return table


def _build_missing_column_error(
    lines: list[str], samples: dict[str, Parsed], table: _Table
) -> Exception:
    match = _find_header(lines, samples, lambda row: 2 * _count_filled(row) + 1 >= table.width)
    header = match[1] if match else ()
    absent = [name for name in table.names if columns.parse_index(name, table.width) is None]
    name = min(absent, key=lambda name: columns.find_column(header, name) is not None, default=None)
    hint = _get_format_hint() if table.width == 1 and name and name.isdecimal() else ""
    return MissingColumnError(table.document.name, name, header, hint)


def _measure_regularity(sample: Parsed) -> tuple[bool, float, int]:
    """Returns whether the modal width exceeds 1, the fraction of rows with it, and that width."""
    widths = collections.Counter(len(row) for row in sample.rows if row)
    width, count = max(widths.items(), key=lambda item: item[::-1], default=(0, 0))
    return width > 1, round(count / max(1, widths.total()), 1), width


def _has_names(row: Fields, names: Sequence[str]) -> bool:
    """Numeric `names` imply that there is no header, except for the `0,1,2` that pandas writes."""
    words = [name for name in names if columns.parse_index(name, len(row)) is None]
    numbers = tuple(map(str, range(len(row))))
    is_numbered = len(row) > 1 and row in (numbers, ("", *numbers[:-1]))
    has_words = all(columns.find_column(row, word) is not None for word in words)
    return bool(names and has_words and (words or is_numbered))


def _find_header(
    lines: list[str], samples: dict[str, Parsed], is_candidate: Callable[[Fields], bool]
) -> tuple[int, Fields, Dialect] | None:
    """Finds a candidate row with only titles above it. The number counts the lines to its end."""
    matches = []
    for name, (rows, offsets, _) in samples.items():
        dialect = DIALECTS[name]
        is_prose = [_is_prose(lines[offset], dialect.delimiter) for offset in offsets[:-1]]
        for index, row in enumerate(rows):
            if any(row) and is_candidate(row) and _is_below_titles(rows, index, is_prose):
                spaced = dialect._replace(skipinitialspace=is_prose[index] and len(row) > 1)
                matches.append((offsets[index + 1], row, spaced))
    max_line_count = min((match[0] for match in matches), default=0) + _MAX_TITLE_LINES
    matches = [match for match in matches if match[0] <= max_line_count]
    return max(matches, key=lambda match: (match[0], len(match[1])), default=None)


def _is_below_titles(rows: list[Fields], index: int, is_prose: list[bool]) -> bool:
    """A title fills fewer cells than the header, or is prose, or has a blank row below it.

    More than one full row counts as titles only if both of the last two conditions hold.
    """
    if not any(map(any, rows[:index])):
        return True
    header, body = rows[index], rows[index + 1 :]
    min_filled = _count_filled(header)
    full = [i for i in range(index) if any(rows[i]) and _count_filled(rows[i]) >= min_filled]
    if len(header) == 1:  # no title can be narrower, so skip Excel's `sep=` and comments
        full = [i for i in full if not rows[i][0].startswith(("sep=", "#"))]
    are_prose = all(is_prose[i] for i in full) and not is_prose[index]
    is_separated = not any(rows[index - 1]) and all(map(any, body[:1]))
    has_width = [len(row) == len(header) for row in body if any(row)]
    return are_prose + is_separated >= min(2, len(full)) and 2 * sum(has_width) >= len(has_width)


def _count_filled(row: Fields) -> int:
    """The first cell does not count, since a header may leave it blank above an index."""
    return sum(map(bool, row[1:]))


def _is_prose(line: str, delimiter: str) -> bool:
    return " " in line and line.count(delimiter) == line.count(delimiter + " ")


def _detect_quoting(lines: list[str], table: _Table) -> Dialect | None:
    """Returns None if no field starts with a quote. In unquoted TSV, quotes are text."""
    dialect, sample = table.dialect, "\n" + "".join(lines)
    delimiter = _BOM if table.width == 1 else dialect.delimiter
    field_starts = (delimiter, delimiter + " ", "\n", "\r")
    if '"' not in sample or not any(start + '"' in sample for start in field_starts):
        return None
    parts = re.split(rf'(?<=[{delimiter}\r\n])("[^"]*(?:""[^"]*)*")(?![^{delimiter}\r\n])', sample)
    unquoted_text, quoted_fields = "".join(parts[::2]), parts[1::2]
    if dialect.delimiter != "\t":
        has_spaces = dialect.skipinitialspace or delimiter + ' "' in unquoted_text
        return dialect._replace(skipinitialspace=has_spaces)

    literal = dialect._replace(quoting=csv.QUOTE_NONE)
    parses = [table.parse(lines, candidate, at_end=True) for candidate in (dialect, literal)]
    quoted_errors, literal_errors = (
        len(parsed.errors) + sum(not table.is_valid_row(row) for row in parsed.rows)
        for parsed in parses
    )
    # Only a writer that quotes doubles quotes, or puts LF within rows that end in CRLF.
    literal_errors += sum('""' in field[1:-1] for field in quoted_fields)
    literal_errors += 0 < sample.count("\r\n") < sample.count("\n") - 1
    if quoted_errors != literal_errors:
        return dialect if quoted_errors < literal_errors else literal
    if '"' in unquoted_text:
        return literal
    option = format_option_name("dialect")
    message = (
        f"{table.document.name} can be read in two ways: its quotes may enclose fields, or be part"
        f" of the text. Give {option} tab for the first, or {option} unquoted-tab."
    )
    if table.width > 1 and len(parses[0].rows) != len(parses[1].rows):
        raise SettingError(message)
    if any(map(str.isalpha, unquoted_text)):  # the writer does not quote all text
        log.warning("%s The first is used.", message)
    return dialect
