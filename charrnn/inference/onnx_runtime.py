"""Traces a function of `Ops` into an ONNX graph, for the export and for ONNX Runtime.

Graphs are nested dicts with the fields of onnx.proto, until `Tracer.serialize` encodes them.
"""

import importlib.util
import itertools
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partialmethod
from importlib.machinery import PathFinder
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from charrnn.model.ops import Floats, Function, Ops, Value

Shape = Sequence[int | str]
Message = dict[str, Any]
_DATA_TYPES = {"float32": 1, "uint8": 2, "int8": 3, "int32": 6, "int64": 7, "bool": 9}
_ATTRIBUTE_FIELDS = {
    int: ("i", "INT"),
    bytes: ("s", "STRING"),
    list: ("ints", "INTS"),
    dict: ("g", "GRAPH"),
}
_IR_VERSION, _OPSET = 8, 18
_LARGE_BYTES = 1 << 20
_SMALL_BATCH = 16  # too few rows to shard among threads
_LOG_ERRORS_ONLY = 3
_LEVELS, _ZERO_POINT = 127, 128  # map an input between -1 and 1 to a uint8


@cache
def _import_schema(name: str = "onnx.onnx_ml_pb2") -> Any:
    """Imports onnx's protobuf classes without its `__init__`, which takes four times as long."""
    if "onnx" in sys.modules:
        return importlib.import_module(name)
    package: Any = importlib.util.find_spec("onnx")
    spec: Any = PathFinder.find_spec(name, package.submodule_search_locations)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@dataclass(eq=False)
class Edge:
    """A symbolic array: an input of the graph, or the output of one of its nodes."""

    tracer: "Tracer"
    name: str
    dtype: DTypeLike

    def apply_binary(self, op: str, other: Value, dtype: DTypeLike | None = None) -> "Edge":
        other = other if isinstance(other, Edge) else np.asarray(other, self.dtype)
        return self.tracer.add_node(op, self, other, dtype=dtype)

    __add__ = partialmethod(apply_binary, "Add")
    __sub__ = partialmethod(apply_binary, "Sub")
    __mul__ = partialmethod(apply_binary, "Mul")
    __mod__ = partialmethod(apply_binary, "Mod")
    __floordiv__ = partialmethod(apply_binary, "Div")
    __matmul__ = partialmethod(apply_binary, "MatMul")

    def describe(self, shape: Shape | None = None) -> Message:
        tensor_type: Message = {"elem_type": _get_data_type(self.dtype)}
        if shape is not None:
            dims = [{"dim_param" if isinstance(x, str) else "dim_value": x} for x in shape]
            tensor_type["shape"] = {"dim": dims}
        return {"name": self.name, "type": {"tensor_type": tensor_type}}


def _get_data_type(dtype: DTypeLike) -> int:
    return _DATA_TYPES[np.dtype(dtype).name]


