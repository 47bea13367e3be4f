"""The language model as torch.nn modules: recurrent layers over one-hot input, then a linear head.

    token ids (time, batch)
      -> one-hot vectors or an embedding, beside the n-gram and label embeddings
      -> a stack of nn.LSTM, nn.GRU or nn.RNN layers        (time, batch, width)
      -> a linear head, mixed with the copy head            (time, batch, vocab_size)

`ModelConfig.shapes` lists the same weights by their names in a model file.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from charrnn.checkpoint.model_file import Model
from charrnn.model import ngrams
from charrnn.model.cells import Cell
from charrnn.model.config import TIED_SCALE, ModelConfig
from charrnn.model.state import State
from charrnn.nn.copy_head import CopyHead
from charrnn.nn.ngram_embedding import NgramHash, QuantizedNgramEmbedding

LayerState = list[Tensor]
"""[h], or [h, c] in an LSTM. Each is (batch, width)."""

# Up to this vocab_size, one-hot input is faster than a lookup, because torch's fused kernel can
# then run a whole window. On a GPU, that also holds up to twice the layer's width.
MAX_ONE_HOT_SIZE = 256
_MAX_INSERTED_FRACTION = 0.35  # of the steps. Above it, a Python loop is faster.
_SATURATION = 1e4
_RESET_GATES, _HOLD_GATES = (-1, -1, 0, 0), (-1, 1, 0, 0)  # i, f, g, o


def uses_lookup(vocab_size: int, width: int, gpu: bool) -> bool:
    """Whether the first layer indexes its input matrix, in place of a one-hot product."""
    return vocab_size > max(MAX_ONE_HOT_SIZE, 2 * width if gpu else 0)


class WeightView(NamedTuple):
    """Maps one tensor of a model file to a slice of a torch parameter."""

    parameter: Tensor
    columns: slice = slice(None)
    transposed: bool = False

    def select(self, tensor: Tensor) -> Tensor:
        """Returns a view of the parameter, or of its gradient, in the model file's layout."""
        view = tensor[..., self.columns]
        return view.T if self.transposed else view


class StoredModule(nn.Module):
    """A module whose parameters are the tensors of a model file."""

    stored_modules: dict[str, Any]
    """The embeddings, linear layers and recurrent layers, by their names in a model file."""

    def get_weight_views(self) -> dict[str, WeightView]:
        """Returns the trainable parameters, by their names in a model file."""
        views: dict[str, WeightView] = {}
        for name, module in self.stored_modules.items():
            if isinstance(module, RecurrentLayer):
                views |= {f"{name}.{key}": view for key, view in module.get_weight_views().items()}
            elif isinstance(module, nn.Embedding):
                views[f"{name}.embedding"] = WeightView(module.weight)
            else:
                views |= {key: WeightView(value) for key, value in module.named_parameters(name)}
        return views

    @torch.no_grad()
    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for name, view in self.get_weight_views().items():
            view.select(view.parameter).copy_(tensors[name])

    def load_model(self, model: Model) -> Self:
        # torch warns of a read-only array, so one is copied.
        arrays = {name: np.require(x, requirements="W") for name, x in model.weights.items()}
        self.load({name: torch.from_numpy(array) for name, array in arrays.items()})
        return self


