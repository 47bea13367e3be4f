"""The `score` job, which scores each line independently."""

import logging
import math
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from charrnn.checkpoint.model_file import Model
from charrnn.checkpoint.run_directory import find_corpus
from charrnn.config import InferencePrecision, build_requirement_error, require_exclusive
from charrnn.data import mask, spans
from charrnn.data.token_sequence import TokenSequence
from charrnn.errors import CharrnnError, format_option_name
from charrnn.evaluation.calibration import get_calibration
from charrnn.evaluation.compare import get_distinct_names
from charrnn.evaluation.passages import normalize_lines, prepare_lines
from charrnn.inference.engine import Engine
from charrnn.io import pairs
from charrnn.io.records import Records
from charrnn.model import anomaly

DEFAULT_PERCENTILE = 99
_FINGERPRINTED_CHARACTERS = 1 << 18  # the prefix of the input that is compared with the corpus
_MIN_LEARNED_RATIO = 0.75  # relative to the fraction that the corpus itself would match

log = logging.getLogger(__name__)


class Span(msgspec.Struct, frozen=True, gc=False):
    """The characters `text[start:end]` of a raw line."""

    start: int
    end: int
    bits: float


class Token(msgspec.Struct, frozen=True, gc=False):
    text: str
    bits: float


class LineScore(NamedTuple):
    """A line that is empty or cannot be read has no score, and keeps the defaults."""

    text: str
    bits: float = math.nan
    bpc: float = math.nan
    model: str | None = None
    """The name of the model under which the line is likeliest."""
    worst: Span | None = None
    """The most surprising short span."""
    percentile: float | None = None
    """The percentage of validation texts that have a lower anomaly score."""
    tokens: list[Token] | None = None
    """Set by `tokens=True`. Their texts add up to the line, and their bits to its bits."""


class ScoreRequest(NamedTuple):
    label: str | None = None
    """Overrides the lines' labels."""
    device: str = "auto"
    precision: InferencePrecision = "auto"
    oddness: bool = True
    """Whether to compute `worst` and `percentile`."""
    tokens: bool = False
    detects_outliers: bool = False


def score(
    models: Sequence[Model], batches: Iterable[Records], request: ScoreRequest, stream: bool = False
) -> Iterator[list[LineScore]]:
    """Scores each batch as it arrives, and keeps each line's best score among `models`."""
    for model in models:
        model.require_unidirectional("score a line from left to right", allow_pairs=True)
        model.get_label_id(request.label)
    if request.detects_outliers:
        batches = _warn_if_learned(models, batches)
    names, engines = get_distinct_names(models), list[Engine]()
    for batch in batches:
        size, mean_length = len(batch.texts), sum(map(len, batch.texts)) / len(batch.texts)
        engines = engines or [
            Engine.create_for_scoring(
                model, request.device, request.precision, mean_length, size, stream
            )
            for model in models
        ]
        results = [
            _score_batch(model, engine, name, batch, request)
            for model, engine, name in zip(models, engines, names, strict=True)
        ]
        yield [*map(_select_likeliest, *results)] if len(models) > 1 else results[0]


def create_filter(
    models: Sequence[Model], device: str, outliers: bool, inliers: bool, percentile: float | None
) -> Callable[[LineScore], bool] | None:
    """Returns the predicate that selects outliers or inliers, or None to keep every row."""
    require_exclusive(outliers=outliers, inliers=inliers)
    if not (outliers or inliers):
        if percentile is not None:
            raise build_requirement_error("percentile", "outliers", "inliers")
        return None
    for model in models:
        model.require_unidirectional("score a line from left to right", allow_pairs=True)
        if not get_calibration(model, device).unlabelled:
            option = format_option_name("outliers" if outliers else "inliers")
            cause = (
                f"it held out fewer than {anomaly.MIN_TEXT_COUNT} lines or items. Train on more"
                f" text, or raise {format_option_name('valid_fraction')}"
                if model.results.calibration or find_corpus(model)
                else "its file has none. Use it in its run directory, or train it again"
            )
            raise CharrnnError(f"{option} needs the percentiles of {model.name}, but {cause}.")
    threshold = DEFAULT_PERCENTILE if percentile is None else percentile
    return lambda row: outliers == (row.percentile is not None and row.percentile >= threshold)


def _select_likeliest(*scores: LineScore) -> LineScore:
    """A line that any model reads as empty has no score."""
    return min(scores, key=lambda score: -math.inf if score.model is None else score.bits)


