"""The inputs of the inference jobs: reads a file or Python values, and pairs rows with results."""

import collections
import functools
import itertools
import logging
import operator
import select
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, cast

import msgspec

from charrnn import config
from charrnn.checkpoint.model_file import Model
from charrnn.config import RecordOptions, build_requirement_error
from charrnn.data.corpus import Passage
from charrnn.errors import SettingError, convert_os_errors, format_option_name
from charrnn.generation.options import unescape_texts
from charrnn.io import decoding, ownership, pairs, records, sources
from charrnn.io.columns import Rows, TableOutput
from charrnn.io.download import OnBytes
from charrnn.io.records import Records
from charrnn.io.sources import Document

Source = str | Path
_SMALL_FILE_SIZE = 64 << 10

log = logging.getLogger(__name__)


class ResultIterator[T](Iterator[T]):
    """An iterator with one result for each row, produced in `batches` as the input arrives.

    `job` reads a bad row as an empty text, and `placeholder` builds the result that replaces it.
    With `new_columns`, which are attributes of the results, it yields the input table's text with
    those columns appended. Results that `keep` rejects are omitted.
    """

    def __init__(
        self,
        rows: Iterable[Rows],
        job: Callable[[Iterator[Records]], Iterator[list[T]]],
        placeholder: Callable[[str], T],
        new_columns: Sequence[str] | None = None,
        keep: Callable[[T], bool] | None = None,
    ) -> None:
        self.failures = 0
        self._job, self._placeholder, self._keep = job, placeholder, keep or (lambda result: True)
        self.batches: Iterator[list[Any]] = (
            self._append_columns(rows, new_columns)
            if new_columns
            else ([*filter(self._keep, results)] for _, results in self._run_job(rows) if results)
        )
        self._results: Iterator[Any] = itertools.chain.from_iterable(self.batches)

    def __next__(self) -> T:
        return cast(T, next(self._results))

    def collect_like(self, values: object) -> "ResultIterator[T] | list[T]":
        """Returns a list if `values` is a list or a column, and otherwise this iterator."""
        return list(self) if isinstance(values, Sized) and not isinstance(values, str) else self

    def _run_job(self, batches: Iterable[Rows]) -> Iterator[tuple[Rows, list[T]]]:
        """Yields each batch with its results. The job may read ahead, and may batch differently."""
        pending = collections.deque[Rows]()

        def yield_records() -> Iterator[Records]:
            for rows in batches:
                pending.append(rows)
                if rows.columns[0]:
                    yield Records(*(_clear_bad_cells(cells, rows.errors) for cells in rows.columns))

        buffer: list[T] = []
        with convert_os_errors():
            for job_results in itertools.chain(self._job(yield_records()), [[]]):
                buffer += job_results
                while pending and (row_count := len(pending[0].columns[0])) <= len(buffer):
                    rows = pending.popleft()
                    results, buffer = buffer[:row_count], buffer[row_count:]
                    for index, error in sorted(rows.errors.items()):
                        log.warning("%s", error)
                        text = decoding.sanitize(rows.columns[0][index])
                        results[index] = self._placeholder(text)
                    self.failures += len(rows.errors)
                    yield rows, results

    def _append_columns(self, batches: Iterable[Rows], names: Sequence[str]) -> Iterator[list[str]]:
        output, get_values = TableOutput(names), operator.attrgetter(*names)
        for rows, results in self._run_job(batches):
            values = [get_values(result) if self._keep(result) else None for result in results]
            if rows.render and (text := rows.render(output, values)):
                yield [decoding.replace_unencodable(text)]
        if count := output.escaped_cell_count:
            log.info(
                f"Added an apostrophe to {count:,} new {'cell' if count == 1 else 'cells'}, which a"
                " spreadsheet would evaluate as a formula. JSON output has the exact text."
            )


def get_texts(batches: Iterable[Records]) -> Iterator[list[str]]:
    return (batch.texts for batch in batches)


