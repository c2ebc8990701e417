"""Stage two, on a GPU if there is one: runs each teacher over a shard's `frames` tar.

    reading thread ─▶ decoding threads ─▶ device thread ─▶ calling thread
    tar, checksum     WebP to pixels      teacher, codec    checks, tar, checksums

Each step works a few batches ahead of the next, so the device need not wait and memory stays flat.
"""

import json
import math
import platform
import threading
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float, UInt8
from torch import Tensor

import evoscene_teachers
from evoscene_pipeline.plan.planner import column_differences
from evoscene_pipeline.stages.job import Advance, BuildJob, GpuTime, ShardResult
from evoscene_pipeline.utils.parallel import map_ahead, read_ahead
from evoscene_schemas import codec
from evoscene_schemas.devices import choose_device, compiler_errors, describe_device
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.images import decode_depth, decode_image
from evoscene_schemas.format.manifest import FRAMES, Shard, Tar
from evoscene_schemas.format.members import FrameInfo, depth_member, image_member
from evoscene_schemas.reader.tars import read_records
from evoscene_schemas.storage.checked import damaged
from evoscene_schemas.storage.folder import Folder
from evoscene_schemas.writer.shards import PackedFeatures, write_features
from evoscene_teachers.speed import WITHOUT_COMPILER

FRAMES_PER_BATCH = {"cuda": 16, "cpu": 2}
DECODING_THREADS = 3
AHEAD = 2
MOST_CPU_BATCHES = 8  # At once. Each holds activations of its own.

TarRecord = dict[str, bytes]


@dataclass(frozen=True)
class _Batch:
    infos: Sequence[FrameInfo]  # Of consecutive records; the tensors hold only those that need features.
    images: UInt8[Tensor, "frame view size size 3"]
    depth: Float[Tensor, "frame view size size"] | None


@dataclass(frozen=True)
class _Result:
    infos: Sequence[FrameInfo]
    packed: UInt8[Tensor, "frame row_bytes"]
    errors: Float[Tensor, "frame 2"]
    started: torch.cuda.Event | None
    copied: torch.cuda.Event | None  # The tensors may be read once this has passed.


class _GpuClock:
    """Adds up the GPU's own time for each batch, and the time from one batch's end to the next's."""

    def __init__(self) -> None:
        self._time, self._lock = GpuTime(), threading.Lock()
        self._last: float | None = None

    def add(self, busy: float) -> None:
        with self._lock:
            now = time.monotonic()
            if self._last is not None:  # The first batch waits for the start-up and the compiler.
                self._time += GpuTime(busy, now - self._last)
            self._last = now

    def take(self) -> GpuTime:
        with self._lock:
            taken, self._time = self._time, GpuTime()
        return taken


def cpu_batches(cores: int) -> int:
    return cores // math.ceil(cores / MOST_CPU_BATCHES)


