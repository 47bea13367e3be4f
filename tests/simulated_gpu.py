"""Two simulated CUDA GPUs, so that the CUDA code paths run in CI and compute real values.

Tensors stay on the CPU, and each storage records the GPU that it is meant to be on. The simulation
raises where CUDA would: for tensors of two devices, for `.numpy()`, for a synchronisation or
another GPU's work during graph capture, and for cuDNN's rules on weights and states. A graph
replays the recorded operations on the same memory, and runs no Python.

It shows nothing about speed, memory, NCCL or the real kernels.
"""

import contextlib
import types

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE_COUNT = 2
_CPU_GENERATOR = torch.Generator
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_HOST_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal"}
_SHAPE_FROM_DATA = {"nonzero", "masked_select", "unique", "bincount"}
_ANY_DEVICES = {"_has_compatible_shallow_copy_type", "__set__", "view_as", "expand_as"}


@contextlib.contextmanager
def simulated_gpu():
    """Makes torch see the GPUs, in this thread. Everything is restored at the end."""
    driver = Driver()
    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: DEVICE_COUNT,
        "get_device_capability": lambda device=None: (9, 0),
        "is_bf16_supported": lambda including_emulation=True: True,
        "get_device_properties": lambda device=None: types.SimpleNamespace(total_memory=80 << 30),
        "mem_get_info": lambda device=None: (80 << 30, 80 << 30),
        "synchronize": lambda device=None: driver.synchronize("synchronize"),
        "current_device": lambda: driver.gpu_id,
        "device": driver.use_device,
        "Stream": lambda device=None: Stream(driver.get_index(device)),
        "current_stream": lambda device=None: driver.streams[driver.get_index(device)],
        "set_stream": driver.set_stream,
        "stream": driver.use_stream,
        "CUDAGraph": Graph,
        "graph": driver.capture_graph,
    }
    with pytest.MonkeyPatch.context() as patch, DeviceTracker(driver):
        for name, value in cuda.items():
            patch.setattr(torch.cuda, name, value)
        patch.setattr(torch, "Generator", Generator)
        patch.setattr(torch.backends.cudnn, "version", lambda: 91900)
        patch.setattr(torch.backends.mkldnn, "enabled", False)  # its kernels depend on the CPU
        patch.setattr(torch.nn.RNNBase, "flatten_parameters", flatten_parameters)
        yield


class Stream:
    def __init__(self, gpu_id):
        self.gpu_id = gpu_id

    def wait_stream(self, other):
        """Simulated work is done at once, so there is nothing to wait for."""


class Generator(_CPU_GENERATOR):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")

    def __init__(self, device="cpu"):
        self.is_cuda = torch.device(device).type == "cuda"


class Driver:
    """CUDA's state: the current GPU, each GPU's current stream, and the capture under way."""

    def __init__(self):
        self.gpu_id, self.streams = 0, [Stream(gpu_id) for gpu_id in range(DEVICE_COUNT)]
        self.capturing = self.default_capture_stream = None

    def get_index(self, device):
        """Returns a GPU's index, or None for another type of device."""
        if device is None or isinstance(device, int):
            return self.gpu_id if device is None else device
        device = torch.device(device)
        return self.get_index(device.index) if device.type == "cuda" else None

    @contextlib.contextmanager
    def use_device(self, device):
        before, self.gpu_id = self.gpu_id, self.get_index(device)
        try:
            yield
        finally:
            self.gpu_id = before

    def set_stream(self, stream):
        self.gpu_id, self.streams[stream.gpu_id] = stream.gpu_id, stream

    @contextlib.contextmanager
    def use_stream(self, stream):
        before = self.streams[stream.gpu_id]
        with self.use_device(stream.gpu_id):
            self.set_stream(stream)
            try:
                yield
            finally:
                self.streams[stream.gpu_id] = before

    @contextlib.contextmanager
    def capture_graph(self, graph, pool=None, stream=None, capture_error_mode="global"):
        """As in torch, all captures that name no stream share one, made on the first one's GPU."""
        if stream is None:
            stream = self.default_capture_stream = self.default_capture_stream or Stream(
                self.gpu_id
            )
        self.capturing = stream
        try:
            with self.use_stream(stream), graph:
                yield
        finally:
            self.capturing = None

    def synchronize(self, cause):
        if self.capturing:
            raise RuntimeError(f"operation not permitted when stream is capturing: {cause}")

    def launch(self, gpu_id):
        if self.capturing and self.streams[gpu_id] is not self.capturing:
            raise RuntimeError(f"work on cuda:{gpu_id} is not on the stream that is being captured")


