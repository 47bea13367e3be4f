"""The encoder-decoder of a model of pairs, written once for NumPy and for torch.

    source ids (source, batch)
      -> embedding -> bidirectional recurrent layers -> linear     memory (batch, source, width)
    target ids (time, batch)
      -> embedding -> for each layer: recurrent, then attention    (time, batch, 2 * width)
      -> tanh(join) -> head, and a pointer into the source         (batch, time, vocab + source)

No layer reads a later layer's past, so each runs a whole target in one call. The weights' shapes
are in `ModelConfig.shapes`.
"""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from charrnn.data.tokenizer import PAD, Ids
from charrnn.model.config import ALIGNMENT_DECAYS, ModelConfig
from charrnn.model.ops import Floats
from charrnn.model.pair_codec import PairCodec
from charrnn.model.state import Array, State

_DECAYS = np.array(ALIGNMENT_DECAYS, np.float32)[:, None]


class Layers(Protocol):
    """Applies weights by their names in a model file: `Seq2SeqNetwork` in torch, or `CpuLayers`."""

    xp: Any

    def to_device(self, array: NDArray[Any]) -> Array: ...
    def embed(self, name: str, ids: Ids) -> Array: ...
    def take(self, matrix: Array, rows: Ids) -> Array: ...
    def linear(self, name: str, x: Array) -> Array: ...
    def run_rnn(self, name: str, x: Array, state: list[Array]) -> tuple[Array, list[Array]]: ...
    def softmax(self, x: Array) -> Array: ...
    def dropout(self, x: Array) -> Array: ...


class Seq2Seq:
    def __init__(self, config: ModelConfig, codec: PairCodec, layers: Layers) -> None:
        self.config, self.codec, self.layers = config, codec, layers

    def encode(self, source: Ids) -> State:
        """Returns the decoder's initial state. `source` is (source, batch), padded at the end."""
        layers, (length, batch_size) = self.layers, source.shape
        # Each row is reversed within its own length, so neither direction reads padding first.
        positions, lengths = np.arange(length)[:, None], (source != PAD).sum(0)
        positions = np.where(positions < lengths, lengths - 1 - positions, positions)
        reversed_indices = positions * batch_size + np.arange(batch_size)

        def reverse(x: Array) -> Array:
            return layers.take(x.reshape(length * batch_size, -1), reversed_indices)

        def create_zero_state(width: int) -> list[Array]:
            zeros = layers.to_device(np.zeros((batch_size, width), np.float32))
            return [zeros for _ in self.config.cell_type.state_parts]

        x = layers.dropout(layers.embed("source", self.codec.source_rows[source]))
        for index, width in enumerate(self.config.encoder):
            zeros = create_zero_state(width)
            forward, _ = layers.run_rnn(f"encoder.ahead.{index}", x, zeros)
            backward, _ = layers.run_rnn(f"encoder.back.{index}", reverse(x), zeros)
            x = layers.dropout(layers.xp.concatenate([forward, reverse(backward)], -1))
        return State(
            [*map(create_zero_state, self.config.hidden)],
            memory=layers.linear("memory", x).swapaxes(0, 1),
            source=source.T,
            alignment=np.zeros((batch_size, len(_DECAYS), length), np.float32),
        )

    def decode(self, tokens: Ids, state: State) -> tuple[Array, State]:
        """`tokens` is (time, batch). Returns logits (batch, time, vocab + source) and the state."""
        layers, xp, memory = self.layers, self.layers.xp, state.memory
        alignments = self._align(tokens, state)
        alignment_features, width = layers.to_device(alignments), memory.shape[2]
        mask = layers.to_device(np.where(state.source == PAD, -np.inf, 0)[:, None])

        def attend(name: str, x: Array) -> Array:
            """Returns attention scores (batch, time, source)."""
            query = layers.linear(name, x).swapaxes(0, 1)  # (batch, time, width + decays)
            by_content = (query[..., :width] * width**-0.5) @ memory.swapaxes(1, 2)
            return by_content + (query[..., width:, None] * alignment_features).sum(2) + mask

        x = layers.dropout(layers.embed("tokens", self.codec.target_rows[tokens]))
        contexts, layer_states = [], []
        for index, layer_state in enumerate(state.layers):
            output, layer_state = layers.run_rnn(f"ahead.{index}", x, layer_state)
            layer_states.append(layer_state)
            weights = layers.softmax(attend(f"attention.{index}", output))
            contexts.append((weights @ memory).swapaxes(0, 1))  # (time, batch, width)
            # The next layer reads this layer's context, and `join` reads them all.
            is_last = index == len(state.layers) - 1
            inputs = contexts if is_last else contexts[-1:]
            x = layers.dropout(xp.concatenate([output, *inputs], -1))
        features = layers.dropout(xp.tanh(layers.linear("join", x)))
        logits = [layers.linear("head", features).swapaxes(0, 1), attend("pointer", features)]
        state = state.replace(layers=layer_states, alignment=alignments[:, -1])
        return xp.concatenate(logits, -1), state

    def _align(self, tokens: Ids, state: State) -> Floats:
        """Returns decayed counts of the latest tokens that equal those before each source
        position, (batch, time, decays, source). They keep attention aligned in a long copy."""
        folded, source = self.codec.folded, state.source
        previous = np.column_stack([np.full(len(source), self.codec.end), source[:, :-1]])
        is_equal = folded[tokens.T][..., None, None] == folded[previous][:, None, None]
        sums: Floats = is_equal * np.sqrt(1 - _DECAYS)
        last = state.alignment
        for step in range(len(tokens)):
            sums[:, step, :, 1:] += _DECAYS * last[..., :-1]
            last = sums[:, step]
        return sums


def shift_right(targets: Ids, start: int) -> Ids:
    """Returns the decoder's input before each of `targets` (time, batch)."""
    return np.vstack([np.full_like(targets[:1], start), targets[:-1]])