def _score_batch(
    model: Model, engine: Engine, name: str, batch: Records, request: ScoreRequest
) -> list[LineScore]:
    texts = normalized = normalize_lines(model, batch.texts)
    masked_spans: list[mask.Matches] = [()] * len(texts)
    if model.mask:
        masked_spans = [*map(model.mask.find, texts)]
        texts = [*map(mask.replace_matches, texts, masked_spans)]
    labels = batch.labels if batch.labels and not request.label else [request.label]
    ids_by_label = {label: model.get_label_id(label or None) for label in {*labels}}
    label_ids = np.broadcast_to([ids_by_label[label] for label in labels], len(texts))
    scores = engine.score(texts, label_ids)
    totals = scores.compute_totals()
    line_bits = (totals.nll + totals.spelling) / math.log(2)
    line_bpcs = line_bits / totals.characters.clip(1)
    rows = zip(batch.texts, texts, line_bits.tolist(), line_bpcs.tolist(), strict=True)
    if not (request.oddness or request.tokens or request.detects_outliers):
        return [
            LineScore(x, bits, bpc, name) if text else LineScore(x) for x, text, bits, bpc in rows
        ]

    token_bits = anomaly.compute_token_bits(scores.log_probs, scores.spelling)
    worst_spans = anomaly.find_worst_spans(token_bits, scores.lengths)
    percentiles = get_calibration(model, request.device).compute_percentiles(
        token_bits, scores.lengths, label_ids > 0, request.precision == "int8"
    )
    bounds, results = [0, *scores.lengths.cumsum().tolist()], []
    for index, (line, text, bits, bpc) in enumerate(rows):
        if not text:
            results.append(LineScore(line))
            continue
        first, offsets = _find_token_offsets(model, line, normalized[index], masked_spans[index])
        start, end, worst_bits = worst_spans[index]
        # An EOS token has no characters, and so no offset after it.
        worst = Span(offsets[start], offsets[min(end, len(offsets) - 1)], worst_bits)
        tokens = None
        if request.tokens:  # a character that the model skips is attached to a neighbouring token
            costs = token_bits[bounds[index] : bounds[index + 1]].tolist()
            starts, ends = [first, *offsets[1 : len(costs)]], [*offsets[1 : len(costs)], len(line)]
            tokens = [Token(line[i:j], x) for i, j, x in zip(starts, ends, costs, strict=True)]
        results.append(LineScore(line, bits, bpc, name, worst, percentiles[index], tokens))
    return results


def _find_token_offsets(
    model: Model, raw_line: str, text: str, masked_spans: mask.Matches
) -> tuple[int, Sequence[int]]:
    """Returns where the scored part of `raw_line` starts, which for a pair is its target, and the
    offset in `raw_line` of each scored token and of the end of the last. `text` is normalised."""
    first = 0
    if model.config.encoder:
        first, text = raw_line.find(pairs.DELIMITER) + 1, pairs.split(text)[1]
    offsets = mask.select_unmasked(_align_characters(raw_line, first, text), masked_spans)
    if model.tokenizer.words:
        from charrnn.data import words

        ends = words.find_ends(mask.replace_matches(text, masked_spans))
        offsets = [offsets[index] for index in (0, *ends.tolist())]
    return first, offsets


def _align_characters(raw_line: str, first: int, text: str) -> Sequence[int]:
    """Returns the offset in `raw_line` of each character of `text`, and of its end.

    Normalisation composes, reorders marks, and drops or replaces white space. So once both are
    decomposed, and marks and white space are anonymised, `text` is a subsequence of `raw_line`.
    """
    if (start := raw_line.find(text, first)) >= 0:
        return range(start, start + len(text) + 1)
    raw_parts = ((i, part) for i, x in enumerate(raw_line) if i >= first for part in _decompose(x))
    matches = [
        [next((i for i, raw in raw_parts if raw == part), len(raw_line)) for part in _decompose(x)]
        for x in text
    ]
    return [*(indices[0] for indices in matches), min(len(raw_line), matches[-1][-1] + 1)]


def _decompose(character: str) -> list[str]:
    parts = unicodedata.normalize("NFD", character)
    return ["" if unicodedata.combining(x) else " " if x.isspace() else x for x in parts]


def _warn_if_learned(models: Sequence[Model], batches: Iterable[Records]) -> Iterator[Records]:
    """Yields `batches`, and checks their first lines against each model's fingerprints."""
    batches, size, lines = iter(batches), 0, list[str]()
    while size < _FINGERPRINTED_CHARACTERS and (batch := next(batches, None)):
        yield batch
        for line in batch.texts:
            if size < _FINGERPRINTED_CHARACTERS:
                lines.append(line[:_FINGERPRINTED_CHARACTERS])
                size += len(line) + 1
    for model in models:
        if _has_learned(model, lines):
            log.warning(
                "%s has learnt this text in training, so its outliers no longer seem anomalous."
                " Score it with a model of other, normal text.",
                model.name,
            )
    yield from batches


def _has_learned(model: Model, lines: list[str]) -> bool:
    corpus, tokenizer = model.corpus, model.tokenizer.alphabet
    items = prepare_lines(model, lines)
    text = "".join(item + tokenizer.bos_token for item in items if item or not tokenizer.has_items)
    delimiter = tokenizer.index(pairs.DELIMITER) if model.config.encoder else None
    ids = tokenizer.encode(text)
    sequence = TokenSequence(ids, None, tokenizer.start, tokenizer.has_items, delimiter)
    learned_fraction = 0.0
    for fingerprint in corpus.fingerprints if text else ():
        if fingerprint.of_items:
            item_hashes = sequence.hash_spans(sequence.find_sources(sequence.find_lines()))
            learned_fraction += fingerprint.find_learned_items(item_hashes)[1]
        else:
            learned_spans = fingerprint.find_learned_passages(sequence)
            learned_fraction += spans.sum_lengths(learned_spans) / len(text)
    train_fraction = corpus.train_characters / (corpus.train_characters + corpus.valid_characters)
    return learned_fraction > _MIN_LEARNED_RATIO * train_fraction
