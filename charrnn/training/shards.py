"""The training text with its matches for the copy head: in shards on the host, and on the device.

A GPU holds the whole corpus if it fits. Otherwise the host sends the windows of each step.
"""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from charrnn.config import Config
from charrnn.data.token_sequence import TokenSequence
from charrnn.data.tokenizer import Ids
from charrnn.model.config import MATCH_KINDS, ModelConfig
from charrnn.model.suffix_match import find_matches, get_match_dtype
from charrnn.training.cuda_graph import copy_to_device

BLOCK_SIZE, SHARD_BYTES = 1 << 16, 1 << 26
# A sample begins with no context, so a fraction of each block is matched in short segments.
SHORT_SEGMENT_FRACTION, SHORT_SEGMENT_LENGTH = 0.06, 200


class Placement(NamedTuple):
    device: str = "cpu"
    corpus_bytes: float = 0  # of the device's memory that the corpus and its matches may take
    thread_count: int = 1  # for finding matches


class Shard(NamedTuple):
    text: TokenSequence
    matches: Ids
    tasks: list[Future[None]]  # each fills in one block of `matches`


class Shards:
    """Splits the text so that one shard's matches for the copy head fit in memory.

    Shard i of n has blocks i, i + n, i + 2n and so on. Each block is matched separately, so the
    copy head is trained on every context length.
    """

    def __init__(
        self, map_text: Callable[[], TokenSequence], model: ModelConfig, thread_count: int = 1
    ) -> None:
        self.map_text, self.model, self.text = map_text, model, map_text()
        self.thread_count, self.block_size = thread_count, max(BLOCK_SIZE, model.context)
        block_sizes = np.diff(np.r_[0 : len(self.text) : self.block_size, len(self.text)])
        match_bytes = len(self.text) * model.match_slots * get_match_dtype(model).itemsize
        self.count = min(len(block_sizes), max(1, math.ceil(match_bytes / SHARD_BYTES)))
        self.sizes = [int(block_sizes[index :: self.count].sum()) for index in range(self.count)]
        self.cache: dict[int, Shard] = {}

    def __getitem__(self, shard_index: int) -> Shard:
        """Waits for the shard's matches."""
        self.prefetch(shard_index)
        shard = self.cache[shard_index]
        while shard.tasks:
            shard.tasks.pop().result()
        return shard

    def prefetch(self, shard_index: int) -> None:
        """Adds a shard to `cache`, and starts threads that find its matches and then exit."""
        if shard_index in self.cache:
            return
        text = self._gather_blocks(shard_index) if self.count > 1 else self.text
        matches = np.empty((len(text), self.model.match_slots), get_match_dtype(self.model))
        executor = ThreadPoolExecutor(self.thread_count)
        tasks = [
            executor.submit(self._match_block, text, matches, slice(start, start + self.block_size))
            for start in range(0, len(text) if self.model.context else 0, self.block_size)
        ]
        executor.shutdown(wait=False)
        self.cache[shard_index] = Shard(text, matches, tasks)

    def to_global(self, shard_index: int, positions: Ids) -> Ids:
        """Converts positions in a shard to positions in the text."""
        skipped_blocks = positions // self.block_size * (self.count - 1) + shard_index
        return positions + skipped_blocks * self.block_size

    def _gather_blocks(self, shard_index: int) -> TokenSequence:
        # With a new mapping for each block, its pages do not stay resident.
        starts = range(shard_index * self.block_size, len(self.text), self.count * self.block_size)
        blocks = [deepcopy(self.map_text()[start : start + self.block_size]) for start in starts]
        ids = np.concatenate([block.ids for block in blocks])
        labels = [block.labels for block in blocks if block.labels is not None]
        return replace(self.text, ids=ids, labels=np.concatenate(labels) if labels else None)

    def _match_block(self, text: TokenSequence, matches: Ids, block: slice) -> None:
        """Like a sample, a short segment begins at a newline, if there is one nearby."""
        ids, length = text.ids[block], SHORT_SEGMENT_LENGTH
        is_start = is_line_end = ids == text.line_end
        if not text.has_items:
            is_start = np.zeros(len(ids), bool)
            for position in range(length, round(SHORT_SEGMENT_FRACTION * len(ids)), length):
                is_start[position + is_line_end[position : position + length].argmax()] = True
        matches[block] = find_matches(self.model, ids, is_start)


