"""The array operations in which the network's step and the matcher's scan are written.

`Ops` runs them in NumPy. `Tracer` overrides them to record an ONNX graph, and `TorchArrays`
overrides the matcher's to run on a GPU. Each is named after its NumPy or torch counterpart.
"""

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Floats = NDArray[np.float32]
Tensors = dict[str, NDArray[Any]]
Value = Any
"""An array, a tensor or a symbolic value: (batch,), (batch, width) or (time, batch, width)."""
Function = Callable[..., list[Value]]
"""Takes `Ops`, and then values."""

_HALF = np.array(0.5, np.float32)  # a Python number would be converted on every call
_MIN_FILTERED_WIDTH = 2048  # from which `find_first` drops the columns below every threshold


class Ops:
    xp: Any = np
    """The array library, for the operations that NumPy and torch have under one name."""

    def to_device(self, array: NDArray[Any]) -> Value:
        return array

    def to_host(self, array: Value) -> NDArray[Any]:
        return np.asarray(array)

    def sigmoid(self, x: Value) -> Value:
        return np.tanh(x * _HALF) * _HALF + _HALF  # no overflow, unlike exp

    def tanh(self, x: Value) -> Value:
        return np.tanh(x)

    def relu(self, x: Value) -> Value:
        return np.maximum(x, 0)

    def exp(self, x: Value) -> Value:
        return np.exp(x)

    def log(self, x: Value) -> Value:
        return np.log(x)

    def minimum(self, x: Value, bound: float) -> Value:
        return np.minimum(x, bound)

    def equal(self, x: Value, y: Value) -> Value:
        """Returns 1 or 0, in the dtype of `x`."""
        return (x == y).astype(x.dtype)

    def linear(
        self, x: Value, weight: Floats, bias: Floats | None = None, bounded: bool = False
    ) -> Value:
        """`weight` is (outputs, inputs). If `x` is `bounded` by 1, a tracer may quantise it."""
        return x.dot(weight.T) if bias is None else x.dot(weight.T) + bias

    def take(self, table: Value, indices: Value) -> Value:
        return table.take(indices, 0)

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        return x.astype(dtype, copy=False)

    def scan(self, body: Function, sequence: Value, *state: Value) -> list[Value]:
        """Runs `output, *state = body(ops, entry, *state)` for each entry of `sequence`, and
        returns the stacked outputs and the final state."""
        outputs, current = [], list(state)
        for entry in sequence:
            output, *current = body(self, entry, *current)
            outputs.append(output)
        return [np.stack(outputs), *current]

    # The remaining operations work on axis 1.

    def split(self, x: Value, sizes: Sequence[int]) -> list[Value]:
        stops = itertools.accumulate(sizes)
        return [x[:, stop - size : stop] for size, stop in zip(sizes, stops, strict=True)]

    def slice(self, x: Value, start: int, stop: int = sys.maxsize) -> Value:
        return x[:, start:stop]

    def concatenate(self, parts: Sequence[Value]) -> Value:
        return self.xp.concatenate(parts, 1)

    def log_softmax(self, x: Value) -> Value:
        x = x - x.max(1, keepdims=True)
        return x - np.log(np.exp(x).sum(1, keepdims=True))

    def softmax(self, x: Value) -> Value:
        x = np.exp(x - x.max(1, keepdims=True))
        return x / x.sum(1, keepdims=True)

    def sum(self, x: Value) -> Value:
        return x.sum(1)

    def gather(self, x: Value, columns: Value) -> Value:
        return x[np.arange(len(x))[:, None], columns]

    def scatter_add(self, x: Value, columns: Value, values: Value) -> Value:
        x = x.copy()
        np.add.at(x, (np.arange(len(x))[:, None], columns), values)
        return x

    def find_first(self, x: Value, thresholds: Value, count: int) -> Value:
        """For each of the `thresholds` (n, 1), finds the first `count` columns with x >= threshold.
        Returns (batch, count * n), padded with the last column's index."""
        kept = None
        if x.shape[1] > _MIN_FILTERED_WIDTH:
            kept = np.append(np.flatnonzero(x.max(0) >= thresholds.min()), x.shape[1] - 1)
            x = x.take(kept, 1)
        mask = x[:, None] >= thresholds  # (batch, n, width)
        starts = np.arange(0, mask.size, x.shape[1]).reshape(mask.shape[:2])
        columns = []
        for _ in range(count):
            mask[..., -1] = True
            columns.append(mask.argmax(2))  # stops at the first True
            mask.put(starts + columns[-1], False)
        return np.hstack(columns) if kept is None else kept.take(np.hstack(columns))

    def unsqueeze(self, x: Value) -> Value:
        return x[:, None]

    def squeeze(self, x: Value) -> Value:
        return x[:, 0]
