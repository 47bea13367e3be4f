"""One training step: load the batch, run forward and backward, and update the weights.

`TrainStep` holds all that a step changes. A subclass supplies the batch and the forward pass.
"""

from abc import ABC, abstractmethod
from functools import partial

import numpy as np
import torch
from torch import Tensor

from charrnn.checkpoint.model_file import Model
from charrnn.config import Config
from charrnn.model import ngrams
from charrnn.model.config import ModelConfig
from charrnn.model.ops import Tensors
from charrnn.model.state import State
from charrnn.nn.ngram_embedding import (
    QuantizedNgramEmbedding,
    TrainableNgramEmbedding,
    quantize_rows,
)
from charrnn.nn.rnn import CharRNN, StoredModule
from charrnn.training.cuda_graph import Stage, capture_stages
from charrnn.training.dataloader import DataLoader, get_targets_per_step
from charrnn.training.distributed import DistributedContext
from charrnn.training.losses import LossOutput, create_loss
from charrnn.training.optim import Optimizer, unflatten_weights
from charrnn.training.precision import choose_compute_dtype

# The n-gram embedding's Adagrad, tuned on prose and source code. Its learning rate is constant.
INITIAL_ACCUMULATOR = 2.5
ACCUMULATOR_INERTIA = 2.0  # estimates the accumulators of an embedding that is loaded from a model
NGRAM_SHRINKAGE = 0.92  # the last updates of a row are partly noise


