"""Selects the validation split of a corpus: blocks of running text, or whole items.

Text that matches one of the `fingerprints` of a pretrained model is never used for validation.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from charrnn.data import dedup, spans
from charrnn.data.corpus import CorpusInfo
from charrnn.data.fingerprint import Fingerprint
from charrnn.data.spans import Flags, Hashes, Spans
from charrnn.data.token_sequence import TokenSequence
from charrnn.data.tokenizer import Ids

DEFAULT_FRACTION = 0.1
TINY_CORPUS, TINY_FRACTION = 5000, 0.05  # a tiny corpus needs nearly all its text for training
# The standard error of a loss is about 1.6 / sqrt(characters): 0.007 for a corpus of a million.
VALID_SIZE_PER_SQRT, MAX_VALID_SIZE = 50, 250_000
MAX_PAIR_FRACTION = 0.04  # with a few thousand pairs, each further training pair still helps
MAX_ELIGIBLE_FRACTION = 0.2  # of the eligible text, where only part of the corpus is eligible
# A block is short compared with most files, and long compared with the context read before it.
BLOCK_SIZE, MIN_BLOCK_SIZE = 800, 100
MIN_BLOCKS, MAX_BLOCKS = 12, 512
MIN_ITEMS_TO_SPLIT_LABEL = 5
# An item with this count, or this fraction of the rows, will occur in new data too.
FREQUENT_COUNT, FREQUENT_FRACTION = 5, 0.02
# If frequent items fill this fraction of the rows, every repeated item counts as frequent.
MIN_COUNTED_FRACTION = 0.25
SHARD_SIZE = 1 << 25  # items are counted and shuffled within shards of this many tokens


class Split(NamedTuple):
    train: Spans
    valid: Spans
    repeats: Spans  # duplicate items, which are in neither split
    learned_size: int  # an estimate of the tokens that the pretrained model was trained on


def fit_fraction(size: int, has_pairs: bool) -> float:
    """Returns the default `valid_fraction`. A larger corpus varies more, so it needs more text."""
    valid_size = min(MAX_VALID_SIZE, VALID_SIZE_PER_SQRT * math.sqrt(size))
    fraction = TINY_FRACTION if size < TINY_CORPUS else float(f"{valid_size / size:.3g}")
    return min(fraction, MAX_PAIR_FRACTION if has_pairs else DEFAULT_FRACTION)


def split_blocks(
    text: TokenSequence, fraction: float, fingerprints: Sequence[Fingerprint], train_only: Spans
) -> Split:
    """Spreads blocks evenly outside `train_only`, aligned to line starts where possible."""
    learned = _find_learned_passages(text, fingerprints)
    eligible = spans.complement(np.concatenate([learned, train_only]), len(text))
    size = spans.sum_lengths(eligible)
    blocks, max_shift = plan_blocks(size, _scale_fraction(fraction, size / len(text)))
    # Convert positions within the eligible text to positions within the whole.
    ends, selected = spans.get_lengths(eligible).cumsum(), []
    for start, stop in blocks:
        for index in range(ends.searchsorted(start, "right"), ends.searchsorted(stop) + 1):
            bounds = eligible[index]
            edges = (np.array([start, stop]) + bounds[1] - ends[index]).clip(*bounds)
            line_starts = [_find_line_start(text, edge, max_shift) for edge in edges]
            selected.append(np.clip(line_starts, *bounds))
    valid = spans.merge(np.array(selected, np.int64).reshape(-1, 2))
    learned_size = spans.sum_lengths(learned.clip(0, len(text)))
    return Split(spans.complement(valid, len(text)), valid, spans.from_bounds(), learned_size)


def plan_blocks(size: int, fraction: float) -> tuple[list[tuple[int, int]], int]:
    """Returns evenly spaced spans in `size` tokens, and the maximum shift of their edges."""
    valid_size = round(size * fraction)
    if not valid_size:
        return [], 0
    min_count = min(MIN_BLOCKS, max(1, valid_size // MIN_BLOCK_SIZE))
    count = min(MAX_BLOCKS, max(min_count, valid_size // BLOCK_SIZE))
    length, period = valid_size // count, size // count
    offset = (period - length + 1) // 2
    starts = [size * index // count + offset for index in range(count)]
    return [(start, start + length) for start in starts], min(length, period - length) // 3


def restore_blocks(info: CorpusInfo, fraction: float, size: int) -> Split:
    """Returns the stored split of running text. Without `valid_blocks`, validation text is last."""
    tail = [(info.train_characters, size)] if fraction else []
    valid = np.array(info.valid_blocks or tail, np.int64).reshape(-1, 2).clip(0, size)
    return Split(spans.complement(valid, size), valid, spans.from_bounds(), size)


def split_items(
    text: TokenSequence,
    fraction: float,
    fingerprints: Sequence[Fingerprint],
    seed: int,
    keep_repeats: bool,
) -> Split:
    """Assigns items by their hashes, and shuffles those of the training split."""
    rng = np.random.default_rng(seed)
    salt = rng.integers(1 << 64, size=2, dtype=np.uint64) | np.uint64(1)
    train, valid, repeats = [], [], []
    start, learned_size, seen_labels = 0, 0, set[int]()
    while start < len(text):
        shard = text[start : start + SHARD_SIZE]
        all_items = shard.find_lines()
        keys = group_keys = shard.hash_spans(shard.find_sources(all_items))
        is_kept = np.ones(len(all_items), bool)
        if not keep_repeats:
            item_keys = keys if text.pair_delimiter is None else shard.hash_spans(all_items)
            is_kept = ~dedup.find_surplus_items(item_keys + shard.get_labels(all_items))
            group_keys = keys[dedup.group_items(shard, all_items, keys)]
        items, keys, group_keys = all_items[is_kept], keys[is_kept], group_keys[is_kept]
        is_eligible, learned_fraction = _find_unlearned_items(shard, items, keys, fingerprints)
        learned_size += round(learned_fraction * spans.sum_lengths(items))
        ranks, counts = dedup.count_occurrences(keys)
        if (group_keys != keys).any():  # a group is eligible only as a whole, and if it is small
            max_size = max(fraction, dedup.MAX_GROUP_FRACTION) * len(items)
            is_eligible &= dedup.count_occurrences(group_keys)[1] <= np.maximum(counts, max_size)
            is_eligible &= ~np.isin(group_keys, group_keys[~is_eligible])

        # A group goes to one split, except that the rows of a frequent item are drawn separately.
        is_frequent = counts >= max(2, min(FREQUENT_COUNT, FREQUENT_FRACTION * len(items)))
        is_frequent &= text.pair_delimiter is None
        if is_frequent.mean() >= MIN_COUNTED_FRACTION:
            is_frequent |= is_eligible & (counts > 1)
        is_drawn = is_eligible | is_frequent
        keys = (group_keys ^ salt[0]) * salt[1]
        draws = keys / 2**64
        if len(shard) == len(text):  # quantiles make the fraction exact
            distinct = np.unique(keys[is_drawn])
            draws = distinct.searchsorted(keys) / max(1, len(distinct))
        draws = np.where(is_frequent, (ranks + draws) / counts, draws)
        is_valid = is_drawn & (draws < _scale_fraction(fraction, is_drawn.mean()))
        if text.labels is not None and fraction:
            movable = np.flatnonzero(is_eligible & ~is_frequent)
            _balance_labels(is_valid, keys, shard.get_labels(items), movable, seen_labels)
        if is_valid.all():
            is_valid = keys != keys.max()
        train.append(start + rng.permutation(items[~is_valid]))
        valid.append(start + items[is_valid])
        repeats.append(start + all_items[~is_kept])
        start += int(all_items[-1, 1])
    return Split(np.vstack(train), np.vstack(valid), np.vstack(repeats), learned_size)


def _find_unlearned_items(
    text: TokenSequence, items: Spans, keys: Hashes, fingerprints: Sequence[Fingerprint]
) -> tuple[Flags, float]:
    """Returns which items match no fingerprint, and an estimate of the learned fraction."""
    is_unlearned = spans.count_overlap(_find_learned_passages(text, fingerprints), items) == 0
    learned_fraction = 1 - float(is_unlearned.mean())
    for fingerprint in fingerprints:
        if fingerprint.of_items:
            is_learned, estimate = fingerprint.find_learned_items(keys)
            is_unlearned &= ~is_learned
            learned_fraction = max(learned_fraction, estimate)
    return is_unlearned, learned_fraction


def _find_learned_passages(text: TokenSequence, fingerprints: Sequence[Fingerprint]) -> Spans:
    passages = [x.find_learned_passages(text) for x in fingerprints if not x.of_items]
    return spans.merge(np.concatenate([spans.from_bounds(), *passages]))


def _scale_fraction(fraction: float, eligible_fraction: float) -> float:
    """Converts a `fraction` of the whole text to a fraction of the eligible text."""
    return min(fraction / (eligible_fraction or 1), max(fraction, MAX_ELIGIBLE_FRACTION))


def _find_line_start(text: TokenSequence, position: int, max_distance: int) -> int:
    """Returns the nearest line start within `max_distance`, or else `position`."""
    first = max(0, position - max_distance)
    starts = first + 1 + np.flatnonzero(text.ids[first : position + max_distance] == text.line_end)
    return int(starts[np.abs(starts - position).argmin()]) if len(starts) else position


def _balance_labels(
    is_valid: Flags, keys: Hashes, labels: Hashes, movable: Ids, seen_labels: set[int]
) -> None:
    """For each unseen label whose items are all in one split, moves a group to the other."""
    order = np.argsort(labels, kind="stable")
    label_rows = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    label_rows = [rows for rows in label_rows if int(labels[rows[0]]) not in seen_labels]
    seen_labels.update(int(labels[rows[0]]) for rows in label_rows)
    for rows in label_rows:
        if not is_valid[rows].any():
            candidates = np.unique(keys[np.intersect1d(rows, movable, assume_unique=True)])
            if len(candidates) >= MIN_ITEMS_TO_SPLIT_LABEL:
                is_valid |= keys == candidates[0]
    for rows in label_rows:
        if is_valid[rows].all():
            is_valid &= keys != keys[rows].max()
