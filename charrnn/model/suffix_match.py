"""The copy head's input: the earlier occurrences of the last few tokens in the same text.

For each of the model's `match_lengths`, the latest few occurrences of the suffix of that length
are its matches. The token that followed one is its candidate. A match is stored as one number,
candidate * MATCH_KINDS + kind, which is 0 if there is no such occurrence. `find_matches` sorts a
known text, and `SuffixScan` follows one that grows a token at a time.
"""

import copy

import numpy as np
from numpy.typing import NDArray

from charrnn.data.tokenizer import Ids
from charrnn.model.config import AGE_BUCKETS, MATCH_KINDS, OCCURRENCES, ModelConfig
from charrnn.model.ops import Ops, Value

BoolArray = NDArray[np.bool_]
_BUCKET_STARTS = 4 ** np.arange(AGE_BUCKETS)
_BUCKETS = _BUCKET_STARTS.searchsorted(np.arange(1, _BUCKET_STARTS[-1] + 1), "right")
"""Indexed by a match's age minus 1. Any greater age has the last bucket."""
_BUCKETS_BY_BITS = [min(AGE_BUCKETS, (bit_count + 1) // 2) for bit_count in range(64)]
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_CHUNK_SIZE = 1 << 17  # positions that are sorted together, so that they fit in a CPU's cache
_POSITION_BITS = 22  # enough for a chunk and the longest context. The other 42 hold a hash.
_GROWTH = 128  # columns that a `Matcher` adds at a time
_NUMPY = Ops()


def get_match_dtype(config: ModelConfig) -> np.dtype[np.integer]:
    return np.min_scalar_type(config.vocab_size * MATCH_KINDS)


def _encode_matches(ops: Ops, candidates: Value, buckets: Value, size: int) -> Value:
    """Both are (batch, OCCURRENCES * size), and `candidates` holds token + 1, or 0 for no match. A
    match's kind is its age bucket and the number of other occurrences with the same candidate."""
    parts = ops.split(candidates, [size] * OCCURRENCES)
    kinds = buckets
    for shift in range(1, OCCURRENCES):
        rotated = ops.concatenate(parts[shift:] + parts[:shift])
        kinds = kinds + ops.equal(candidates, rotated) * AGE_BUCKETS
    return ((candidates - 1) * MATCH_KINDS + kinds) * ops.minimum(candidates, 1)


def find_matches(
    config: ModelConfig, ids: Ids, is_start: BoolArray, mask: BoolArray | None = None
) -> Ids:
    """Returns the matches after each token, (tokens, slots). A text begins at each `is_start`.

    Only the rows in `mask` are filled in.
    """
    matches = np.zeros((len(ids), config.match_slots), get_match_dtype(config))
    overlap, size = config.context + config.match_lengths[-1], max(_CHUNK_SIZE, config.context)
    for start in range(0, len(ids), size):
        first = max(0, start - overlap)
        first += int(np.flatnonzero(is_start[first : start + 1]).max(initial=0))
        chunk = slice(first, start + size)
        chunk_mask = np.ones(len(ids[chunk]), bool) if mask is None else mask[chunk].copy()
        chunk_mask[: start - first] = False
        if chunk_mask.any():
            chunk_matches = _match_chunk(config, ids[chunk], is_start[chunk], chunk_mask)
            matches[chunk][chunk_mask] = chunk_matches.reshape(config.match_slots, -1).T
    return matches


def _match_chunk(config: ModelConfig, ids: Ids, is_start: BoolArray, mask: BoolArray) -> Ids:
    """Returns (occurrences, lengths, tokens in `mask`). Sorting the positions by a hash of their
    suffix puts each one directly after the earlier occurrences of that suffix."""
    indices = np.arange(len(ids), dtype=np.int32)
    offsets = (indices - np.maximum.accumulate(indices * is_start))[mask]
    positions, lengths = indices[mask], config.match_lengths
    matches = np.empty((OCCURRENCES, len(lengths), len(positions)), get_match_dtype(config))
    tokens, hashes = ids.astype(np.uint64), np.zeros(len(ids), np.uint64)
    shifted_ids, buckets = ids.astype(np.int32) + 1, _BUCKETS.astype(np.int32)
    low_bits, lags = np.uint64((1 << _POSITION_BITS) - 1), np.arange(1, OCCURRENCES + 1)[:, None]
    for length in range(1, lengths[-1] + 1):
        hashes[length - 1 :] += tokens[: max(0, len(ids) - length + 1)]
        hashes *= _MULTIPLIER
        if length not in lengths:
            continue
        keys = np.sort(hashes & ~low_bits | indices.astype(np.uint64))
        ranks = np.empty(len(ids), np.intp)
        ranks[(keys & low_bits).astype(np.intp)] = indices
        ranks = ranks[mask]
        # Between equal hashes, the difference of two keys is that of their positions.
        gaps = keys.take(ranks) - keys.take(ranks - lags, mode="clip")
        ages = np.minimum(gaps, low_bits).astype(np.int32)  # (occurrences, tokens)
        is_match = (ages <= np.minimum(config.context, offsets - (length - 1))) & (ranks >= lags)
        candidates = shifted_ids.take(positions - ages + 1, mode="clip") * is_match
        age_buckets = buckets.take(ages - 1, mode="clip").reshape(1, -1)
        encoded = _encode_matches(_NUMPY, candidates.reshape(1, -1), age_buckets, len(positions))
        matches[:, lengths.index(length)] = encoded.reshape(ages.shape)
    return matches


class SuffixScan:
    """Finds the matches of growing texts, over `Ops`. Its state is two arrays (batch, width), which
    start as zeros and in which column i stands for an age of i + 1.

    `text` holds the latest tokens plus 1, newest first. `runs` holds the length of the suffix that
    also occurred at each age. The last column means no match, so `width` is at most `context` + 1.
    """

    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        self.ops, self.max_run = ops, config.match_lengths[-1]
        self.lengths = ops.to_device(np.array(config.match_lengths, np.uint8)[:, None])
        self.buckets = ops.to_device(_BUCKETS)

    def append_tokens(self, tokens: Value, text: Value, runs: Value) -> tuple[Value, Value]:
        """`tokens` is (batch,). Returns the next `text` and `runs`."""
        ops = self.ops
        newest = ops.cast(ops.unsqueeze(tokens + 1), text.dtype)
        is_equal = ops.cast(ops.equal(text, newest), runs.dtype)
        runs = (runs + 1 - ops.equal(runs, self.max_run)) * is_equal
        return ops.concatenate([newest, ops.slice(text, 0, -2), ops.slice(text, -1)]), runs

    def get_matches(self, text: Value, runs: Value) -> Value:
        """Returns int64 (batch, slots)."""
        ops = self.ops
        columns = ops.find_first(runs, self.lengths, OCCURRENCES)
        candidates = ops.cast(ops.gather(text, columns), np.int64)
        buckets = ops.take(self.buckets, ops.minimum(columns, len(_BUCKETS) - 1))
        return _encode_matches(ops, candidates, buckets, len(self.lengths))


class Matcher:
    """Holds the state of a `SuffixScan` on the device of `ops`, only as wide as its texts need."""

    def __init__(self, config: ModelConfig, prompts: Ids, ops: Ops = _NUMPY) -> None:
        """`prompts` is (time, batch), with PAD before a shorter text."""
        self.ops, self.context = ops, config.context
        self.scan, dtype = SuffixScan(config, ops), np.min_scalar_type(config.vocab_size)
        # No run is longer than `max_run`, so the older tokens are copied without a scan.
        older, latest = prompts[: -self.scan.max_run], prompts[-self.scan.max_run :]
        text = np.pad(older[::-1][: self.context].T + 1, ((0, 0), (0, 1))).astype(dtype)
        self.text, self.runs = map(ops.to_device, (text, np.zeros(text.shape, np.uint8)))
        self.length = len(older)
        self._reserve(len(latest) + 1)
        for tokens in ops.to_device(latest):
            self.text, self.runs = self.scan.append_tokens(tokens, self.text, self.runs)
        self.device_matches = self.scan.get_matches(self.text, self.runs)

    @staticmethod
    def estimate_row_bytes(config: ModelConfig, tokens: int) -> int:
        """Returns a row's peak memory after `tokens` tokens, with one step's temporary arrays."""
        return 10 * (min(config.context, tokens) + _GROWTH) if config.context else 0

    @property
    def matches(self) -> Ids:
        """After the latest token, as (batch, slots) on the host."""
        return self.ops.to_host(self.device_matches)

    def __getitem__(self, rows: Ids | slice) -> "Matcher":
        selected = copy.copy(self)
        selected.text, selected.runs = self.text[rows], self.runs[rows]
        selected.device_matches = self.device_matches[rows]
        return selected

    def read(self, tokens: Value) -> None:
        """Appends `tokens` (batch,), which are on the device."""
        self._reserve(1)
        self.text, self.runs = self.scan.append_tokens(tokens, self.text, self.runs)
        if self.ops.xp is np:
            rows = np.flatnonzero(self.runs.max(1) >= self.scan.lengths[0])
            if 2 * len(rows) < len(self.runs):  # most rows have no match
                self.device_matches = np.zeros_like(self.device_matches)
                if len(rows):
                    matches = self.scan.get_matches(self.text[rows], self.runs[rows])
                    self.device_matches[rows] = matches
                return
        self.device_matches = self.scan.get_matches(self.text, self.runs)

    def _reserve(self, token_count: int) -> None:
        self.length += token_count
        batch_size, width = self.text.shape
        if width <= min(self.length, self.context):
            new_width = min(self.length + _GROWTH, self.context) + 1
            zeros = self.ops.to_device(np.zeros((batch_size, new_width - width), np.uint8))
            self.text = self.ops.concatenate([self.text, zeros])
            self.runs = self.ops.concatenate([self.runs, zeros])


class StringMatcher:
    """A `Matcher` of one text on the host. For a single row, the scan's forty calls to NumPy would
    add a third to each step, so this searches a string instead."""

    def __init__(self, config: ModelConfig, prompt: Ids) -> None:
        self.config, self.text = config, ""
        self.read(prompt)

    def __getitem__(self, rows: Ids | slice) -> "Matcher | StringMatcher":
        if len(np.zeros(1)[rows]) == 1:
            return copy.copy(self)
        return Matcher(self.config, np.fromiter(map(ord, self.text), np.int32)[:, None])[rows]

    def read(self, tokens: Ids) -> None:
        lengths, context = self.config.match_lengths, self.config.context
        self.text = text = self.text[-context - lengths[-1] :] + "".join(map(chr, tokens.tolist()))
        matches, size, find = [0] * (OCCURRENCES * len(lengths)), len(text), text.rfind
        # A longer suffix ends only where a shorter one does, so each search narrows the next.
        min_end, max_end = size - context, size - 1
        for index, length in enumerate(lengths if text else ()):
            suffix, start, stop, ends = text[-length:], max(0, min_end - length), max_end, []
            for _ in range(OCCURRENCES):
                if (position := find(suffix, start, stop)) < 0:
                    break
                stop = position + length - 1
                ends.append(stop + 1)
            if not ends:
                break
            min_end, max_end = ends[-1] if position < 0 else min_end, ends[0]
            candidates = [text[end] for end in ends]
            for end, candidate in zip(ends, candidates, strict=True):
                kind = _BUCKETS_BY_BITS[(size - end).bit_length()]
                kind += AGE_BUCKETS * (candidates.count(candidate) - 1)
                matches[index] = ord(candidate) * MATCH_KINDS + kind
                index += len(lengths)
        self.matches = self.device_matches = np.array([matches])


def create_matcher(config: ModelConfig, prompts: Ids, ops: Ops = _NUMPY) -> Matcher | StringMatcher:
    if prompts.shape[1] == 1 and ops.xp is np:
        return StringMatcher(config, prompts[:, 0])
    return Matcher(config, prompts, ops)
