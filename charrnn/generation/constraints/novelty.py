"""`--novel`: results that are not in the corpus."""

import logging
import math
from collections import defaultdict

import numpy as np

from charrnn.checkpoint import run_directory
from charrnn.checkpoint.model_file import Model
from charrnn.data.corpus import Corpus
from charrnn.data.tokenizer import Ids, Tokenizer
from charrnn.errors import CharrnnError, format_option_name
from charrnn.generation.logits_processors import StatefulProcessor, Step
from charrnn.inference.backend import Arrays
from charrnn.io import decoding
from charrnn.model.state import Array

COPIED_SPAN = 50
_CHUNK_LENGTH = 16  # the corpus is indexed in aligned chunks of this length
_MIN_MATCH_LENGTH = 2 * _CHUNK_LENGTH - 1  # such a match always contains a whole chunk
_BLOCK_LENGTH = 1 << 20

log = logging.getLogger(__name__)


def load_corpus(model: Model, option_key: str) -> Corpus:
    corpus, option = run_directory.find_corpus(model), format_option_name(option_key)
    if corpus is None:
        raise CharrnnError(f"{option} needs the corpus of {model.name}. Pass its run directory.")
    corpus.verify("train", "valid")
    if model.corpus.base_items if model.tokenizer.has_items else model.corpus.fine_tuned:
        log.warning("%s was fine-tuned, and %s knows only its last corpus.", model.name, option)
    return corpus


class ItemIndex:
    """The hashes of the corpus's items, at eight bytes an item, and the results so far."""

    def __init__(self, model: Model) -> None:
        if model.corpus.base_items:
            raise CharrnnError(
                f"{format_option_name('novel')} cannot apply: {model.name} was fine-tuned from a"
                " model of other items, which it can repeat and its run directory lacks. Train on"
                f" both lists together, without {format_option_name('init_from')}."
            )
        corpus = load_corpus(model, "novel")
        self.mask, self.alphabet = model.mask, corpus.tokenizer.alphabet
        blocks = self.alphabet.split_blocks(corpus.read_all(), _BLOCK_LENGTH)
        items = (item for block in blocks for item in block.split(self.alphabet.bos_token)[:-1])
        self.hashes = np.fromiter(map(hash, items), np.int64)
        self.hashes.sort()
        self.results: set[str] = set()

    def is_novel(self, text: str) -> bool:
        item = self._normalize(text)
        key = hash(self.alphabet.decode(self.alphabet.encode(item)))  # as the corpus stores it
        is_in_corpus = self.hashes.take(self.hashes.searchsorted(key), mode="clip") == key
        return not is_in_corpus and item not in self.results

    def add(self, text: str) -> None:
        self.results.add(self._normalize(text))

    def _normalize(self, text: str) -> str:
        return self.mask.apply(decoding.trim(decoding.normalize(text)))


class PassageIndex:
    """Finds a text's suffix in the corpus, at about two bytes a character."""

    def __init__(self, model: Model) -> None:
        corpus, blocks, hashes = load_corpus(model, "novel"), [], []
        for block in corpus.tokenizer.alphabet.split_blocks(corpus.read_all(), _BLOCK_LENGTH):
            blocks.append(block)
            starts = range(0, len(block), _CHUNK_LENGTH)
            hashes += [hash(block[start : start + _CHUNK_LENGTH]) for start in starts]
        self.text, order = "".join(blocks), np.argsort(hashes)
        self.hashes, self.chunk_ends = np.array(hashes)[order], (order + 1) * _CHUNK_LENGTH

    def find_continuations(self, text: str) -> dict[str, int]:
        """Maps each string that would complete a copied span to the length of the suffix of `text`
        that starts the span. Only suffixes of `_MIN_MATCH_LENGTH` or more are found."""
        continuations: dict[str, int] = {}
        chunk_ends = range(len(text), len(text) - _CHUNK_LENGTH, -1)
        hashes = np.array([hash(text[end - _CHUNK_LENGTH : end]) for end in chunk_ends], np.int64)
        starts, stops = (self.hashes.searchsorted(hashes, side) for side in ("left", "right"))
        for offset in np.flatnonzero(stops > starts).tolist():
            for end in (self.chunk_ends[starts[offset] : stops[offset]] + offset).tolist():
                length = _MIN_MATCH_LENGTH
                if end >= length and text.endswith(self.text[end - length : end]):
                    max_length = min(end, len(text), COPIED_SPAN - 1)
                    while length < max_length and text[-length - 1] == self.text[end - length - 1]:
                        length += 1
                    continuations[self.text[end : end + COPIED_SPAN - length]] = length
        return continuations


class CopyMask(StatefulProcessor):
    """Suppresses each token that would complete a span of the corpus. Only new text counts."""

    def __init__(
        self, arrays: Arrays, index: PassageIndex, tokenizer: Tokenizer, previous_tokens: Ids
    ) -> None:
        self.arrays, self.index, self.tokenizer = arrays, index, tokenizer
        self.previous_tokens, batch_size = previous_tokens, len(previous_tokens)
        self.texts = [""] * batch_size
        self.margins = np.full(batch_size, COPIED_SPAN)
        """A lower bound on the number of characters that would complete a span."""
        # A longer word could complete a span whose start is too short for the index to find.
        self.max_token_length = COPIED_SPAN - _MIN_MATCH_LENGTH if tokenizer.words else 1
        self.long_word_ids: list[int] = []
        self.words_by_initial: dict[str, dict[str, int]] = defaultdict(dict)
        for token, word in enumerate(tokenizer.symbols if tokenizer.words else ()):
            self.words_by_initial[word[:1]][word] = token
            if len(word) >= self.max_token_length:
                self.long_word_ids.append(token)

    def __call__(self, logits: Array) -> Array:
        if self.long_word_ids:
            logits[:, self.long_word_ids] = -math.inf
        for row in np.flatnonzero(self.margins <= self.max_token_length).tolist():
            continuations = self.index.find_continuations(self.texts[row])
            match_length = max(continuations.values(), default=_MIN_MATCH_LENGTH - 1)
            self.margins[row] = COPIED_SPAN - match_length
            for continuation in filter(None, continuations):
                if tokens := self._find_completing_tokens(continuation):
                    logits[row, tokens] = -math.inf
        return logits

    def update(self, step: Step) -> None:
        previous, tokens = self.previous_tokens, self.arrays.to_host(step.tokens)
        new_texts = self.tokenizer.decode_rows(tokens[:, None], np.ones_like(tokens), previous)
        self.previous_tokens = tokens
        pairs = zip(self.texts, new_texts, strict=True)
        self.texts = [(old + new)[-COPIED_SPAN:] for old, new in pairs]
        self.margins -= [*map(len, new_texts)]

    def select(self, rows: Array) -> None:
        rows = self.arrays.to_host(rows)
        self.previous_tokens = self.previous_tokens[rows]
        self.texts, self.margins = [self.texts[row] for row in rows.tolist()], self.margins[rows]

    def _find_completing_tokens(self, continuation: str) -> list[int]:
        if not self.tokenizer.words:
            return [self.tokenizer.index(continuation)] if len(continuation) == 1 else []
        if continuation == " ":
            words = enumerate(self.tokenizer.symbols)
            return [token for token, word in words if word[:1] == " " or word[:1].isalnum()]
        return [
            token
            for prefix in {continuation, continuation.removeprefix(" ")}
            for word, token in self.words_by_initial[prefix[0]].items()
            if word.startswith(prefix)
        ]
