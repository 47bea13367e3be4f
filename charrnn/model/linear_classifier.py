"""A labelled model's linear head, and the weights that mix it with the recurrent network.

The head represents a text as the set of its case-folded character and word n-grams. Each is hashed
to a row, and the text's vector is the sum of its rows, weighted by TF-IDF with a binary TF.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from charrnn.data import spans
from charrnn.data.spans import Hashes
from charrnn.data.tokenizer import Ids, to_code_points
from charrnn.model.ops import Floats, Tensors

PREFIX = "linear."
MAX_CHARACTER_ORDER, MAX_WORD_ORDER = 5, 2
MAX_WIDTH = 64  # with more labels, a row has fewer columns than there are labels
MAX_TEXT_LENGTH = 20_000  # characters; the head ignores the rest
_UNKNOWN = "\ufffd"  # an n-gram that contains it is excluded
_BOUNDARY = "\0"  # before and after each text
_HASH_MULTIPLIER, _SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)
_BATCH_CHARACTERS = 1 << 14  # so that the arrays stay in the CPU cache
_CHARACTER_ROW_FRACTION = 0.6  # the remaining rows are for word n-grams

Weight = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
Casing = Literal["lower", "capitalize", "title", "upper"]  # methods of `str`


class MixWeights(msgspec.Struct, frozen=True):
    """`linear` and `recurrent` weight the two scores of a shortlisted label."""

    linear: Weight = 0.6
    recurrent: Weight = 1.3
    noise: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    """The probability mass that is spread uniformly, to allow for mislabelled texts."""


class Mix(msgspec.Struct, frozen=True):
    """The defaults are typical fitted values, which apply until training ends."""

    casing: Casing | None = None
    """The usual casing of the corpus."""
    keeps_case: bool = False
    """Whether case distinguishes the labels, so that no text is recased."""
    scale: Weight = 3.0
    """Converts the head's margins to logits."""
    original: MixWeights = msgspec.field(default=MixWeights(), name="as_given")
    recased: MixWeights = MixWeights()

    def recase(self, text: str, alphabet: frozenset[str]) -> str | None:
        """Applies `casing` if `text` is all in one case, or if that leaves fewer characters
        outside `alphabet`. Otherwise returns None."""
        is_one_case = text.islower() or text.isupper()
        if not self.casing or self.keeps_case or (not is_one_case and alphabet.issuperset(text)):
            return None
        recased: str = getattr(text, self.casing)()
        if is_one_case or len(set(recased) - alphabet) < len(set(text) - alphabet):
            return recased
        return None


class Bags(NamedTuple):
    """The concatenated distinct rows of several texts. Each text has at least one."""

    rows: NDArray[np.int32]
    sizes: Ids

    @property
    def starts(self) -> Ids:
        return np.asarray(self.sizes.cumsum() - self.sizes)

    @property
    def bounds(self) -> spans.Spans:
        return spans.from_bounds(self.starts, self.sizes.cumsum())

    def compute_weights(self, idf: Floats) -> Floats:
        """Returns a weight for each of `rows`. Each text's weights have an L2 norm of 1."""
        weights = idf.take(self.rows)
        norms = np.sqrt(np.add.reduceat(weights * weights, self.starts))
        weights /= np.maximum(norms, np.float32(1e-6)).repeat(self.sizes)
        return weights


@dataclass(frozen=True, eq=False)
class LinearHead:
    idf: Floats  # (rows,), 0 for an unused row
    values: NDArray[np.int8]  # (rows, width), quantised
    scales: Floats  # (rows,), which dequantise `values`
    output: Floats  # (labels, width)
    bias: Floats  # (labels,)

    @classmethod
    def split(cls, tensors: Tensors) -> tuple["LinearHead | None", Tensors]:
        """Separates a file's tensors into the head and the network's weights."""
        fields = {k.removeprefix(PREFIX): x for k, x in tensors.items() if k.startswith(PREFIX)}
        weights = {name: x for name, x in tensors.items() if not name.startswith(PREFIX)}
        return cls(**fields) if fields else None, weights

    @property
    def tensors(self) -> Tensors:
        return {PREFIX + name: tensor for name, tensor in vars(self).items()}

    def compute_logits(self, texts: Sequence[str]) -> Floats:
        """Returns (texts, labels), for at least one text."""
        vectors = []
        for bags in extract_bags(texts, len(self.idf)):
            weights = bags.compute_weights(self.idf) * self.scales.take(bags.rows)
            rows = self.values.take(bags.rows, 0)
            # A product for each text is faster than one segmented sum.
            vectors += [weights[start:end] @ rows[start:end] for start, end in bags.bounds.tolist()]
        # Unlike BLAS, einsum's order of summation does not depend on the number of texts.
        logits: Floats = np.einsum("tw,lw->tl", np.array(vectors), self.output) + self.bias
        return logits


