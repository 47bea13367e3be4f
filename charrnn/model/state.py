"""The state that a network carries from one token to the next."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from charrnn.data.tokenizer import Ids
from charrnn.model.config import ModelConfig

Array = Any
"""A NumPy array, a torch tensor or a tracer's edge, depending on the backend."""


@dataclass(slots=True)
class State:
    """Each part has a row for every text in the batch, and is None if the model lacks it.

    To add a part, declare it here and create it in `create_initial`. The order of the fields is
    stored: it numbers a checkpoint's `carried.N` tensors, and lays out the ONNX export's state.
    """

    layers: list[list[Array]]  # for each layer, the cell's `state_parts`, each (batch, width)
    history: Array = None  # (batch, max_order): the latest tokens plus 1, newest first
    label: Array = None  # (batch, 1): counted from 1, with 0 for none
    # Set by `WindowedBackend`
    window: Array = None  # (batch, window - 1): the latest tokens
    # Set by `LabelMixtureBackend`
    label_log_probs: Array = None  # (batch, labels, vocab): log p(label, next token | text)
    # Set by `Seq2Seq`
    memory: Array = None  # (batch, source, width): the encoder's output
    source: Array = None  # (batch, source): token ids
    alignment: Array = None  # (batch, decays, source)
    # Set by `Engine`, and never passed to a backend
    matcher: Any = None  # the copy head's `Matcher`

    @classmethod
    def create_initial(
        cls, config: ModelConfig, batch_size: int, zeros: Callable[..., Array] = np.zeros
    ) -> "State":
        """Returns the zero state. `zeros` takes a shape and a NumPy dtype."""
        parts = config.cell_type.state_parts
        return cls(
            [[zeros((batch_size, width), np.float32) for _ in parts] for width in config.hidden],
            history=zeros((batch_size, config.history), np.int64) if config.ngrams else None,
            label=zeros((batch_size, 1), np.int64) if config.labels else None,
        )

    def __iter__(self) -> Iterator[Array]:
        """Yields the parts as a flat sequence, in the order of the fields."""
        return chain(*self.layers, [x for x in _get_optional_parts(self) if x is not None])

    def with_parts(self, parts: Iterable[Array]) -> "State":
        """Returns a state with this one's structure, from a flat sequence."""
        take = iter(parts).__next__
        layers = [[take() for _ in layer] for layer in self.layers]
        return State(layers, *[x if x is None else take() for x in _get_optional_parts(self)])

    def replace(self, **parts: Array) -> "State":
        return replace(self, **parts)

    def map(self, function: Callable[[Array], Array]) -> "State":
        return self.with_parts(map(function, self))

    def select(self, rows: Ids | slice) -> "State":
        """Returns these rows, in this order. An index may repeat."""
        return self.with_parts([part[rows] for part in self])

    def assign(self, rows: Ids | slice, other: "State") -> None:
        """Overwrites these rows in place."""
        for part, value in zip(self, other, strict=True):
            part[rows] = value


_get_optional_parts = attrgetter(*tuple(State.__dataclass_fields__)[1:])