class TokenBuffer:
    """Columns of token ids, labels and matches on the device, with one row for each token.

    If `is_resident`, each shard is uploaded once, when it is first read, followed by a copy of its
    first window for the streams that wrap around. Otherwise each step uploads its own windows, and
    the host keeps at most two shards.
    """

    def __init__(self, shards: Shards, config: Config, placement: Placement) -> None:
        self.shards, self.window, self.device = shards, config.window, placement.device
        text, model = shards.text, shards.model
        # The types are signed, because torch has few kernels for unsigned ones.
        self.dtypes = {"ids": np.promote_types(text.ids.dtype, np.int8)}
        if text.labels is not None:
            self.dtypes["labels"] = np.promote_types(text.labels.dtype, np.int8)
        if model.context:
            match_dtype = np.min_scalar_type(-model.vocab_size * MATCH_KINDS)
            self.dtypes["matches"] = np.dtype((match_dtype, (model.match_slots,)))
        self.shard_rows = np.cumsum([0, *(size + self.window for size in shards.sizes)])
        row_bytes = sum(dtype.itemsize for dtype in self.dtypes.values())
        self.is_resident = self.shard_rows[-1] * row_bytes <= placement.corpus_bytes
        self.uploaded_shards: set[int] = set()
        batch_rows = config.batch_size * (self.window + 1)
        row_count = int(self.shard_rows[-1]) if self.is_resident else batch_rows
        zeros = partial(torch.zeros, device=self.device)
        self.columns = {
            name: zeros(row_count, *dtype.shape, dtype=getattr(torch, dtype.base.name))
            for name, dtype in self.dtypes.items()
        }
        self.starts = zeros(config.batch_size, dtype=torch.int64)
        self.offsets = torch.arange(self.window + 1, device=self.device)[:, None]

    def load_windows(self, shard_index: int, starts: Ids) -> None:
        """`starts` (batch_size,) are positions in the shard."""
        shards = self.shards
        next_index = (shard_index + 1) % shards.count
        if self.is_resident:
            if shard_index not in self.uploaded_shards:
                self._upload_shard(shard_index)
            copy_to_device(self.starts, starts + self.shard_rows[shard_index])
        else:
            for index in shards.cache.keys() - {shard_index, next_index}:
                del shards.cache[index]
            positions = starts + np.arange(self.window + 1)[:, None]
            self._upload_rows(shard_index, positions.ravel(), 0)
        # A CPU's cores are all in use by the step, and one more busy thread would stall them.
        if self.device != "cpu" and next_index not in self.uploaded_shards:
            shards.prefetch(next_index)

    def gather_windows(self) -> dict[str, Tensor]:
        """Returns each column as int64, (window + 1, batch_size, ...)."""
        columns = self.columns
        if self.is_resident:
            rows = (self.starts + self.offsets).flatten()
            columns = {name: column.index_select(0, rows) for name, column in columns.items()}
        return {
            name: column.view(self.window + 1, -1, *column.shape[1:]).long()
            for name, column in columns.items()
        }

    def _upload_shard(self, shard_index: int) -> None:
        first_row, stop_row = self.shard_rows[shard_index : shard_index + 2].tolist()
        for row in range(first_row, stop_row, BLOCK_SIZE):
            positions = np.arange(row, min(row + BLOCK_SIZE, stop_row)) - first_row
            self._upload_rows(shard_index, positions, row)
        self.uploaded_shards.add(shard_index)
        del self.shards.cache[shard_index]

    def _upload_rows(self, shard_index: int, positions: Ids, first_row: int) -> None:
        text, matches, _ = self.shards[shard_index]
        arrays: dict[str, Any] = {"ids": text.ids, "labels": text.labels, "matches": matches}
        for name, column in self.columns.items():
            values = arrays[name].take(positions, 0, mode="wrap").astype(self.dtypes[name].base)
            copy_to_device(column[first_row : first_row + len(positions)], values)
