"""This process's place among those that torchrun started.

A process that runs alone is rank 0 of 1, and communicates nothing.
"""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from evoscene_schemas.devices import choose_device, gpu_count
from evoscene_schemas.errors import EvoSceneError

TIMEOUT = timedelta(hours=1)  # A rank may be downloading weights, compiling or writing to a slow disk.


@dataclass(frozen=True)
class DistContext:
    """This rank's device, and the ways in which it talks to the other ranks."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    # Python objects travel apart from the training's collectives, so that the checkpoint thread can send them.
    object_group: dist.ProcessGroup | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def local_range(self, total: int) -> range:
        """Returns this rank's part of `total` rows or lanes, cut as FSDP cuts a tensor.

        The last ranks may get fewer, or none.
        """
        per_rank = math.ceil(total / self.world_size)
        start = min(self.rank * per_rank, total)
        stop = min(start + per_rank, total)
        return range(start, stop)

    def all_reduce(self, values: Tensor) -> Tensor:
        """Sums `values` over all ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def all_gather_object[T](self, value: T) -> list[T]:
        """Waits for all ranks, and returns each one's value."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self.object_group)
        return values

    def from_main[T](self, value: T) -> T:
        """Waits for all ranks, and returns the main rank's value."""
        return self.all_gather_object(value)[0]

    def barrier(self) -> None:
        """Waits for all ranks."""
        self.all_gather_object(None)

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """Waits for all ranks at the end of the block, and raises any rank's error on all of them."""
        own_message = None
        try:
            yield
        except (EvoSceneError, OSError) as error:
            own_message = str(error)
        for message in self.all_gather_object(own_message):
            if message:
                raise EvoSceneError(message)

    def say(self, message: str) -> None:
        """Prints a message once, from the main rank."""
        if self.is_main:
            tell(message)


def tell(message: str) -> None:
    """Prints a message from this rank, above the progress bar."""
    with suppress(OSError):  # The terminal may have hung up.
        tqdm.write(message)
        sys.stdout.flush()


@contextmanager
def init_distributed(device_type: str) -> Iterator[DistContext]:
    """Picks this process's device, and joins the other ranks if there are any."""
    device = _local_gpu() if device_type == "cuda" else torch.device("cpu")
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield DistContext(device)
        return
    dist.init_process_group(dist.get_default_backend_for_device(device), timeout=TIMEOUT)
    object_group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=TIMEOUT))
    yield DistContext(device, dist.get_rank(), dist.get_world_size(), object_group)
    # Not after an error: the other ranks may be inside a collective, and this would wait for them.
    dist.destroy_process_group()


def _local_gpu() -> torch.device:
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    count = gpu_count()
    if device.index >= count:
        raise EvoSceneError(
            f"This run needs GPU {device.index}, and PyTorch finds {count} GPUs here. To train "
            "on a CPU, use --preset tiny, or --set runtime.device=cpu."
        )
    torch.cuda.set_device(choose_device(device))
    return device
