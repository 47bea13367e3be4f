"""Estimates a device's speed and memory, and the memory that training needs."""

import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from charrnn.config import Config, format_value
from charrnn.errors import CharrnnError, format_option_name
from charrnn.model.config import MATCH_KINDS, ModelConfig
from charrnn.training.distributed import DistributedContext
from charrnn.training.precision import choose_compute_dtype
from charrnn.training.shards import Placement


@dataclass(frozen=True)
class DeviceProfile:
    """Approximate figures for the hyperparameter planner."""

    flops: float  # of the forward pass, per second of training
    step_seconds: float  # the fixed cost of a step
    default_seconds: float
    batch_token_range: tuple[int, int]
    min_steps_per_epoch: int  # for an n-gram embedding, which is updated only between steps
    max_model_flops: float
    memory: float = math.inf


TWO_CORES = DeviceProfile(3.2e10, 0.003, 50, (640, 2560), 80, 8e6)
LARGE_GPU = DeviceProfile(4e13, 0.0015, 15, (2560, 20_480), 300, 2.4e8)
LARGE_GPU_FLOPS = 2.0**49  # a large float16 matmul on an H100 or H200, which `LARGE_GPU` describes
_PROBE_SIZE, _PROBE_SECONDS = 4096, 0.05
_WEIGHT_COPIES = 14  # in the optimiser, in the network and in a checkpoint that is being saved
_NGRAM_COPIES = 3
_CORPUS_MEMORY_FRACTION = 1 / 3  # of what training leaves free, which is only an estimate
_MAX_MATCH_THREADS = 16  # more would wait for the GIL
_OUT_OF_MEMORY_PATTERN = "out of memory|allocate memory|not enough memory|ALLOC_FAILED|bad_alloc"


def get_profile(device: str, config: Config, vocab_size: int) -> DeviceProfile:
    if device == "cpu":
        return TWO_CORES
    profile = LARGE_GPU
    if not (config.steps or config.epochs):  # those budgets mean the same on any GPU
        dtype = choose_compute_dtype(config, ModelConfig.from_settings(config, vocab_size), device)
        profile = scale_gpu_profile(measure_matmul_flops(device, dtype))
    return replace(profile, memory=get_total_memory(device))


def scale_gpu_profile(flops: float) -> DeviceProfile:
    """The ratio is a power of two, so that the same GPU nearly always gets the same plan."""
    ratio = 2.0 ** round(math.log2(flops / LARGE_GPU_FLOPS))
    return replace(LARGE_GPU, flops=LARGE_GPU.flops * ratio)


def measure_matmul_flops(device: str, dtype: torch.dtype, size: int = _PROBE_SIZE) -> float:
    matrix = torch.ones(size, size, dtype=dtype, device=device) / size

    def measure_seconds(repeat_count: int) -> float:
        start_time = time.perf_counter()
        for _ in range(repeat_count):
            product = matrix @ matrix
        product[0, 0].item()  # waits for the device
        return (time.perf_counter() - start_time) / repeat_count

    measure_seconds(1)  # loads the kernel
    return 2 * size**3 / measure_seconds(math.ceil(_PROBE_SECONDS / measure_seconds(1)))


def get_total_memory(device: str) -> float:
    if device.startswith("cuda"):
        return float(torch.cuda.get_device_properties(device).total_memory)
    if not hasattr(os, "sysconf"):
        return math.inf
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *read_cgroup_limits()])


def read_cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Containers and Slurm limit this process's cgroup (v1 or v2), or one of its ancestors."""
    membership, mount = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            group = Path(name.lstrip("/"))
            file_name = "memory.limit_in_bytes" if controllers else "memory.max"
            for directory in (group, *group.parents):
                with suppress(OSError, ValueError):  # absent, or "max"
                    yield int((mount / controllers / directory / file_name).read_text())


def estimate_weight_bytes(model: ModelConfig) -> int:
    return 4 * (_WEIGHT_COPIES * model.parameters + _NGRAM_COPIES * model.table_parameters)


def estimate_bytes_per_token(model: ModelConfig) -> int:
    """Estimates the memory of one token's activations and their gradients."""
    layer_values = 2 * (len(model.cell_type.gates) + 1) * sum(model.hidden) * len(model.stacks)
    return 4 * (layer_values + 3 * model.vocab_size + model.match_slots * MATCH_KINDS)


def _estimate_training_bytes(config: Config, model: ModelConfig, rank_count: int) -> float:
    local_tokens = config.batch_size * config.window / rank_count
    return estimate_weight_bytes(model) + local_tokens * estimate_bytes_per_token(model)


def choose_placement(
    config: Config, model: ModelConfig, distributed: DistributedContext
) -> Placement:
    """The placement affects only the speed, so it may differ between ranks or on resuming."""
    device = distributed.device
    if not device.startswith("cuda"):
        return Placement(device, 0, min(_MAX_MATCH_THREADS, torch.get_num_threads()))
    free_bytes, _ = torch.cuda.mem_get_info(device)
    available_bytes = free_bytes - _estimate_training_bytes(config, model, distributed.size)
    # torchrun sets OMP_NUM_THREADS to 1, but the host's cores are idle while a GPU trains.
    thread_count = min(_MAX_MATCH_THREADS, math.ceil((os.cpu_count() or 1) / distributed.size))
    return Placement(device, _CORPUS_MEMORY_FRACTION * available_bytes, thread_count)


def require_memory(config: Config, model: ModelConfig, distributed: DistributedContext) -> None:
    """Raises in advance, since Linux kills a process that overcommits without any message."""
    available = get_total_memory(distributed.device)
    if (required := _estimate_training_bytes(config, model, distributed.size)) > available:
        raise CharrnnError(
            f"out of memory: training needs about {required / 1e9:,.1f} GB and the device has"
            f" {available / 1e9:.1f} GB. {_format_advice(config, model)}"
        )


@contextmanager
def convert_memory_errors(config: Config, model: ModelConfig) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search(_OUT_OF_MEMORY_PATTERN, str(error)):
            raise
        raise CharrnnError(f"out of memory. {_format_advice(config, model)}") from error


def _format_advice(config: Config, model: ModelConfig) -> str:
    weight_bytes = estimate_weight_bytes(model)
    activation_bytes = estimate_bytes_per_token(model) * config.batch_size * config.window
    if 4 * _NGRAM_COPIES * model.table_parameters > (weight_bytes + activation_bytes) / 2:
        return f"Lower {format_option_name('max_size')}."
    keys = ["hidden"] if weight_bytes > activation_bytes else ["batch_size", "window"]
    values = [f"{format_option_name(k)} (now {format_value(getattr(config, k))})" for k in keys]
    return f"Lower {' or '.join(values)}."
