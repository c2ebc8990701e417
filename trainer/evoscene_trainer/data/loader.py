"""Reads this rank's lanes of each step, a micro-batch at a time, ahead of the training.

Threads read into a ring of reused buffers, which are pinned for a GPU. Features cross to the device as they are
stored. PyTorch's DataLoader would instead copy every batch between processes.
"""

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.config.schema import Config
from evoscene_trainer.data.augment import jitter_colours
from evoscene_trainer.data.collate import Buffers, Collated, Collator, Job
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.steps import Step
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.objective.batch import Batch
from evoscene_trainer.policy._torch_compat import tree_map_only
from evoscene_trainer.policy.spec import PolicySpec

RING = 3  # One micro-batch in use, and two being read.


class MicroBatch(NamedTuple):
    """The part of a step that goes through the model at once."""

    step: Step
    # The real lanes. Copies of the rank's first, with no weight, follow them: all ranks must run the same passes.
    lanes: range
    batch: Batch


class _Loaded(NamedTuple):
    step: Step
    lanes: range
    collated: Collated
    buffers: Buffers
    read_errors: list[str]


class Loader:
    """Cuts this rank's `lanes` into `passes` micro-batches of `width` lanes, and reads them."""

    def __init__(self, corpus: Corpus, spec: PolicySpec, config: Config, ranks: DistContext) -> None:
        self._device = ranks.device
        self._readers = config.runtime.readers
        lanes_per_rank = math.ceil(config.batch.lanes / ranks.world_size)
        self.passes = math.ceil(lanes_per_rank / (config.batch.micro_lanes or lanes_per_rank))
        self.width = math.ceil(lanes_per_rank / self.passes)
        self.lanes = ranks.local_range(config.batch.lanes)
        filler_lane = min(self.lanes, default=0)
        self._collator = Collator(corpus, spec, config, ranks.device, self.width, filler_lane)

    def stream(
        self, steps: Iterable[Step], jitter: float = 0, read_errors: list[str] | None = None
    ) -> Generator[MicroBatch]:
        """Yields the steps' micro-batches on the device. Each is valid until the next one is asked for.

        Given `read_errors`, a micro-batch that cannot be read raises nothing. The cause is added to that list, and its
        chunks weigh NaN. So this rank still runs the passes that the others wait for, and all of them learn from the
        loss that the step does not count.
        """
        tasks = enumerate(self._cut(steps))
        with ThreadPoolExecutor(self._readers) as readers, ThreadPoolExecutor(1) as planner:
            pending = deque(planner.submit(self._load, tasks, self._collator.allocate(), readers) for _ in range(RING))
            while loaded := pending.popleft().result():
                if read_errors is not None:
                    read_errors += loaded.read_errors
                elif loaded.read_errors:
                    raise EvoSceneError(loaded.read_errors[0])
                yield MicroBatch(loaded.step, loaded.lanes, self._to_device(loaded, jitter))
                pending.append(planner.submit(self._load, tasks, loaded.buffers, readers))

    def _cut(self, steps: Iterable[Step]) -> Iterator[tuple[Step, range]]:
        for step in steps:
            for index in range(self.passes):
                yield step, self.lanes[index * self.width : (index + 1) * self.width]

    def _load(
        self, tasks: Iterator[tuple[int, tuple[Step, range]]], buffers: Buffers, readers: ThreadPoolExecutor
    ) -> _Loaded | None:
        """Fills `buffers` with the next micro-batch. Returns None after the last."""
        task = next(tasks, None)
        if task is None:
            return None
        number, (step, lanes) = task
        if buffers.copied:
            buffers.copied.synchronize()
        collated = self._collator.collate(step, lanes, buffers, is_first=number == 0)
        # One share for each thread. Handing out single jobs wakes threads so often that it costs a tenth more.
        shares = [collated.jobs[first :: self._readers] for first in range(self._readers)]
        read_errors = [error for error in readers.map(_run_jobs, shares) if error]
        if read_errors:
            collated.batch.weight.fill_(torch.nan)
        return _Loaded(step, lanes, collated, buffers, read_errors)

    def _to_device(self, loaded: _Loaded, jitter: float) -> Batch:
        def send(tensor: Tensor) -> Tensor:
            return tensor.to(self._device, non_blocking=True)

        batch = tree_map_only(Tensor, send, loaded.collated.batch)
        colour_draws = send(loaded.collated.colour_draws)
        if loaded.buffers.copied:
            loaded.buffers.copied.record()
        if jitter:
            batch = batch._replace(images=jitter_colours(batch.images, 1 + jitter * colour_draws))
        return batch


def _run_jobs(jobs: Iterable[Job]) -> str | None:
    """Returns why a job failed, if one did."""
    try:
        for job in jobs:
            job()
    except (EvoSceneError, OSError) as error:
        return str(error)
    return None