class RecurrentLayer(nn.Module):
    """One recurrent layer. Its input is one-hot tokens, a dense vector, or both concatenated."""

    def __init__(
        self, cell: type[Cell], one_hot_size: int, dense_size: int, width: int, gpu: bool
    ) -> None:
        super().__init__()
        rnn_class = getattr(nn, cell.torch_module)
        self.rnn = rnn = rnn_class(one_hot_size + dense_size, width, **cell.torch_options)
        self.cell, self.one_hot_size = cell, one_hot_size
        self.is_lstm = isinstance(rnn, nn.LSTM)
        self.resets_in_kernel = self.is_lstm and not gpu
        self.uses_lookup = not dense_size and uses_lookup(one_hot_size, width, gpu)
        # On a CPU, contiguous rows speed up the lookup. cuDNN rejects a transposed weight.
        if self.uses_lookup and not gpu:
            rnn.weight_ih_l0 = nn.Parameter(rnn.weight_ih_l0.detach().T.contiguous().T)
        if cell.biases == 1:  # torch has two biases, and a model file stores their sum
            rnn.bias_hh_l0.requires_grad_(False).zero_()

    def get_weight_views(self) -> dict[str, WeightView]:
        rnn, views = self.rnn, {}
        if self.one_hot_size:  # "table" is the one-hot columns here, not the n-gram embedding
            views["table"] = WeightView(rnn.weight_ih_l0, slice(self.one_hot_size), transposed=True)
        if rnn.input_size > self.one_hot_size:
            views["input"] = WeightView(rnn.weight_ih_l0, slice(self.one_hot_size, None))
        views["recurrent"] = WeightView(rnn.weight_hh_l0)
        views["bias"] = WeightView(rnn.bias_ih_l0)
        if rnn.bias_hh_l0.requires_grad:
            views["recurrent_bias"] = WeightView(rnn.bias_hh_l0)
        return views

    def forward(
        self, ids: Tensor, inputs: Tensor | None, state: LayerState, keep_mask: Tensor | None
    ) -> tuple[Tensor, LayerState]:
        """Returns the outputs (time, batch, width) and the last state.

        `ids` is (time, batch) and `inputs` is (time, batch, dense_size). The state is multiplied
        by `keep_mask` (time, batch, 1) after each step.
        """
        weight_ih, _, bias_ih, _ = self.rnn.all_weights[0]
        if self.uses_lookup:  # a one-hot vector times a matrix is a row of it
            return self._run_unrolled(F.embedding(ids, weight_ih.T) + bias_ih, state, keep_mask)
        if self.one_hot_size:
            one_hot = ids[..., None] == torch.arange(self.one_hot_size, device=ids.device)
            one_hot = one_hot.to(bias_ih.dtype)
            inputs = one_hot if inputs is None else torch.cat([one_hot, inputs], -1)
        assert inputs is not None
        if keep_mask is None:
            outputs, last_state = self.rnn(inputs, self._pack([part[None] for part in state]))
            return outputs, [part[0] for part in self._unpack(last_state)]
        if self.resets_in_kernel and (
            result := run_lstm_with_resets(self.rnn, inputs, state, keep_mask)
        ):
            return result
        return self._run_unrolled(F.linear(inputs, weight_ih, bias_ih), state, keep_mask)

    def _run_unrolled(
        self, input_gates: Tensor, state: LayerState, keep_mask: Tensor | None
    ) -> tuple[Tensor, LayerState]:
        """Loops over time in Python, since `self.rnn` can neither look up nor reset midway.

        `input_gates` is the input projection, (time, batch, gate_count * width).
        """
        outputs = []
        for step, step_gates in enumerate(input_gates.unbind()):
            state = self._run_cell(step_gates, state)
            outputs.append(state[0])
            if keep_mask is not None:
                state = [part * keep_mask[step] for part in state]
        return torch.stack(outputs), state

    def _run_cell(self, input_gates: Tensor, state: LayerState) -> LayerState:
        _, weight_hh, _, bias_hh = self.rnn.all_weights[0]
        if self.cell.torch_cuda_cell and input_gates.device.type not in ("cpu", "mps"):
            hidden_gates = F.linear(state[0], weight_hh)
            results = getattr(torch.ops.aten, self.cell.torch_cuda_cell)(
                input_gates, hidden_gates, state[-1], torch.zeros_like(bias_hh), bias_hh
            )
            return list(results[: len(state)])
        # Only CUDA has a cell that takes projections, so this one is the bias of a zero input.
        zero_input = bias_hh.new_zeros(input_gates.shape[0], 1)
        zero_weight = bias_hh.new_zeros(len(bias_hh), 1)
        next_state = getattr(torch, self.cell.torch_cell)(
            zero_input, self._pack(state), zero_weight, weight_hh, input_gates, bias_hh
        )
        return self._unpack(next_state)

    def _pack(self, state: LayerState) -> Tensor | tuple[Tensor, ...]:
        return tuple(state) if self.is_lstm else state[0]

    def _unpack(self, state: Any) -> LayerState:
        return list(state) if self.is_lstm else [state]


