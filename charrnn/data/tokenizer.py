"""The character tokenizer, and the special token ids."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from charrnn.io import decoding

UNKNOWN = 0
PAD = -1  # not in the vocabulary: it pads a batch, and resets the recurrent state
MAX_CHARACTERS = 10_000
CODE_POINTS = 0x110000
UNKNOWN_NLL = 21 * math.log(2)  # the cost of specifying any code point
ITEM_END = "\0"  # the EOS token for items that contain newlines; no text can contain it

Ids = NDArray[np.integer]


def to_code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


class Tokens(NamedTuple):
    """Concatenated texts, with the BOS token before each and after the last."""

    ids: Ids
    lengths: Ids
    spelling: NDArray[np.float32]  # the NLL of each unknown token's text, and 0 for known tokens


class Tokenizer:
    """Token 0 represents every unknown character, and token i + 1 is `characters[i]`.

    With an `eos_token`, the text is a list of items, and that token is also the BOS token.
    """

    words: tuple[str, ...] | None = None
    lengths: Ids | None = None  # each token's contribution to --length, if that is not always 1

    def __init__(self, characters: str, eos_token: str | None = None) -> None:
        self.characters, self.known = characters, frozenset(characters)
        self.eos_token = eos_token
        self.bos_token = eos_token or "\n"
        self.has_items = eos_token is not None
        self.start = characters.find(self.bos_token) + 1  # the id of bos_token
        self.end = self.start if self.has_items else None  # the id of eos_token
        self.alphabet = self  # the character tokenizer, with which the corpus is stored
        self.dtype = np.min_scalar_type(len(characters))
        self._code_points = to_code_points("\ufffd" + characters)

    def __len__(self) -> int:
        return len(self.symbols)

    @cached_property
    def symbols(self) -> list[str]:
        """The text of each token, which is empty for `UNKNOWN`."""
        return ["", *(self.words or self.characters)]

    @cached_property
    def _id_table(self) -> Ids:
        ids = np.zeros(CODE_POINTS, self.dtype)
        ids[self._code_points[1:]] = np.arange(1, len(self._code_points))
        return ids

    def encode(self, text: str) -> Ids:
        return self._id_table.take(to_code_points(text))

    def encode_prompt(self, text: str) -> Ids:
        """Prepends the BOS token. The dtype is signed, so that it can hold `PAD`."""
        return self.encode(self.bos_token + text).astype(np.int32)

    def encode_many(self, texts: Sequence[str]) -> Tokens:
        ids = self.encode_prompt(self.bos_token.join(texts) + self.bos_token)
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        return Tokens(ids, lengths, (ids == UNKNOWN) * np.float32(UNKNOWN_NLL))

    def decode(self, ids: Ids) -> str:
        return self._code_points.take(ids).tobytes().decode("utf-32-le")

    def decode_rows(self, ids: Ids, lengths: Ids, previous: Ids) -> list[str]:
        """Decodes the first `lengths` tokens of each row, which follow the token `previous`."""
        text, width = self.decode(ids), ids.shape[1]
        return [text[row * width : row * width + n] for row, n in enumerate(lengths.tolist())]

    def decode_tokens(self, ids: Sequence[int], previous: int) -> Iterator[str]:
        return (self.symbols[token] for token in ids)

    def count(self, text: str) -> int:
        """Returns the length of `text` in the unit of --length."""
        return len(text)

    def index(self, character: str) -> int:
        return int(self._id_table[ord(character)])

    def find_missing(self, text: str) -> set[str]:
        return set(text).difference(self.characters)

    def as_item(self, text: str) -> str:
        """Trims `text`, and replaces each item delimiter in it by a space."""
        return decoding.trim(text).replace(self.bos_token, " ")

    def split_blocks(self, chunks: Iterable[str], size: int) -> Iterator[str]:
        """Regroups `chunks` into blocks of about `size` characters that split no item."""
        return decoding.split_blocks(chunks, size, self.eos_token)
