"""The torch network behind the backend interface, for GPUs and for validation in training."""

import math
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor
from torch.nn import functional as F

from charrnn.data.tokenizer import PAD, Ids
from charrnn.inference.backend import Arrays, Backend, CorrectMask, Matches
from charrnn.model.config import ModelConfig
from charrnn.model.ops import Floats
from charrnn.model.state import Array, State
from charrnn.nn.rnn import CharRNN, StoredModule
from charrnn.nn.seq2seq import Seq2SeqNetwork

_MAX_STEPS = 32_768  # cuDNN refuses 65,536 steps
_MIN_DEVICE_RANDOMS = 1 << 14  # fewer random numbers are generated on the host
_TF32_LOCK = threading.RLock()  # the TF32 flags belong to the whole process


@contextmanager
def enable_autograd() -> Iterator[None]:
    """Undoes `no_grad`, `inference_mode` and `autocast`, for this thread alone."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield


@contextmanager
def use_true_float32(device: torch.device) -> Iterator[None]:
    """Turns off autocast and TF32, which cuDNN uses by default, and restores both afterwards."""
    with ExitStack() as stack:
        if device.type in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            stack.enter_context(_TF32_LOCK)
            # In some torch versions, moving an RNN to a GPU replaces `backends.cudnn.rnn` by a
            # submodule that has no `fp32_precision`.
            for op in ("rnn", "matmul"):
                if torch._C._get_fp32_precision_getter("cuda", op) == "tf32":
                    torch._C._set_fp32_precision_setter("cuda", op, "ieee")
                    stack.callback(torch._C._set_fp32_precision_setter, "cuda", op, "tf32")
        yield


class TorchArrays(Arrays):
    xp = torch
    working_set = 1 << 26

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @contextmanager
    def use_inference_mode(self) -> Iterator[None]:
        with torch.no_grad(), use_true_float32(self.device):
            yield

    def to_device(self, array: NDArray[Any] | Tensor) -> Tensor:
        if isinstance(array, Tensor):
            return array
        dtype = np.int64 if array.dtype.kind in "iu" else array.dtype
        return torch.from_numpy(array.astype(dtype)).to(self.device)

    def to_host(self, array: Tensor) -> NDArray[Any]:
        return array.detach().cpu().numpy()

    def zeros(self, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self.device)

    def create_range(self, size: int) -> Tensor:
        return torch.arange(size, device=self.device)

    def is_known_zero(self, x: Tensor) -> bool:
        return False

    def find_rows(self, mask: Tensor) -> slice:
        return slice(None)

    def uniform(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Tensor:
        if math.prod(shape) < _MIN_DEVICE_RANDOMS:
            return self.to_device(super().uniform(rng, shape))
        generator = torch.Generator(self.device).manual_seed(int(rng.integers(2**63)))
        return self.zeros(shape).uniform_(generator=generator)

    def sort_descending(self, rows: Tensor) -> Tensor:
        return rows.sort(descending=True).values

    def select_columns(self, rows: Tensor, columns: Tensor) -> Tensor:
        return rows.gather(1, columns[:, None])[:, 0]

    def gather_log_probs(self, logits: Tensor, tokens: Tensor) -> Tensor:
        return self.select_columns(logits.log_softmax(1), tokens)

    # The operations of `SuffixScan`, whose tensors are all int64

    def minimum(self, x: Tensor, bound: float) -> Tensor:
        return x.clamp(max=bound)

    def equal(self, x: Tensor, y: Tensor) -> Tensor:
        return (x == y).to(x.dtype)

    def take(self, table: Tensor, indices: Tensor) -> Tensor:
        return table[indices]

    def cast(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        return x.long()

    def gather(self, x: Tensor, columns: Tensor) -> Tensor:
        return x.gather(1, columns)

    def find_first(self, x: Tensor, thresholds: Tensor, count: int) -> Tensor:
        last = x.shape[1] - 1
        columns = torch.arange(last + count, dtype=torch.int32, device=self.device).clamp(max=last)
        mask = F.pad(x, (0, count - 1))[:, None] >= thresholds  # (batch, n, width + count - 1)
        first = torch.where(mask, columns, last).topk(count, largest=False).values
        return first.transpose(1, 2).flatten(1).long()


def create_network(config: ModelConfig, device: str) -> StoredModule:
    return Seq2SeqNetwork(config, device) if config.encoder else CharRNN(config, device)


class TorchBackend(Backend):
    def __init__(self, network: CharRNN) -> None:
        self.network = network.eval()
        self.device = network.head.bias.device
        self.arrays = TorchArrays(self.device)
        elements_per_token = 4 * max(network.config.hidden) + network.head.out_features
        if self.device.type == "cpu":
            self.max_tokens = max(1, (1 << 22) // elements_per_token)
        else:
            self.max_batch = 4096
            self.max_tokens = min(_MAX_STEPS, max(1, (1 << 27) // elements_per_token))

    def create_initial_state(self, batch_size: int, labels: Ids | None = None) -> State:
        state = self.network.create_initial_state(batch_size)
        if labels is not None and self.network.config.labels:
            state.label = self.arrays.to_device(labels[:, None])
        return state

    def forward(
        self, ids: Array, state: State, position: int = -1, matches: Matches = None
    ) -> tuple[Tensor, State]:
        with self.arrays.use_inference_mode():
            features, state = self._get_features(ids, state)
            return self._get_logits(features[position], matches), state

    def score(
        self, ids: Array, targets: Ids, state: State, matches: Matches = None
    ) -> tuple[Floats, CorrectMask, State]:
        with self.arrays.use_inference_mode():
            features, state = self._get_features(ids, state)
            log_probs, is_correct = self._compute_log_probs(features, targets, matches)
            return self.arrays.to_host(log_probs), is_correct, state

    def _get_features(self, ids: Array, state: State) -> tuple[Tensor, State]:
        """Returns the head's input, (time, batch, width), and the next state."""
        # Looking for padding in a tensor would wait for the device. A decoded token has none.
        is_padded = len(ids) > 1 if isinstance(ids, Tensor) else PAD in ids
        ids = self.arrays.to_device(ids)
        return self.network.forward(ids.clamp(min=0), state, ids != PAD if is_padded else None)

    def _get_logits(self, features: Tensor, matches: Matches) -> Tensor:
        matches = None if matches is None else self.arrays.to_device(matches)
        return self.network.compute_logits(features, matches)

    def _compute_log_probs(
        self, features: Tensor, targets: Ids, matches: Matches
    ) -> tuple[Tensor, CorrectMask]:
        logits = self._get_logits(features[-len(targets) :], matches).flatten(0, 1)
        target_ids = self.arrays.to_device(targets).flatten()
        losses = F.cross_entropy(logits, target_ids, reduction="none", ignore_index=PAD)
        is_correct = (logits.argmax(1) == target_ids).view(targets.shape)
        return -losses.view(targets.shape), self.arrays.to_host(is_correct)
