"""Finds random-looking strings, such as keys and card numbers, which the loss must not learn.

There are two detectors. A key is long enough to be recognised by its spelling, so its number of
occurrences does not matter. A shorter string may be a year or a host name, and is selected only
if it occurs once.
"""

import numpy as np
from numpy.typing import NDArray

from charrnn.data import spans
from charrnn.data.dedup import count_occurrences
from charrnn.data.spans import Flags, Hashes, Spans, hash_spans
from charrnn.data.tokenizer import Ids, Tokenizer

MAX_SKIPPED_FRACTION = 0.02  # of the tokens, per detector; beyond it, such strings are the data
MIN_KEY_BUDGET = 256  # tokens, so that a short text can hold a few keys
# Given the previous letter, a letter of a word or a name costs about 4 bits, and a random one 7.
MIN_BITS_PER_CHARACTER, DIGIT_BITS, IRREGULAR_LETTER_BITS = 5.5, 8.0, 3.0
MIN_KEY_LENGTH, LONG_KEY_LENGTH, MAX_KEY_GAP = 12, 16, 12
MIN_STRING_LENGTH, MIN_DIGITS = 4, 3
MIN_UNIQUE_TRIGRAMS, MIN_UNIQUE_TRIGRAM_FRACTION = 3, 0.4
MIN_DIGIT_GROUP = 4  # a space between groups of this many digits is part of the string
_DELIMITERS = " \"'=,;:()[]{}<>/"
_FIELD_PREFIX_LENGTH = 4
_DELIMITER, _DIGIT, _LOWER, _UPPER, _PUNCTUATION = range(5)
_LETTERS = slice(ord("a"), ord("z") + 1)
_IS_CONSONANT = np.isin(np.arange(128), [*b"bcdfghjklmnpqrstvwxz"])
_BIGRAM_SAMPLE_SIZE, _PRIOR_COUNT = 1 << 20, 20

FloatArray = NDArray[np.float64]


