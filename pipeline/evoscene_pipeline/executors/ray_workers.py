"""The Ray actors of a build: the workers that run the stages, and the actor that collects their progress."""

import os
import pickle
import platform
import threading
from collections import Counter
from collections.abc import Generator
from contextlib import contextmanager, suppress
from typing import Any

import ray

from evoscene_pipeline.stages.job import BuildJob, ShardResult
from evoscene_pipeline.stages.run import StageName, attempt, make_stage
from evoscene_schemas.format.manifest import Shard
from evoscene_schemas.storage.folder import Folder
from evoscene_schemas.writer.receipts import PLAN

MAX_TRIES = 3
SHARDS_PER_GPU = 2

Row = dict[str, Any]  # A row of the Ray dataset. It holds one pickled `ShardResult`.
RESULT_KEY = "result"


def to_row(result: ShardResult) -> Row:
    """Packs a shard's result into a row of the Ray dataset."""
    return {RESULT_KEY: pickle.dumps(result)}


class ProgressActor:
    """Collects what the workers have to tell the driver before their shards are finished."""

    def __init__(self) -> None:
        self._finished_frames: Counter[str] = Counter()  # By column.
        self._tries: Counter[tuple[str, int]] = Counter()  # By stage and shard number.
        self._messages: list[str] = []

    def advance(self, column: str, frames: int) -> None:
        """Counts some more finished frames for one column."""
        self._finished_frames[column] += frames

    def report(self) -> tuple[Counter[str], list[str]]:
        """Returns the finished frames of each column, and the messages that are new since the last call."""
        messages = self._messages
        self._messages = []
        return self._finished_frames, messages

    def count_tries(self, stage: str, shard: int) -> int:
        """Says how often a stage has been started on a shard."""
        return self._tries[stage, shard]

    def start_try(self, stage: str, shard: int) -> None:
        """Notes that a stage starts on a shard. If it has done so before, that worker died."""
        if self._tries[stage, shard]:
            self._messages.append(f"A worker died with shard {shard} in the {stage} stage. Trying that again.")
        self._tries[stage, shard] += 1


class _Worker:
    """Runs one stage on the rows that Ray Data hands it.

    It counts a shard's tries itself, because Ray Data reruns the row of a dead worker without limit, and Ray's own
    limit would not name the shard. It returns failures as results, because Ray Data buries an exception in advice.
    """

    def __init__(
        self, stage: StageName, job_ref: list[ray.ObjectRef], progress_actor: Any, environment: dict[str, str]
    ) -> None:
        os.environ.update(environment)
        with suppress(OSError):  # A user's own teacher is named from the folder that the command ran in.
            os.chdir(environment["PWD"])
        self.stage_name = stage
        self.progress_actor = progress_actor
        self.job: BuildJob = ray.get(job_ref[0])
        self.stage = make_stage(stage, self.job, progress_actor.advance.remote)
        self.lock = threading.Lock()
        self.semaphore = threading.Semaphore(SHARDS_PER_GPU)

    def __call__(self, row: Row) -> Row:
        previous: ShardResult = pickle.loads(row[RESULT_KEY])
        if not previous.succeeded:
            return row
        return to_row(self._run(previous.shard))

    def _run(self, shard: Shard) -> ShardResult:
        if not Folder(self.job.store).exists(PLAN):
            failure = (
                f"The node {platform.node()} cannot see {self.job.store}. Use a folder that all nodes share, or s3://."
            )
            return ShardResult(shard, failure=failure)

        tries = ray.get(self.progress_actor.count_tries.remote(self.stage_name, shard.number))
        if tries >= MAX_TRIES:
            episodes = ", ".join(piece.episode for piece in shard.pieces)
            failure = (
                f"Shard {shard.number} ({episodes}) killed its worker {tries} times in the {self.stage_name} stage. "
                "Look for a lack of memory, or leave its episodes out."
            )
            return ShardResult(shard, failure=failure)

        # A shard that is tried again runs alone, so that it is not blamed for its neighbour's crash.
        with self._hold_permits(SHARDS_PER_GPU if tries else 1):
            ray.get(self.progress_actor.start_try.remote(self.stage_name, shard.number))
            return attempt(self.stage, shard)

    @contextmanager
    def _hold_permits(self, count: int) -> Generator[None]:
        with self.lock:  # Or two threads could each take half of the permits, and wait for the rest for ever.
            for _ in range(count):
                self.semaphore.acquire()
        try:
            yield
        finally:
            self.semaphore.release(count)


class FramesWorker(_Worker):
    """Runs the first stage. Each stage has a class of its own, because Ray names its processes after the class."""


class TeacherWorker(_Worker):
    """Runs the second stage."""
