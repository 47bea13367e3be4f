"""The engine: a loaded model on one device. It runs the network for generation and scoring.

An engine is built once for each model, device and runtime, and lives as long as its model.
"""

import copy
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from charrnn.checkpoint.model_file import Model
from charrnn.config import InferencePrecision
from charrnn.data.tokenizer import PAD, Ids
from charrnn.inference import scoring
from charrnn.inference.backend import Backend, LabelMixtureBackend, Matches, WindowedBackend
from charrnn.inference.cpu_backend import CpuBackend
from charrnn.inference.device import (
    Workers,
    choose_device,
    choose_runtime,
    count_usable_cores,
    estimate_cpu_seconds,
)
from charrnn.inference.scoring import ChunkScorer, Scores, Texts
from charrnn.model.config import PREFILL_ALIGNMENT, PREFILL_TOKENS, PREFILL_TOLERANCE
from charrnn.model.ops import Ops
from charrnn.model.state import Array, State
from charrnn.model.suffix_match import Matcher, create_matcher

BLOCK_SIZE = 1 << 21  # characters of a long text that are scored at once
_FULL_BATCH = 1024  # after a first batch of this many rows, more probably follow
_TYPICAL_ITEM_LENGTH = 20
# Sampling defaults to int8 from this length, if the job would take this long in float32.
_MIN_INT8_LENGTH, _MIN_INT8_SECONDS = 100, 0.5
_MAX_INT8_DIVERGENCE = 0.0008  # nats per token
_TRIAL_ROWS, _TRIAL_STEPS = 16, 96

_engines: WeakKeyDictionary[Model, dict[tuple[object, ...], "Engine"]] = WeakKeyDictionary()


