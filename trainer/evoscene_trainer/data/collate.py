"""Lays a micro-batch out in reused buffers, and lists the jobs that fill it. The loader's threads run those."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, UInt8
from torch import Tensor

from evoscene_schemas.format.teacher import Role
from evoscene_trainer.config.schema import Config
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.steps import Step, draw_times
from evoscene_trainer.data.store_data import StoreData
from evoscene_trainer.objective.batch import Batch, Targets
from evoscene_trainer.policy.expert import Flow
from evoscene_trainer.policy.masks import Presence
from evoscene_trainer.policy.spec import PolicySpec

# Teacher values that are dequantised together: enough to keep a GPU busy, and few enough for a CPU's cache.
GROUP_VALUES = {"cuda": 2**25, "cpu": 2**20}
NO_TARGETS = -1  # In place of a store's number. Such a chunk costs no reading of features.
Job = Callable[[], None]


@dataclass
class Buffers:
    """The host memory of one micro-batch."""

    images: UInt8[Tensor, "chunk view y x 3"]
    noise: Flow
    features: dict[Role, UInt8[Tensor, " bytes"]]
    copied: torch.cuda.Event | None  # Until it has passed, the device is still reading these.


class Collated(NamedTuple):
    """A micro-batch on the host. It is complete once the jobs have run."""

    batch: Batch
    colour_draws: Float[Tensor, "chunk view 3"]  # From -1 to 1, for colour jitter.
    jobs: list[Job]


class Collator:
    """Makes micro-batches of `width` lanes. Where there are fewer, copies of `filler_lane` fill them up."""

    def __init__(
        self, corpus: Corpus, spec: PolicySpec, config: Config, device: torch.device, width: int, filler_lane: int
    ) -> None:
        self._corpus = corpus
        self._spec = spec
        self._on_gpu = device.type == "cuda"
        self._width = width
        self._filler_lane = filler_lane
        self._unroll = config.batch.unroll
        self._pure_noise = config.loss.pure_noise
        # A compiled graph has one size. Runs of recipe 1 keep the padding too, since it decides how their sums round.
        self._pads_groups = config.runtime.compile or not spec.architecture.predicts_change
        self._group_size = _group_size(corpus, device, chunks=width * self._unroll)
        # The compiled losses have a graph for each form of targets. The first micro-batch brings all the forms, if
        # only as empty groups, so that a store that comes up later does not stop the run for the compiler.
        by_form = {(len(source.views), *source.packings.values()): source for source in corpus.sources}
        needs_all_forms = config.runtime.compile and corpus.targets and len(by_form) > 1
        self._one_of_each_form = list(by_form.values()) if needs_all_forms else []

    def allocate(self) -> Buffers:
        """Makes buffers that can hold any micro-batch."""
        corpus = self._corpus
        zeros = partial(torch.zeros, pin_memory=self._on_gpu)
        chunks = self._width * self._unroll
        # Each store's last group may be only partly full.
        padding = min(len(corpus.sources), chunks) * (self._group_size - 1)
        members = chunks + padding + len(self._one_of_each_form) * self._group_size
        features = {}
        for role, target in corpus.targets.items():
            row_bytes = max(source.packings[role].row_bytes for source in corpus.sources)
            features[role] = zeros(members * target.frames * row_bytes, dtype=torch.uint8)
        return Buffers(
            images=zeros(chunks, len(corpus.views), corpus.image_size, corpus.image_size, 3, dtype=torch.uint8),
            noise=Flow(*(zeros(chunks, *size) for size in self._spec.architecture.flow_sizes)),
            features=features,
            copied=torch.cuda.Event(blocking=True) if self._on_gpu else None,
        )

    def collate(self, step: Step, lanes: range, buffers: Buffers, is_first: bool) -> Collated:
        """Lays out these lanes of a step. Chunks are in order of time, and within that by lane."""
        spec = self._spec
        padded_lanes = list(lanes) + [self._filler_lane] * (self._width - len(lanes))
        is_real = np.tile(np.arange(self._width) < len(lanes), self._unroll)

        def by_chunk(array: np.ndarray) -> np.ndarray:
            return array[:, padded_lanes].reshape(-1, *array.shape[2:])

        sources = by_chunk(step.indices.source)
        rows = by_chunk(step.indices.row)
        state = by_chunk(step.state)
        jobs: list[Job] = []
        times, colour_draws = self._plan_draws(step, padded_lanes, buffers, jobs)
        has_view = self._plan_images(sources, rows, buffers, jobs)
        target_sources = np.where(is_real & by_chunk(step.has_targets), sources, NO_TARGETS)
        batch = Batch(
            images=buffers.images.movedim(-1, 2),
            input_ids=torch.from_numpy(by_chunk(step.input_ids)),
            present=Presence(torch.from_numpy(has_view), torch.from_numpy(by_chunk(step.token_mask))),
            state=torch.from_numpy(spec.pack_state(state)),
            actions=torch.from_numpy(spec.pack_actions(by_chunk(step.actions), state)),
            action_mask=torch.from_numpy(spec.action.mask(spec.architecture.backbone.action_width)),
            is_chain_start=torch.from_numpy(by_chunk(step.indices.is_chain_start)),
            weight=torch.from_numpy(is_real).float(),
            time=torch.from_numpy(times),
            noise=buffers.noise,
            targets=self._plan_targets(target_sources, rows, buffers, jobs, is_first),
            later_states=torch.from_numpy(spec.pack_state(by_chunk(step.later_states))),
            state_mask=torch.from_numpy(spec.state.mask(spec.architecture.backbone.state_width)),
            has_wrong_prior=torch.from_numpy(by_chunk(step.has_wrong_prior)),
        )
        if any(dimension.kind == "unknown" for dimension in spec.action.dimensions):
            has_loss = np.ones(batch.actions.shape, bool)
            has_loss[..., spec.action.places] = by_chunk(step.has_loss)
            batch = batch._replace(has_loss=torch.from_numpy(has_loss))
        return Collated(batch, torch.from_numpy(colour_draws), jobs)

    def _plan_draws(
        self, step: Step, lanes: list[int], buffers: Buffers, jobs: list[Job]
    ) -> tuple[Float[np.ndarray, " chunk"], Float[np.ndarray, "chunk view 3"]]:
        """Adds a job for each lane that draws its flow times, noise and colour jitter."""
        chunks, views = buffers.images.shape[:2]
        times = np.empty(chunks, np.float32)
        colour_draws = np.empty((chunks, views, 3), np.float32)

        def draw(place: int) -> None:
            generator = step.generator(lanes[place])
            of_lane = slice(place, None, self._width)
            times[of_lane] = draw_times(generator, self._unroll, self._pure_noise)
            for noise in buffers.noise:
                noise.numpy()[of_lane] = generator.standard_normal((self._unroll, *noise.shape[1:]), np.float32)
            colour_draws[of_lane] = generator.uniform(-1, 1, colour_draws[of_lane].shape)

        for place in range(self._width):
            jobs.append(partial(draw, place))
        return times, colour_draws

    def _plan_images(
        self, sources: Int[np.ndarray, " chunk"], rows: Int[np.ndarray, " chunk"], buffers: Buffers, jobs: list[Job]
    ) -> Bool[np.ndarray, "chunk view"]:
        """Adds a job for each chunk that decodes its images. Returns which views each chunk has."""
        images = buffers.images.numpy()
        has_view = np.zeros(images.shape[:2], bool)
        for chunk, (index, row) in enumerate(zip(sources, rows, strict=True)):
            source = self._corpus.sources[index]
            has_view[chunk, source.views] = True
            outputs = [images[chunk, view] for view in source.views]
            jobs.append(partial(source.store.read_images, int(row), outputs))
        # A missing view is masked, but what an earlier batch left there must not differ after a resume.
        images[~has_view] = 0
        return has_view

    def _plan_targets(
        self,
        sources: Int[np.ndarray, " chunk"],
        rows: Int[np.ndarray, " chunk"],
        buffers: Buffers,
        jobs: list[Job],
        is_first: bool,
    ) -> list[Targets]:
        """Puts the chunks that have targets into groups of a limited size, each from one store."""
        empty_groups = self._one_of_each_form if is_first else []
        if self._corpus.targets and (sources == NO_TARGETS).all() and not empty_groups:
            empty_groups = self._corpus.sources[:1]  # So that every rank has a gradient for the heads to reduce.
        free = dict(buffers.features)
        groups = []
        for source in empty_groups:
            groups += self._plan_groups(source, np.empty(0, np.int64), rows, free, jobs)
        for index, source in enumerate(self._corpus.sources):
            members = np.flatnonzero(sources == index)
            if len(members):
                groups += self._plan_groups(source, members, rows, free, jobs)
        return groups

    def _plan_groups(
        self,
        source: StoreData,
        members: Int[np.ndarray, " member"],
        rows: Int[np.ndarray, " chunk"],
        free: dict[Role, UInt8[Tensor, " bytes"]],
        jobs: list[Job],
    ) -> list[Targets]:
        """Takes room for one store's chunks from `free`, and adds the jobs that read their features."""
        group_count = max(1, math.ceil(len(members) / self._group_size))
        places = group_count * self._group_size if self._pads_groups else max(1, len(members))
        packed_groups = {}
        for role, target in source.targets.items():
            shape = (places, target.frames, source.packings[role].row_bytes)
            size = math.prod(shape)
            packed = free[role][:size].view(shape)
            free[role] = free[role][size:]
            packed_groups[role] = packed.split(self._group_size)
            outputs = packed.numpy()
            outputs[len(members) :] = 0
            for place, frames in enumerate(source.target_rows(role, rows[members]).tolist()):
                jobs.append(partial(source.store.read_packed, target.teacher.name, frames, outputs[place]))

        padding = (0, places - len(members))
        chunks = torch.from_numpy(np.pad(members, padding)).split(self._group_size)
        weights = torch.from_numpy(np.pad(np.ones(len(members), np.float32), padding)).split(self._group_size)
        views = torch.tensor(source.views)
        groups = []
        for group in range(group_count):
            features = {role: parts[group] for role, parts in packed_groups.items()}
            groups.append(Targets(chunks[group], weights[group], views, features, source.packings))
        return groups


def _group_size(corpus: Corpus, device: torch.device, chunks: int) -> int:
    values_per_view = 0
    for target in corpus.targets.values():
        values_per_view += target.frames * target.teacher.tokens * target.teacher.width
    fitting = GROUP_VALUES[device.type] // max(values_per_view * len(corpus.views), 1)
    return max(1, min(fitting, chunks))
