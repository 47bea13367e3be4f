"""Data parallelism over the processes that torchrun started, or over just this one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed

from charrnn.errors import SettingError, format_option_name
from charrnn.inference import device as devices

_TIMEOUT = timedelta(hours=2)  # the other ranks wait while rank 0 fetches and encodes the corpus


@dataclass(frozen=True)
class DistributedContext:
    device: str
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def shard(self, batch_size: int) -> slice:
        """Returns this rank's rows of the global batch."""
        if batch_size < self.size:
            option = format_option_name("batch_size")
            raise SettingError(f"{option} is {batch_size}; expected at least {self.size}")
        return slice(batch_size * self.rank // self.size, batch_size * (self.rank + 1) // self.size)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def broadcast_tensor(self, tensor: Tensor) -> None:
        """Overwrites `tensor` with rank 0's."""
        if self.size > 1:
            distributed.broadcast(tensor, src=0)

    def broadcast[T](self, value: T) -> T:
        """Waits for rank 0, and returns its value."""
        objects = [value]
        if self.size > 1:
            distributed.broadcast_object_list(objects)
        return objects[0]

    def barrier(self) -> None:
        if self.size > 1:
            distributed.barrier()

    def close(self) -> None:
        """Every process must call this."""
        if self.size > 1 and distributed.is_initialized():
            self.barrier()  # older torch deadlocks if gloo frees a tensor while it is closing
            distributed.destroy_process_group()


@contextmanager
def init_distributed(device: str) -> Iterator[DistributedContext]:
    # Some clusters set WORLD_SIZE for every process; only torchrun sets LOCAL_RANK.
    size = int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1
    if size > 1 and ":" in device:
        option = format_option_name("device")
        raise SettingError(f"{option} is {device}; under torchrun, expected cuda with no index")
    resolved_device = devices.resolve_device(
        device, local_rank=int(os.environ.get("LOCAL_RANK", 0))
    )
    on_cuda = resolved_device.startswith("cuda")
    with torch.cuda.device(resolved_device) if on_cuda else nullcontext():
        if size == 1:
            yield DistributedContext(resolved_device)
            return
        distributed.init_process_group(
            "nccl" if on_cuda else "gloo",
            timeout=_TIMEOUT,
            device_id=torch.device(resolved_device) if on_cuda else None,
        )
        context = DistributedContext(resolved_device, distributed.get_rank(), size)
        # Closing the group waits for the other processes, so it is done only when all end
        # together. One that fails alone just exits, and torchrun then ends the rest.
        yield context
        context.close()
