"""Reads this rank's lanes of each step, a micro-batch at a time, ahead of the training.

Threads read members into a ring of reused buffers, pinned for a GPU. Features cross to the device as stored.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int, UInt8
from torch import Tensor
from torch.utils._pytree import tree_map_only

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.teacher import Role
from evoscene_trainer.config.schema import Config
from evoscene_trainer.data.corpus import Corpus, StoreData
from evoscene_trainer.data.randomness import draw_times, jitter_colours
from evoscene_trainer.data.steps import Step
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.objective.batch import Batch, Targets
from evoscene_trainer.policy.expert import Flow
from evoscene_trainer.policy.masks import Presence
from evoscene_trainer.policy.spec import PolicySpec

RING = 3  # One micro-batch in use, and two being read.
# Teacher values that are dequantised together: enough to keep a GPU busy, and few enough for a CPU's cache.
GROUP_VALUES = {"cuda": 2**25, "cpu": 2**20}
Job = Callable[[], None]
Members = tuple[StoreData, Int[np.ndarray, " member"]]  # The chunks of a micro-batch that take targets from one store.


class MicroBatch(NamedTuple):
    step: Step
    # The real lanes. Copies of the rank's first, with no weight, follow them: all ranks must run the same passes.
    lanes: range
    batch: Batch


@dataclass
class _Buffers:
    images: UInt8[Tensor, "chunk view y x 3"]
    noise: Flow
    features: dict[Role, UInt8[Tensor, " bytes"]]
    copied: torch.cuda.Event | None  # Until it has passed, the device is still reading these.


class Loader:
    def __init__(self, corpus: Corpus, spec: PolicySpec, config: Config, ranks: DistContext) -> None:
        self._corpus, self._spec, self._device = corpus, spec, ranks.device
        self._unroll, self._readers = config.batch.unroll, config.runtime.readers
        self._pure_noise = config.loss.pure_noise
        most = math.ceil(config.batch.lanes / ranks.world_size)
        self.passes = math.ceil(most / (config.batch.micro_lanes or most))  # Micro-batches per step.
        self.width = math.ceil(most / self.passes)  # Lanes per micro-batch.
        self.lanes = ranks.local_range(config.batch.lanes)
        per_view = sum((1 + len(n.key_frames)) * n.teacher.tokens * n.teacher.width for n in corpus.needs.values())
        fitting = GROUP_VALUES[ranks.device.type] // max(per_view * len(corpus.views), 1)
        self._group = max(1, min(fitting, self.width * self._unroll))  # Chunks.
        # The compiled losses have a graph for each form of targets. The first micro-batch brings all the forms, if
        # only as empty groups, so that a store that comes up later does not stop the run for the compiler.
        forms = {(len(source.views), *source.packings.values()): source for source in corpus.sources}
        self._forms = list(forms.values()) if config.runtime.compile and corpus.needs and len(forms) > 1 else []

    def stream(
        self, steps: Iterable[Step], jitter: float = 0, unread: list[str] | None = None
    ) -> Generator[MicroBatch]:
        """A micro-batch is valid until the next one is asked for.

        Given `unread`, one that cannot be read raises nothing: the cause is added there, and its chunks weigh NaN. So
        this rank still runs the passes that the others wait for, and all learn from the loss that it does not count.
        """
        cuts = [self.lanes[index * self.width : (index + 1) * self.width] for index in range(self.passes)]
        work = ((step, lanes) for step in steps for lanes in cuts)
        forms = iter([self._forms])

        def load(buffers: _Buffers) -> tuple[_Buffers, MicroBatch, Tensor, list[str]] | None:
            if (task := next(work, None)) is None:
                return None
            if buffers.copied:
                buffers.copied.synchronize()
            batch, colours, jobs = self._assemble(*task, buffers, next(forms, []))
            # One share for each thread. Handing out single jobs wakes threads so often that it costs a tenth more.
            shares = readers.map(_run_all, (jobs[first :: self._readers] for first in range(self._readers)))
            if problems := list(filter(None, shares)):
                batch.weight.fill_(torch.nan)
            return buffers, MicroBatch(*task, batch), colours, problems

        with ThreadPoolExecutor(self._readers) as readers, ThreadPoolExecutor(1) as planner:
            ahead: deque[Future] = deque(planner.submit(load, self._allocate()) for _ in range(RING))
            while loaded := ahead.popleft().result():
                buffers, micro, colours, problems = loaded
                if unread is not None:
                    unread += problems
                elif problems:
                    raise EvoSceneError(problems[0])
                batch, colours = tree_map_only(Tensor, self._to_device, (micro.batch, colours))
                if buffers.copied:
                    buffers.copied.record()
                if jitter:
                    batch = batch._replace(images=jitter_colours(batch.images, 1 + jitter * colours))
                yield micro._replace(batch=batch)
                ahead.append(planner.submit(load, buffers))

    def _to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, non_blocking=True)

    def _allocate(self) -> _Buffers:
        corpus, on_gpu, chunks = self._corpus, self._device.type == "cuda", self.width * self._unroll
        zeros = partial(torch.zeros, pin_memory=on_gpu)
        # Each store's last group may be only partly full.
        members = chunks + min(len(corpus.sources), chunks) * (self._group - 1) + len(self._forms) * self._group
        features = {}
        for role, need in corpus.needs.items():
            row_bytes = max(source.packings[role].row_bytes for source in corpus.sources)
            features[role] = zeros(members * (1 + len(need.key_frames)) * row_bytes, dtype=torch.uint8)
        return _Buffers(
            images=zeros(chunks, len(corpus.views), corpus.image_size, corpus.image_size, 3, dtype=torch.uint8),
            noise=Flow(*(zeros(chunks, *size) for size in self._spec.architecture.flow_sizes)),
            features=features,
            copied=torch.cuda.Event(blocking=True) if on_gpu else None,
        )

    def _assemble(
        self, step: Step, lanes: range, buffers: _Buffers, forms: list[StoreData]
    ) -> tuple[Batch, Float[Tensor, "chunk view 3"], list[Job]]:
        """The batch, its draws for colour jitter, and the jobs that have yet to fill them."""
        spec, filled = self._spec, [*lanes, *[min(self.lanes, default=0)] * (self.width - len(lanes))]

        def chunks(array: np.ndarray) -> np.ndarray:
            return array[:, filled].reshape(-1, *array.shape[2:])

        sources, rows = chunks(step.indices.source), chunks(step.indices.row)
        real = np.tile(np.arange(self.width) < len(lanes), self._unroll)
        images, has_view = buffers.images.numpy(), np.zeros(buffers.images.shape[:2], bool)
        time, colours = np.empty(len(rows), np.float32), np.empty((*has_view.shape, 3), np.float32)

        def draw(place: int) -> None:
            generator, own = step.generator(filled[place]), slice(place, None, self.width)
            time[own] = draw_times(generator, self._unroll, self._pure_noise)
            for noise in buffers.noise:
                noise.numpy()[own] = generator.standard_normal((self._unroll, *noise.shape[1:]), np.float32)
            colours[own] = generator.uniform(-1, 1, colours[own].shape)

        jobs: list[Job] = [partial(draw, place) for place in range(self.width)]
        for chunk, (index, row) in enumerate(zip(sources, rows, strict=True)):
            source = self._corpus.sources[index]
            has_view[chunk, source.views] = True
            jobs.append(partial(source.store.read_images, int(row), [images[chunk, view] for view in source.views]))
        # A missing view is masked, but what an earlier batch left there must not differ after a resume.
        images[~has_view] = 0

        members = self._members(np.where(real & chunks(step.has_targets), sources, -1), forms)
        state, tensor = chunks(step.state), torch.from_numpy
        batch = Batch(
            images=buffers.images.movedim(-1, 2),
            input_ids=tensor(chunks(step.input_ids)),
            present=Presence(tensor(has_view), tensor(chunks(step.token_mask))),
            state=tensor(spec.pack_state(state)),
            actions=tensor(spec.pack_actions(chunks(step.actions), state)),
            action_mask=tensor(spec.action.mask(spec.architecture.backbone.action_width)),
            is_chain_start=tensor(chunks(step.indices.is_chain_start)),
            weight=tensor(real).float(),
            time=tensor(time),
            noise=buffers.noise,
            targets=self._targets(members, rows, buffers, jobs),
        )
        if any(dimension.kind == "unknown" for dimension in spec.action.dimensions):
            has_loss = np.ones(batch.actions.shape, bool)
            has_loss[..., spec.action.places] = chunks(step.has_loss)
            batch = batch._replace(has_loss=tensor(has_loss))
        return batch, tensor(colours), jobs

    def _targets(
        self, by_source: Iterable[Members], rows: Int[np.ndarray, " chunk"], buffers: _Buffers, jobs: list[Job]
    ) -> list[Targets]:
        """Adds its reads to `jobs`."""
        groups, free = [], dict(buffers.features)
        for source, members in by_source:
            count = max(1, math.ceil(len(members) / self._group))
            packings, packed = source.packings, {}
            for role, need in source.needs.items():
                size = (count * self._group, 1 + len(need.key_frames), packings[role].row_bytes)
                own, free[role] = free[role][: math.prod(size)].view(size), free[role][math.prod(size) :]
                packed[role], out = own.split(self._group), own.numpy()
                out[len(members) :] = 0
                for place, frames in enumerate(source.target_rows(role, rows[members]).tolist()):
                    jobs.append(partial(source.store.read_packed, need.teacher.name, frames, out[place]))
            filling = (0, count * self._group - len(members))
            chunks, weights = (
                torch.from_numpy(np.pad(values, filling)).split(self._group)
                for values in (members, np.ones(len(members), np.float32))
            )
            views = torch.tensor(source.views)
            for group in range(count):
                features = {role: parts[group] for role, parts in packed.items()}
                groups.append(Targets(chunks[group], weights[group], views, features, packings))
        return groups

    def _members(self, sources: Int[np.ndarray, " chunk"], forms: list[StoreData]) -> Iterator[Members]:
        """`sources` is -1 for a chunk with no targets, which then costs nothing."""
        if self._corpus.needs and (sources < 0).all() and not forms:
            forms = self._corpus.sources[:1]  # So that every rank has a gradient for the heads to reduce.
        for source in forms:
            yield source, np.empty(0, np.int64)
        for index, source in enumerate(self._corpus.sources):
            if len(own := np.flatnonzero(sources == index)):
                yield source, own


def _run_all(jobs: Iterable[Job]) -> str | None:
    """Returns why it could not."""
    try:
        for job in jobs:
            job()
    except (EvoSceneError, OSError) as error:
        return str(error)
    return None
