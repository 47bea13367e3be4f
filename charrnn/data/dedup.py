"""Finds duplicated text, such as drafts and quoted mail.

A duplicate in both splits would understate the validation loss, and duplicates in the
training text make the layers rely too much on the n-gram embedding. Only exact duplicates are
removed. Texts that only have a passage in common are kept, in the same split.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from charrnn.data import spans
from charrnn.data.spans import Flags, Hashes, Spans
from charrnn.data.token_sequence import NGRAM_LENGTH, TokenSequence
from charrnn.data.tokenizer import Ids, Tokenizer

_MIN_STRIDE, _MAX_NGRAMS = 4, 4_000_000
# An edit interrupts a copy for at most _MAX_GAP tokens, and shifts the rest by under _MAX_DRIFT.
_MAX_GAP, _MAX_DRIFT = 128, 64
# A passage is a copy if it has this many tokens per occurrence. A refrain or a line of a log is
# short for its number of occurrences.
MIN_TOKENS_PER_OCCURRENCE = 64
# A chorus recurs within this distance, and fills less than this fraction of it.
MAX_CHORUS_DISTANCE, MAX_CHORUS_FRACTION = 2000, 0.6
MAX_SEGMENT_LENGTH = 256  # a longer line is compared sentence by sentence
MIN_SHARED_LENGTH = 128  # of a passage that links two items
MAX_GROUP_FRACTION = 0.25  # a passage in more of the items is a template, and links none
# If the median item occurs more often, or there are fewer distinct ones, the counts are data.
MAX_COPIES, MIN_DISTINCT_ITEMS = 10, 20
# In a list that is repeated n times, n divides this fraction of the counts.
MIN_DIVISIBLE_FRACTION = 0.7


class _Matches(NamedTuple):
    """Passages that repeat earlier text, allowing for edits."""

    passages: Spans
    distances: Ids  # from each passage back to the first occurrence of its text
    lengths: Ids  # the number of matched tokens in each passage
    occurrence_counts: NDArray[np.float64]
    ngram_counts: Ids
    ngrams: Ids  # the position and the distance of each sampled n-gram, passage by passage


def find_copies(text: TokenSequence, alphabet: Tokenizer) -> tuple[Spans, Spans]:
    """For running text, returns the spans to remove and the spans to exclude from validation.

    Within a copied passage, a line that equals an earlier one is removed. Any other line is an
    edit, which is kept. The second result has those lines and their sources, as positions in the
    text that remains.
    """
    matches = _find_matches(text, text.labels, boundaries=np.zeros(0, np.int64))
    passages, distances, lengths, counts = matches[:4]
    is_copy = lengths >= MIN_TOKENS_PER_OCCURRENCE * counts
    is_copy &= (distances >= MAX_CHORUS_DISTANCE) | (lengths >= MAX_CHORUS_FRACTION * distances)
    if not is_copy.any():
        return spans.from_bounds(), spans.from_bounds()
    passages, distances = passages[is_copy], distances[is_copy, None]
    # The text between two matches is an edit, or too short to have been matched.
    padding = np.array([-_MAX_GAP, _MAX_GAP])
    copies = spans.merge(passages + padding) - padding
    regions = spans.merge(np.concatenate([copies, passages - distances]) + padding)

    segments = _split_segments(text, alphabet)
    segments = segments[spans.count_overlap(regions, segments) > 0]
    copied_lengths = spans.count_overlap(copies, segments)
    is_duplicate = count_occurrences(text.hash_spans(segments) + text.get_labels(segments))[0] > 0
    is_removed = is_duplicate & (copied_lengths > 0)
    removed = spans.merge(segments[is_removed])

    min_overlap = np.minimum(NGRAM_LENGTH, spans.get_lengths(segments) / 2)
    edits = segments[~is_removed & (copied_lengths >= min_overlap)]
    ngrams = matches.ngrams[is_copy.repeat(matches.ngram_counts)]
    ngrams = ngrams[ngrams[:, 0].argsort()]
    sources = edits - ngrams[:, 1:].take(ngrams[:, 0].searchsorted(edits[:, 0]), 0, mode="clip")
    overlap = spans.count_overlap(spans.merge(np.concatenate([edits, sources])), segments)
    shared = segments[overlap >= min_overlap]
    return removed, spans.merge(shared - spans.count_covered(removed, shared))


def group_items(text: TokenSequence, items: Spans, keys: Hashes) -> Ids:
    """Returns a group index for each item. Common passages and equal `keys` link items."""
    if spans.get_lengths(items).max() < MIN_SHARED_LENGTH:
        return np.arange(len(items))
    starts = items[:, 0]
    passages, distances, lengths, counts = _find_matches(text, None, starts)[:4]
    max_counts = np.minimum(
        MAX_COPIES * lengths / MIN_SHARED_LENGTH, MAX_GROUP_FRACTION * len(items)
    )
    is_link = (lengths >= MIN_SHARED_LENGTH) & (counts <= np.maximum(MAX_COPIES, max_counts))
    positions = np.stack([passages[:, 0], passages[:, 0] - distances])[:, is_link]
    links = starts.searchsorted(positions, "right") - 1
    _, first_indices, key_ids = np.unique(keys, return_index=True, return_inverse=True)
    roots = first_indices[key_ids]
    # Union-find over all links at once
    while (roots[links[0]] != roots[links[1]]).any():
        np.minimum.at(roots, roots[links].max(0), roots[links].min(0))
        while (roots[roots] != roots).any():
            roots = roots[roots]
    return roots


def find_surplus_items(keys: Hashes) -> Flags:
    """If the list is repeated n times, flags the occurrences of each item beyond count / n."""
    ranks, counts = count_occurrences(keys)
    distinct_counts = counts[ranks == 0]
    copy_count = round(float(np.median(distinct_counts)))
    is_regular = (distinct_counts % copy_count == 0).mean() >= MIN_DIVISIBLE_FRACTION
    if copy_count > MAX_COPIES or len(distinct_counts) < MIN_DISTINCT_ITEMS or not is_regular:
        copy_count = 1
    return ranks >= np.maximum(1, (counts / copy_count).round())


def count_occurrences(keys: Hashes) -> tuple[Ids, Ids]:
    """Returns, for each key, the number of equal keys before it and the total number."""
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.r_[True, np.diff(keys[order]) != 0])
    sizes = np.diff(starts, append=len(keys))
    ranks, counts = np.empty_like(order), np.empty_like(order)
    ranks[order] = np.arange(len(keys)) - starts.repeat(sizes)
    counts[order] = sizes.repeat(sizes)
    return ranks, counts


def _find_matches(text: TokenSequence, labels: Ids | None, boundaries: Ids) -> _Matches:
    """Only text with equal `labels` matches. No match or source continues past `boundaries`."""
    stride = max(_MIN_STRIDE, len(text) // _MAX_NGRAMS)
    positions, keys = text.sample_ngrams(stride)
    if labels is not None:
        keys += labels.take(positions).astype(np.uint64)
    _, key_ids, counts = np.unique(keys, return_inverse=True, return_counts=True)
    first_positions = np.full(len(counts), len(text))  # return_index would need a slower sort
    np.minimum.at(first_positions, key_ids, positions)
    distances = positions - first_positions[key_ids]
    # The n-grams of one copy lie at about the same distance from their first occurrences.
    order = np.flatnonzero(distances)
    order = order[np.argsort(distances[order] // _MAX_DRIFT, kind="stable")]
    positions, distances, counts = positions[order], distances[order], counts[key_ids[order]]
    is_start = np.diff(positions, prepend=-np.inf) > _MAX_GAP + stride
    is_start |= np.diff(distances // _MAX_DRIFT, prepend=-1) != 0
    for ends in (positions, positions - distances):
        is_start |= np.diff(boundaries.searchsorted(ends, "right"), prepend=-1) != 0
    starts = np.flatnonzero(is_start)
    sizes = np.diff(starts, append=len(positions))
    passages = spans.from_bounds(positions[starts], positions[starts + sizes - 1] + NGRAM_LENGTH)
    lengths = np.minimum(spans.get_lengths(passages), sizes * stride + NGRAM_LENGTH)
    lengths[sizes <= 2] = 0  # one or two n-grams can match by chance
    mean_counts = np.add.reduceat(counts, starts) / sizes
    ngrams = np.stack([positions, distances], 1)
    return _Matches(passages, distances[starts], lengths, mean_counts, sizes, ngrams)


def _split_segments(text: TokenSequence, alphabet: Tokenizer) -> Spans:
    """Returns the lines. Long ones are split after sentences, then at sampled n-grams."""
    stops = np.union1d(text.find_tokens([text.line_end]) + 1, [0, len(text)])
    sentence_ends = text.find_tokens(alphabet.encode(".!?。！？")) + 1
    for candidates in (sentence_ends, text.sample_ngrams(_MAX_DRIFT)[0]):
        is_long = np.diff(stops, prepend=0) > MAX_SEGMENT_LENGTH
        stops = np.union1d(stops, candidates[is_long[stops.searchsorted(candidates)]])
    return spans.from_bounds(stops[:-1], stops[1:])
