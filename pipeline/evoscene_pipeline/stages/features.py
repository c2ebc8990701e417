"""Stage two, on a GPU if there is one: runs each teacher over a shard's `frames` tar.

    reading thread ─▶ decoding threads ─▶ device thread ─▶ calling thread
    tar, checksum     WebP to pixels      teacher, codec    checks, tar, checksums

Each step works a few batches ahead of the next, so the device need not wait and memory stays flat.
"""

import math
import platform
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from jaxtyping import Float, UInt8
from torch import Tensor

import evoscene_teachers
from evoscene_pipeline.plan.planner import column_differences
from evoscene_pipeline.stages.batches import BatchReader, ImageBatch
from evoscene_pipeline.stages.gpu_timer import GpuTimer
from evoscene_pipeline.stages.job import BuildJob, ProgressCallback, ShardResult
from evoscene_pipeline.utils.parallel import map_ahead, read_ahead
from evoscene_schemas import codec
from evoscene_schemas.devices import choose_device, compiler_errors, describe_device
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import Shard, Tar
from evoscene_schemas.format.members import FrameInfo
from evoscene_schemas.storage.folder import Folder
from evoscene_schemas.writer.shards import PackedFeatures, write_features
from evoscene_teachers.speed import WITHOUT_COMPILER

FRAMES_PER_BATCH = {"cuda": 16, "cpu": 2}
DECODING_THREADS = 3
BATCHES_AHEAD = 2
MAX_CPU_BATCHES = 8  # At once. Each holds activations of its own.


@dataclass(frozen=True)
class _FeatureBatch:
    """A teacher's output for consecutive frames. The tensors hold only the frames that get features."""

    infos: Sequence[FrameInfo]
    packed: UInt8[Tensor, "frame row_bytes"]
    errors: Float[Tensor, "frame 2"]  # From `codec.squared_error`.
    started: torch.cuda.Event | None
    copied: torch.cuda.Event | None  # On a GPU, the tensors may be read only once this has passed.


def cpu_batches(cores: int) -> int:
    """Says how many batches a CPU should run at once, so that each gets the same number of cores."""
    cores_per_batch = math.ceil(cores / MAX_CPU_BATCHES)
    return cores // cores_per_batch