class TrainStep(ABC):
    """The master weights are one float32 vector. The network has a copy in `compute_dtype`."""

    def __init__(
        self, model: Model, network: StoredModule, distributed: DistributedContext
    ) -> None:
        self.config = config = Config.from_stored(model.settings)
        self.distributed, self.shapes = distributed, model.config.shapes
        self.compute_dtype = choose_compute_dtype(config, model.config, distributed.device)
        self.weight_views = network.to(self.compute_dtype).get_weight_views()
        self.parameters = [weight for weight in network.parameters() if weight.requires_grad]
        flat_weights = np.concatenate([model.weights[name].ravel() for name in self.shapes])
        self.weights = torch.from_numpy(flat_weights).to(distributed.device)
        self.optimizer = Optimizer(config, model.config, self.weights, self.compute_dtype)
        self.dropout = Dropout(config, model.config, distributed.device)
        self.totals = self.weights.new_zeros(2)  # the summed NLL, and the correct predictions
        self.all_reduced_tensors = [self.optimizer.gradient]
        # A stage can be replayed as a CUDA graph. The all-reduce runs between two stages.
        self.stages: list[Stage] = [self._compute_gradients, self._apply_gradients]
        if distributed.size == 1:
            self.stages = [self._compute_and_apply_gradients]
        # Only a language model has these.
        self.state, self.local_rows = State([]), slice(None)
        self.ngram_embedding: TrainableNgramEmbedding | None = None
        self.pretrained_ngrams: Tensors | None = None

    def step(self, step: int, lr_multiplier: float) -> None:
        """The batch and the dropout masks depend only on `rng_seed`, `step` and the epoch's first
        step, so resuming is exact."""
        self.load_batch(step)
        self.dropout.resample(step)
        self.optimizer.set_step(step, lr_multiplier)
        self.stages[0]()
        if self.distributed.size > 1:
            for tensor in self.all_reduced_tensors:
                self.distributed.all_reduce(tensor)
            self.stages[1]()

    @abstractmethod
    def load_batch(self, step: int) -> None:
        """Runs on the host, outside any CUDA graph."""

    @abstractmethod
    def _compute_gradients(self) -> None:
        """Calls `_load_weights`, runs the network and the loss, and calls `_backward`."""

    def _apply_gradients(self) -> None:
        self.optimizer.step()

    def _compute_and_apply_gradients(self) -> None:
        self._compute_gradients()
        self._apply_gradients()

    @torch.no_grad()
    def _load_weights(self) -> None:
        """Copies the master weights into the network, with DropConnect applied."""
        self.weight_masks = masks = self.dropout.get_weight_masks()
        for name, view in self.weight_views.items():
            weight = self.optimizer.parameter_states[name].weight
            view.select(view.parameter).copy_(weight * masks[name] if name in masks else weight)

    def _backward(self, output: LossOutput, *extra_inputs: Tensor) -> list[Tensor]:
        """Replaces `zero_grad()` and `backward()`: each parameter's gradient overwrites its slice
        of `optimizer.gradient`. Returns the gradients of `extra_inputs`."""
        loss = output.loss / get_targets_per_step(self.config)
        if scaler := self.optimizer.scaler:
            loss = loss * scaler.scale
        inputs = [*self.parameters, *extra_inputs]
        gradients = dict(zip(inputs, torch.autograd.grad(loss, inputs), strict=True))
        states = self.optimizer.parameter_states
        for name, view in self.weight_views.items():
            states[name].gradient.copy_(view.select(gradients[view.parameter]))
        for name, mask in self.weight_masks.items():
            states[name].gradient.mul_(mask)
        self.totals += torch.stack([output.nll, output.correct_count])
        return [gradients[tensor] for tensor in extra_inputs]

    def start_epoch(self, step: int, initial_ngrams: Tensors | None = None) -> None:
        """Restarts the n-gram embedding from `initial_ngrams`, `pretrained_ngrams` or zeros."""
        if self.ngram_embedding:
            source = None
            if weights := initial_ngrams or self.pretrained_ngrams:
                arrays = weights[ngrams.VALUES], weights[ngrams.SCALES]
                source = QuantizedNgramEmbedding(*map(torch.from_numpy, arrays))
            self.ngram_embedding.reset(source, ACCUMULATOR_INERTIA)

    def is_finite(self) -> bool:
        return bool(self.weights.isfinite().all())

    def get_ema_weights(self) -> dict[str, Tensor]:
        """Returns a copy of the weights that a model file would store, still on the device."""
        vector = self.optimizer.average if self.config.average else self.weights
        weights = unflatten_weights(vector.clone(), self.shapes)
        if self.ngram_embedding:
            weights[ngrams.VALUES], scales = quantize_rows(self.ngram_embedding.values)
            weights[ngrams.SCALES] = scales if self.pretrained_ngrams else scales * NGRAM_SHRINKAGE
        return weights

    def state_dict(self, with_ngrams: bool = True) -> Tensors:
        """Every rank must call this. On a CPU the arrays are views, which the next step changes."""
        tensors = self.optimizer.state_dict()
        for name, tensor in self._get_ngram_state().items():
            # Replicas diverge, since CUDA's `index_add_` is nondeterministic.
            self.distributed.broadcast_tensor(tensor)
            if with_ngrams:
                tensors[name] = tensor
        for index, tensor in enumerate(self.state):
            global_tensor = self.weights.new_zeros(self.config.batch_size, tensor.shape[1])
            global_tensor[self.local_rows] = tensor
            tensors[f"carried.{index}"] = self.distributed.all_reduce(global_tensor)
        return to_host(tensors)

    def load_state_dict(self, state: Tensors) -> None:
        for name, tensor in (self.optimizer.state_dict() | self._get_ngram_state()).items():
            if name in state:  # the loss scale and the n-gram embedding are optional
                tensor.copy_(torch.from_numpy(state[name]))
        for index, tensor in enumerate(self.state):
            tensor.copy_(torch.from_numpy(state[f"carried.{index}"][self.local_rows]))

    def _get_ngram_state(self) -> dict[str, Tensor]:
        if not (embedding := self.ngram_embedding):
            return {}
        return {"table.values": embedding.values, "table.squares": embedding.accumulators}


