"""Replays the training step as a CUDA graph, which saves launching each small kernel."""

import gc
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Stage = Callable[[], None]
_WARMUP_RUNS = 3

log = logging.getLogger(__name__)


def copy_to_device(tensor: Tensor, array: NDArray[Any]) -> None:
    """Fills one of a graph's static inputs."""
    source = torch.from_numpy(np.ascontiguousarray(array))
    # A copy from pageable memory may wait for the GPU. torch frees pinned memory after the copy.
    tensor.copy_(source.pin_memory() if tensor.is_cuda else source, non_blocking=tensor.is_cuda)


def capture_stages(stages: Sequence[Stage], mutated_tensors: Sequence[Tensor]) -> list[Stage]:
    """Returns a graph replay for each stage, or `stages` if the capture fails.

    The capture needs warm-up runs, whose effects on `mutated_tensors` are undone.
    """
    backups = [tensor.clone() for tensor in mutated_tensors]
    gc.collect()  # freeing an earlier run's graph during the capture would invalidate it
    main_stream, side_stream = torch.cuda.current_stream(), torch.cuda.Stream()
    side_stream.wait_stream(main_stream)
    try:
        with torch.cuda.stream(side_stream):
            for stage in list(stages) * _WARMUP_RUNS:
                stage()
        graphs = [torch.cuda.CUDAGraph() for _ in stages]
        for stage, graph in zip(stages, graphs, strict=True):
            # The default capture stream belongs to the first device that ever captured.
            with torch.cuda.graph(graph, stream=side_stream, capture_error_mode="thread_local"):
                stage()
        return [graph.replay for graph in graphs]
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        log.warning("cannot capture the step as a CUDA graph (%s); training eagerly", cause)
        return list(stages)
    finally:
        torch.cuda.set_stream(main_stream)  # a failed capture leaves its stream current
        main_stream.wait_stream(side_stream)
        for tensor, backup in zip(mutated_tensors, backups, strict=True):
            tensor.copy_(backup)
