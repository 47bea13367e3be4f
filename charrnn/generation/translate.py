"""The `translate` job: a beam search over the targets of many sources at once."""

import logging
import math
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from charrnn.checkpoint.model_file import Model
from charrnn.data.tokenizer import UNKNOWN, Ids
from charrnn.generation.generate import format_token_list
from charrnn.inference.engine import Engine
from charrnn.inference.seq2seq import batch_by_size
from charrnn.io import decoding, pairs

_BEAM_WIDTH = 5
# In nats. A prefix so far behind the likeliest one almost never wins, so most beams stay narrow.
_BEAM_MARGIN = 3.0
_LONG_SOURCE_RATIO = 1.25
_NO_RESULT = "", math.nan

log = logging.getLogger(__name__)

_TopTargets = dict[str, float]
"""The log-probabilities of a source's best targets, in descending order."""


class Alternative(NamedTuple):
    translation: str
    probability: float


class Translation(NamedTuple):
    """An empty text, or one that cannot be read, keeps the defaults."""

    text: str
    translation: str = ""
    probability: float = math.nan
    candidates: list[Alternative] | None = None
    """Set by `top`: the likeliest translations, in order."""


def translate(
    model: Model, batches: Iterable[Sequence[str]], top: int | None, device: str
) -> Iterator[list[Translation]]:
    """Translates each batch as it arrives. Each kind of warning is logged once."""
    engine, pending_checks = None, [_warn_of_unknown_characters, _warn_of_long_source]
    for texts in batches:
        lines = map(decoding.normalize_line, texts)
        sources = [model.tokenizer.as_item(pairs.normalize_side(line)) for line in lines]
        pending_checks = [check for check in pending_checks if not check(model, sources)]
        if engine is None:
            mean_length = sum(map(len, sources)) / max(1, len(texts))
            engine = Engine.create_for_scoring(model, device, "float32", mean_length, len(texts))
        yield [
            Translation(text, *(results[0] if results else _NO_RESULT), results if top else None)
            for text, results in zip(texts, search(engine, sources, top or 1), strict=True)
        ]


def search(engine: Engine, sources: Sequence[str], count: int) -> list[list[Alternative]]:
    """Returns the `count` likeliest targets of each source, and none for an empty one.

    An unknown accented letter is read as its base letter, unless the model copies it to the target.
    """
    model, results = engine.model, _search_sources(engine, sources, count)
    base_letters = {}
    for character in _find_unknown_characters(model, "".join(sources)):
        base_letter = unicodedata.normalize("NFD", character)[0]
        if base_letter.isalpha() and not _find_unknown_characters(model, base_letter):
            base_letters[character] = base_letter
    retries = {
        index: source.translate(str.maketrans(base_letters))
        for index, source in enumerate(sources)
        if (accented := base_letters.keys() & set(source))
        and (model.corpus.target_words or accented.isdisjoint(results[index][0].translation))
    }
    retried = dict(zip(retries, _search_sources(engine, retries.values(), count), strict=True))
    return [retried.get(index, result) for index, result in enumerate(results)]


def _search_sources(engine: Engine, sources: Iterable[str], count: int) -> list[list[Alternative]]:
    codec, beam_width = engine.model.pair_codec, max(_BEAM_WIDTH, count)
    sources = [*map(codec.normalize_case, sources)]
    targets: dict[str, _TopTargets] = {source: {} for source in sources}
    row_count = 2 if count == 1 else beam_width
    unit_count = 4 * engine.model.config.hidden[-1]

    def search_in_batches(pending: list[str], width: int) -> list[str]:
        lengths = np.fromiter(map(len, pending), np.int64, len(pending))
        batches = batch_by_size(lengths, lambda n: row_count * (n * unit_count + codec.vocab_size))
        jobs = ({pending[index]: targets[pending[index]] for index in batch} for batch in batches)
        return [*chain(*engine.workers.map(partial(_run_beam, engine, count, width), jobs))]

    pending = [*filter(None, targets)]
    if count == 1:  # most greedy results beat every pruned prefix, and so need no beam
        pending = search_in_batches(pending, 1)
    search_in_batches(pending, beam_width)
    return [
        [Alternative(target, min(1, math.exp(score))) for target, score in targets[source].items()]
        for source in sources
    ]


