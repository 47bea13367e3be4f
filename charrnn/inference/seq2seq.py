"""The engine for a model of pairs. `model/seq2seq.py` has its architecture."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from charrnn.checkpoint.model_file import Model
from charrnn.data.tokenizer import PAD, UNKNOWN, UNKNOWN_NLL, Ids
from charrnn.inference.backend import Arrays
from charrnn.inference.cpu_backend import bind_runtime
from charrnn.inference.device import Workers
from charrnn.inference.engine import Engine
from charrnn.inference.scoring import Scores
from charrnn.io import pairs
from charrnn.model.cells import Cell
from charrnn.model.config import MIN_PROB
from charrnn.model.ops import Floats, Ops, Value
from charrnn.model.seq2seq import Layers, Seq2Seq, shift_right
from charrnn.model.state import State

_MAX_ELEMENTS = 1 << 22  # in one array


class Seq2SeqEngine(Engine):
    """Prompts are sources, and only a pair's target is scored. It has no `backend`: `layers` run
    on the device of `arrays`, and tokens and logits are on the host."""

    def __init__(
        self, model: Model, layers: Layers, arrays: Arrays, workers: Workers | None = None
    ) -> None:
        self.model, self.arrays, self.workers = model, arrays, workers or Workers()
        self.codec = model.pair_codec
        self.network = Seq2Seq(model.config, self.codec, layers)

    def prefill(self, prompts: Sequence[str], labels: Ids | int = 0) -> tuple[Floats, State, Ids]:
        tokens = np.full(len(prompts), self.codec.end)
        return *self.step(tokens, self._encode(prompts)), tokens

    def step(self, tokens: Ids, state: State) -> tuple[Floats, State]:
        """The logits are log-probabilities, with a column for each id of `PairCodec`."""
        probs, state = self._decode(tokens[None], state)
        with np.errstate(divide="ignore"):
            return np.log(probs[:, 0]), state

    def score(
        self, texts: Sequence[str], labels: Ids | int = 0, contexts: Sequence[str] | None = None
    ) -> Scores:
        """Scores each target's characters and end. A word's cost is on its first character."""
        codec, (sources, targets) = self.codec, zip(*map(pairs.split, texts), strict=True)
        lengths = np.fromiter(map(len, targets), np.int64, len(targets)) + 1
        log_probs, spelling = np.zeros((2, lengths.sum()), np.float32)
        is_correct, starts = np.zeros(lengths.sum(), bool), lengths.cumsum() - lengths
        sizes = np.maximum(lengths, [*map(len, sources)])
        width = 4 * max(self.model.config.hidden) + codec.vocab_size
        for rows in batch_by_size(sizes, lambda size: size * (width + 3 * size)):
            batch_sources = [codec.normalize_case(sources[row]) for row in rows]
            characters = codec.encode([targets[row] for row in rows], batch_sources)
            ids, is_token_start = codec.merge_words(characters)
            probs, _ = self._decode(shift_right(ids, codec.end), self._encode(batch_sources))
            token_rows, token_steps = np.nonzero(ids.T != PAD)
            target_ids = ids[token_steps, token_rows]
            character_rows, character_steps = np.nonzero(characters.T != PAD)
            indices = starts[rows][character_rows] + character_steps
            log_probs[indices[is_token_start]] = np.log(probs[token_rows, token_steps, target_ids])
            is_token_correct = probs.argmax(2)[token_rows, token_steps] == target_ids
            is_correct[indices] = is_token_correct[is_token_start.cumsum() - 1]
            spelling[indices[characters[character_steps, character_rows] == UNKNOWN]] = UNKNOWN_NLL
        return Scores(log_probs, spelling, is_correct, lengths, lengths)

    def _encode(self, sources: Sequence[str]) -> State:
        with self.arrays.use_inference_mode():
            return self.network.encode(self.codec.encode(sources, sources))

    def _decode(self, tokens: Ids, state: State) -> tuple[Floats, State]:
        """Returns probabilities (batch, time, vocab + source). The pointer's probability for each
        source position is added to the column of the token there."""
        with self.arrays.use_inference_mode():
            logits, state = self.network.decode(tokens, state)
        probs = CpuLayers.softmax(self.arrays.to_host(logits))
        probs += MIN_PROB
        pointer_probs = probs[..., self.codec.vocab_size :] * (state.source != PAD)[:, None]
        probs[..., self.codec.vocab_size :] = 0
        offsets = np.arange(0, probs.size, probs.shape[2]).reshape(len(probs), -1, 1)
        indices = offsets + state.source.clip(0)[:, None]
        np.add.at(probs.reshape(-1), indices.ravel(), pointer_probs.ravel())
        return probs, state


def batch_by_size(sizes: Ids, count_elements: Callable[[Ids], Ids]) -> Iterator[list[int]]:
    """Yields indices of similar `sizes`. `count_elements` maps a size to a row's array elements."""
    order = np.argsort(-sizes, kind="stable")
    max_rows, start = np.maximum(1, _MAX_ELEMENTS // count_elements(sizes[order] + 1)), 0
    while start < len(order):
        # A row under half the size of the first would be mostly padding.
        rows = order[start : start + max_rows[start]]
        rows = rows[2 * (sizes[rows] + 8) > sizes[rows[0]] + 8]
        yield rows.tolist()
        start += len(rows)


class CpuLayers:
    """Implements `Layers` without torch."""

    xp: Any = np

    def __init__(self, model: Model, runtime: str) -> None:
        self.weights, self.functions = model.weights, {}
        for name, _, kind in (key.rpartition(".") for key in model.weights):
            weights = model.get_layer_weights(name)
            if kind == "weight":
                self.functions[name] = bind_runtime(partial(_project, weights), runtime)
            elif kind == "input":
                cell = model.config.cell_type(weights)
                self.functions[name] = bind_runtime(partial(_run_cell, cell), runtime)

    def to_device(self, array: NDArray[Any]) -> Floats:
        return array.astype(np.float32, copy=False)

    def embed(self, name: str, ids: Ids) -> Floats:
        return self.take(self.weights[f"{name}.embedding"], ids)

    def take(self, matrix: Floats, rows: Ids) -> Floats:
        return matrix.take(rows, 0)

    def linear(self, name: str, x: Floats) -> Value:
        return self.functions[name](x.reshape(-1, x.shape[-1]))[0].reshape(*x.shape[:-1], -1)

    def run_rnn(self, name: str, x: Floats, state: list[Floats]) -> tuple[Floats, list[Floats]]:
        outputs, *state = self.functions[name](x, *state)
        return outputs, state

    @staticmethod
    def softmax(x: Floats) -> Value:
        return Ops().softmax(x.reshape(-1, x.shape[-1])).reshape(x.shape)

    def dropout(self, x: Floats) -> Floats:
        return x


def _project(weights: dict[str, Floats], ops: Ops, x: Value) -> list[Value]:
    return [ops.linear(x, weights["weight"], weights["bias"])]


def _run_cell(cell: Cell, ops: Ops, sequence: Value, *state: Value) -> list[Value]:
    def step(ops: Ops, x: Value, *state: Value) -> list[Value]:
        _, next_state = cell.step(ops, ops.linear(x, cell.weights["input"]), [*state])
        return [next_state[0], *next_state]

    return ops.scan(step, sequence, *state)