class LanguageModelStep(TrainStep):
    """Truncated backpropagation through time. Every step reads and writes the same tensors, so
    that a CUDA graph can replay it."""

    def __init__(
        self,
        model: Model,
        loader: DataLoader,
        distributed: DistributedContext,
        pretrained_ngrams: Tensors | None = None,
    ) -> None:
        self.network = CharRNN(model.config, distributed.device)
        super().__init__(model, self.network, distributed)
        config, self.loader, self.pretrained_ngrams = self.config, loader, pretrained_ngrams
        self.loss_function = create_loss(config, model, loader, distributed.device)
        self.local_rows = distributed.shard(config.batch_size)
        self.state = self.network.create_initial_state(self.local_rows.stop - self.local_rows.start)
        self.step_index = 0
        if model.config.ngrams:
            self.network.ngram_embedding = self.ngram_embedding = TrainableNgramEmbedding(
                model.config, distributed.device, config.table_lr, INITIAL_ACCUMULATOR
            )
            # The sparse gradient of the global batch: the rows that each position read, and the
            # gradient of their sum
            order_count = len(model.config.ngrams + model.config.label_ngrams)
            shape = (config.window, config.batch_size)
            self.ngram_indices = self.weights.new_zeros(*shape, order_count, dtype=torch.int64)
            self.ngram_gradient = self.weights.new_zeros(*shape, model.config.feature_width)
            self.all_reduced_tensors += [self.ngram_indices, self.ngram_gradient]

    def capture(self) -> None:
        """Replaces `stages` with CUDA graphs."""
        mutated = [self.totals, *self.state, *self.optimizer.state_dict().values()]
        self.stages = capture_stages(self.stages, mutated)
        self.start_epoch(0)  # the n-gram embedding is too large to copy, and is loaded after this

    def start_epoch(self, step: int, initial_ngrams: Tensors | None = None) -> None:
        super().start_epoch(step, initial_ngrams)
        self.loader.start_epoch(step)

    def load_batch(self, step: int) -> None:
        self.step_index = step
        self.loader.load_batch(step)

    def _compute_gradients(self) -> None:
        self._load_weights()
        batch = self.loader.gather_batch()
        self.loss_function.set_step(self.step_index, batch)
        if self.distributed.size > 1:
            batch = batch.select_streams(self.local_rows)
        for tensor in self.state:
            tensor.masked_fill_(batch.reset_mask.T, 0)
        dropout_masks = self.dropout.get_output_masks(self.local_rows, self.compute_dtype)
        hidden_states, next_state = self.network(
            batch.inputs, self.state, batch.keep_mask, dropout_masks, batch.labels
        )
        output = self.loss_function(self.network, hidden_states, batch)
        if self.ngram_embedding:
            [ngram_gradient] = self._backward(output, self.ngram_embedding.output)
            self._store_local_rows(self.ngram_indices, self.ngram_embedding.indices)
            self._store_local_rows(self.ngram_gradient, ngram_gradient)
        else:
            self._backward(output)
        if self.config.state == "carry":
            max_activation = self.network.config.cell_type.ceiling
            for tensor, next_tensor in zip(self.state, next_state, strict=True):
                tensor.copy_(next_tensor.detach())
                if max_activation and tensor.is_floating_point():
                    tensor.clamp_(max=max_activation)

    def _store_local_rows(self, global_tensor: Tensor, local_tensor: Tensor) -> None:
        """The other ranks' rows are zero, so that the all-reduce gathers the global batch."""
        if self.distributed.size > 1:
            global_tensor.zero_()
        global_tensor[:, self.local_rows] = local_tensor

    def _apply_gradients(self) -> None:
        if self.ngram_embedding:
            gradient = self.ngram_gradient * get_targets_per_step(self.config)
            if scaler := self.optimizer.scaler:
                gradient = (gradient / scaler.scale).nan_to_num_(0, 0, 0)
            self.ngram_embedding.update(self.ngram_indices, gradient)
        super()._apply_gradients()


class Dropout:
    """The masks depend only on the seed and the step, so there is no generator state to save."""

    def __init__(self, config: Config, model_config: ModelConfig, device: str) -> None:
        self.config = config
        self.generator = torch.Generator(device)
        widths = config.hidden * len(model_config.stacks) if config.dropout else ()
        ones = partial(torch.ones, dtype=torch.float32, device=device)
        self.output_noise = [ones(config.batch_size, width) for width in widths]
        self.weight_noise = {
            name: ones(shape)
            for name, shape in model_config.shapes.items()
            if config.weight_dropout and name.endswith(".recurrent")
        }

    def resample(self, step: int) -> None:
        self.generator.manual_seed((self.config.rng_seed * 0x9E3779B1 + step) % 2**63)
        for noise in (*self.output_noise, *self.weight_noise.values()):
            noise.uniform_(generator=self.generator)

    def get_output_masks(self, rows: slice, dtype: torch.dtype) -> list[Tensor]:
        """Returns a (batch, width) mask for each layer's output, fixed throughout the window."""
        return [_to_mask(noise[rows], self.config.dropout).to(dtype) for noise in self.output_noise]

    def get_weight_masks(self) -> dict[str, Tensor]:
        """Returns a DropConnect mask for each recurrent matrix."""
        probability = self.config.weight_dropout
        return {name: _to_mask(noise, probability) for name, noise in self.weight_noise.items()}


def _to_mask(noise: Tensor, drop_probability: float) -> Tensor:
    return (noise >= drop_probability).float() / (1 - drop_probability)


def to_host(tensors: dict[str, Tensor]) -> Tensors:
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
