"""This process's place among those that torchrun started. Alone, it is rank 0 of 1 and nothing is communicated."""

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

PATIENCE = timedelta(hours=1)  # A rank may be downloading weights, compiling or writing to a slow disk.


@dataclass(frozen=True)
class DistContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    side_channel: dist.ProcessGroup | None = None  # For the checkpoint thread, apart from the training's collectives.

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def local_range(self, total: int) -> range:
        """This rank's rows of a tensor, as FSDP cuts it, or its lanes. The last ranks may get fewer, or none."""
        each = math.ceil(total / self.world_size)
        return range(min(self.rank * each, total), min((self.rank + 1) * each, total))

    def all_reduce(self, values: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def all_gather_object[T](self, value: T) -> list[T]:
        """Every rank's value, once all have arrived here."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self.side_channel)
        return values

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """No rank leaves before all have finished, and a problem on one is raised on all."""
        problem = None
        try:
            yield
        except (EvoSceneError, OSError) as error:
            problem = str(error)
        if problems := [found for found in self.all_gather_object(problem) if found]:
            raise EvoSceneError(problems[0])

    def say(self, message: str) -> None:
        if self.is_main:
            tell(message)


def tell(message: str) -> None:
    with suppress(OSError):  # The terminal may have hung up.
        tqdm.write(message)
        sys.stdout.flush()


@contextmanager
def init_distributed(device_type: str) -> Iterator[DistContext]:
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= (count := gpu_count()):
            raise EvoSceneError(
                f"This run needs GPU {device.index}, and PyTorch finds {count} GPUs here. To train "
                "on a CPU, use --preset tiny, or --set runtime.device=cpu."
            )
        torch.cuda.set_device(choose_device(device))
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield DistContext(device)
        return
    dist.init_process_group(dist.get_default_backend_for_device(device), timeout=PATIENCE)
    side_channel = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=PATIENCE))  # Every rank is in it.
    yield DistContext(device, dist.get_rank(), dist.get_world_size(), side_channel)
    # Not after an error: the other ranks may be inside a collective, and this would wait for them.
    dist.destroy_process_group()
