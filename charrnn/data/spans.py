"""Sets of positions in a text, as arrays of (start, stop) rows, and hashes of their contents."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from charrnn.data.tokenizer import Ids

Spans = NDArray[np.int64]
Hashes = NDArray[np.uint64]
Flags = NDArray[np.bool_]
CHUNK_SIZE = 1 << 22  # the maximum number of tokens that are copied or hashed at once
HASH_BASE = 0x9E3779B97F4A7C15


def from_bounds(starts: ArrayLike = (), stops: ArrayLike = ()) -> Spans:
    return np.stack([np.asarray(starts, np.int64), np.asarray(stops, np.int64)], 1)


def get_lengths(spans: Spans) -> Ids:
    return spans[:, 1] - spans[:, 0]


def sum_lengths(spans: Spans) -> int:
    return int(get_lengths(spans).sum())


def find_runs(flags: Flags) -> Spans:
    """Returns the runs of true values."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def merge(spans: Spans) -> Spans:
    """Returns the same positions as sorted spans that neither overlap nor touch."""
    spans = spans[get_lengths(spans) > 0]
    starts, stops = np.sort(spans[:, 0]), np.sort(spans[:, 1])
    is_gap = starts[1:] > stops[:-1]
    return from_bounds(np.r_[starts[:1], starts[1:][is_gap]], np.r_[stops[:-1][is_gap], stops[-1:]])


def complement(spans: Spans, size: int) -> Spans:
    return merge(np.r_[0, merge(spans).clip(0, size).ravel(), size].reshape(-1, 2))


def count_covered(spans: Spans, indices: Ids) -> Ids:
    """Counts the positions of the merged `spans` that precede each index."""
    totals = np.r_[0, get_lengths(spans).cumsum()]
    span_counts = spans[:, 0].searchsorted(indices)
    counts: Ids = totals[span_counts] - np.maximum(0, np.r_[0, spans[:, 1]][span_counts] - indices)
    return counts


def count_overlap(spans: Spans, queries: Spans) -> Ids:
    """Counts the positions of the merged `spans` in each span of `queries`."""
    return np.diff(count_covered(spans, queries))[:, 0]


def contains(spans: Spans, indices: Ids) -> Flags:
    """Whether each index is in one of the merged `spans`."""
    return (spans.ravel().searchsorted(indices, "right") % 2).astype(bool)


def group_by_size(spans: Spans, size: int = CHUNK_SIZE) -> list[Spans]:
    """Returns consecutive groups of whole spans, of about `size` positions each."""
    bounds = np.flatnonzero(np.diff((get_lengths(spans).cumsum() - 1) // size)) + 1
    return np.split(spans, bounds) if len(spans) else []


def list_positions(spans: Spans) -> Ids:
    lengths = get_lengths(spans)
    positions: Ids = np.repeat(spans[:, 1] - lengths.cumsum(), lengths)
    positions += np.arange(len(positions))
    return positions


def hash_spans(ids: Ids, starts: Ids, stops: Ids) -> Hashes:
    """Returns polynomial hashes, from prefix sums modulo 2**64. The high bits are best mixed."""
    powers = np.full(len(ids) + 1, HASH_BASE, np.uint64).cumprod()
    sums = np.zeros(len(ids) + 1, np.uint64)
    np.add(ids, 1, out=sums[1:], dtype=np.uint64, casting="unsafe")
    sums[1:] *= powers[:-1]
    sums.cumsum(out=sums)
    # Multiplying by these divides each sum by the power at its start.
    factors = powers[len(ids) - starts] * np.uint64(pow(HASH_BASE, -len(ids) - 1, 2**64))
    hashes: Hashes = (sums[stops] - sums[starts]) * factors
    return hashes