def _clear_bad_cells(cells: list[str], errors: Mapping[int, str]) -> list[str]:
    return ["" if index in errors else cell for index, cell in enumerate(cells)]


def create_reader(file: Source, encoding: str, **options: Any) -> sources.Reader:
    if ownership.is_model(Path(file)):
        option = format_option_name("model")
        raise SettingError(f"{file} is a model, not text. Give it as {option}.")
    return sources.Reader(encoding, **options)


def is_stream(file: Source | None, values: object = None) -> bool:
    """Detects an input of unknown or large size: a generator, pipe, directory or large file."""
    if file is None:
        return not (isinstance(values, Sized) or getattr(values, "seekable", bool)())
    if str(file) != "-":
        return not Path(file).is_file() or Path(file).stat().st_size > _SMALL_FILE_SIZE
    if sys.stdin.seekable() or not hasattr(select, "poll"):
        return not sys.stdin.seekable()
    hangup = select.poll()
    hangup.register(sys.stdin, select.POLLHUP)
    return not hangup.poll(0)


def to_batches(
    name: str, values: Any, convert: Callable[[Any, str], str] | None = None
) -> Iterator[list[str]]:
    """Batches one string or any iterable. A value of another type requires `convert`."""

    def to_string(value: Any, name: str) -> Any:
        if isinstance(value, str):
            return value
        return convert(value, name) if convert else config.convert(name, value, str)

    # A stream may block, or wait for the previous result, so it is not read ahead.
    batch_size = 1 if is_stream(None, values) else records.BATCH_SIZE
    values = [values] if isinstance(values, str) else values
    return records.convert_values(name, values, to_string, batch_size)


def read_prompts(
    model: Model,
    seed: str | None,
    seed_file: Source | None,
    seeds: Iterable[str] | Path | None,
    encoding: str,
) -> tuple[Iterable[list[str]], dict[int, str]]:
    """Returns batches of prompts, and a dict that receives each bad line's error, by index."""
    config.require_exclusive(seed=seed, seed_file=seed_file, seeds=seeds)
    errors: dict[int, str] = {}

    def unescape_lines(batches: Iterator[Rows]) -> Iterator[list[str]]:
        offset = 0
        for [lines], batch_errors, _ in batches:
            for index, error in batch_errors.items():
                errors[offset + index], lines[index] = error, decoding.sanitize(lines[index])
            offset += len(lines)
            yield unescape_texts(lines, model.tokenizer.characters)

    if isinstance(seeds, Path):
        return unescape_lines(read_lines(seeds, encoding)), errors
    if seed_file is not None:
        seed = "".join(create_reader(seed_file, encoding).read([seed_file]))
        seed = seed.removesuffix("\n") if model.tokenizer.has_items else seed
    return to_batches("seeds", [seed or ""] if seeds is None else seeds), errors


def read_lines(file: Source, encoding: str, lenient: bool = True) -> Iterator[Rows]:
    documents = create_reader(file, encoding, lenient=lenient).iter_documents([file])
    return (
        Rows([[*map(decoding.normalize_line, rows.columns[0])]], rows.errors)
        for rows in records.read_rows(documents, RecordOptions())
    )


def read_all_lines(name: str, lines: Sequence[str] | Path, encoding: str) -> list[str]:
    if isinstance(lines, str):
        raise SettingError(f"bad {name}: expected a list of lines or a Path, got str")
    if not isinstance(lines, Path):
        return [*itertools.chain(*to_batches(name, lines))]
    batches = read_lines(lines, encoding, lenient=False)
    return [line for rows in batches for line in rows.get_valid_columns()[0]]