class Graph(TorchDispatchMode):
    """Records operations while it is the active mode."""

    def __init__(self):
        super().__init__()
        self.operations = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or torch would import its compiler, which takes seconds

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        inputs, kwargs = _detach_all(args), kwargs or {}
        result = function(*args, **kwargs)
        if not (function.is_view or torch.Tag.inplace_view in function.tags):
            outputs = [] if function._schema.is_mutable else _detach_all(_list_tensors(result))
            self.operations.append((function, inputs, kwargs, outputs))
        return result

    def replay(self):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for function, args, kwargs, outputs in self.operations:
                results = _list_tensors(function(*args, **kwargs))
                for output, result in zip(outputs, results, strict=False):
                    output.data.copy_(result)


def _detach_all(value):
    """Tensors as aliases, which keep their shapes if the originals are later reshaped in place."""
    if isinstance(value, list | tuple):
        return [_detach_all(each) for each in value]
    return value.detach() if isinstance(value, Tensor) else value


class DeviceTracker(TorchFunctionMode):
    """Tracks the GPU of every tensor, and checks each call against CUDA's rules."""

    def __init__(self, driver):
        super().__init__()
        self.driver = driver

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return _get_property(function, args[0])
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        if name == "pin_memory":
            assert _get_gpu_id(args[0]) is None, "only a CPU tensor can be pinned"
            return args[0].clone()
        tensors = _list_tensors([*args, *kwargs.values()])
        gpu_id = next((x for x in map(_get_gpu_id, tensors) if x is not None), None)
        if gpu_id is not None and name not in _ANY_DEVICES:
            self._check(name, gpu_id, tensors, args)
        if kwargs.get("device") is not None and name != "_parse_to":
            gpu_id = self.driver.get_index(kwargs["device"])
            kwargs["device"] = kwargs["device"] if gpu_id is None else "cpu"
        if generator := kwargs.get("generator"):
            assert getattr(generator, "is_cuda", False) == (gpu_id is not None), (
                "generator's device"
            )
        if gpu_id is None:
            return function(*args, **kwargs)
        self.driver.launch(gpu_id)
        if name in ("tensor", "as_tensor", "new_tensor"):
            self.driver.synchronize("a copy from the host")
        if name in _RECURRENT:
            args = _check_cudnn_arguments(*args)
        result = _CUDA_KERNELS.get(name, function)(*args, **kwargs)
        return result if name == "copy_" else _set_gpu_id(result, gpu_id)

    def _check(self, name, gpu_id, tensors, args):
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert cuda:{gpu_id} device type tensor to numpy")
        if name in _HOST_READS | _SHAPE_FROM_DATA:
            self.driver.synchronize(name)
        others = [
            x
            for x in tensors
            if _get_gpu_id(x) != gpu_id and (x.dim() or _get_gpu_id(x) is not None)
        ]
        if name in ("__getitem__", "__setitem__") and _get_gpu_id(args[0]) == gpu_id:
            indices = _list_tensors(args[1])  # these may be on the host
            if any(x.dtype == torch.bool or _get_gpu_id(x) is None for x in indices):
                self.driver.synchronize("indexing")
            others = [x for x in others if not any(x is index for index in indices)]
        if name == "copy_" and any(_get_gpu_id(x) != gpu_id for x in tensors):
            self.driver.synchronize("a copy between devices")
        elif others:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        device, dtype = (
            (name, None) if name != "to" else torch._C._nn._parse_to(*args, **kwargs)[:2]
        )
        if args and isinstance(args[0], Tensor):
            gpu_id = _get_gpu_id(args[0])
        else:
            gpu_id = _get_gpu_id(tensor) if device is None else self.driver.get_index(device)
        if moves := gpu_id != _get_gpu_id(tensor):
            self.driver.synchronize("a copy between devices")
        target = device if gpu_id is None else None
        return _set_gpu_id(tensor.to(device=target, dtype=dtype, copy=copy or moves), gpu_id)


