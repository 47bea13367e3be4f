"""Converts between the texts of a model of pairs and its token ids.

The ids are the vocabulary's characters and then the target words, if any. A word token includes
the space after it. An out-of-vocabulary character has the id `vocab_size` + its first index in the
source, so the decoder can copy it, although it is embedded as UNKNOWN.
"""

import unicodedata
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from charrnn.data.spans import Hashes, hash_spans
from charrnn.data.tokenizer import PAD, UNKNOWN, Ids, Tokenizer
from charrnn.io import pairs


class PairCodec:
    def __init__(self, tokenizer: Tokenizer, source_characters: str, words: Sequence[str]) -> None:
        self.tokenizer, self.words, self.end = tokenizer, words, tokenizer.start
        self.tokens = [*tokenizer.symbols, *(word + " " for word in words)]
        self.vocab_size = len(self.tokens)
        known = {*source_characters, tokenizer.bos_token}
        self._case_map = {
            ord(swapped): character
            for character in source_characters
            if len(swapped := character.swapcase()) == 1 and swapped not in known
        }
        # Map an id to its row in the encoder's embedding, and in the decoder's.
        ids = np.arange(self.vocab_size + pairs.MAX_LENGTH + 1)
        self.source_rows = np.where(np.isin(ids, tokenizer.encode("".join(known))), ids, UNKNOWN)
        self.target_rows = np.where(ids < self.vocab_size, ids, UNKNOWN)
        # Maps an id to a key that is equal for letters that differ only in case or accents.
        self.folded = -ids
        self.folded[1 : self.vocab_size] = [
            ord(unicodedata.normalize("NFD", token.casefold())[0]) for token in self.tokens[1:]
        ]

    def normalize_case(self, source: str) -> str:
        """Swaps the case of each letter that the training sources had only in the other case."""
        return source.translate(self._case_map)

    def encode(self, texts: Sequence[str], sources: Sequence[str]) -> Ids:
        """Returns character ids (time, batch). Each text is followed by `end`, and then PAD."""
        tokens = self.tokenizer.encode_many(texts)
        ids = pad_sequences(tokens.ids[1:], tokens.lengths + 1)
        for position, row in np.argwhere(ids == UNKNOWN).tolist():
            if (source_index := sources[row].find(texts[row][position])) >= 0:
                ids[position, row] = self.vocab_size + source_index
        return ids

    def decode(self, ids: Sequence[int], source: str) -> str:
        size = self.vocab_size
        return "".join([self.tokens[x] if x < size else source[x - size] for x in ids]).strip(" ")

    def merge_words(self, targets: Ids) -> tuple[Ids, NDArray[np.bool_]]:
        """Replaces each known word of `targets` (time, batch) by its token. Also returns, for each
        character in row order, whether a token starts there."""
        ids, lengths = targets.T[targets.T != PAD], (targets != PAD).sum(0)
        if not self.words:
            return targets, np.ones(len(ids), bool)
        starts, stops, hashes = self._find_words(ids)
        word_ids, word_hashes = self._word_index
        ranks = word_hashes.searchsorted(hashes).clip(max=len(word_hashes) - 1)
        is_known = word_hashes[ranks] == hashes
        is_token_start = (ids == self.end) | np.repeat(~is_known, stops - starts + 1)
        is_token_start[starts] = True
        ids[starts[is_known]] = word_ids[ranks[is_known]]
        token_counts = np.diff(is_token_start.cumsum()[lengths.cumsum() - 1], prepend=0)
        return pad_sequences(ids[is_token_start], token_counts), is_token_start

    def _find_words(self, ids: Ids) -> tuple[Ids, Ids, Hashes]:
        stops = np.flatnonzero((ids == self.tokenizer.index(" ")) | (ids == self.end))
        starts = np.r_[0, stops[:-1] + 1]
        return starts, stops, hash_spans(ids, starts, stops)

    @cached_property
    def _word_index(self) -> tuple[Ids, Hashes]:
        """The ids and the hashes of `words`, sorted by hash."""
        *_, hashes = self._find_words(self.tokenizer.encode_many(self.words).ids[1:])
        return len(self.tokenizer) + hashes.argsort(), np.sort(hashes)


def pad_sequences(ids: Ids, lengths: Ids) -> Ids:
    """Splits `ids` into consecutive sequences of these `lengths`, padded to (time, batch)."""
    rows = np.full((len(lengths), lengths.max()), PAD, np.int64)
    rows[np.arange(rows.shape[1]) < lengths[:, None]] = ids
    return np.ascontiguousarray(rows.T)