def read_passages(
    model: Model,
    file: Source | None,
    text: str | None,
    encoding: str,
    on_bytes: OnBytes | None,
    settings: config.Settings,
    label: str | None,
) -> Iterator[Passage]:
    """Returns the passages of `file`, of `text`, or else of the model's validation split."""
    from charrnn.evaluation import evaluate

    config.require_exclusive(file=file, text=text)
    if file is not None:
        documents = create_reader(file, encoding, on_bytes=on_bytes).iter_documents([file])
    elif text is not None:
        documents = iter([Document.from_text(text, "text")])
    else:
        _reject_record_options(settings)
        return evaluate.read_validation_passages(model)
    documents, options = resolve_columns([model], documents, settings, with_labels=not label)
    if not options.makes_items and (separator := model.settings.get("separator")):
        options = config.parse(RecordOptions, settings | {"separator": separator})
    return evaluate.read_passages(model, documents, options)


def read_rows(
    models: Sequence[Model],
    name: str,
    values: Iterable[Any] | None,
    file: Source | None,
    encoding: str,
    settings: config.Settings,
    append: bool,
    check_labels: bool = False,
    sources_only: bool = False,
) -> Iterator[Rows]:
    """Returns the rows of `file`, or else of `values`, which is the argument called `name`.

    For models of pairs, each row is a pair unless `sources_only` is set.
    """
    has_pairs = _has_pair_models(models) and not sources_only
    if (file is None) == (values is None):
        raise SettingError(f"give one of `{name}` and `file`")
    if file is not None:
        reader = create_reader(file, encoding, lenient=True, keep_raw=append)
        documents = reader.iter_documents([file])
        documents, options = resolve_columns(models, documents, settings, False, sources_only)
        if append and not options.columns:
            raise build_requirement_error("append", "column")
        batches = records.read_rows(documents, options)
        # A model of running text reads a line's indentation, but a cell has none.
        if options.column and not all(model.tokenizer.has_items for model in models):
            batches = map(_trim_texts, batches)
    elif append:
        raise build_requirement_error("append", "file")
    else:
        _reject_record_options(settings)
        values = pairs.iterate_rows(values) if has_pairs else values
        convert = pairs.from_python if has_pairs else decoding.from_python
        batches = (
            Rows([[value.removesuffix("\n").rstrip("\r") for value in batch]], {})
            for batch in to_batches(name, values, convert)
        )
    return _validate_rows(batches, models, sources_only, check_labels)


def _trim_texts(rows: Rows) -> Rows:
    return rows._replace(columns=[[*map(decoding.trim, rows.columns[0])], *rows.columns[1:]])


def _validate_rows(
    batches: Iterator[Rows], models: Sequence[Model], sources_only: bool, check_labels: bool
) -> Iterator[Rows]:
    """Adds an error for each row that one of the models cannot read."""
    from charrnn.evaluation.passages import normalize_lines

    @functools.lru_cache(4096)
    def find_label_error(label: str) -> str | None:
        for model in models:
            try:
                model.get_label_id(label or None)
            except SettingError as error:
                if not model.labels:
                    raise
                return str(error)
        return None

    find_pair_error = pairs.find_length_error if sources_only else pairs.find_error
    row_count = 0
    for rows in batches:
        texts = _clear_bad_cells(rows.columns[0], rows.errors)
        # Each check has a message or None for every row.
        checks = [x.mask.prefetch(normalize_lines(x, texts)) for x in models if x.mask]
        if models[0].config.encoder:
            checks.append([*map(find_pair_error, texts)])
        if check_labels and len(rows.columns) > 1:
            rows.columns[1] = [*map(str.strip, _clear_bad_cells(rows.columns[1], rows.errors))]
            checks.append([*map(find_label_error, rows.columns[1])])
        for index, error in itertools.chain.from_iterable(map(enumerate, checks)):
            if error:
                rows.errors.setdefault(index, f"row {row_count + index + 1}: {error}")
        row_count += len(texts)
        yield rows


def _has_pair_models(models: Sequence[Model]) -> bool:
    if len({bool(model.config.encoder) for model in models}) > 1:
        raise SettingError("a model of pairs can be compared only with other models of pairs")
    return bool(models[0].config.encoder)


def _reject_record_options(settings: config.Settings) -> None:
    for key, value in config.validate_options(RecordOptions, settings).items():
        if value:
            raise SettingError(f"{format_option_name(key)} applies to a file, so give a file")


