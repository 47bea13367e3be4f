"""The batches of a language model. Each is a function of the seed, the epoch and the step.

For each step, the host computes where each stream's window starts, and the device gathers the
tokens.
"""

import itertools
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from charrnn.config import Config
from charrnn.data import random_strings, spans
from charrnn.data.corpus import Corpus
from charrnn.data.token_sequence import TokenSequence
from charrnn.data.tokenizer import UNKNOWN, Ids
from charrnn.model.config import ModelConfig
from charrnn.model.suffix_match import BoolArray
from charrnn.training.cuda_graph import copy_to_device
from charrnn.training.shards import Placement, Shards, TokenBuffer

# Inference starts from a zero state, so each stream's state is reset after a chunk of windows.
CHUNK_WINDOWS = 64
# If only a part of the text will be read, shorter chunks cover more of its variety.
CHUNK_WINDOWS_IN_LARGE_TEXT, LARGE_TEXT_TOKENS = 20, 20_000_000
CHUNK_WINDOWS_WITH_LABELS = 8  # a label has the largest effect at the start of a text
_INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_MAX_MASKED_FRACTION = 0.2


class Batch(NamedTuple):
    """Tensors of (window, batch_size)."""

    inputs: Tensor
    targets: Tensor  # (1, batch_size) with `last_only`
    loss_mask: Tensor  # False for a target in a random string
    reset_mask: Tensor  # (1, batch_size): whether the state is zeroed before this window
    keep_mask: Tensor | None  # for items: whether the state is kept after each position
    labels: Tensor | None
    matches: Tensor | None  # for the copy head: (window, batch_size, match_slots)

    def select_streams(self, streams: slice) -> "Batch":
        tensors: list[Any] = [None if tensor is None else tensor[:, streams] for tensor in self]
        return Batch(*tensors)


def get_steps_per_epoch(config: Config, token_count: int) -> float:
    if config.windowed:
        return _count_windows(config, token_count) / config.batch_size
    return token_count / (config.batch_size * config.window)


def get_targets_per_step(config: Config) -> int:
    return config.batch_size * (1 if config.last_only else config.window)


