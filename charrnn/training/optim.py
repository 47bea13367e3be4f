"""NorMuon, AdamW and SGD over one flat vector of weights.

torch.optim would add a second to every start, and its Muon is four times slower on most CPUs.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from charrnn.config import Config
from charrnn.model.config import ModelConfig, Shapes
from charrnn.training.cuda_graph import copy_to_device
from charrnn.training.precision import LossScaler, has_bfloat16

MUON_MOMENTUM = 0.95  # the published value, with Nesterov momentum
ADAM_BETAS = (0.8, 0.999)  # a short first moment suits runs of a few thousand steps
EMA_WARMUP = 20  # the EMA spans at most 1/20 of the steps so far
# Adam's learning rate for each parameter group, as a multiple of `lr`, tuned on prose. Under
# "muon", the group "matrix" is Muon's.
ADAM_LR_MULTIPLIERS = {
    "muon": {"embedding": 1.5, "head": 0.5, "bias": 0.7, "copy": 1.0, "gate": 0.35},
    "adamw": {"embedding": 4.0, "head": 2.0, "bias": 1.0, "copy": 2.0, "gate": 0.7, "matrix": 1.0},
}
REFERENCE_HEAD_WIDTH = 256  # at which the head's multiplier was tuned
# Two Newton-Schulz iterations, fitted to map singular values from 0.1 to 1 close to 1
FIRST_COEFFICIENTS, SECOND_COEFFICIENTS = (5.6037, -13.8837, 9.7334), (2.1306, -1.5116, 0.402)


class ParameterState(NamedTuple):
    """One parameter's group, and its views into the optimiser's flat vectors."""

    group: str
    weight: Tensor
    gradient: Tensor
    momentum: Tensor
    variance: Tensor


class Optimizer:
    """Every value that varies with the step is in a tensor, so a CUDA graph can replay `step`."""

    def __init__(
        self, config: Config, model_config: ModelConfig, weights: Tensor, compute_dtype: torch.dtype
    ) -> None:
        self.config, self.weights = config, weights
        self.scaler, self.muon_dtype = None, compute_dtype
        if compute_dtype == torch.float16:  # the Newton-Schulz iteration needs a wider range
            self.scaler = LossScaler(str(weights.device))
            self.muon_dtype = torch.bfloat16 if has_bfloat16(str(weights.device)) else torch.float32
        self.gradient, self.momentum, self.variance = (torch.zeros_like(weights) for _ in range(3))
        self.average = weights.clone()  # the exponential moving average (EMA)
        self.scalars = weights.new_zeros(4)
        self.lr, self.momentum_correction, self.variance_correction, self.ema_weight = self.scalars
        vectors = weights, self.gradient, self.momentum, self.variance
        views = [unflatten_weights(vector, model_config.shapes) for vector in vectors]
        self.parameter_states = {
            name: ParameterState(_get_group_name(name), *(view[name] for view in views))
            for name in model_config.shapes
        }
        self.decays = dict.fromkeys(("embedding", "head"), config.embedding_decay)
        self.decays["matrix"] = config.weight_decay
        self.adam_multipliers = dict(ADAM_LR_MULTIPLIERS.get(config.optimizer, {}))
        if self.adam_multipliers:  # a logit sums the changes of all its inputs
            width_scale = min(1, REFERENCE_HEAD_WIDTH / model_config.shapes["head.weight"][1])
            self.adam_multipliers["head"] *= width_scale / model_config.cell_type.output_scale

    def state_dict(self) -> dict[str, Tensor]:
        state = {key: getattr(self, key) for key in ("weights", "momentum", "variance", "average")}
        return state | ({"loss_scale": self.scaler.scale} if self.scaler else {})

    def set_step(self, step: int, lr_multiplier: float) -> None:
        """Uploads the learning rate, Adam's two bias corrections and the EMA's weight."""
        bias_corrections = [1 / (1 - beta ** (step + 1)) for beta in ADAM_BETAS]
        ema_weight = max(1 - self.config.average, min(1, EMA_WARMUP / (step + 1)))
        scalars = [lr_multiplier * self.config.lr, *bias_corrections, ema_weight]
        copy_to_device(self.scalars, np.array(scalars, np.float32))

    def step(self) -> None:
        config = self.config
        if self.scaler:
            self.scaler.unscale(self.gradient)
        if config.clip:
            self.gradient /= (self.gradient.norm() / config.clip).clamp(min=1)
        decay_factors = {  # decoupled, as in AdamW
            name: (1 - self.lr * rate).clamp(min=0) for name, rate in self.decays.items() if rate
        }
        for parameter in self.parameter_states.values():
            if parameter.group in decay_factors:
                parameter.weight.mul_(decay_factors[parameter.group])
            if parameter.group in self.adam_multipliers:
                self._apply_adam(parameter)
            elif config.optimizer == "muon":
                self._apply_muon(parameter)
        if config.optimizer == "sgd":
            self.weights.addcmul_(self.gradient, self.lr, value=-1)
        if config.average:
            self.average.lerp_(self.weights, self.ema_weight)

    def _apply_muon(self, parameter: ParameterState) -> None:
        _, weight, gradient, momentum, variance = parameter
        momentum.lerp_(gradient, 1 - MUON_MOMENTUM)
        nesterov_update = gradient.lerp_(momentum, MUON_MOMENTUM)  # overwrites the gradient
        update = orthogonalize(nesterov_update.to(self.muon_dtype)).float()
        # NorMuon: each row of the update is scaled to the same norm.
        mean_squares = update.square().mean(1, keepdim=True)
        update /= variance[:, :1].lerp_(mean_squares, 1 - MUON_MOMENTUM).sqrt() + 1e-12
        step_size = self.lr * len(weight) ** 0.5 / (update.norm() + 1e-12)
        weight.addcmul_(update, step_size, value=-1)

    def _apply_adam(self, parameter: ParameterState) -> None:
        """Overwrites the gradient with its temporaries."""
        group, weight, gradient, momentum, variance = parameter
        momentum.lerp_(gradient, 1 - ADAM_BETAS[0])
        variance.lerp_(gradient.square_(), 1 - ADAM_BETAS[1])
        denominator = torch.mul(variance, self.variance_correction, out=gradient).sqrt_().add_(1e-8)
        direction = torch.div(momentum, denominator, out=gradient)
        step_size = self.lr * self.momentum_correction
        weight.addcmul_(direction, step_size, value=-self.adam_multipliers[group])


def _get_group_name(parameter_name: str) -> str:
    match parameter_name.split("."):
        case ["copy", "gate", "weight"]:
            return "gate"
        case ["copy", *_]:
            return "copy"
        case ["head", "weight"]:
            return "head"
        case [*_, "table" | "embedding"]:
            return "embedding"
        case [*_, "bias" | "recurrent_bias"]:
            return "bias"
    return "matrix"


def unflatten_weights(vector: Tensor, shapes: Shapes) -> dict[str, Tensor]:
    """Returns views of `vector`."""
    chunks = vector.split([math.prod(shape) for shape in shapes.values()])
    return {name: chunk.view(shapes[name]) for name, chunk in zip(shapes, chunks, strict=True)}


def orthogonalize(matrix: Tensor) -> Tensor:
    """Equalises the singular values, and leaves the overall scale arbitrary.

    The Newton-Schulz iteration runs on the Gram matrix, which is much the smaller.
    """
    if len(matrix) < matrix.shape[1]:
        return orthogonalize(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-20)
    gram = matrix.T @ matrix
    gram /= 1.02 * gram.norm() + 1e-20
    first_factor = _compute_quintic_factor(gram, *FIRST_COEFFICIENTS)
    gram = first_factor @ gram @ first_factor
    return matrix @ (first_factor @ _compute_quintic_factor(gram, *SECOND_COEFFICIENTS))


def _compute_quintic_factor(gram: Tensor, a: float, b: float, c: float) -> Tensor:
    """Returns the matrix that maps each singular value s to as + bs^3 + cs^5."""
    factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal().add_(a)
    return factor