def get_layout(row_count: int, label_count: int) -> dict[str, tuple[tuple[int, ...], str]]:
    """Returns the shape and dtype of each tensor, or nothing for a model without a head."""
    width = min(label_count, MAX_WIDTH)
    layout = {
        PREFIX + "idf": ((row_count,), "float32"),
        PREFIX + "values": ((row_count, width), "int8"),
        PREFIX + "scales": ((row_count,), "float32"),
        PREFIX + "output": ((label_count, width), "float32"),
        PREFIX + "bias": ((label_count,), "float32"),
    }
    return layout if row_count > 1 and label_count else {}


def estimate_file_size(row_count: int, label_count: int) -> int:
    layout = get_layout(row_count, label_count)
    return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layout.values())


def get_first_word_row(row_count: int) -> int:
    return max(1, int(row_count * _CHARACTER_ROW_FRACTION))


def extract_bags(texts: Sequence[str], row_count: int) -> Iterator[Bags]:
    """Yields the bags of consecutive batches of `texts`."""
    texts = [text[:MAX_TEXT_LENGTH].upper().casefold() for text in texts]
    lengths = np.fromiter(map(len, texts), np.int64, len(texts)) + 2  # with the boundaries
    start = 0
    for group in spans.group_by_size(spans.from_bounds(lengths * 0, lengths), _BATCH_CHARACTERS):
        end = start + len(group)
        yield _extract_batch(texts[start:end], lengths[start:end], row_count)
        start = end


def _extract_batch(texts: Sequence[str], lengths: Ids, row_count: int) -> Bags:
    joined = _BOUNDARY + (2 * _BOUNDARY).join(texts).replace("\n", " ") + _BOUNDARY
    code_points = to_code_points(joined)
    text_indices = np.arange(len(texts), dtype=np.uint64).repeat(lengths)
    is_unknown, first_word_row = code_points == ord(_UNKNOWN), get_first_word_row(row_count)
    characters = _Symbols(code_points.astype(np.uint64), text_indices, is_unknown)

    # A word is a run of alphanumeric characters, or any other character except a space.
    is_letter = np.strings.isalnum(code_points.view("<U1")) | is_unknown
    starts = np.flatnonzero(~(is_letter & np.append(False, is_letter[:-1])))
    positions = np.arange(len(joined)) - starts.repeat(np.diff(starts, append=len(joined)))
    hashes = np.add.reduceat(_mix_bits(positions.astype(np.uint64) << _SHIFT | code_points), starts)
    is_word = code_points[starts] != ord(" ")
    has_unknown = np.logical_or.reduceat(is_unknown, starts)
    words = _Symbols(hashes[is_word], text_indices[starts[is_word]], has_unknown[is_word])

    character_keys = characters.hash_ngrams(MAX_CHARACTER_ORDER, range(first_word_row))
    word_keys = words.hash_ngrams(MAX_WORD_ORDER, range(first_word_row, row_count))
    keys = np.sort(np.concatenate([*character_keys, *word_keys]))
    keys = keys[np.append(True, keys[1:] != keys[:-1])]
    bounds = keys.searchsorted(np.arange(len(texts) + 1, dtype=np.uint64) << _SHIFT)
    return Bags(keys.astype(np.int32), np.diff(bounds))


class _Symbols(NamedTuple):
    """The characters or the words of a batch of texts."""

    codes: Hashes
    text_indices: Hashes
    is_unknown: NDArray[np.bool_]

    def hash_ngrams(self, max_order: int, rows: range) -> Iterator[Hashes]:
        """For each order, yields the key of each n-gram: text_index * 2**32 + one of `rows`."""
        codes, text_indices, is_unknown = self
        hashes, base_keys = np.zeros_like(codes), text_indices << _SHIFT | np.uint64(rows.start)
        is_valid = np.ones(len(codes), bool)
        for offset in range(min(max_order, len(codes))):
            count = len(codes) - offset
            hashes = _mix_bits(hashes[:count] + codes[offset:] + np.uint64(1))  # 0 would stay 0
            is_same_text = text_indices[offset:] == text_indices[:count]
            is_valid = is_valid[:count] & ~is_unknown[offset:] & is_same_text
            row_offsets = (hashes >> _SHIFT) * np.uint64(len(rows)) >> _SHIFT
            yield (base_keys[:count] + row_offsets)[is_valid]


def _mix_bits(values: Hashes) -> Hashes:
    values = values * _HASH_MULTIPLIER
    values ^= values >> _SHIFT
    values *= _HASH_MULTIPLIER
    return values