def find_random_strings(ids: Ids, alphabet: Tokenizer, keys_only: bool = False) -> Spans:
    """Returns merged spans. Each chunk of `spans.CHUNK_SIZE` tokens is searched independently."""
    matches, offset = [], 0
    for chunk in np.array_split(ids, -(-len(ids) // spans.CHUNK_SIZE)):
        detector = _Detector(chunk, alphabet)
        matches.append(offset + detector.find_keys())
        if not keys_only:
            matches.append(offset + detector.find_unique_strings())
        offset += len(chunk)
    return spans.merge(np.concatenate(matches))


def compute_token_probs(ids: Ids, strings: Spans, tokenizer: Tokenizer) -> NDArray[np.float32]:
    """Returns the distribution that replaces each token of `strings`, or zeros without any.

    It reveals only the frequency of each character class, such as digits or capitals.
    """
    if not len(strings):
        return np.zeros(len(tokenizer), np.float32)
    classes = np.array([_classify_symbol(symbol) for symbol in tokenizer.symbols])
    sample = classes[ids.take(spans.list_positions(strings[:: 1 + len(strings) // 10_000]))]
    counts = np.bincount(sample[sample != _DELIMITER], minlength=classes.max() + 1)
    probs = counts[classes] / np.bincount(classes)[classes]
    return np.asarray(probs / probs.sum(), np.float32)


def find_unique_trigrams(ids: Ids) -> Flags:
    """Whether the trigram that ends at each position occurs only once."""
    vocab_size = int(ids.max()) + 1
    keys = ids[:-2].astype(np.uint32) * np.uint32(vocab_size) + ids[1:-1]
    keys = keys * np.uint32(vocab_size) + ids[2:]
    if vocab_size > 128:  # too many to count exactly in a small table
        keys = keys * np.uint32(0x9E3779B1) >> np.uint32(10)
    keys = keys.astype(np.intp)
    return np.concatenate([np.zeros(min(2, len(ids)), bool), (np.bincount(keys) == 1).take(keys)])


class _Detector:
    def __init__(self, ids: Ids, alphabet: Tokenizer) -> None:
        symbols = alphabet.symbols
        codes = [ord(symbol.lower()) if symbol and symbol.isascii() else 0 for symbol in symbols]
        self.ids = ids
        self.lowercase = np.array(codes, np.uint8).take(ids)
        self.classes = np.array([*map(_classify_symbol, symbols)], np.uint8).take(ids)
        self.is_digit = self.classes == _DIGIT
        self.is_inner_capital = self.classes == _UPPER
        self.is_inner_capital[1:] &= self.classes[:-1] == _LOWER
        self.in_string = self.classes != _DELIMITER
        groups = spans.find_runs(self.is_digit)
        groups = groups[spans.get_lengths(groups) >= MIN_DIGIT_GROUP]
        gaps = groups[:-1, 1][groups[1:, 0] == groups[:-1, 1] + 1]
        self.in_string[gaps] |= self.lowercase[gaps] == ord(" ")

    def find_keys(self) -> Spans:
        """A key is a chain of random alphanumeric segments, such as the groups of a UUID."""
        is_alphanumeric = (self.classes != _DELIMITER) & (self.classes != _PUNCTUATION)
        # Bigrams are counted over distinct segments, so a frequent key does not look familiar.
        sample = spans.find_runs(is_alphanumeric[: _BIGRAM_SAMPLE_SIZE // 4])
        sample = sample[np.unique(self._hash_spans(sample), return_index=True)[1]]
        bigram_bits = self._fit_bigram_bits(spans.list_positions(sample - [0, 1]))

        strings = spans.find_runs(self.in_string | (self.lowercase == ord("/")))
        strings = strings[spans.get_lengths(strings) >= MIN_KEY_LENGTH]
        in_long_string = np.zeros(len(self.ids), bool)
        in_long_string[spans.list_positions(strings)] = True
        segments = spans.find_runs(is_alphanumeric & in_long_string)
        digit_counts, lengths = _count_flags(self.is_digit, segments), spans.get_lengths(segments)
        # Short numbers are parts of dates, versions and IP addresses.
        segments = segments[lengths >= np.where(digit_counts == lengths, MIN_DIGIT_GROUP, 2)]
        is_random = _is_random(self._score_bigrams(segments, bigram_bits), segments)
        # A mixed-case segment is no evidence of a key, but is part of any key next to it.
        is_member = is_random | (_count_flags(self.is_inner_capital, segments) > 0)
        segments, is_random = segments[is_member], is_random[is_member]
        if not len(segments):
            return spans.from_bounds()

        string_indices = strings[:, 0].searchsorted(segments[:, 0], "right")
        gaps = segments[1:, 0] - segments[:-1, 1]
        is_break = (np.diff(string_indices) > 0) | (gaps > MAX_KEY_GAP)
        starts = np.flatnonzero(np.r_[True, is_break])
        keys = spans.from_bounds(segments[starts, 0], np.maximum.reduceat(segments[:, 1], starts))
        key_lengths = np.add.reduceat(spans.get_lengths(segments) * is_random, starts)
        is_long = key_lengths >= LONG_KEY_LENGTH
        is_key = is_long | (key_lengths >= MIN_KEY_LENGTH) & (_count_flags(self.is_digit, keys) > 0)
        is_padding = np.r_[False, self.ids[1:] == self.ids[:-1]]  # as in 0x0000000000000001
        is_key &= 2 * _count_flags(is_padding, keys) < key_lengths
        keys, is_long = keys[is_key], is_long[is_key]

        # A long key counts against the budget once. A shorter one may be a log's host name, so
        # each of its occurrences counts.
        hashes = self._hash_spans(keys)
        is_counted = ~is_long | (count_occurrences(hashes)[0] == 0)
        counted = keys[is_counted]
        budget = max(MIN_KEY_BUDGET, MAX_SKIPPED_FRACTION * len(self.ids))
        field_sizes = self._count_field_members(counted)
        selected = _select_within_budget(counted, field_sizes, spans.get_lengths(counted), budget)
        return keys.compress(np.isin(hashes, hashes[is_counted][selected]), 0)

    def find_unique_strings(self) -> Spans:
        """Returns strings that occur once, and have several digits or several unique trigrams."""
        strings = spans.find_runs(self.in_string)
        strings = strings[spans.get_lengths(strings) >= MIN_STRING_LENGTH]
        digit_counts = _count_flags(self.is_digit, strings)
        trigram_counts = _count_flags(find_unique_trigrams(self.ids), strings)
        is_random = trigram_counts >= np.maximum(
            MIN_UNIQUE_TRIGRAMS, MIN_UNIQUE_TRIGRAM_FRACTION * spans.get_lengths(strings)
        )
        # A rare word or identifier has unique trigrams too, but ordinary letter bigrams.
        words = np.flatnonzero(is_random & (digit_counts == 0))
        bigram_bits = self._fit_bigram_bits(np.arange(min(len(self.ids), _BIGRAM_SAMPLE_SIZE) - 1))
        left = spans.list_positions(strings[words] - [0, 1])
        bits = bigram_bits[self.lowercase[left], self.lowercase[left + 1]]
        is_random[words] = _is_random(bits, strings[words])
        is_random |= digit_counts >= MIN_DIGITS
        strings, evidence = strings[is_random], (2 * digit_counts + trigram_counts)[is_random]
        is_unique = count_occurrences(self._hash_spans(strings))[1] == 1
        field_sizes = self._count_field_members(strings)[is_unique]
        strings, budget = strings[is_unique], MAX_SKIPPED_FRACTION * len(self.ids)
        return strings[_select_within_budget(strings, field_sizes, evidence[is_unique], budget)]

    def _fit_bigram_bits(self, positions: Ids) -> FloatArray:
        """Returns -log2 P(letter | previous letter) by ASCII code, and 0 for other characters.

        Each bigram that starts at `positions` is left out of its own count.
        """
        bigrams = self.lowercase[positions].astype(np.intp) * 128 + self.lowercase[positions + 1]
        counts = np.bincount(bigrams, minlength=128 * 128).reshape(128, 128)[_LETTERS, _LETTERS]
        prior = _PRIOR_COUNT * (counts.sum(0) + 1) / (counts.sum() + len(counts))
        smoothed = np.maximum(0, counts - 1) + prior
        bits = np.zeros((128, 128))
        bits[_LETTERS, _LETTERS] = np.log2(smoothed.sum(1, keepdims=True) / smoothed)
        return bits

    def _score_bigrams(self, segments: Spans, bigram_bits: FloatArray) -> FloatArray:
        """Returns the bits of each bigram within `segments`."""
        left = spans.list_positions(segments - [0, 1])
        right = left + 1
        bits = bigram_bits[self.lowercase[left], self.lowercase[right]]
        # Fixed costs, since the bigram counts of a short text are unreliable
        is_cluster = _IS_CONSONANT[self.lowercase[[left - 1, left, right]]].all(0)
        bits[self.is_inner_capital[right] | is_cluster] += IRREGULAR_LETTER_BITS
        bits[self.is_digit[left] | self.is_digit[right]] = DIGIT_BITS
        return bits

    def _count_field_members(self, strings: Spans) -> Ids:
        """Counts, for each string, those with the same length and the same constant prefix."""
        positions = np.maximum(0, strings[:, :1] - np.arange(_FIELD_PREFIX_LENGTH, 0, -1))
        is_variable = self.is_digit[positions] | spans.contains(strings, positions)
        prefixes = np.ascontiguousarray(np.where(is_variable, 0, self.ids[positions]), np.uint16)
        lengths = spans.get_lengths(strings).astype(np.uint64)
        return count_occurrences(prefixes.view(np.uint64)[:, 0] + lengths * np.uint64(65_537))[1]

    def _hash_spans(self, strings: Spans) -> Hashes:
        lengths = spans.get_lengths(strings)
        stops = lengths.cumsum()
        return hash_spans(self.ids.take(spans.list_positions(strings)), stops - lengths, stops)


def _select_within_budget(strings: Spans, field_sizes: Ids, evidence: Ids, budget: float) -> Ids:
    """Returns the indices of strings of at most `budget` tokens in total, small fields first.

    A field that does not fit whole, such as the timestamps of a log, is not selected.
    """
    order = np.lexsort((-evidence, field_sizes))
    field_sizes = field_sizes[order]
    fits = spans.get_lengths(strings)[order].cumsum() <= budget
    if not fits.all():
        fits &= field_sizes < max(2, field_sizes[~fits][0])
    return order[fits]


def _classify_symbol(symbol: str) -> int:
    if not (symbol and symbol.isascii() and symbol.isprintable()) or symbol in _DELIMITERS:
        return _DELIMITER
    if symbol.isalpha():
        return _LOWER if symbol.islower() else _UPPER
    return _DIGIT if symbol.isdigit() else _PUNCTUATION


def _count_flags(flags: Flags, strings: Spans) -> Ids:
    return np.diff(np.flatnonzero(flags).searchsorted(strings))[:, 0]


def _is_random(bits: FloatArray, strings: Spans) -> Flags:
    """`bits` has a value for each bigram of `strings`. Each string's nonzero ones are averaged."""
    starts = np.r_[0, (spans.get_lengths(strings) - 1).cumsum()][:-1]
    counts = np.add.reduceat(bits > 0, starts, dtype=int)
    return np.asarray(np.add.reduceat(bits, starts) / counts.clip(1) >= MIN_BITS_PER_CHARACTER)
