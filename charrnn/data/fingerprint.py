"""A small Bloom filter of a training text, with which fine-tuning detects text already learned.

Its false positive rate is over 25%. That suffices to find long passages and to select validation
items, but reveals little about whether any one string was in the corpus.
"""

import msgspec
import numpy as np

from charrnn.data import spans
from charrnn.data.spans import Flags, Hashes, Spans
from charrnn.data.token_sequence import NGRAM_LENGTH, TokenSequence
from charrnn.data.tokenizer import Ids

BITS_PER_ENTRY, MAX_ENTRIES = 3, 32_768
MAX_BYTES = 2 * BITS_PER_ENTRY * MAX_ENTRIES // 8
_MIN_STRIDE = 24
_MIN_RUN_LENGTH = 6  # this many consecutive false positives have a probability of 1 in 2,000
_MAX_ITEM_TOKENS = 1 << 25


class Fingerprint(msgspec.Struct, frozen=True):
    of_items: bool  # whether the entries are items or n-grams
    stride: int  # one candidate in `stride` is an entry
    bits: bytes

    def __post_init__(self) -> None:
        if not (self.bits and 0 < self.stride < 2**32):
            raise ValueError(f"a fingerprint has {len(self.bits)} bytes and stride {self.stride}")

    @classmethod
    def from_text(cls, text: TokenSequence, skipped: Spans) -> "Fingerprint":
        """Omits entries that overlap `skipped`, so that a guess at a key cannot be confirmed."""
        if text.has_items:
            text = text[:_MAX_ITEM_TOKENS]  # items are shuffled, so this is a random sample
            entries = text.find_sources(text.find_lines())
            keys = text.hash_spans(entries)
            stride = -(-len(keys) // MAX_ENTRIES)
            is_sampled = _is_sampled(keys, stride)
            entries, keys = entries[is_sampled], keys[is_sampled]
        else:
            stride = max(_MIN_STRIDE, -(-len(text) // MAX_ENTRIES))
            positions, keys = text.sample_ngrams(stride)
            entries = spans.from_bounds(positions, positions + NGRAM_LENGTH)
        keys = np.unique(keys[spans.count_overlap(skipped, entries) == 0])
        bits = np.zeros(8 * min(MAX_BYTES, 1 + BITS_PER_ENTRY * len(keys) // 8), bool)
        bits[_compute_bit_indices(keys, len(bits))] = True
        return cls(text.has_items, stride, np.packbits(bits).tobytes())

    def find_learned_passages(self, text: TokenSequence) -> Spans:
        """Each passage extends to the nearest non-matching n-gram on either side."""
        positions, keys = text.sample_ngrams(self.stride)
        runs = spans.find_runs(self._contains(keys))
        # Count distinct n-grams, since one recurring false positive would form a run.
        first_indices = np.sort(np.unique(keys, return_index=True)[1])
        runs = runs[spans.get_lengths(first_indices.searchsorted(runs)) >= _MIN_RUN_LENGTH]
        bounds = np.r_[0, positions, len(text)]
        stops = bounds[runs[:, 1] + 1] + NGRAM_LENGTH // 2
        return spans.merge(spans.from_bounds(bounds[runs[:, 0]], stops))

    def find_learned_items(self, keys: Hashes) -> tuple[Flags, float]:
        """Returns which items may have been learned, and a lower bound on the fraction that was."""
        is_sampled = _is_sampled(keys, self.stride)
        is_match = self._contains(np.unique(keys[is_sampled]))
        if not len(is_match):
            return is_sampled, 0.0
        false_positive_rate = np.unpackbits(np.frombuffer(self.bits, np.uint8)).mean()
        standard_error = np.sqrt(false_positive_rate * (1 - false_positive_rate) / len(is_match))
        excess = is_match.mean() - false_positive_rate - 2 * standard_error
        fraction = max(0.0, float(excess / max(1e-9, 1 - false_positive_rate)))
        return np.where(is_sampled, self._contains(keys), fraction > 0), fraction

    def _contains(self, keys: Hashes) -> Flags:
        bits: Flags = np.unpackbits(np.frombuffer(self.bits, np.uint8)).view(bool)
        return bits.take(_compute_bit_indices(keys, len(bits)))


def _compute_bit_indices(keys: Hashes, size: int) -> Ids:
    return ((keys >> 36) % size).astype(np.intp)


def _is_sampled(keys: Hashes, stride: int) -> Flags:
    return np.logical_not((keys >> 12 & 0xFFFFFF) % stride)