class Tracer(Ops):
    """Adds a node to the graph for each operation, using standard operators only."""

    def __init__(self) -> None:
        self.graph: Message = {"name": "charrnn", "node": [], "initializer": [], "input": []}
        self.main_graph = self.graph  # `graph` is a subgraph while `scan` traces its body
        self.opsets = [{"domain": "", "version": _OPSET}]
        self.names = (f"v{number}" for number in itertools.count())

    def add_input(self, name: str, dtype: DTypeLike, shape: Shape | None = None) -> Edge:
        edge = Edge(self, name, dtype)
        self.graph["input"].append(edge.describe(shape))
        return edge

    def add_output(self, value: Edge, name: str = "", shape: Shape | None = None) -> str:
        """A value is copied if it gets a `name`, or is already an input or an output."""
        outputs = self.graph.setdefault("output", [])
        if name or any(x["name"] == value.name for x in self.graph["input"] + outputs):
            source, value = value, Edge(self, name or next(self.names), value.dtype)
            node = {"op_type": "Identity", "input": [source.name], "output": [value.name]}
            self.graph["node"].append(node)
        outputs.append(value.describe(shape))
        return value.name

    def add_constant(self, array: NDArray[Any]) -> Edge:
        name = next(self.names)
        tensor = {"name": name, "dims": array.shape, "data_type": _get_data_type(array.dtype)}
        self.main_graph["initializer"].append(tensor | self._store_data(name, array))
        return Edge(self, name, array.dtype)

    def _store_data(self, name: str, array: NDArray[Any]) -> Message:
        return {"raw_data": array.tobytes()}

    def add_node(
        self, op: str, *inputs: Value, dtype: DTypeLike | None = None, **attributes: Any
    ) -> Edge:
        """Adds a node with one output, whose `dtype` defaults to that of the first input."""
        return self._add_node(op, inputs, [dtype or inputs[0].dtype], **attributes)[0]

    def _add_node(
        self,
        op: str,
        inputs: Sequence[Value],
        dtypes: Sequence[DTypeLike],
        domain: str = "",
        **attributes: Any,
    ) -> list[Edge]:
        edges = [x if isinstance(x, Edge) else self.add_constant(np.asarray(x)) for x in inputs]
        outputs = [Edge(self, next(self.names), dtype) for dtype in dtypes]
        node: Message = {"op_type": op, "domain": domain, "attribute": []}
        node |= {"input": [x.name for x in edges], "output": [x.name for x in outputs]}
        for name, value in attributes.items():
            field, kind = _ATTRIBUTE_FIELDS[type(value)]
            node["attribute"].append({"name": name, "type": kind, field: value})
        self.graph["node"].append(node)
        return outputs

    def serialize(self, **fields: Any) -> Any:
        """Returns the bytes of a `ModelProto` with these additional `fields`."""
        fields |= {"ir_version": _IR_VERSION, "opset_import": self.opsets, "graph": self.graph}
        return _import_schema().ModelProto(producer_name="charrnn", **fields).SerializeToString()

    # The operations that are a single node on their own arguments
    sigmoid = partialmethod(add_node, "Sigmoid")
    tanh = partialmethod(add_node, "Tanh")
    relu = partialmethod(add_node, "Relu")
    exp = partialmethod(add_node, "Exp")
    log = partialmethod(add_node, "Log")
    take = partialmethod(add_node, "Gather")
    softmax = partialmethod(add_node, "Softmax", axis=1)
    log_softmax = partialmethod(add_node, "LogSoftmax", axis=1)
    gather = partialmethod(add_node, "GatherElements", axis=1)
    scatter_add = partialmethod(add_node, "ScatterElements", axis=1, reduction=b"add")

    def minimum(self, x: Value, bound: float) -> Value:
        return x.apply_binary("Min", bound)

    def equal(self, x: Value, y: Value) -> Value:
        return self.cast(x.apply_binary("Equal", y, bool), x.dtype)

    def linear(
        self, x: Value, weight: Floats, bias: Floats | None = None, bounded: bool = False
    ) -> Value:
        return self.add_node("Gemm", x, weight, *([] if bias is None else [bias]), transB=1)

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        return self.add_node("Cast", x, dtype=dtype, to=_get_data_type(dtype))

    def scan(self, body: Function, sequence: Value, *state: Value) -> list[Value]:
        # ONNX lists the state first, and the sequence last.
        self.graph = graph = {"name": "body", "node": [], "input": []}
        inputs = [self.add_input(next(self.names), x.dtype) for x in (*state, sequence)]
        output, *next_state = body(self, inputs[-1], *inputs[:-1])
        for x in (*next_state, output):
            self.add_output(x)
        self.graph = self.main_graph
        dtypes = [x.dtype for x in (*next_state, output)]
        results = self._add_node("Scan", [*state, sequence], dtypes, body=graph, num_scan_inputs=1)
        return [results[-1], *results[:-1]]

    def split(self, x: Value, sizes: Sequence[int]) -> list[Value]:
        return self._add_node("Split", [x, sizes], [x.dtype] * len(sizes), axis=1)

    def slice(self, x: Value, start: int, stop: int = sys.maxsize) -> Value:
        return self.add_node("Slice", x, [start], [stop], [1])

    def concatenate(self, parts: Sequence[Value]) -> Value:
        return self.add_node("Concat", *parts, axis=1)

    def sum(self, x: Value) -> Value:
        return self.add_node("ReduceSum", x, [1], keepdims=0)

    def find_first(self, x: Value, thresholds: Value, count: int) -> Value:
        """TopK is specified to break ties by the lower index. The last column is given as -1."""
        padded = self.unsqueeze(self.add_node("Pad", x, [0, 0, 0, count]))
        mask = self.cast(padded.apply_binary("GreaterOrEqual", thresholds, bool), np.float32)
        is_present, columns = self._add_node("TopK", [mask, [count]], [np.float32, np.int64])
        columns = (columns + 1) * self.cast(is_present, np.int64) - 1  # (batch, n, count)
        return self.add_node("Flatten", self.add_node("Transpose", columns, perm=[0, 2, 1]))

    def unsqueeze(self, x: Value) -> Value:
        return self.add_node("Unsqueeze", x, [1])

    def squeeze(self, x: Value) -> Value:
        return self.add_node("Squeeze", x, [1])