def _count_windows(config: Config, token_count: int) -> int:
    return max(1, (token_count - config.window - 1) // config.stride + 1)


@cache
def _find_coprime_stride(count: int) -> int:
    """Multiples of this stride, modulo `count`, are an evenly spread permutation."""
    strides = itertools.count(round(count * _INVERSE_GOLDEN_RATIO))
    return next(stride for stride in strides if math.gcd(stride, count) == 1)


class DataLoader:
    """Each column of a batch is a stream, which advances by one window in each step.

    The streams are spaced evenly over the text. With an n-gram embedding, each reads its chunks in
    a permuted order, and each epoch starts at another offset. So a partial epoch samples the whole
    text, and no two epochs update the embedding in the same order.
    """

    def __init__(
        self,
        map_text: Callable[[], TokenSequence],
        config: Config,
        model: ModelConfig,
        placement: Placement,
    ) -> None:
        self.config, self.shards = config, Shards(map_text, model, placement.thread_count)
        self.text = self.shards.text
        self.random_spans = spans.from_bounds()
        self.random_probs = np.zeros(model.vocab_size, np.float32)
        self.chunk_windows = _choose_chunk_windows(self.text, config)
        self.streams, self.offsets = np.arange(config.batch_size), np.arange(config.window + 1)
        steps_per_epoch = get_steps_per_epoch(config, len(self.text))
        self.steps_per_shard = max(1, math.floor(steps_per_epoch / self.shards.count))
        self.epoch_start = self.epoch_offset = 0
        self.buffer = TokenBuffer(self.shards, config, placement)
        # With `buffer`, these are the static inputs of `gather_batch`.
        zeros = partial(torch.zeros, device=placement.device)
        shape = (config.window + 1, config.batch_size)
        self.reset_mask = zeros(1, config.batch_size, dtype=torch.bool)
        self.gap_mask = zeros(shape, dtype=torch.bool)
        self.replacements = zeros(shape, dtype=torch.int64) - 1  # -1 outside random strings

    @classmethod
    def from_corpus(
        cls, corpus: Corpus, config: Config, model: ModelConfig, placement: Placement
    ) -> Self:
        """The corpus's random strings are resampled in each batch, and are not targets."""
        map_text = partial(corpus.map_part, corpus.training_part)
        loader = cls(map_text, config, model, placement)
        loader.random_spans = corpus.read_skipped_spans()
        loader.random_probs = random_strings.compute_token_probs(
            map_text().ids, loader.random_spans, corpus.tokenizer
        )
        return loader

    def start_epoch(self, step: int) -> None:
        rng = np.random.default_rng([self.config.rng_seed, step])
        self.epoch_start = step
        self.epoch_offset = int(rng.integers(len(self.text))) if step else 0

    def load_batch(self, step: int) -> None:
        """Runs on the host, and selects the batch that `gather_batch` returns."""
        shards = self.shards
        shards_read, shard_step = 0, step - self.epoch_start
        if shards.count > 1:
            shards_read, shard_step = divmod(shard_step, self.steps_per_shard)
        shard_index = (self.epoch_offset + shards_read) % shards.count
        shard_size = shards.sizes[shard_index]
        starts = self._find_window_starts(step, shard_step, shard_size) % shard_size
        self.buffer.load_windows(shard_index, starts)
        copy_to_device(self.reset_mask, self._find_state_resets(shard_step)[None])
        if len(self.random_spans):
            copy_to_device(self.replacements, self._sample_replacements(step, shard_index, starts))
        if self.config.bidirectional:
            copy_to_device(self.gap_mask, self._sample_gaps(step))

    def gather_batch(self) -> Batch:
        """Runs on the device, and can be captured as a CUDA graph."""
        config, windows = self.config, self.buffer.gather_windows()
        tokens = windows["ids"]  # (window + 1, batch_size)
        labels = windows["labels"][1:] if "labels" in windows else None
        matches = windows["matches"][:-1] if "matches" in windows else None
        is_original = self.replacements < 0
        if len(self.random_spans):
            tokens = tokens.where(is_original, self.replacements)
            if matches is not None:
                matches *= is_original[:-1, :, None].long()
        inputs = tokens[:-1]
        if config.bidirectional:
            inputs = tokens.masked_fill(self.gap_mask, UNKNOWN)[1:]
        target_rows = slice(-1 if config.last_only else 1, None)
        targets, loss_mask = tokens[target_rows], is_original[target_rows]
        keep_mask = tokens[1:] != self.text.line_end if self.text.has_items else None
        return Batch(inputs, targets, loss_mask, self.reset_mask, keep_mask, labels, matches)

    def _find_window_starts(self, step: int, shard_step: int, shard_size: int) -> Ids:
        config = self.config
        if config.windowed:  # independent windows, in a permuted order
            count = _count_windows(config, len(self.text))
            stride = _find_coprime_stride(count)
            first_index = (config.rng_seed + step * config.batch_size) * stride % count
            return (first_index + self.streams * stride) % count * config.stride
        starts: Ids = self.epoch_offset + self.streams * shard_size // config.batch_size
        if not (config.ngrams and self.chunk_windows):
            return starts + shard_step * config.window
        count = max(1, self.steps_per_shard // self.chunk_windows)
        chunks, offsets = np.divmod(self._count_windows_read(shard_step), self.chunk_windows)
        chunks = np.where(chunks < count, chunks * _find_coprime_stride(count) % count, chunks)
        starts += (chunks * self.chunk_windows + offsets) * config.window
        return starts

    def _find_state_resets(self, shard_step: int) -> BoolArray:
        if not (shard_step and self.chunk_windows):
            return np.full(len(self.streams), not shard_step)
        return np.asarray(self._count_windows_read(shard_step) % self.chunk_windows == 0)

    def _count_windows_read(self, shard_step: int) -> Ids:
        """The streams are staggered, so that only a few are reset in each step."""
        counts = shard_step - self.streams % self.chunk_windows
        return counts % self.steps_per_shard if self.config.ngrams else counts

    def _sample_replacements(self, step: int, shard_index: int, starts: Ids) -> Ids:
        """The n-gram embedding would memorise random strings even as inputs."""
        to_global = partial(self.shards.to_global, shard_index)
        # Only the windows that overlap a span or wrap around are examined token by token.
        ends, size = starts + self.config.window, self.shards.sizes[shard_index]
        bounds = to_global(np.stack([starts, ends]))
        first, last = self.random_spans.ravel().searchsorted(bounds, "right")
        streams = np.flatnonzero((last > first & ~1) | (ends >= size))
        replacements = np.full((len(self.offsets), len(starts)), -1)
        positions = (starts[streams] + self.offsets[:, None]) % size
        rows, columns = np.nonzero(spans.contains(self.random_spans, to_global(positions)))
        if len(rows):
            rng = np.random.default_rng([self.config.rng_seed, step, 1])
            tokens = rng.choice(len(self.random_probs), len(rows), p=self.random_probs)
            replacements[rows, streams[columns]] = tokens
        return replacements

    def _sample_gaps(self, step: int) -> BoolArray:
        """Simulates the gaps that `fill` is given, at a different rate in each stream."""
        rng = np.random.default_rng([self.config.rng_seed, step])
        noise = rng.random((len(self.offsets), len(self.streams)))
        is_gap = noise < _MAX_MASKED_FRACTION * rng.random(len(self.streams)) ** 2
        is_gap[1:] |= is_gap[:-1] & (rng.random(noise[1:].shape) < 0.25)
        return is_gap


def _choose_chunk_windows(text: TokenSequence, config: Config) -> int:
    if text.has_items:  # the state is reset after each item instead
        return 0
    if text.labels is not None:
        return CHUNK_WINDOWS_WITH_LABELS
    is_large = config.ngrams and len(text) > LARGE_TEXT_TOKENS
    return CHUNK_WINDOWS_IN_LARGE_TEXT if is_large else CHUNK_WINDOWS
