"""A text as token ids, which may be memory-mapped, and hashes of its items and n-grams."""

import itertools
import os
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Self

import numpy as np
from numpy.typing import ArrayLike

from charrnn.data import spans
from charrnn.data.spans import CHUNK_SIZE, Hashes, Spans
from charrnn.data.tokenizer import Ids, Tokenizer

NGRAM_LENGTH = 24  # prose seldom repeats this many characters by chance
LABEL_DTYPE = np.dtype("<u2")

Chunk = tuple[Ids, Ids | None]  # token ids, and their label ids if the text has labels


@dataclass(eq=False)
class TokenSequence:
    ids: Ids
    labels: Ids | None  # one label id per token, starting at 1
    line_end: int  # the token that ends an item, or a line of running text
    has_items: bool
    pair_delimiter: int | None = None  # the token between the source and the target of a pair

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: slice) -> Self:
        ids, labels = self._get_chunk(index)
        return replace(self, ids=ids, labels=labels)

    def _get_chunk(self, index: slice | Ids) -> Chunk:
        return self.ids[index], None if self.labels is None else self.labels[index]

    def gather(self, selected: Spans) -> Iterator[Chunk]:
        """Yields the contents of the `selected` spans, in order, in chunks of bounded size."""
        for group in spans.group_by_size(selected):
            start, stop = group[0]  # only the first span of a group can exceed the chunk size
            for offset in range(start, stop, CHUNK_SIZE):
                yield self._get_chunk(slice(offset, min(stop, offset + CHUNK_SIZE)))
            yield self._get_chunk(spans.list_positions(group[1:]))

    def find_tokens(self, token_ids: ArrayLike) -> Ids:
        """Returns the positions that hold any of `token_ids`."""
        positions = []
        for start in range(0, len(self) + 1, CHUNK_SIZE):
            is_match = np.isin(self.ids[start : start + CHUNK_SIZE], token_ids, kind="sort")
            positions.append(start + np.flatnonzero(is_match))
        return np.concatenate(positions)

    def find_lines(self) -> Spans:
        """Returns each item or line, including its `line_end`."""
        stops = self.find_tokens([self.line_end]) + 1
        return spans.from_bounds(np.r_[0, stops][:-1], stops)

    def find_sources(self, items: Spans) -> Spans:
        """Returns the source of each pair, or `items` if they are not pairs."""
        if self.pair_delimiter is None:
            return items
        delimiters = self.find_tokens([self.pair_delimiter])
        return spans.from_bounds(items[:, 0], delimiters[delimiters.searchsorted(items[:, 0])])

    def get_labels(self, items: Spans) -> Hashes:
        """Returns the label id at the start of each span, or 0 if the text has no labels."""
        if self.labels is None:
            return np.zeros(len(items), np.uint64)
        return self.labels.take(items[:, 0]).astype(np.uint64)

    def hash_spans(self, items: Spans) -> Hashes:
        """`items` must be sorted."""
        hashes = []
        for group in np.split(items, np.flatnonzero(np.diff(items[:, 1] // CHUNK_SIZE)) + 1):
            start, stop = group[0, 0], group[-1, 1]
            hashes.append(spans.hash_spans(self.ids[start:stop], *(group - start).T))
        return np.concatenate(hashes)

    def sample_ngrams(self, stride: int) -> tuple[Ids, Hashes]:
        """Returns the starts and hashes of about one n-gram in `stride`, selected by content."""
        positions, hashes = [np.zeros(0, np.int64)], [np.zeros(0, np.uint64)]
        for start in range(0, len(self) - NGRAM_LENGTH + 1, CHUNK_SIZE):
            chunk = self.ids[start : start + CHUNK_SIZE + NGRAM_LENGTH - 1]
            count = len(chunk) - NGRAM_LENGTH + 1
            short_hashes = np.zeros(1, np.uint16)
            for offset in (0, 1, 3, 6, 10):
                short_hashes = (short_hashes + chunk[offset : offset + count]) * np.uint16(40_503)
            selected = np.flatnonzero(short_hashes <= (2**16 - 1) // stride)
            keys = np.zeros(len(selected), np.uint64)
            for offset in range(NGRAM_LENGTH):
                keys += chunk[offset:].take(selected)
                keys *= np.uint64(spans.HASH_BASE)
            positions.append(start + selected)
            hashes.append(keys)
        return np.concatenate(positions), np.concatenate(hashes)


_mapped_directories = weakref.WeakKeyDictionary[TokenSequence, Path]()


def map_text(directory: Path, files: Iterable[IO[bytes]], tokenizer: Tokenizer) -> TokenSequence:
    """Maps a file of token ids and an optional file of label ids, which are in `directory`."""
    ids, labels = (
        np.asarray(np.memmap(file, dtype, "r")) if file and file.seek(0, os.SEEK_END) else None
        for file, dtype in itertools.zip_longest(files, [tokenizer.dtype, LABEL_DTYPE])
    )
    ids = np.zeros(0, tokenizer.dtype) if ids is None else ids  # an empty file cannot be mapped
    text = TokenSequence(ids, labels, tokenizer.start, tokenizer.has_items)
    _mapped_directories[text] = directory.absolute()
    return text


def close_maps(directory: Path) -> None:
    """Empties the sequences that map a file under `directory`, which releases their maps.

    Windows cannot move or delete a mapped file, and a reference cycle can keep a sequence alive.
    """
    for reference in _mapped_directories.keyrefs():  # a snapshot, since other threads may add maps
        text = reference()
        if text is not None and _mapped_directories[text].is_relative_to(directory.absolute()):
            text.ids, text.labels = text.ids[:0].copy(), None
