"""The weights of a model of pairs as torch.nn modules. `model/seq2seq.py` has its architecture."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from charrnn.data.tokenizer import Ids
from charrnn.model.config import ModelConfig
from charrnn.nn.rnn import LayerState, RecurrentLayer, StoredModule


class Seq2SeqNetwork(StoredModule):
    """Implements `Layers`. Training replaces `dropout`."""

    xp: Any = torch

    @torch.random.fork_rng(devices=[])  # as in `CharRNN`
    def __init__(self, config: ModelConfig, device: str) -> None:
        super().__init__()
        self.dropout: Callable[[Tensor], Tensor] = lambda x: x
        modules: dict[str, nn.Module] = {}
        for key, shape in config.shapes.items():
            name, _, kind = key.rpartition(".")
            if kind == "embedding":
                modules[name] = nn.Embedding(shape[0], shape[1])
            elif kind == "weight":
                modules[name] = nn.Linear(shape[1], shape[0])
            elif kind == "input":
                width, gpu = shape[0] // len(config.cell_type.gates), device != "cpu"
                modules[name] = RecurrentLayer(config.cell_type, 0, shape[1], width, gpu)
        self.stored_modules, self.layers = modules, nn.ModuleList(modules.values())
        self.device = torch.device(device)
        self.to(device, torch.float32)

    def to_device(self, array: NDArray[Any]) -> Tensor:
        """Copies `array` to the device, as int64 or in the weights' dtype."""
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        weight_dtype = self.stored_modules["head"].weight.dtype
        return tensor.to(weight_dtype if tensor.is_floating_point() else torch.long).to(self.device)

    def embed(self, name: str, ids: Ids) -> Tensor:
        return self.take(self.stored_modules[name].weight, ids)

    def take(self, matrix: Tensor, rows: Ids) -> Tensor:
        return F.embedding(self.to_device(rows), matrix)

    def linear(self, name: str, x: Tensor) -> Any:
        return self.stored_modules[name](x)

    def run_rnn(self, name: str, x: Tensor, state: LayerState) -> Any:
        return self.stored_modules[name](None, x, state, None)

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(-1)
