"""The network on a CPU without torch, which takes ten times as long to import as NumPy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from charrnn.checkpoint.model_file import Model
from charrnn.data.tokenizer import PAD, Ids
from charrnn.inference.backend import Backend, CorrectMask, Matches
from charrnn.model import ngrams
from charrnn.model.config import MATCH_KINDS, MAX_GATE, MIN_PROB, TIED_SCALE
from charrnn.model.ops import Floats, Function, Ops, Value
from charrnn.model.state import State

Observer = Callable[[int, list[Value]], None]
"""Receives a layer's index, and its gates followed by its state."""
_LARGE_MODEL_FLOPS = 4e6  # per token, from which intra-op threads speed up a single row
_INT8_TOLERANCE = 0.05  # for a model at the limit of `_MAX_INT8_DIVERGENCE`
_MAX_ELEMENTS = 1 << 21  # in the activations of one call
_MIN_SHARD_UNITS = 4096  # rows times units, below which threads mostly wait for the GIL


class Equations:
    """One step of `CharRNN`, over `Ops`. A traced function takes and returns flat values, so the
    state is passed as its parts."""

    def __init__(self, model: Model, stack: str = "ahead") -> None:
        self.config, self.weights = config, weights = model.config, model.weights
        self.cells = [
            config.cell_type(model.get_layer_weights(f"{stack}.{i}"))
            for i in range(len(config.hidden))
        ]
        self.layout = State.create_initial(config, 0)
        self.embedding = weights.get("head.weight" if config.tied else "tokens.embedding")
        if config.labels:
            self.label_embedding = np.pad(weights["labels.embedding"], ((1, 0), (0, 0)))
        if config.ngrams:
            self.hash = ngrams.Hash.from_config(config)
        self.slot_offsets = np.arange(config.match_slots) * MATCH_KINDS

    def create_initial_state(self, batch_size: int, labels: Ids | None = None) -> State:
        state = State.create_initial(self.config, batch_size)
        if labels is not None and self.config.labels:
            state.label[:, 0] = labels
        return state

    def step(self, ops: Ops, tokens: Value, matches: Value, *state: Value) -> list[Value]:
        """`tokens` is (batch, 1). Returns the logits (batch, vocab), and then the next state."""
        output, *next_state = self.read(ops, ops.squeeze(tokens), *state)
        return [self.compute_logits(ops, output, matches), *next_state]

    def read(
        self, ops: Ops, tokens: Value, *parts: Value, observer: Observer | None = None
    ) -> list[Value]:
        """`tokens` is (batch,). Returns the output (batch, width), and then the next state."""
        state = self.layout.with_parts(parts)
        if self.config.ngrams:
            older = ops.slice(state.history, 0, -1)
            state.history = ops.concatenate([ops.unsqueeze(tokens + 1), older])
        x = self._embed(ops, tokens, state)
        for index, cell in enumerate(self.cells):
            terms = [ops.take(cell.weights["table"], tokens)] if "table" in cell.weights else []
            if x is not None:
                bounded = index > 0 and cell.bounded
                terms.append(ops.linear(x, cell.weights["input"], bounded=bounded))
            gates, layer = cell.step(ops, sum(terms[1:], terms[0]), state.layers[index])
            if observer:
                observer(index, gates + layer)
            x, state.layers[index] = layer[0], layer
        return [x, *state]

    def read_sequence(self, ops: Ops, ids: Value, *state: Value) -> list[Value]:
        """`read` for `ids` (time, batch, 1). The output and the layers' state are 0 after PAD."""

        def read_masked(ops: Ops, tokens: Value, *parts: Value) -> list[Value]:
            output, *next_parts = self.read(ops, ops.squeeze(tokens), *parts)
            mask = ops.cast(ops.minimum(tokens - PAD, 1), np.float32)
            return [x * mask if x.dtype == np.float32 else x for x in (output, *next_parts)]

        return ops.scan(read_masked, ids, *state)

    def compute_logits(self, ops: Ops, x: Value, matches: Value) -> Value:
        """(batch, width), (batch, slots) -> (batch, vocab), as in `CharRNN.compute_logits`."""
        weights, bounded = self.weights, self.cells[-1].bounded
        if self.config.bidirectional:
            x = ops.relu(ops.linear(x, weights["join.weight"], weights["join.bias"], bounded))
            bounded = False
        logits = ops.linear(x, weights["head.weight"], weights["head.bias"], bounded)
        if not self.config.context:
            return logits
        kinds = ops.take(weights["copy.kinds.embedding"], matches % MATCH_KINDS + self.slot_offsets)
        hidden = ops.linear(x, weights["copy.hidden.weight"], weights["copy.hidden.bias"])
        hidden = ops.relu(hidden + ops.sum(kinds))  # (batch, COPY_WIDTH)
        gates = ops.linear(hidden, weights["copy.gate.weight"], weights["copy.gate.bias"])
        is_match = ops.minimum(ops.cast(matches, np.float32), 1)
        copy_weights = ops.exp(ops.minimum(gates, MAX_GATE)) * is_match  # (batch, slots)
        probs = ops.softmax(logits) + MIN_PROB
        return ops.log(ops.scatter_add(probs, matches // MATCH_KINDS, copy_weights))

    def _embed(self, ops: Ops, tokens: Value, state: State) -> Value:
        """Returns the first layer's dense input, (batch, embedding + feature_width), or None."""
        x = self._embed_ngrams(ops, state.history, state.label) if self.config.ngrams else None
        if self.config.labels:
            label = ops.take(self.label_embedding, ops.squeeze(state.label))
            x = label if x is None else x + label
        if self.embedding is not None:
            token = ops.take(self.embedding, tokens)
            token = token * TIED_SCALE if self.config.tied else token
            x = token if x is None else ops.concatenate([token, x])
        return x

    def _embed_ngrams(self, ops: Ops, history: Value, label: Value) -> Value:
        hashes = history @ self.hash.token_weights + self.hash.offsets  # (batch, orders)
        if label is not None:
            hashes = hashes + label * self.hash.label_weights
        rows = hashes % self.config.table_rows
        scales = ops.take(self.weights[ngrams.SCALES], ops.unsqueeze(rows))
        values = ops.cast(ops.take(self.weights[ngrams.VALUES], rows), np.float32)
        return ops.squeeze(scales @ values)  # (batch, feature_width)


def bind_runtime(function: Function, runtime: str, threads: int = 1) -> Callable[..., list[Value]]:
    """Turns a function of `Ops` into one of arrays. `runtime` is "numpy", "float32" or "int8"."""
    if runtime == "numpy":
        return partial(function, Ops())
    from charrnn.inference.onnx_runtime import CompiledFunction

    return CompiledFunction(function, runtime == "int8", threads)


class CpuBackend(Backend):
    def __init__(self, model: Model, runtime: str = "numpy", threads: int = 1) -> None:
        self.config = config = model.config
        self.tolerance = _INT8_TOLERANCE if runtime == "int8" else 0.0
        self.max_tokens = max(1, _MAX_ELEMENTS // (max(config.hidden) + len(model.tokenizer)))
        self.min_batch = max(self.min_batch, _MIN_SHARD_UNITS // max(config.hidden))
        threads = threads if config.flops > _LARGE_MODEL_FLOPS else 1
        bind = partial(bind_runtime, runtime=runtime, threads=threads)
        stacks = [Equations(model, stack) for stack in config.stacks]
        self.equations = equations = stacks[0]
        self._stacks = [bind(stack.read_sequence) for stack in stacks]
        self._step = bind(equations.step)
        self._logits = bind(lambda *arguments: [equations.compute_logits(*arguments)])
        self._log_probs = bind(lambda ops, *x: [ops.log_softmax(equations.compute_logits(ops, *x))])

    def create_initial_state(self, batch_size: int, labels: Ids | None = None) -> State:
        return self.equations.create_initial_state(batch_size, labels)

    def forward(
        self, ids: Ids, state: State, position: int = -1, matches: Matches = None
    ) -> tuple[Floats, State]:
        matches = self._flatten_matches(matches, ids.shape[1])
        if len(ids) == 1 and not self.config.bidirectional and PAD not in ids[0].tolist():
            logits, *parts = self._step(ids.T.astype(np.int64), matches, *state)
            return logits, state.with_parts(parts)
        features, state = self._get_features(ids, state)
        return self._logits(features[position], matches)[0], state

    def score(
        self, ids: Ids, targets: Ids, state: State, matches: Matches = None
    ) -> tuple[Floats, CorrectMask, State]:
        features, state = self._get_features(ids, state)
        features = features[-len(targets) :].reshape(targets.size, -1)
        [log_probs] = self._log_probs(features, self._flatten_matches(matches, targets.size))
        log_probs = log_probs.reshape(*targets.shape, -1)  # (time, batch, vocab)
        target_log_probs = np.take_along_axis(log_probs, targets[..., None], 2)[..., 0]
        return target_log_probs, log_probs.argmax(2) == targets, state

    def _flatten_matches(self, matches: Matches, position_count: int) -> Any:
        shape = position_count, self.config.match_slots
        if matches is None:
            return np.zeros(shape, np.int64)
        return matches.reshape(shape).astype(np.int64, order="C", copy=False)

    def _get_features(self, ids: Ids, state: State) -> tuple[Floats, State]:
        """Returns the head's input, (time, batch, width), and the next state."""
        inputs = ids.astype(np.int64)[..., None]
        if not self.config.bidirectional:
            features, *parts = self._stacks[0](inputs, *state)
            return features, state.with_parts(parts)
        # Inputs are shifted by one, so that no position sees its own token.
        left, right = (
            stack(np.concatenate([np.full_like(x[:1], PAD), x[:-1]]), *state)[0]
            for stack, x in zip(self._stacks, (inputs, inputs[::-1]), strict=True)
        )
        return np.concatenate([left, right[::-1]], 2), state
