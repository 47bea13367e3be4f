"""The tokenizer whose tokens are words and punctuation marks.

The space before a word is implicit after a word or one of `,.;:!?`. Such punctuation with no space
after it is part of the next token, so that decoding restores every text exactly.
"""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import regex

from charrnn.data.tokenizer import PAD, UNKNOWN, UNKNOWN_NLL, Ids, Tokenizer, Tokens

MAX_WORDS = 60_000
SMOOTHING = 2.0  # the weight of the shorter context in the spelling model
_LETTER, _PUNCTUATION = r"\p{L}\p{N}\p{M}", ",.;:!?"
# The JavaScript export uses these patterns too.
PATTERN = (
    rf"(?:(?<=[{_LETTER}{_PUNCTUATION}]) (?=[{_LETTER}]))?"
    rf"([{_PUNCTUATION}]?[{_LETTER}]+(?:['’][{_LETTER}]+)*"
    rf"| ?(?![{_PUNCTUATION}][{_LETTER}])[^{_LETTER} \t\n\x00]|[ \t]+|[\n\x00])"
)
LETTER = f"[{_LETTER}]"
STARTS_WORD = f"^[{_LETTER}]"
NEEDS_SPACE = f"[{_LETTER}{_PUNCTUATION}]$"
_TOKEN, _HAS_LETTER = regex.compile(PATTERN), regex.compile(LETTER)


def split(text: str) -> list[str]:
    return _TOKEN.findall(text)


def find_ends(text: str) -> Ids:
    """Returns the position after each token."""
    return np.fromiter((match.end() for match in _TOKEN.finditer(text)), np.int64)


class WordTokenizer(Tokenizer):
    words: tuple[str, ...]

    def __init__(self, characters: str, eos_token: str | None, words: Sequence[str]) -> None:
        super().__init__(characters, eos_token)
        self.words, self.alphabet = tuple(words), Tokenizer(characters, eos_token)
        self.dtype = np.dtype(np.uint16)
        self._word_ids = {word: index for index, word in enumerate(words, 1)}
        self.start = self._word_ids.get(self.bos_token, UNKNOWN)
        self.end = self.start if self.has_items else None

    @cached_property
    def lengths(self) -> Ids:  # type: ignore[override]
        return np.array([bool(_HAS_LETTER.search(symbol)) for symbol in self.symbols], np.int64)

    def count(self, text: str) -> int:
        return sum(bool(_HAS_LETTER.search(token)) for token in split(text))

    def encode(self, text: str) -> Ids:
        return self._get_ids(split(text)).astype(self.dtype)

    def encode_prompt(self, text: str) -> Ids:
        """Drops a trailing space that would be implicit before the next word."""
        tokens = split(self.bos_token + text)
        if tokens[-1] == " " and regex.search(NEEDS_SPACE, tokens[-2]):
            tokens.pop()
        return self._get_ids(tokens)

    def encode_many(self, texts: Sequence[str]) -> Tokens:
        rows = [split(text) for text in texts]
        tokens = [self.bos_token, *(token for row in rows for token in (*row, self.bos_token))]
        ids, spelling_nll = self._get_ids(tokens), np.zeros(len(tokens), np.float32)
        for index in np.flatnonzero(ids == UNKNOWN).tolist():
            spelling_nll[index] = self._compute_spelling_nll(tokens[index])
        return Tokens(ids, np.fromiter(map(len, rows), np.int64, len(rows)), spelling_nll)

    def decode(self, ids: Ids) -> str:
        return "".join(self.decode_tokens(ids.tolist(), self.start))

    def decode_rows(self, ids: Ids, lengths: Ids, previous: Ids) -> list[str]:
        rows = zip(ids.tolist(), lengths.tolist(), previous.tolist(), strict=True)
        return ["".join(self.decode_tokens(row[:length], last)) for row, length, last in rows]

    def decode_tokens(self, ids: Sequence[int], previous: int) -> Iterator[str]:
        """Includes each implicit space. If `previous` is `PAD`, the prompt has the first one."""
        starts_word, needs_space = self._spacing
        for token in ids:
            symbol = self.symbols[token] or "\ufffd"
            if previous == PAD:
                yield symbol.removeprefix(" ")
            else:
                yield " " + symbol if needs_space[previous] and starts_word[token] else symbol
            previous = token

    def find_missing(self, text: str) -> set[str]:
        return {token for token in split(text) if token not in self._word_ids and token.strip()}

    def _get_ids(self, tokens: list[str]) -> Ids:
        ids = map(self._word_ids.get, tokens, itertools.repeat(UNKNOWN))
        return np.fromiter(ids, np.int32, len(tokens))

    @cached_property
    def _spacing(self) -> list[list[bool]]:
        """Whether each token matches STARTS_WORD and NEEDS_SPACE. `UNKNOWN` counts as a word."""
        patterns = map(regex.compile, (STARTS_WORD, NEEDS_SPACE))
        return [[True, *(bool(x.search(word)) for word in self.words)] for x in patterns]

    def _compute_spelling_nll(self, word: str) -> float:
        """Uses a character trigram model of the vocabulary, which sums to 1 over all strings."""
        counts, context_counts = self._ngram_counts
        nll = 0.0
        for trigram in _list_trigrams(word):
            prob = math.exp(-UNKNOWN_NLL)
            for ngram in (trigram[2:], trigram[1:], trigram):
                prob = (counts[ngram] + SMOOTHING * prob) / (context_counts[ngram[:-1]] + SMOOTHING)
            nll -= math.log(prob)
        return nll

    @cached_property
    def _ngram_counts(self) -> tuple[collections.Counter[str], collections.Counter[str]]:
        trigrams = collections.Counter(x for word in self.words for x in _list_trigrams(word))
        counts, context_counts = collections.Counter[str](), collections.Counter[str]()
        for (trigram, count), start in itertools.product(trigrams.items(), range(3)):
            counts[trigram[start:]] += count
            context_counts[trigram[start:-1]] += count
        return counts, context_counts


def _list_trigrams(word: str) -> list[str]:
    """Returns the trigram that ends at each character, and at the end of `word`."""
    padded = f"\1\1{word}\1"
    return [padded[start : start + 3] for start in range(len(word) + 1)]
