"""The Python API, which every command calls. Names and defaults are those of the command line.

Each function validates its arguments, loads the model, reads the input and calls one job. It
imports that job lazily, which keeps start-up fast.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, overload

from msgspec import Meta

from charrnn import exporters, inputs
from charrnn.arguments import validate_arguments
from charrnn.checkpoint import run_directory
from charrnn.checkpoint.model_file import Model, describe_model
from charrnn.config import (
    Config,
    Count,
    InferencePrecision,
    RecordOptions,
    build_requirement_error,
    gather_settings,
    parse,
    require_exclusive,
)
from charrnn.errors import SettingError
from charrnn.generation.options import RngSeed, SampleOptions
from charrnn.inputs import ResultIterator, Source, get_texts
from charrnn.io import ownership
from charrnn.io.download import OnBytes, copy_to_target, fetch

if TYPE_CHECKING:
    from charrnn.evaluation.bleu import CorpusBleu
    from charrnn.evaluation.classify import Classification
    from charrnn.evaluation.metrics import Evaluation
    from charrnn.evaluation.score import LineScore
    from charrnn.generation.fill import Filled
    from charrnn.generation.predict import Candidate, Prediction
    from charrnn.generation.stopping import SampleChunk
    from charrnn.generation.translate import Translation
    from charrnn.training.events import Event, TrainResult

ModelLike = Model | Source
Models = ModelLike | Sequence[ModelLike]
Percentile = Annotated[float, Meta(ge=0, le=100)]


@validate_arguments()
def download(
    source: str = "nietzsche",
    *,
    sha256: str | None = None,
    refresh: bool = False,
    out: Source | None = None,
    on_bytes: OnBytes | None = None,
) -> Path:
    """Fetches a text of the catalogue, or a URL, and returns its path in the cache or in `out`."""
    path = fetch(source, sha256, on_bytes, refresh)
    return path if out is None else copy_to_target(path, Path(out))


@validate_arguments()
def load(source: ModelLike | None = None) -> Model:
    """Loads a model file, a run directory or a packaged model. The default is the latest run."""
    return run_directory.load(source)


def _load_models(parameter_name: str, sources: Models) -> list[Model]:
    models = [*map(load, [sources] if isinstance(sources, Model | str | Path) else sources)]
    if not models:
        raise SettingError(f"bad `{parameter_name}`: expected at least one model, got none")
    return models


@validate_arguments(Config)
def train(
    corpus: Source | Sequence[Source] | None = None,
    *,
    text: str | None = None,
    items: Iterable[Any] | None = None,
    labels: Iterable[Any] | None = None,
    pairs: Iterable[Any] | None = None,
    out: Source | None = None,
    config: Source | None = None,
    resume: bool = False,
    force: bool = False,
    init_from: ModelLike | None = None,
    device: str = "auto",
    encoding: str = "utf-8",
    on_event: Callable[["Event"], None] | None = None,
    previews: bool = False,
    on_bytes: OnBytes | None = None,
    **settings: Any,
) -> "TrainResult":
    """Trains a model on a `corpus`, a `text`, `items` with their `labels`, or `pairs`.

    The other keywords are config keys, such as `time="2m"`. One that is None comes from `config`,
    or else is derived from the corpus. In a notebook, a progress bar is shown.
    """
    require_exclusive(corpus=corpus or None, text=text, items=items, pairs=pairs)
    model = init_from if isinstance(init_from, Model) else None
    settings |= {"corpus": corpus or None, "init_from": model.name if model else init_from or None}
    settings = gather_settings(config, settings)
    out = None if out is None else Path(out)

    from charrnn import notebook
    from charrnn.training import job
    from charrnn.training.request import TrainRequest

    request = TrainRequest(
        settings, out, force, resume, model, encoding, on_bytes, text, items, labels, pairs
    )
    with notebook.show_progress() as show_progress:
        return job.train(request, device, on_event or show_progress, previews)


@validate_arguments(SampleOptions)
def generate(
    model: ModelLike,
    seed: str | None = None,
    *,
    seed_file: Source | None = None,
    seeds: Iterable[str] | Path | None = None,
    encoding: str = "utf-8",
    **options: Any,
) -> "Iterator[SampleChunk]":
    """Yields the chunks of every sample of every seed, in order. A `Path` has one seed per line.

    If one of `seeds` fails, a warning names it and its samples finish with "error".
    """
    from charrnn.generation import generate as job

    sample_options, model = parse(SampleOptions, options), load(model)
    seed_batches, seed_errors = inputs.read_prompts(model, seed, seed_file, seeds, encoding)
    keep_going = seeds is not None
    return job.generate(model, seed_batches, sample_options, encoding, keep_going, seed_errors)


@validate_arguments(SampleOptions, without=["count"])
def stream(model: ModelLike, seed: str = "", **options: Any) -> Iterator[str]:
    """Yields the continuation of `seed` in chunks, as they are generated."""
    if options.get("count") not in (None, 1):
        raise SettingError(f"`count` is {options['count']}; expected 1. For more, call `samples`.")
    return (chunk.text for chunk in generate(model, seed, **options) if chunk.text)


@validate_arguments(SampleOptions, without=["count"])
def sample(model: ModelLike, seed: str = "", **options: Any) -> str:
    """Returns the continuation of `seed`."""
    return "".join(stream(model, seed, **options))


@validate_arguments(SampleOptions)
def samples(
    model: ModelLike,
    seeds: str | Iterable[str] = "",
    count: int = 1,
    *,
    encoding: str = "utf-8",
    **options: Any,
) -> list[str]:
    """Returns `count` continuations of each seed, in order. A failed seed raises an error."""
    from charrnn.generation import generate as job
    from charrnn.generation.stopping import join_chunks

    sample_options = parse(SampleOptions, options | {"count": count})
    prompts = inputs.to_batches("seeds", list(seeds) if isinstance(seeds, Iterator) else seeds)
    chunks = job.generate(load(model), prompts, sample_options, encoding)
    return [result.text for result in join_chunks(chunks)]


@validate_arguments()
def predict(
    model: ModelLike,
    text: str = "",
    *,
    top: int = 10,
    label: str | None = None,
    device: str = "auto",
) -> "list[Candidate]":
    """Returns the `top` likeliest tokens after `text`, or all tokens if `top` is 0."""
    from charrnn.generation import predict as job

    return next(job.predict(load(model), [[text]], top, label, device))[0].candidates


@validate_arguments()
def predict_lines(
    model: ModelLike,
    file: Source,
    *,
    top: int = 10,
    label: str | None = None,
    device: str = "auto",
    encoding: str = "utf-8",
) -> "ResultIterator[Prediction]":
    """Applies `predict` to each line of a file."""
    from charrnn.generation import predict as job

    model, is_stream = load(model), inputs.is_stream(file)
    return ResultIterator(
        inputs.read_lines(file, encoding),
        lambda batches: job.predict(model, get_texts(batches), top, label, device, is_stream),
        lambda text: job.Prediction(text, []),
    )


@validate_arguments(RecordOptions)
def evaluate(
    model: ModelLike,
    file: Source | None = None,
    *,
    text: str | None = None,
    label: str | None = None,
    dynamic: bool = False,
    bleu: bool = False,
    tokenize: str | None = None,
    rng_seed: RngSeed = 0,
    device: str = "auto",
    precision: InferencePrecision = "auto",
    encoding: str = "utf-8",
    on_bytes: OnBytes | None = None,
    **settings: Any,
) -> "Evaluation":
    """Scores every character of `file` or `text`; by default, the model's validation text.

    With `bleu`, the model also continues passages of it, and the result's `writing` scores them.
    """
    from charrnn.evaluation import evaluate as job

    if tokenize and not bleu:
        raise build_requirement_error("tokenize", "bleu")
    model = load(model)
    passages = inputs.read_passages(model, file, text, encoding, on_bytes, settings, label)
    return job.evaluate(
        model, passages, label, device, dynamic, precision, bleu, tokenize, rng_seed
    )


@validate_arguments()
def bleu(
    candidates: Sequence[str] | Path,
    references: Sequence[Sequence[str] | Path],
    *,
    tokenize: str | None = None,
    encoding: str = "utf-8",
) -> "CorpusBleu":
    """Computes corpus BLEU-4. Each reference, a list or a file, has a line for each candidate."""
    from charrnn.evaluation.bleu import compute_corpus_bleu

    if not references:
        raise SettingError("bad `references`: expected at least one list of lines, got none")
    reference_lines = [inputs.read_all_lines("references", lines, encoding) for lines in references]
    candidate_lines = inputs.read_all_lines("candidates", candidates, encoding)
    return compute_corpus_bleu(candidate_lines, reference_lines, tokenize)


@overload
def score(models: Models, *, append: Literal[True], **options: Any) -> ResultIterator[str]: ...
@overload
def score(
    models: Models, lines: str | Iterator[Any] | bool | None = None, **options: Any
) -> "ResultIterator[LineScore]": ...
@overload
def score(models: Models, lines: Collection[Any], **options: Any) -> "list[LineScore]": ...
@validate_arguments(RecordOptions)
def score(
    models: Models,
    lines: str | Iterable[Any] | bool | None = None,
    *,
    file: Source | None = None,
    label: str | None = None,
    tokens: bool = False,
    outliers: bool = False,
    inliers: bool = False,
    percentile: Percentile | None = None,
    append: bool = False,
    oddness: bool = True,
    device: str = "auto",
    precision: InferencePrecision = "auto",
    encoding: str = "utf-8",
    **settings: Any,
) -> "ResultIterator[LineScore] | list[LineScore] | ResultIterator[str]":
    """Scores each line, in order, under the model that gives it the highest likelihood.

    A list or a column gives a list. A string, a generator or a `file` gives an iterator.
    With a `file`, `lines=True` reads it line by line even if it is a table.
    `append` yields the text of the file's table in chunks, with the results as new columns.
    `oddness=False` saves the time that `worst` and `percentile` take, unless an option needs them.
    """
    from charrnn.evaluation import score as job

    loaded = _load_models("models", models)
    if isinstance(lines, bool):
        settings["lines"], lines = lines, None
    require_exclusive(tokens=tokens, append=append)
    keep = job.create_filter(loaded, device, outliers, inliers, percentile)
    request = job.ScoreRequest(label, device, precision, oddness or append, tokens, bool(keep))
    new_columns = ["bpc", "percentile", "model"] if len(loaded) > 1 else ["bpc", "percentile"]
    rows = inputs.read_rows(loaded, "lines", lines, file, encoding, settings, append, not label)
    is_stream = inputs.is_stream(file, lines)
    return ResultIterator(
        rows,
        lambda batches: job.score(loaded, batches, request, is_stream),
        job.LineScore,
        new_columns if append else None,
        keep,
    ).collect_like(lines)


@overload
def classify(model: ModelLike, *, append: Literal[True], **options: Any) -> ResultIterator[str]: ...
@overload
def classify(
    model: ModelLike, items: str | Iterator[Any] | None = None, **options: Any
) -> "ResultIterator[Classification]": ...
@overload
def classify(
    model: ModelLike, items: Collection[Any], **options: Any
) -> "list[Classification]": ...
@validate_arguments(RecordOptions)
def classify(
    model: ModelLike,
    items: str | Iterable[Any] | None = None,
    *,
    file: Source | None = None,
    top: Count | None = None,
    threshold: Annotated[float, Meta(ge=0, le=1)] = 0.0,
    append: bool = False,
    device: str = "auto",
    encoding: str = "utf-8",
    **settings: Any,
) -> "ResultIterator[Classification] | list[Classification] | ResultIterator[str]":
    """Returns each item's likeliest label, with the probabilities of all labels or the `top`.

    The label is None if it is less likely than `threshold`, or if the model cannot read the item.
    A list or a column gives a list. A string, a generator or a `file` gives an iterator.
    `append` yields the text of the file's table in chunks, with the results as new columns.
    """
    from charrnn.evaluation import classify as job

    model, is_stream = load(model), inputs.is_stream(file, items)
    require_exclusive(top=top, append=append)
    return ResultIterator(
        inputs.read_rows([model], "items", items, file, encoding, settings, append),
        lambda batches: job.classify(
            model, get_texts(batches), device, is_stream, 1 if append else top, threshold
        ),
        lambda text: job.Classification(text, None, {}),
        ["label", "probability"] if append else None,
    ).collect_like(items)


@overload
def translate(
    model: ModelLike, *, append: Literal[True], **options: Any
) -> ResultIterator[str]: ...
@overload
def translate(
    model: ModelLike, items: str | Iterator[Any] | None = None, **options: Any
) -> "ResultIterator[Translation]": ...
@overload
def translate(model: ModelLike, items: Collection[Any], **options: Any) -> "list[Translation]": ...
@validate_arguments(RecordOptions)
def translate(
    model: ModelLike,
    items: str | Iterable[Any] | None = None,
    *,
    file: Source | None = None,
    top: Annotated[int, Meta(ge=1, le=100)] | None = None,
    append: bool = False,
    device: str = "auto",
    encoding: str = "utf-8",
    **settings: Any,
) -> "ResultIterator[Translation] | list[Translation] | ResultIterator[str]":
    """Returns each item's likeliest target, or its `top` likeliest targets.

    A list or a column gives a list. A string, a generator or a `file` gives an iterator.
    `append` yields the text of the file's table in chunks, with the results as new columns.
    """
    from charrnn.generation import translate as job

    model = load(model)
    model.require_pairs()
    require_exclusive(top=top, append=append)
    return ResultIterator(
        inputs.read_rows(
            [model], "items", items, file, encoding, settings, append, sources_only=True
        ),
        lambda batches: job.translate(model, get_texts(batches), top, device),
        lambda text: job.Translation(text, candidates=[] if top else None),
        ["translation", "probability"] if append else None,
    ).collect_like(items)


@validate_arguments()
def fill(model: ModelLike, text: str, *, gap: str = "_", device: str = "auto") -> "Filled":
    """Restores the characters marked by `gap`, with a bidirectional model."""
    from charrnn.generation import fill as job

    return next(job.fill(load(model), [[text]], gap, device))[0]


@validate_arguments()
def fill_lines(
    model: ModelLike, file: Source, *, gap: str = "_", device: str = "auto", encoding: str = "utf-8"
) -> "ResultIterator[Filled]":
    """Applies `fill` to each line of a file."""
    from charrnn.generation import fill as job

    model, is_stream = load(model), inputs.is_stream(file)
    return ResultIterator(
        inputs.read_lines(file, encoding),
        lambda batches: job.fill(model, get_texts(batches), gap, device, is_stream),
        lambda text: job.Filled(text, []),
    )


@validate_arguments()
def info(model: ModelLike) -> dict[str, Any]:
    """Returns the layers, vocabulary, corpus, settings and result, as in `info --json`."""
    return describe_model(load(model))


@validate_arguments()
def report(
    model: Models,
    out: Source,
    *,
    text: str | None = None,
    force: bool = False,
    device: str = "auto",
) -> Path:
    """Writes a web page that shows what a model has learned, or compares a list of models."""
    from charrnn.exporters.report import write

    ownership.require_replaceable(Path(out), force)
    write(_load_models("model", model), Path(out), text, device)
    return Path(out)


@validate_arguments()
def export(model: ModelLike, out: Source, *, force: bool = False) -> Path:
    """Writes the model in the format that the suffix of `out` selects."""
    exporters.export(load(model), Path(out), force)
    return Path(out)