def torch_threads(count: int, cores: int) -> ThreadPoolExecutor:
    """Makes a pool of `count` threads, in each of which PyTorch uses an equal share of the cores.

    Cores that work on separate batches need not wait for one another after every operation.
    """

    def take_share() -> None:
        torch.get_num_threads()  # A thread's first call takes the process's latest setting, and would undo its own.
        torch.set_num_threads(cores // count)

    return ThreadPoolExecutor(count, initializer=take_share)


class TeacherStage:
    """Writes the teachers' tars of each shard that it is called with.

    Several threads may call it at once, which fills the device's pauses between one tar and the next.
    """

    def __init__(self, job: BuildJob, on_progress: ProgressCallback) -> None:
        self.job = job
        self.on_progress = on_progress
        self.folder = Folder(job.store)
        self.device = choose_device()
        self.on_gpu = self.device.type == "cuda"
        self.gpu_timer = GpuTimer()
        self.batch_size = FRAMES_PER_BATCH[self.device.type]
        self.teachers: dict[str, evoscene_teachers.Teacher] = {}  # By column.

        cores = torch.get_num_threads()
        self.batches_at_once = 1 if self.on_gpu else cpu_batches(cores)
        self.decoding_threads = ThreadPoolExecutor(DECODING_THREADS)
        self.device_thread = torch_threads(1, cores)
        self.batch_threads = self.device_thread
        if self.batches_at_once > 1:
            self.batch_threads = torch_threads(self.batches_at_once, cores)
        self._start_loading_teachers()

    def __call__(self, shard: Shard) -> ShardResult:
        for column in self.job.missing_columns(shard):
            tar = self.folder.retrying(shard.path(column), partial(self._write_tar, shard, column))
            shard = shard.replace(tars={**shard.tars, column: tar})
        return ShardResult(shard, gpu_time=self.gpu_timer.take())

    def _write_tar(self, shard: Shard, column: str) -> Tar:
        with closing(self._features(shard, column)) as features:  # So that a failed try stops working ahead.
            return write_features(self.folder, self.job.plan, shard, column, features)

    def _features(self, shard: Shard, column: str) -> Generator[PackedFeatures | None]:
        """Yields the features of each frame of the shard, or None for a frame that the teacher skips."""
        teacher = self.device_thread.submit(self._load_teacher, column).result()
        teacher_threads = self.batch_threads if teacher.thread_safe else self.device_thread
        reader = BatchReader(
            self.folder, shard, self.job.plan.settings, with_depth=teacher.uses_sensor_depth, pin_memory=self.on_gpu
        )

        encoded_batches = read_ahead(reader.read(lambda: self.batch_size), BATCHES_AHEAD)
        image_batches = map_ahead(self.decoding_threads, reader.decode, encoded_batches, DECODING_THREADS)
        run_teacher = partial(self._run_teacher, column)
        for batch in map_ahead(teacher_threads, run_teacher, image_batches, BATCHES_AHEAD * self.batches_at_once):
            if batch.started and batch.copied:
                batch.copied.synchronize()
                milliseconds = batch.started.elapsed_time(batch.copied)
                self.gpu_timer.add_batch(milliseconds / 1000)
            yield from _split_into_frames(batch, column)
            self.on_progress(column, len(batch.infos))

    def _run_teacher(self, column: str, batch: ImageBatch) -> _FeatureBatch:
        """Runs a teacher and the codec on a batch. If the GPU's memory runs out, it halves the batch size."""
        packing = self.job.plan.packing(column)
        count = len(batch.images)
        packed = torch.empty((count, packing.row_bytes), dtype=torch.uint8, pin_memory=self.on_gpu)
        errors = torch.empty((count, 2), pin_memory=self.on_gpu)
        started = self._record_event()

        first = 0
        while first < count:
            frames = slice(first, first + self.batch_size)
            try:
                images = batch.images[frames].to(self.device, non_blocking=True)
                images = images.permute(0, 1, 4, 2, 3)  # [frame, view, 3, size, size]
                depth = None if batch.depth is None else batch.depth[frames]
                with compiler_errors(WITHOUT_COMPILER):
                    features = self.teachers[column](images, depth)
                encoded = codec.encode(features, packing)
                error = codec.squared_error(features, codec.decode(encoded, packing))
                errors[frames].copy_(error, non_blocking=True)
                packed[frames].copy_(encoded, non_blocking=True)
                first = frames.stop
            except torch.OutOfMemoryError:
                if self.batch_size == 1:
                    raise self._out_of_memory_error(column) from None
                self.batch_size //= 2
        return _FeatureBatch(batch.infos, packed, errors, started, copied=self._record_event())

    def _record_event(self) -> torch.cuda.Event | None:
        """Marks the present point in the GPU's queue of work."""
        if not self.on_gpu:
            return None
        # Blocking, or a thread that waits for it would spin on a core that the decoding needs.
        event = torch.cuda.Event(enable_timing=True, blocking=True)
        event.record()
        return event

    def _start_loading_teachers(self) -> None:
        """Loads the teachers while the first frames are decoded. A failure is raised again when one is needed."""
        needed_columns: set[str] = set()
        for shard in self.job.plan.shards:
            needed_columns.update(self.job.missing_columns(shard))
        for column in self.job.teachers:
            if column in needed_columns:
                self.device_thread.submit(self._load_teacher, column)

    def _load_teacher(self, column: str) -> evoscene_teachers.Teacher:
        """Returns the column's teacher, and loads it on the first call."""
        if column in self.teachers:
            return self.teachers[column]
        spec = self.job.teachers[column]
        weights = self._weights_on_this_node(column) if self.job.on_cluster else spec.weights
        speed = evoscene_teachers.Speed.best_for(self.device, self.job.compile)
        sensor_depth = self.job.plan.settings.sensor_depth
        try:
            teacher = evoscene_teachers.load(
                spec.reference, weights, self.device, sensor_depth=sensor_depth, speed=speed
            )
        except torch.OutOfMemoryError:
            raise self._out_of_memory_error(column) from None
        self.teachers[column] = teacher
        return teacher

    def _weights_on_this_node(self, column: str) -> Mapping[str, str]:
        """Finds the teacher's weights on a node of a cluster, and checks that they are the same as the driver's."""
        spec = self.job.teachers[column]
        planned = self.job.plan.columns[column]
        locations = {}
        for network, path in spec.weights.items():
            if Path(path).exists():
                locations[network] = path
            else:
                locations[network] = planned.teacher.weights[network].hub_id or path

        description = evoscene_teachers.describe(spec.reference, locations, self.job.plan.settings.sensor_depth)
        differences = column_differences(planned, planned.replace(teacher=description.card))
        if differences:
            raise EvoSceneError(
                f"The node {platform.node()} has another {column} than the driver: {'; '.join(differences)}. Give "
                "every node the same weights and code."
            )
        return description.weights

    def _out_of_memory_error(self, column: str) -> EvoSceneError:
        return EvoSceneError(
            f"{column} does not fit in the free memory of {describe_device(self.device)}, even for one frame. Stop "
            "other processes that use that GPU."
        )


def _split_into_frames(batch: _FeatureBatch, column: str) -> Iterator[PackedFeatures | None]:
    """Yields each frame's features, or None for a frame without any. Refuses features that are not finite."""
    packed = batch.packed.numpy()
    errors = batch.errors.tolist()
    row = 0
    for info in batch.infos:
        if not info["has_features"]:
            yield None
            continue
        # A NaN or an infinity anywhere in the features, or in what they decode to, reaches these sums.
        if not all(map(math.isfinite, errors[row])):
            raise EvoSceneError(
                f"The teacher {column} gave a non-finite feature for episode {info['episode']}, frame {info['frame']}. "
                "Check its weights and that frame; the shards that are finished are kept."
            )
        yield PackedFeatures(packed[row], *errors[row])
        row += 1