def _get_property(getter, tensor):
    name, gpu_id = getattr(getter.__self__, "__name__", ""), _get_gpu_id(tensor)
    if gpu_id is None:
        return getter(tensor)
    simulated = {"device": torch.device("cuda", gpu_id), "is_cuda": True, "is_cpu": False}
    return simulated[name] if name in simulated else _set_gpu_id(getter(tensor), gpu_id)


def _list_tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _list_tensors(each)]
    return [value] if isinstance(value, Tensor) else []


def _get_gpu_id(tensor):
    return getattr(tensor.untyped_storage(), "gpu_id", None)


def _set_gpu_id(result, gpu_id):
    for tensor in _list_tensors(result):
        tensor.untyped_storage().gpu_id = gpu_id
    return result


def flatten_parameters(rnn):
    """cuDNN views each weight as a column, to copy it into one buffer."""
    for weight in rnn.parameters():
        if weight.is_cuda:
            weight.detach().view(-1, 1)


def _check_cudnn_arguments(x, state, weights, *options):
    """Checks cuDNN's rules for a recurrent layer. Where TF32 is on, it rounds as TF32 does."""
    assert 0 < len(x) < 65_536 and x.numel(), "cuDNN refuses this input size"
    assert all(part.is_contiguous() and part.dtype == x.dtype for part in _list_tensors(state))
    is_training = options[3]
    if torch.is_grad_enabled() and weights[0].requires_grad:
        assert is_training, "cudnn RNN backward can only be called in training mode"
    elif x.dtype == torch.float32 and _uses_tf32():
        weights = [(weight.view(torch.int32) & -(1 << 13)).view(x.dtype) for weight in weights]
    return x, state, weights, *options


def _uses_tf32():
    return torch.backends.cudnn.rnn.fp32_precision == "tf32"


def _run_fused_lstm_cell(input_gates, hidden_gates, memory, input_bias, hidden_bias):
    assert input_gates.dim() == 2 and input_gates.shape == hidden_gates.shape
    assert input_gates.dtype == hidden_gates.dtype == memory.dtype == input_bias.dtype
    i, f, g, o = (input_gates + hidden_gates + input_bias + hidden_bias).chunk(4, 1)
    memory = f.sigmoid() * memory + i.sigmoid() * g.tanh()
    return o.sigmoid() * memory.tanh(), memory, None


def _run_fused_gru_cell(input_gates, hidden_gates, output, input_bias, hidden_bias):
    assert input_gates.dim() == 2 and input_gates.shape == hidden_gates.shape
    assert input_gates.dtype == hidden_gates.dtype == output.dtype == input_bias.dtype
    new, old = (input_gates + input_bias).chunk(3, 1), (hidden_gates + hidden_bias).chunk(3, 1)
    reset, update = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    return torch.lerp((new[2] + reset * old[2]).tanh(), output, update), None


# torch has these for CUDA only. Their last result, a workspace, is not simulated.
_CUDA_KERNELS = {
    "_thnn_fused_lstm_cell": _run_fused_lstm_cell,
    "_thnn_fused_gru_cell": _run_fused_gru_cell,
}