def torch_threads(count: int, cores: int) -> ThreadPoolExecutor:
    """They share out the cores. Cores with a batch each do not wait for one another after every operation."""

    def take_share() -> None:
        torch.get_num_threads()  # A thread's first call takes the process's latest setting, and would undo its own.
        torch.set_num_threads(cores // count)

    return ThreadPoolExecutor(count, initializer=take_share)


class TeacherStage:
    """Several threads may call it at once, which fills the device's pauses between one tar and the next."""

    def __init__(self, job: BuildJob, advance: Advance) -> None:
        self.job, self.advance, self.folder = job, advance, Folder(job.store)
        self.device = choose_device()
        self.gpu_clock = _GpuClock()
        self.batch_size = FRAMES_PER_BATCH[self.device.type]
        self.teachers: dict[str, evoscene_teachers.Teacher] = {}
        self.decoders = ThreadPoolExecutor(DECODING_THREADS)
        cores = torch.get_num_threads()
        self.at_once = cpu_batches(cores) if self.device.type == "cpu" else 1
        self.device_thread = torch_threads(1, cores)
        self.batch_threads = torch_threads(self.at_once, cores) if self.at_once > 1 else self.device_thread
        # While the first frames are decoded. A failure is raised again when the teacher is needed.
        for column in job.teachers.keys() & {column for shard in job.plan.shards for column in job.missing(shard)}:
            self.device_thread.submit(self._teacher, column)

    def __call__(self, shard: Shard) -> ShardResult:
        for column in self.job.missing(shard):
            tar = self.folder.retrying(shard.path(column), partial(self._write, shard, column))
            shard = shard.replace(tars={**shard.tars, column: tar})
        return ShardResult(shard, gpu_time=self.gpu_clock.take())

    def _write(self, shard: Shard, column: str) -> Tar:
        with closing(self._features(shard, column)) as features:  # So that a failed try stops working ahead.
            return write_features(self.folder, self.job.plan, shard, column, features)

    def _features(self, shard: Shard, column: str) -> Generator[PackedFeatures | None]:
        teacher = self.device_thread.submit(self._teacher, column).result()
        groups = read_ahead(self._groups(shard), AHEAD)
        batches = map_ahead(
            self.decoders, partial(self._decode, shard, teacher.uses_sensor_depth), groups, DECODING_THREADS
        )
        threads = self.batch_threads if teacher.thread_safe else self.device_thread
        for result in map_ahead(threads, partial(self._run, column), batches, AHEAD * self.at_once):
            if result.started and result.copied:
                result.copied.synchronize()
                self.gpu_clock.add(result.started.elapsed_time(result.copied) / 1000)
            outputs = zip(result.packed.numpy(), result.errors.tolist(), strict=True)
            for info in result.infos:
                yield self._checked(column, info, *next(outputs)) if info["has_features"] else None
            self.advance(column, len(result.infos))

    def _teacher(self, column: str) -> evoscene_teachers.Teacher:
        if column not in self.teachers:
            recipe, sensor_depth = self.job.teachers[column], self.job.plan.settings.sensor_depth
            weights = self._weights_on_this_node(column) if self.job.on_cluster else recipe.weights
            speed = evoscene_teachers.Speed.best_for(self.device, self.job.compile)
            try:
                teacher = evoscene_teachers.load(
                    recipe.reference, weights, self.device, sensor_depth=sensor_depth, speed=speed
                )
            except torch.OutOfMemoryError:
                raise self._out_of_memory(column) from None
            self.teachers[column] = teacher
        return self.teachers[column]

    def _weights_on_this_node(self, column: str) -> Mapping[str, str]:
        recipe, planned = self.job.teachers[column], self.job.plan.columns[column]
        hub_ids = {network: weights.hub_id for network, weights in planned.teacher.weights.items()}
        weights = {
            name: path if Path(path).exists() else hub_ids[name] or path for name, path in recipe.weights.items()
        }
        found = evoscene_teachers.describe(recipe.reference, weights, self.job.plan.settings.sensor_depth)
        if differences := column_differences(planned, planned.replace(teacher=found.card)):
            raise EvoSceneError(
                f"The node {platform.node()} has another {column} than the driver: {'; '.join(differences)}. Give "
                "every node the same weights and code."
            )
        return found.weights

    def _groups(self, shard: Shard) -> Iterator[tuple[list[FrameInfo], list[TarRecord]]]:
        """Consecutive frames, and the records of the batch among them that needs features."""
        infos, needed = [], []
        for record in read_records(self.folder, shard, FRAMES):
            with self._reading(shard):
                infos.append(info := json.loads(record["json"]))
                if info["has_features"]:
                    needed.append(record)
            if len(needed) >= self.batch_size:
                yield infos, needed
                infos, needed = [], []
        yield infos, needed

    def _decode(self, shard: Shard, with_depth: bool, group: tuple[list[FrameInfo], list[TarRecord]]) -> _Batch:
        (infos, records), settings = group, self.job.plan.settings
        shape = (len(records), len(settings.views), settings.image_size, settings.image_size)
        pinned = self.device.type == "cuda"
        images = torch.empty((*shape, 3), dtype=torch.uint8, pin_memory=pinned)
        depth = torch.empty(shape, pin_memory=pinned) if with_depth else None
        with self._reading(shard):
            for (frame, record), (position, view) in product(enumerate(records), enumerate(settings.views)):
                images.numpy()[frame, position] = decode_image(record[image_member(view)], settings.image_size)
                if depth is not None:
                    depth.numpy()[frame, position] = decode_depth(record[depth_member(view)], settings.image_size)
        return _Batch(infos, images, depth)

    @contextmanager
    def _reading(self, shard: Shard) -> Iterator[None]:
        """The tar's checksum comes only at its end, and damage can trip a decoder before that."""
        try:
            yield
        except (OSError, ValueError, KeyError):
            raise damaged(self.folder, shard.path(FRAMES), "is damaged") from None

    def _run(self, column: str, batch: _Batch) -> _Result:
        packing, pinned = self.job.plan.packing(column), self.device.type == "cuda"
        packed = torch.empty((len(batch.images), packing.row_bytes), dtype=torch.uint8, pin_memory=pinned)
        errors = torch.empty((len(batch.images), 2), pin_memory=pinned)
        done, started = 0, self._mark()
        while done < len(packed):
            frames = slice(done, done + self.batch_size)
            try:
                images = batch.images[frames].to(self.device, non_blocking=True).permute(0, 1, 4, 2, 3)
                with compiler_errors(WITHOUT_COMPILER):
                    features = self.teachers[column](images, None if batch.depth is None else batch.depth[frames])
                encoded = codec.encode(features, packing)
                errors[frames].copy_(codec.squared_error(features, codec.decode(encoded, packing)), non_blocking=True)
                packed[frames].copy_(encoded, non_blocking=True)
                done = frames.stop
            except torch.OutOfMemoryError:
                if self.batch_size == 1:
                    raise self._out_of_memory(column) from None
                self.batch_size //= 2
        return _Result(batch.infos, packed, errors, started, self._mark())

    def _mark(self) -> torch.cuda.Event | None:
        if self.device.type != "cuda":
            return None
        # Blocking, or a thread that waits for it would spin on a core that the decoding needs.
        event = torch.cuda.Event(enable_timing=True, blocking=True)
        event.record()
        return event

    def _out_of_memory(self, column: str) -> EvoSceneError:
        return EvoSceneError(
            f"{column} does not fit in the free memory of {describe_device(self.device)}, even for one frame. Stop "
            "other processes that use that GPU."
        )

    def _checked(self, column: str, info: FrameInfo, packed: np.ndarray, errors: Sequence[float]) -> PackedFeatures:
        # A NaN or an infinity anywhere in the features, or in what they decode to, reaches these sums.
        if not all(map(math.isfinite, errors)):
            raise EvoSceneError(
                f"The teacher {column} gave a non-finite feature for episode {info['episode']}, frame {info['frame']}. "
                "Check its weights and that frame; the shards that are finished are kept."
            )
        return PackedFeatures(packed, *errors)