class CharRNN(StoredModule):
    """`forward` gives the hidden states, and the output head turns those into logits."""

    # torch initialises each module at random, and `load` replaces the values. That must not
    # advance the caller's generator, or use the GPU's, which a failed capture leaves unusable.
    @torch.random.fork_rng(devices=[])
    def __init__(self, config: ModelConfig, device: str, portable: bool = False) -> None:
        """A `portable` module omits the CPU's optimisations, so that `to` can move it to a GPU."""
        super().__init__()
        self.config, gpu = config, portable or device != "cpu"
        # One stack, "ahead". A bidirectional model also has "back".
        self.stacks = {name: [*_build_layers(config, gpu)] for name in config.stacks}
        output_width = config.hidden[-1] * len(self.stacks)
        has_embedding = config.embedding and not config.tied
        # These attributes' names are the tensors' names in a model file.
        self.tokens = nn.Embedding(config.vocab_size, config.embedding) if has_embedding else None
        self.labels = nn.Embedding(config.labels, config.feature_width) if config.labels else None
        self.join = nn.Linear(output_width, output_width) if config.bidirectional else None
        self.head = nn.Linear(output_width, config.vocab_size)
        self.copy = CopyHead(config) if config.context else None
        self.layers = nn.ModuleList(layer for stack in self.stacks.values() for layer in stack)
        self.ngram_hash = NgramHash(config) if config.ngrams else None
        self.ngram_embedding: Callable[[Tensor], Tensor]  # int8 from `load`, or a trainable one
        self.stored_modules = {
            f"{name}.{index}": layer
            for name, layers in self.stacks.items()
            for index, layer in enumerate(layers)
        }
        for name, module in self.named_modules():
            if isinstance(module, nn.Embedding | nn.Linear):
                self.stored_modules[name] = module
        self.to(device, torch.float32)

    @classmethod
    def from_model(cls, model: Model, device: str) -> "CharRNN":
        return cls(model.config, device).load_model(model)

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        super().load(tensors)
        if ngrams.VALUES in tensors:
            embedding = QuantizedNgramEmbedding(tensors[ngrams.VALUES], tensors[ngrams.SCALES])
            self.ngram_embedding = embedding.to(self.head.bias.device)

    def create_initial_state(self, batch_size: int) -> State:
        if self.config.bidirectional:  # it carries nothing between calls
            return State([])
        return State.create_initial(self.config, batch_size, self._allocate_zeros)

    def _allocate_zeros(self, shape: tuple[int, ...], dtype: type) -> Tensor:
        return self.head.bias.new_zeros(shape, dtype=torch.int64 if dtype is np.int64 else None)

    def forward(
        self,
        ids: Tensor,
        state: State,
        keep_mask: Tensor | None = None,
        dropout_masks: Sequence[Tensor] = (),
        labels: Tensor | None = None,
    ) -> tuple[Tensor, State]:
        """Returns the hidden states (time, batch, width) and the next state.

        `ids`, `keep_mask` and `labels` are (time, batch). The state is reset after each position
        where `keep_mask` is false, and `labels` override `state.label`. `dropout_masks` has one
        (batch, width) tensor for each layer's output.
        """
        keep_factors = None if keep_mask is None else keep_mask[..., None].to(self.head.bias.dtype)
        if self.join is None:
            inputs, history = self._embed(ids, state, keep_mask, labels)
            hidden_states, layer_states = self._run_stack(
                "ahead", ids, inputs, state, keep_factors, dropout_masks
            )
            return hidden_states, state.replace(layers=layer_states, history=history)
        depth = len(self.config.hidden)
        reversed_factors = None if keep_factors is None else keep_factors.flip(0)
        left = self._encode_context("ahead", ids, keep_factors, dropout_masks[:depth])
        right = self._encode_context("back", ids.flip(0), reversed_factors, dropout_masks[depth:])
        return self.join(torch.cat([left, right.flip(0)], -1)).relu(), state

    def compute_logits(self, hidden_states: Tensor, matches: Tensor | None = None) -> Tensor:
        """(..., width) -> (..., vocab_size). With `matches` (..., slots), the copy head is used."""
        logits: Tensor = self.head(hidden_states)
        if self.copy and matches is not None:
            return self.copy.mix_logits(logits, hidden_states, matches)
        return logits

    def _embed(
        self, ids: Tensor, state: State, keep_mask: Tensor | None, labels: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Returns the first layer's dense input, if it has one, and the next `state.history`."""
        inputs = history = None  # inputs: (time, batch, embedding + feature_width)
        if self.labels and labels is None:
            labels = state.label.T.expand_as(ids)
        if self.ngram_hash:
            indices, history = self.ngram_hash(ids, state.history, keep_mask, labels)
            inputs = self.ngram_embedding(indices).to(self.head.bias.dtype)
        if self.labels and labels is not None:
            # Label id 0 means no label, and gets a row of zeros.
            label_vectors = F.embedding(labels, F.pad(self.labels.weight, (0, 0, 1, 0)))
            inputs = label_vectors if inputs is None else inputs + label_vectors
        if self.config.embedding:
            if self.tokens:
                token_vectors = self.tokens(ids)
            else:
                token_vectors = F.embedding(ids, self.head.weight) * TIED_SCALE
            inputs = token_vectors if inputs is None else torch.cat([token_vectors, inputs], -1)
        return inputs, history

    def _run_stack(
        self,
        stack_name: str,
        ids: Tensor,
        hidden_states: Any,
        state: State,
        keep_factors: Tensor | None,
        dropout_masks: Sequence[Tensor],
    ) -> tuple[Tensor, list[LayerState]]:
        layer_states = []
        for index, layer in enumerate(self.stacks[stack_name]):
            hidden_states, last_state = layer(ids, hidden_states, state.layers[index], keep_factors)
            layer_states.append(last_state)
            if dropout_masks:
                hidden_states = hidden_states * dropout_masks[index]
        return hidden_states, layer_states

    def _encode_context(
        self, stack_name: str, ids: Tensor, keep_factors: Tensor | None, masks: Sequence[Tensor]
    ) -> Tensor:
        """Runs one direction, and shifts its outputs so that no position sees its own token."""
        state = State.create_initial(self.config, ids.shape[1], self._allocate_zeros)
        hidden_states, _ = self._run_stack(stack_name, ids, None, state, keep_factors, masks)
        if keep_factors is not None:
            hidden_states = hidden_states * keep_factors
        return F.pad(hidden_states[:-1], (0, 0, 0, 0, 1, 0))


def _build_layers(config: ModelConfig, gpu: bool) -> Iterator[RecurrentLayer]:
    one_hot_size = 0 if config.embedding else config.vocab_size
    dense_size = config.embedding + config.feature_width
    for width in config.hidden:
        yield RecurrentLayer(config.cell_type, one_hot_size, dense_size, width, gpu)
        one_hot_size, dense_size = 0, width


def run_lstm_with_resets(
    lstm: nn.LSTM, inputs: Tensor, state: list[Tensor], keep_mask: Tensor
) -> tuple[Tensor, list[Tensor]] | None:
    """Resets the state between items while torch's fused CPU kernel runs the whole window.

    Two extra inputs saturate the gates. After each item, an inserted step closes the input and
    forget gates. Rows with fewer items are padded with steps that hold the cell state.

    `inputs` is (time, batch, input_size), and `keep_mask` is (time, batch, 1). Returns the outputs
    and the last state, or None if too many steps would be inserted.
    """
    step_count, batch_size, input_size = inputs.shape
    reset_counts = F.pad((keep_mask[:-1, :, 0] == 0).cumsum(0), (0, 0, 1, 0))  # (time, batch)
    max_resets = int(reset_counts.max())
    if max_resets > _MAX_INSERTED_FRACTION * step_count:
        return None
    padded_steps = torch.arange(step_count + max_resets)[:, None]
    input_steps = padded_steps[:step_count] + reset_counts
    input_indices = (input_steps * batch_size + torch.arange(batch_size)).flatten()
    is_padding = padded_steps > input_steps[-1]
    controls = torch.stack([~is_padding, is_padding], -1).to(inputs.dtype)
    padded_inputs = F.pad(controls, (input_size, 0))  # (time + max_resets, batch, input_size + 2)
    flat_inputs = padded_inputs.flatten(0, 1)
    flat_inputs.index_copy_(0, input_indices, F.pad(inputs, (0, 2)).flatten(0, 1))

    weight_ih, *other_weights = lstm.all_weights[0]
    control_weights = inputs.new_tensor([_RESET_GATES, _HOLD_GATES]).T * _SATURATION
    control_weights = control_weights.repeat_interleave(lstm.hidden_size, 0)
    outputs, _, cell_state = torch.lstm(
        flat_inputs.view_as(padded_inputs),
        [part[None] for part in state],
        [torch.cat([weight_ih, control_weights], 1), *other_weights],
        has_biases=True,
        num_layers=1,
        dropout=0.0,
        train=lstm.training,
        bidirectional=False,
        batch_first=False,
    )
    outputs = outputs.flatten(0, 1).index_select(0, input_indices)
    outputs = outputs.unflatten(0, (step_count, batch_size))
    return outputs, [outputs[-1] * keep_mask[-1], cell_state[0] * keep_mask[-1]]