def resolve_columns(
    models: Sequence[Model],
    documents: Iterator[Document],
    settings: config.Settings,
    with_labels: bool = False,
    sources_only: bool = False,
) -> tuple[Iterator[Document], RecordOptions]:
    """Unless `settings` has an item rule, a table is read by the columns used in training."""
    settings = config.validate_options(RecordOptions, settings)
    has_pairs = _has_pair_models(models)
    keys = _select_column_keys(models[0], settings, sources_only)
    compared = models[:1] if has_pairs else models
    stored = [model.settings for model in compared if model.settings.get(keys[0])]
    has_rule = any(map(settings.get, config.ITEM_RULES)) or settings.get("format") == "text"
    if has_rule or not (stored or has_pairs) or not (first := next(documents, None)):
        return documents, RecordOptions(**settings)
    documents = itertools.chain([first], documents)
    # `translate` reads lists of words, which have no format.
    is_lexicon = stored and stored[0].get("format") == "lexicon" and not sources_only
    if is_lexicon and has_pairs and not records.get_format(first.path):
        settings.setdefault("format", "lexicon")

    column_settings = [{key: training.get(key) for key in keys} for training in stored]
    candidates = [config.parse(RecordOptions, settings | columns) for columns in column_settings]
    label_columns = [training.get("label_column") for training in stored]
    if not any(_is_table(first, options, label_columns) for options in candidates):
        if "format" not in settings:
            documents = (_require_non_table(document, keys) for document in documents)
        return documents, RecordOptions(**settings)
    if len({options.columns[0].casefold() for options in candidates}) > 1:
        option = format_option_name("column")
        raise SettingError(f"the models have different columns; give {option}")
    options, label_column = candidates[0], label_columns[0]
    listing = " and ".join(f"the column {name!r}" for name in options.columns)
    hint = f"{format_option_name('lines')} reads whole lines."
    log.info("Reading %s, as in training. %s", listing, hint)
    use_labels = with_labels and label_column and not options.has_labels
    if use_labels and records.has_columns(first, [*options.columns, str(label_column)], options):
        options = msgspec.structs.replace(options, label_column=str(label_column))
    return documents, options


def _select_column_keys(model: Model, settings: config.Settings, sources_only: bool) -> list[str]:
    """Returns the settings that name the text's columns, and checks `settings` against them."""
    pair_keys = ["source_column", "target_column"]
    if not model.config.encoder:
        if any(map(settings.get, pair_keys)):
            option = format_option_name("column")
            raise SettingError(f"{model.name} is not a model of pairs, so give {option}")
        return ["column"]
    for key in filter(settings.get, ("label_column", "label_by")):
        raise SettingError(f"{model.name} is a model of pairs, so omit {format_option_name(key)}")
    if sources_only:
        settings.pop("target_column", None)
        if settings.get("column"):
            settings.pop("source_column", None)
        return ["source_column"]
    if settings.get("column") or ("source_column" in settings) != ("target_column" in settings):
        options = " and ".join(map(format_option_name, pair_keys))
        raise SettingError(f"{model.name} reads pairs, so give {options}")
    return pair_keys


def _is_table(document: Document, options: RecordOptions, label_columns: list[Any]) -> bool:
    column = options.columns[0]
    if options.format:  # a JSON array of strings has a format and no columns
        return records.has_columns(document, [column], options)
    if any(records.is_table(document, name) for name in [column, *label_columns] if name):
        return True
    # A headerless table of pairs is recognised by its tabs, which no source contains.
    is_headerless = bool(options.source_column) and column.isdecimal()
    return is_headerless and pairs.DELIMITER in document.peek_line().partition("\n")[0]


def _require_non_table(document: Document, keys: list[str]) -> Document:
    """Refuses a table among the lists of a directory or an archive."""
    if records.get_format(document.path):
        raise SettingError(
            f"{document.name} is a table. Give {' and '.join(map(format_option_name, keys))}, or"
            f" {format_option_name('lines')} to read its raw lines."
        )
    return document