class _RuntimeTracer(Tracer):
    """For a graph that runs in this process, and so may use ONNX Runtime's own operators."""

    def __init__(self, quantized: bool) -> None:
        super().__init__()
        self.quantized = quantized
        self.opsets.append({"domain": "com.microsoft", "version": 1})
        self.tables: dict[str, NDArray[Any]] = {}
        """Large lookup tables are graph inputs, so they stay memory-mapped."""
        self.weights: dict[str, NDArray[Any]] = {}
        """Large weights are external initializers: protobuf is slow, and limited to 2 GB."""

    def _store_data(self, name: str, array: NDArray[Any]) -> Message:
        if array.nbytes < _LARGE_BYTES:
            return super()._store_data(name, array)
        self.weights[name] = np.ascontiguousarray(array)
        return {"data_location": "EXTERNAL", "external_data": [{"key": "location", "value": name}]}

    def take(self, table: Value, indices: Value) -> Value:
        if table.nbytes >= _LARGE_BYTES:
            array, table = table, Edge(self, next(self.names), table.dtype)
            self.tables[table.name] = np.ascontiguousarray(array)
            self.main_graph["input"].append(table.describe(array.shape))
        return self.add_node("Gather", table, indices)

    def linear(
        self, x: Value, weight: Floats, bias: Floats | None = None, bounded: bool = False
    ) -> Value:
        """The input's scale is fixed, so a row's result is independent of the other rows."""
        if not (self.quantized and bounded):
            return super().linear(x, weight, bias)
        values, scales = quantize(weight)
        scale, zero_point = np.float32(1 / _LEVELS), np.uint8(_ZERO_POINT)
        x = self.add_node("QuantizeLinear", x, scale, zero_point, dtype=np.uint8)
        inputs = [x, values.T, scale, scales, zero_point, np.int8(0)]
        inputs += [] if bias is None else [bias]
        return self.add_node(
            "MatMulIntegerToFloat", *inputs, dtype=np.float32, domain="com.microsoft"
        )


def quantize(weight: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Returns int8 weights (outputs, inputs), and a scale for each output.

    A CPU without VNNI adds the products of each pair of neighbours in 16 bits, so a pair's sum
    must stay within a byte too.
    """
    pair_sums = weight[:, :-1:2] + weight[:, 1::2]
    largest = np.maximum(abs(pair_sums).max(1, initial=0), abs(weight).max(1))
    scales = largest.clip(1e-20) / np.float32(_LEVELS)
    return np.rint(weight / scales[:, None]).astype(np.int8), scales


class CompiledFunction:
    """Runs a function of `Ops` in ONNX Runtime, and compiles it on the first call. A small batch
    uses `threads` intra-op threads, and any other uses one."""

    def __init__(self, function: Function, quantized: bool = False, threads: int = 1) -> None:
        self.function, self.quantized, self.threads = function, quantized, threads
        self.sessions: dict[int, _Session] = {}
        self.lock = threading.Lock()

    def __call__(self, *arrays: Value) -> list[Value]:
        threads = self.threads if len(arrays[-1]) < _SMALL_BATCH else 1
        with self.lock:
            if threads not in self.sessions:
                self.sessions[threads] = _Session(self.function, arrays, self.quantized, threads)
        return self.sessions[threads].run(arrays)


class _Session:
    def __init__(
        self, function: Function, examples: Sequence[Value], quantized: bool, threads: int
    ) -> None:
        # Otherwise its builds send telemetry, and write an identifier to disk.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        tracer = _RuntimeTracer(quantized)
        inputs = [
            tracer.add_input(f"input{index}", x.dtype, ("time", "batch", x.shape[-1])[-x.ndim :])
            for index, x in enumerate(examples)
        ]
        self.input_names = [x.name for x in inputs]
        self.output_names = [tracer.add_output(x) for x in function(tracer, *inputs)]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, _LOG_ERRORS_ONLY
        # The session may not copy these, so they must outlive it.
        self.weights = [*map(onnxruntime.OrtValue.ortvalue_from_numpy, tracer.weights.values())]
        if self.weights:
            options.add_external_initializers([*tracer.weights], self.weights)
        graph = tracer.serialize()
        self.session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self.tables = tracer.tables
        self.thread_local = threading.local()

    def run(self, arrays: Sequence[Value]) -> list[Value]:
        batch_size = len(arrays[0])
        if arrays[0].ndim == 3 or batch_size > _SMALL_BATCH:
            return list(self.session.run(self.output_names, self._get_feeds(arrays)))
        # For a small batch, passing new arrays takes a quarter of the time, so buffers are reused.
        bindings = vars(self.thread_local).setdefault("bindings", {})
        if batch_size not in bindings:
            bindings[batch_size] = self._bind_buffers([array.copy() for array in arrays])
        binding, inputs, outputs = bindings[batch_size]
        for buffer, array in zip(inputs, arrays, strict=True):
            buffer[:] = array
        self.session.run_with_iobinding(binding)
        return [buffer.copy() for buffer in outputs]

    def _get_feeds(self, arrays: Sequence[Value]) -> Mapping[str, Value]:
        return dict(zip(self.input_names, arrays, strict=True), **self.tables)

    def _bind_buffers(self, inputs: list[Value]) -> tuple[Any, list[Value], list[Value]]:
        binding, feeds = self.session.io_binding(), self._get_feeds(inputs)
        outputs = self.session.run(self.output_names, feeds)
        for name, x in feeds.items():
            binding.bind_input(name, "cpu", 0, x.dtype, x.shape, x.ctypes.data)
        for name, x in zip(self.output_names, outputs, strict=True):
            binding.bind_output(name, "cpu", 0, x.dtype, x.shape, x.ctypes.data)
        return binding, inputs, outputs
