"""The recurrent cells: their equations over `Ops`, their torch names and their training factors."""

from typing import ClassVar

from charrnn.model.ops import Floats, Ops, Value

StepOutput = tuple[list[Value], list[Value]]
"""A layer's gates, and its next state."""


class Cell:
    """A plain tanh RNN, and the base class of the other cells."""

    gates: ClassVar[tuple[str, ...]] = ("activation",)
    state_parts: ClassVar[tuple[str, ...]] = ("output",)
    biases = 1
    forget_gate: int | None = None
    """The index of the gate whose bias is initialised to `forget_bias`."""

    torch_module = "RNN"
    torch_options: ClassVar[dict[str, str]] = {}
    torch_cell = "rnn_tanh_cell"
    torch_cuda_cell: str | None = None
    """The fused CUDA kernel, which takes the input and hidden projections."""
    fused_on_cpu = False
    """Whether torch has a fused CPU kernel for a whole sequence."""

    output_scale = 2.0
    """The typical size of its outputs, relative to an LSTM's."""
    lr_factor = 1.0
    ceiling: float | None = None
    """Training clamps an unbounded state to this between windows, so that it cannot explode."""

    def __init__(self, weights: dict[str, Floats]) -> None:
        self.weights, self.width = weights, weights["recurrent"].shape[1]
        self.bounded = self.ceiling is None
        """Whether its output lies between -1 and 1."""

    def step(self, ops: Ops, projected_input: Value, state: list[Value]) -> StepOutput:
        """`projected_input` is (batch, gates * width), without the bias."""
        output = ops.tanh(projected_input + self._project_state(ops, state))
        return [output], [output]

    def _project_state(self, ops: Ops, state: list[Value], bias: str = "bias") -> Value:
        return ops.linear(state[0], self.weights["recurrent"], self.weights[bias], self.bounded)

    def _split_gates(self, ops: Ops, gates: Value) -> list[Value]:
        return ops.split(gates, [self.width] * len(self.gates))


class Relu(Cell):
    torch_options: ClassVar[dict[str, str]] = {"nonlinearity": "relu"}
    torch_cell = "rnn_relu_cell"
    output_scale, lr_factor, ceiling = 1.0, 0.4, 10.0

    def step(self, ops: Ops, projected_input: Value, state: list[Value]) -> StepOutput:
        output = ops.relu(projected_input + self._project_state(ops, state))
        return [output], [output]


class Lstm(Cell):
    gates = ("input", "forget", "candidate", "output")
    state_parts = ("output", "memory")
    forget_gate = 1
    torch_module, torch_cell, torch_cuda_cell = "LSTM", "lstm_cell", "_thnn_fused_lstm_cell"
    fused_on_cpu = True
    output_scale = 1.0

    def step(self, ops: Ops, projected_input: Value, state: list[Value]) -> StepOutput:
        i, f, g, o = self._split_gates(ops, projected_input + self._project_state(ops, state))
        i, f, g, o = ops.sigmoid(i), ops.sigmoid(f), ops.tanh(g), ops.sigmoid(o)
        memory = f * state[1] + i * g
        return [i, f, g, o], [o * ops.tanh(memory), memory]


class Gru(Cell):
    gates = ("reset", "update", "candidate")
    biases = 2  # they cannot be merged, because the reset gate scales one
    forget_gate = 1
    torch_module, torch_cell, torch_cuda_cell = "GRU", "gru_cell", "_thnn_fused_gru_cell"

    def step(self, ops: Ops, projected_input: Value, state: list[Value]) -> StepOutput:
        input_gates = self._split_gates(ops, projected_input + self.weights["bias"])
        recurrent_gates = self._split_gates(ops, self._project_state(ops, state, "recurrent_bias"))
        reset = ops.sigmoid(input_gates[0] + recurrent_gates[0])
        update = ops.sigmoid(input_gates[1] + recurrent_gates[1])
        candidate = ops.tanh(input_gates[2] + reset * recurrent_gates[2])
        return [reset, update, candidate], [candidate + update * (state[0] - candidate)]


CELLS: dict[str, type[Cell]] = {"lstm": Lstm, "gru": Gru, "rnn": Cell, "rnn-relu": Relu}