def _run_beam(
    engine: Engine, count: int, width: int, targets: Mapping[str, _TopTargets]
) -> list[str]:
    """Updates `targets`, and returns the sources for which a pruned prefix might have won.

    Each row is a prefix of one source's target, and the rows of a source are consecutive.
    """
    model, codec, sources = engine.model, engine.model.pair_codec, list(targets)
    log_probs, state, _ = engine.prefill(sources)
    source_ids: Ids = np.arange(len(sources))
    scores = np.zeros(len(sources))
    prefixes = np.zeros((len(sources), 0), int)
    max_lengths = np.array([max(model.corpus.longest_item or 0, 2 * len(x) + 10) for x in sources])
    max_lengths = np.minimum(max_lengths, pairs.MAX_LENGTH)
    min_scores = np.array([min(top.values(), default=-np.inf) for top in targets.values()])
    pruned_scores = np.full(len(sources), -np.inf)
    suppressed_ids = [UNKNOWN, model.tokenizer.index(pairs.DELIMITER)]
    margin = _BEAM_MARGIN if count == 1 else np.inf
    while True:
        totals = scores[:, None] + log_probs
        totals[:, suppressed_ids] = totals[max_lengths[source_ids] == prefixes.shape[1]] = -np.inf
        totals[:, codec.end] = scores + log_probs[:, codec.end] if prefixes.size else -np.inf
        rows, tokens = _select_candidates(totals, source_ids, min_scores, width, margin)
        scores, totals[rows, tokens] = totals[rows, tokens], -np.inf
        np.maximum.at(pruned_scores, source_ids, totals.max(1))
        source_ids, is_eos = source_ids[rows], tokens == codec.end
        finished = (
            x.tolist() for x in (source_ids[is_eos], scores[is_eos], prefixes[rows[is_eos]])
        )
        for source_id, score, ids in zip(*finished, strict=True):
            source = sources[source_id]
            target = codec.decode(ids, source)
            min_scores[source_id] = _insert_target(targets[source], target, score, count)
        active = np.flatnonzero(~is_eos & (scores > min_scores[source_ids]))
        if not len(active):
            return [*compress(sources, pruned_scores > min_scores)]
        rows, tokens = rows[active], tokens[active]
        source_ids, scores = source_ids[active], scores[active]
        prefixes = np.column_stack([prefixes[rows], tokens])
        is_same = np.array_equal(rows, np.arange(len(log_probs)))
        log_probs, state = engine.step(tokens, state if is_same else state.select(rows))


def _select_candidates(
    totals: NDArray[np.float64],
    source_ids: Ids,
    min_scores: NDArray[np.float64],
    width: int,
    margin: float,
) -> tuple[Ids, Ids]:
    """Returns the rows and the tokens of each source's best `width` continuations."""
    if width == 1:
        return np.arange(len(totals)), totals.argmax(1)
    max_scores = np.full(len(min_scores), -np.inf)
    np.maximum.at(max_scores, source_ids, totals.max(1))
    thresholds = np.maximum(min_scores, max_scores - margin)
    rows, tokens = np.nonzero(totals > thresholds[source_ids, None])
    order = np.lexsort((-totals[rows, tokens], source_ids[rows]))
    rows, tokens = rows[order], tokens[order]
    ranks = np.arange(len(rows)) - source_ids[rows].searchsorted(source_ids[rows])
    return rows[ranks < width], tokens[ranks < width]


def _insert_target(top_targets: _TopTargets, target: str, score: float, count: int) -> float:
    """Keeps the best `count` targets, and returns the score that another must exceed."""
    top_targets[target] = max(score, top_targets.get(target, -math.inf))
    ranked = sorted(top_targets.items(), key=lambda item: -item[1])[:count]
    top_targets.clear()
    top_targets.update(ranked)
    return ranked[-1][1] if len(ranked) == count else -math.inf


def _find_unknown_characters(model: Model, source: str) -> set[str]:
    return set(model.pair_codec.normalize_case(source)).difference(model.corpus.source_characters)


def _warn_of_unknown_characters(model: Model, sources: list[str]) -> bool:
    if unknown := _find_unknown_characters(model, "".join(sources)):
        message = "%s has never seen %s in a source, so their translations are unreliable."
        log.warning(message, model.name, format_token_list(unknown))
    return bool(unknown)


def _warn_of_long_source(model: Model, sources: list[str]) -> bool:
    """A model records only its longest pair, so the source's part of that is estimated."""
    corpus, longest = model.corpus, max(sources, key=len, default="")
    max_length = (corpus.longest_item or 0) * corpus.pair_steps[0] / max(1, corpus.mean_item)
    if is_too_long := 0 < _LONG_SOURCE_RATIO * max_length < len(longest):
        log.warning(
            f"the source {longest[:50]!r} has {len(longest):,} characters, and {model.name} was"
            f" trained on sources of up to about {max_length:.0f}, so the result is unreliable."
        )
    return is_too_long