class Engine:
    """Threads may share an engine. Label ids count from 1, and 0 means no label."""

    def __init__(self, model: Model, backend: Backend, workers: Workers | None = None) -> None:
        self.model, self.backend, self.arrays = model, backend, backend.arrays
        self.workers = workers or Workers()
        self.threads, self.chain = self.workers.threads, self.workers.chain
        self.max_batch = backend.max_batch * self.threads
        self.max_tokens = backend.max_tokens * self.threads

    @staticmethod
    def create_for_scoring(
        model: Model,
        device: str = "auto",
        precision: InferencePrecision = "auto",
        steps: float = 0,
        rows: int = 1,
        stream: bool = False,
        passes: int | None = None,
    ) -> "Engine":
        """For about `steps` tokens in each of `rows` texts, with more to follow if `stream`.
        `passes` counts the passes over each text, by default one for each label."""
        precision = "float32" if precision == "auto" else precision
        total_rows = rows * (passes or max(1, len(model.labels)))
        device = choose_device(model.config, device, steps, total_rows)
        steps = math.inf if stream or rows >= _FULL_BATCH else steps
        runtime = choose_runtime(model.config, device, precision, steps, total_rows)
        return _get_engine(model, device, runtime)

    @staticmethod
    def create_for_sampling(
        model: Model,
        options: Any,
        length: int,
        prompts: int = 1,
        particles: int = 1,
        prompt_length: int = 0,
    ) -> "Engine":
        """For `SampleOptions`, with `particles` rows for each sample.

        The number of `prompts` that arrive together must not change a seeded text. So it has no
        effect on the precision, and with `rng_seed` none on the device.
        """
        config, has_items, precision = model.config, model.tokenizer.has_items, options.precision
        rows_per_prompt = options.count * particles
        is_long = (
            not (has_items or options.sentences)
            and length >= _MIN_INT8_LENGTH
            and estimate_cpu_seconds(config, length, rows_per_prompt) >= _MIN_INT8_SECONDS
        )
        # Quantisation would reorder near ties, and would show in the bits of a short text.
        if options.greedy or options.best or (precision == "auto" and not is_long):
            precision = "float32"
        steps = min(length, _TYPICAL_ITEM_LENGTH) if has_items else length
        rows = prompts * rows_per_prompt
        device_rows = rows if options.rng_seed is None else rows_per_prompt
        device = choose_device(config, options.device, steps, device_rows)
        runtime = choose_runtime(config, device, precision, steps + prompt_length, rows)
        return _get_engine(model, device, runtime)

    @staticmethod
    def from_network(model: Model, network: Any) -> "Engine":
        """Wraps the result of `create_network`, into which the caller may load other weights."""
        from charrnn.inference.seq2seq import Seq2SeqEngine
        from charrnn.inference.torch_backend import TorchArrays, TorchBackend

        if model.config.encoder:
            return Seq2SeqEngine(model, network.eval(), TorchArrays(network.device))
        return Engine(model, WindowedBackend.wrap_if_windowed(TorchBackend(network), model.config))

    def marginalize_labels(self) -> "Engine":
        """Returns an engine whose `prefill` and `step` sum over the labels."""
        if not self.model.labels:
            return self
        return Engine(self.model, LabelMixtureBackend(self.backend, self.model), self.workers)

    def estimate_row_bytes(self, tokens: int) -> int:
        """Returns the size of one row of a state after `tokens` tokens."""
        state_bytes: int = sum(part.nbytes for part in self.backend.create_initial_state(1))
        return state_bytes + Matcher.estimate_row_bytes(self.model.config, tokens)

    # Generation

    def prefill(self, prompts: Sequence[str], labels: Ids | int = 0) -> tuple[Array, State, Ids]:
        """Returns the logits (batch, vocab), the state and the last token after each prompt."""
        distinct: dict[tuple[str, int], int] = {}
        keys = zip(prompts, np.broadcast_to(labels, len(prompts)).tolist(), strict=True)
        rows = np.array([distinct.setdefault(key, len(distinct)) for key in keys])
        encoded = [self.model.tokenizer.encode_prompt(prompt) for prompt, _ in distinct]
        label_ids, ids = np.array([label for _, label in distinct]), _pad_left(encoded)
        if self.backend.needs_all_logits:
            start, state = 0, self.backend.create_initial_state(len(encoded), label_ids)
        else:
            start, state = len(ids) - 1, self._read_prefixes(encoded, label_ids)
        if self.model.config.context:
            state.matcher = create_matcher(self.model.config, ids[:start], self.arrays)
        for tokens in self.arrays.to_device(ids[start:]):
            logits, state = self.step(tokens, state)
        return logits[rows], state.select(rows), ids[-1, rows]

    def step(self, tokens: Array, state: State) -> tuple[Array, State]:
        """Reads `tokens` (batch,), and returns logits (batch, vocab), both on the engine's device.

        It modifies `state`, so `select` a copy to continue from the same point twice.
        """
        matcher, state.matcher = state.matcher, None
        if matcher:
            matcher.read(tokens)
        logits, state = self._forward(tokens[None], state, -1, matcher and matcher.device_matches)
        state.matcher = matcher
        return logits, state

    def compute_logits_at(self, ids: Ids, position: int) -> Array:
        """Returns the logits at one position of `ids` (time, batch), from the initial state."""
        return self._forward(ids, self.backend.create_initial_state(ids.shape[1]), position)[0]

    def _forward(
        self, ids: Array, state: State, position: int = -1, matches: Matches = None
    ) -> tuple[Array, State]:
        """`Backend.forward` for a batch of any size, sharded among the threads."""
        backend, batch_size = self.backend, ids.shape[1]
        shards = []
        if batch_size > 1:  # for a single row, even this call would be noticeable
            shards = self.workers.split_batch(batch_size, backend.min_batch, backend.max_batch)
        if len(shards) <= 1:
            return backend.forward(ids, state, position, matches)
        logits = self.arrays.zeros((batch_size, len(self.model.tokenizer)))
        next_state = state.select(np.arange(batch_size))

        def run_shard(rows: slice) -> None:
            shard_matches = None if matches is None else matches[rows]
            result = backend.forward(ids[:, rows], state.select(rows), position, shard_matches)
            logits[rows] = result[0]
            next_state.assign(rows, result[1])

        self.workers.map(run_shard, shards)
        return logits, next_state

    def _read_prefixes(self, prompts: Sequence[Ids], labels: Ids) -> State:
        """Returns the recurrent state before the last token of each prompt."""
        converged = [*map(self._read_suffix, prompts, labels)]
        prefixes = [x[:0] if done else x[:-1] for x, done in zip(prompts, converged, strict=True)]
        state = self.backend.create_initial_state(len(prompts), labels)
        state = self._read(_pad_left(prefixes), state)
        for row, row_state in enumerate(converged):
            if row_state:
                state.assign(slice(row, row + 1), row_state)
        return state

    def _read_suffix(self, prompt: Ids, label: int) -> State | None:
        """Approximates the state before the last token of `prompt`. Initial states of +1 and -1
        read growing suffixes until they converge. Returns None if the whole prompt must be read."""
        size = len(prompt) if self.model.config.windowed else PREFILL_TOKENS
        while (start := (len(prompt) - size) // PREFILL_ALIGNMENT * PREFILL_ALIGNMENT) >= size:
            state = self.backend.create_initial_state(2, np.full(2, label))
            for part in chain(*state.layers):
                part[0], part[1] = 1, -1
            state = self._read(prompt[start:-1, None].repeat(2, 1), state)
            if all(abs(x[0] - x[1]).max() <= PREFILL_TOLERANCE for x in chain(*state.layers)):
                return state.select(slice(1))
            size *= 4
        return None

    def _read(self, ids: Ids, state: State) -> State:
        step_count = max(1, self.backend.max_tokens // min(ids.shape[1], self.backend.max_batch))
        for start in range(0, len(ids), step_count):
            _, state = self._forward(ids[start : start + step_count], state)
        return state

    # Scoring

    def score(
        self, texts: Sequence[str], labels: Ids | int = 0, contexts: Sequence[str] | None = None
    ) -> Scores:
        """Scores each text separately, after reading its context. An item's end is scored too.

        For a label of 0, a labelled model sums over all its labels.
        """
        tokenizer, labels = self.model.tokenizer, np.broadcast_to(labels, len(texts))
        encoded, spelling = Texts.from_texts(tokenizer, texts, contexts)
        log_probs, is_correct = scoring.score_texts(self, encoded, labels)
        characters = np.fromiter(map(len, texts), np.int64, len(texts)) + tokenizer.has_items
        return Scores(log_probs, spelling, is_correct, encoded.lengths, characters)

    def score_stream(self, chunks: Iterable[str], label: int = 0) -> Iterator[Scores]:
        """Scores one running text of any length under one label, a block at a time."""
        config, tokenizer, labels = self.model.config, self.model.tokenizer, np.array([label])
        state = self.backend.create_initial_state(1, labels) if config.state == "carry" else None
        context: Ids = np.array([tokenizer.start], np.int32)
        for block in tokenizer.split_blocks(chunks, BLOCK_SIZE):
            tokens = tokenizer.encode_many([block])
            ids = np.append(context, tokens.ids[1:-1])
            texts = Texts(ids, np.array([0]), np.array([len(ids) - 1]), tokens.lengths)
            log_probs, is_correct, state = ChunkScorer(self, texts).score(labels, state)
            characters = np.array([len(block)])
            yield Scores(log_probs, tokens.spelling[1:-1], is_correct, tokens.lengths, characters)
            context = ids[-config.context_length - 1 :]

    def compute_label_log_joint(self, texts: Sequence[str]) -> NDArray[np.float64]:
        """Returns log p(label) + log p(text | label), (texts, labels). An item's end counts."""
        return scoring.compute_log_joint(self, Texts.from_texts(self.model.tokenizer, texts)[0])

    def compute_label_posterior(self, prompts: Sequence[str]) -> NDArray[np.float64]:
        """Returns p(label | the text starts with the prompt), (prompts, labels)."""
        distinct: dict[str, int] = {}
        rows = [distinct.setdefault(prompt, len(distinct)) for prompt in prompts]
        texts = Texts.from_prompts(self.model.tokenizer, [*distinct])
        posterior: NDArray[np.float64] = Ops().softmax(scoring.compute_log_joint(self, texts))
        return posterior[rows]


def _pad_left(sequences: Sequence[Ids]) -> Ids:
    """Returns (time, batch), with PAD before each shorter sequence."""
    ids: Ids = np.full((max(map(len, sequences)), len(sequences)), PAD, np.int32)
    for column, tokens in enumerate(sequences):
        ids[len(ids) - len(tokens) :, column] = tokens
    return ids


def _get_engine(model: Model, device: str, runtime: str) -> Engine:
    engines = _engines.setdefault(model, {})
    key = device, runtime, count_usable_cores(), os.getpid()  # threads do not survive a fork
    return engines.get(key) or engines.setdefault(key, _build_engine(model, device, runtime))


def _build_engine(model: Model, device: str, runtime: str) -> Engine:
    if runtime == "auto":
        exact, quantized = _get_engine(model, device, "float32"), _get_engine(model, device, "int8")
        return quantized if _is_accurate(quantized, exact) else exact
    model = copy.copy(model)  # a reference to the cache's key would keep it alive for ever
    if runtime == "torch":
        from charrnn.inference.torch_backend import create_network

        return Engine.from_network(model, create_network(model.config, device).load_model(model))
    workers = Workers(count_usable_cores())
    if model.config.encoder:
        from charrnn.inference.seq2seq import CpuLayers, Seq2SeqEngine

        return Seq2SeqEngine(model, CpuLayers(model, runtime), Backend.arrays, workers)
    backend = CpuBackend(model, runtime, workers.threads)
    return Engine(model, WindowedBackend.wrap_if_windowed(backend, model.config), workers)


def _is_accurate(quantized: Engine, exact: Engine) -> bool:
    """Bounds the mean KL divergence between the two, on text that `exact` samples."""
    rng, divergence, label_count = np.random.default_rng(0), 0.0, len(exact.model.labels)
    labels = 1 + np.arange(_TRIAL_ROWS) % label_count if label_count else 0
    engines = exact, quantized
    outputs = [engine.prefill([""] * _TRIAL_ROWS, labels)[:2] for engine in engines]
    for _ in range(_TRIAL_STEPS):
        log_p, log_q = (Ops().log_softmax(logits) for logits, _ in outputs)
        probs = np.exp(log_p)
        divergence += float((probs * (log_p - log_q)).sum())
        tokens = (probs.cumsum(1)[:, :-1] < rng.random((_TRIAL_ROWS, 1))).sum(1)
        outputs = [x.step(tokens, state) for x, (_, state) in zip(engines, outputs, strict=True)]
    return divergence / _TRIAL_ROWS / _TRIAL_STEPS <= _MAX_INT8_DIVERGENCE
