"""The `fill` job: restores masked characters from the text on both sides of them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from charrnn.checkpoint.model_file import Model
from charrnn.data import mask
from charrnn.data.tokenizer import PAD, UNKNOWN, Ids, to_code_points
from charrnn.errors import CharrnnError, SettingError, format_option_name
from charrnn.generation.predict import Candidate
from charrnn.inference.engine import Engine
from charrnn.io import decoding
from charrnn.model.config import BIDIRECTIONAL_CONTEXT as CONTEXT
from charrnn.model.ops import Ops

_CANDIDATE_COUNT, _NEIGHBOURHOOD_RADIUS, _MAX_ROUNDS = 5, 4, 12
_GAP_ID = PAD - 1


@dataclass(frozen=True)
class Gap:
    position: int
    candidates: list[Candidate]


@dataclass(frozen=True)
class Filled:
    text: str
    gaps: list[Gap]


def fill(
    model: Model,
    batches: Iterable[Sequence[str]],
    gap: str = "_",
    device: str = "auto",
    stream: bool = False,
) -> Iterator[list[Filled]]:
    if not model.config.bidirectional:
        model.require_unidirectional("fill a gap")
        raise CharrnnError(
            f"{model.name} reads only from left to right, and `fill` needs both sides of a gap."
            f" Train a model with {format_option_name('bidirectional')}."
        )
    gap = decoding.normalize(gap)
    if len(gap) != 1:
        raise SettingError(f"{format_option_name('gap')} must be one character, not {gap!r}")
    engine = None
    for batch in batches:
        lines = [decoding.normalize(line) for line in batch]
        ids = _encode_lines(model, lines, gap)
        gap_indices = np.flatnonzero(ids == _GAP_ID)
        ids[gap_indices] = UNKNOWN  # the mask token in training
        engine = engine or Engine.create_for_scoring(
            model, device, "auto", 2 * CONTEXT, len(gap_indices), stream
        )
        candidates = _predict_gaps(engine, ids, gap_indices)
        yield [_fill_line(line, gap, candidates) for line in lines]


def _encode_lines(model: Model, lines: list[str], gap: str) -> Ids:
    """Returns one array, with enough padding that no context window spans two lines."""
    parts = [padding := np.full(CONTEXT, PAD, np.int32)]
    for line in lines:
        # A match of the model's mask is kept if it contains a gap, which must still be filled.
        matches = [
            (start, end) for start, end in model.mask.find(line) if gap not in line[start:end]
        ]
        text = mask.replace_matches(line, matches)
        ids = model.tokenizer.encode(text).astype(np.int32)
        ids[to_code_points(text) == ord(gap)] = _GAP_ID
        parts += [ids, padding]
    return np.concatenate(parts)


def _predict_gaps(engine: Engine, ids: Ids, gap_indices: Ids) -> Iterator[list[Candidate]]:
    """Fills the most confident gap of each neighbourhood first, as context for the others."""
    tokenizer = engine.model.tokenizer
    excluded_ids = list({UNKNOWN, tokenizer.start, tokenizer.index(mask.PLACEHOLDER)})
    count = min(_CANDIDATE_COUNT, len(tokenizer) - len(excluded_ids))
    top_ids = np.zeros((len(gap_indices), count), int)
    top_probs = np.zeros(top_ids.shape, np.float32)
    batch_size = max(1, 4 * engine.max_tokens // (2 * CONTEXT + 1))
    pending = np.arange(len(gap_indices))
    for _ in range(_MAX_ROUNDS):
        if not len(pending):
            break
        for rows in np.array_split(pending, math.ceil(len(pending) / batch_size)):
            windows = ids[gap_indices[rows] + np.arange(-CONTEXT, CONTEXT + 1)[:, None]]
            logits = engine.arrays.to_host(engine.compute_logits_at(windows, CONTEXT))
            logits[:, excluded_ids] = -np.inf
            top_ids[rows] = np.argsort(-logits)[:, :count]
            top_probs[rows] = np.take_along_axis(Ops().softmax(logits), top_ids[rows], 1)
        indices, confidences = gap_indices[pending], np.zeros(len(ids), np.float32)
        confidences[indices] = top_probs[pending, 0]
        neighbourhoods = sliding_window_view(confidences, 2 * _NEIGHBOURHOOD_RADIUS + 1)
        is_best = neighbourhoods[indices - _NEIGHBOURHOOD_RADIUS].argmax(1) == _NEIGHBOURHOOD_RADIUS
        ids[indices[is_best]] = top_ids[pending[is_best], 0]
        pending = pending[~is_best]
    for row_ids, row_probs in zip(top_ids, top_probs.tolist(), strict=True):
        yield list(map(Candidate, tokenizer.decode(row_ids), row_probs))


def _fill_line(line: str, gap: str, candidates: Iterator[list[Candidate]]) -> Filled:
    characters = list(line)
    gaps = [Gap(index, next(candidates)) for index, x in enumerate(line) if x == gap]
    for filled_gap in gaps:
        characters[filled_gap.position] = filled_gap.candidates[0].character or ""
    return Filled("".join(characters), gaps)
