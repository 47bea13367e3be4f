"""Where a job runs: its device and, on a CPU, its runtime and threads.

Looking for a GPU imports torch, so the cheaper checks come first.
"""

import ctypes
import itertools
import logging
import math
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from charrnn.config import InferencePrecision
from charrnn.errors import CharrnnError, SettingError, format_option_name
from charrnn.model.config import ModelConfig

_ROCM_DRIVER = Path("/dev/kfd")
_GPU_START_SECONDS, _GPU_STEP_SECONDS = 4.0, 3e-4
_BATCH_FLOPS = 1.2e11  # per second, on two cores
_SINGLE_ROW_FLOPS = 2e10  # per second, limited by memory bandwidth
_MIN_GPU_DYNAMIC_LENGTH = 50_000
# Loading ONNX Runtime pays from this many FLOPs. Python's overhead for a step counts as some.
_MIN_COMPILED_FLOPS, _STEP_OVERHEAD_FLOPS = 4e9, 2e6
_MAX_THREADS = 8

log = logging.getLogger(__name__)


def estimate_cpu_seconds(config: ModelConfig, steps: float, rows: int) -> float:
    flops = steps * config.flops * config.reads_per_token
    return flops * max(1 / _SINGLE_ROW_FLOPS, rows / _BATCH_FLOPS)


def choose_device(config: ModelConfig, name: str, steps: float, rows: int) -> str:
    saved_seconds = estimate_cpu_seconds(config, steps, rows) - steps * _GPU_STEP_SECONDS
    return resolve_device(name, prefer_gpu=saved_seconds > _GPU_START_SECONDS)


def choose_learning_device(name: str, character_count: int) -> str:
    """For dynamic evaluation, which imports torch on any device."""
    return resolve_device(name, prefer_gpu=character_count > _MIN_GPU_DYNAMIC_LENGTH)


def choose_runtime(
    config: ModelConfig, device: str, precision: InferencePrecision, steps: float, rows: int
) -> str:
    """Returns "torch", "numpy", or an ONNX Runtime precision: "float32", "int8", or "auto",
    which the engine resolves by the KL divergence between those two. A job keeps one
    runtime, since their results differ in the last digits."""
    if device != "cpu":
        return "torch"
    if config.encoder:
        precision = "float32"
    flops = steps * config.reads_per_token * (_STEP_OVERHEAD_FLOPS + config.flops * rows)
    # NumPy has no int8 matrix product.
    return "numpy" if precision == "float32" and flops <= _MIN_COMPILED_FLOPS else precision


def resolve_device(name: str, prefer_gpu: bool = True, local_rank: int = 0) -> str:
    """Returns `cpu`, `cuda:N` or `mps`. To torch, an AMD GPU under ROCm is `cuda` too."""
    option = format_option_name("device")
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise SettingError(f"{option} is {name!r}; expected auto, cpu, cuda, cuda:N or mps.")
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if name == "cpu" or (name == "auto" and (not prefer_gpu or is_hidden or not _has_driver())):
        return "cpu"

    import torch

    library, advice = f"torch {torch.__version__}", f"Use {option} cpu."
    if name == "mps":
        if not torch.backends.mps.is_available():
            raise CharrnnError(f"{option} is mps, but {library} sees no Apple GPU. {advice}")
        return name
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    index = int(name.partition(":")[2] or local_rank)
    if name == "auto" and not count:
        log.warning(
            f"using the CPU: this machine has a GPU driver, but {library} sees no GPU. Install a"
            f" torch that is built for it, or use {option} cpu."
        )
        return "cpu"
    if index >= count:
        raise CharrnnError(
            f"cuda:{index} is not available: {library} sees {count} CUDA devices. {advice}"
        )
    if name == "auto" and "LOCAL_RANK" not in os.environ:  # all of torchrun's ranks must agree
        try:
            torch.ones(1, device=f"cuda:{index}").item()
        except RuntimeError as error:  # the GPU is full, busy or too old
            log.warning("using the CPU, as the GPU failed: %s", str(error).partition("\n")[0])
            return "cpu"
    return f"cuda:{index}"


def _has_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return _ROCM_DRIVER.exists()
    return True


def count_usable_cores() -> int:
    """Honours CPU affinity and OMP_NUM_THREADS."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(_MAX_THREADS, int(requested) if requested.isdecimal() else cores or 1))


class Workers:
    """Runs jobs on idle cores, and returns their results in order. A job runs in the caller's
    thread unless a core is idle, so jobs may start other jobs."""

    def __init__(self, threads: int = 1) -> None:
        self.threads, self.idle = threads, threads - 1
        self._lock = threading.Lock()

    def split_batch(self, batch_size: int, min_rows: int, max_rows: int) -> list[slice]:
        """Returns shards of at most `max_rows`: as many for each free thread, if they would have
        `min_rows`. Intra-op threads are slower, as they synchronise at every operation."""
        threads = max(1, min(1 + self.idle, batch_size // min_rows))
        count = min(batch_size, threads * math.ceil(batch_size / (threads * max_rows)))
        return [slice(batch_size * i // count, batch_size * (i + 1) // count) for i in range(count)]

    def chain[T](self, jobs: Iterable[Iterator[T]]) -> Iterator[T]:
        """Like `itertools.chain`. While one job streams, idle threads finish the next ones."""
        remaining, closed = iter(jobs), threading.Event()

        def collect_results(job: Iterator[T]) -> list[T]:
            try:
                return list(itertools.takewhile(lambda _: not closed.is_set(), job))
            finally:
                self._add_idle(1)

        try:
            for first in remaining:
                futures = []
                for job in itertools.islice(remaining, max(0, self.idle)):
                    self._add_idle(-1)
                    futures.append(self._pool.submit(collect_results, job))
                yield from first
                for future in futures:
                    yield from future.result()
        finally:
            closed.set()

    def map[Item, T](self, function: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
        return list(self.chain(map(function, [item]) for item in items))

    def _add_idle(self, change: int) -> None:
        with self._lock:
            self.idle += change

    @cached_property
    def _pool(self) -> Any:
        from concurrent.futures import ThreadPoolExecutor

        # Threads start on demand. With no practical limit, a job never queues behind its parent.
        return ThreadPoolExecutor(sys.maxsize)
