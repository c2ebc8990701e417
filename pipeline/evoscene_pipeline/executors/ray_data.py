"""The two stages as a Ray Data pipeline. A row is one shard, and only its receipts pass through the object store."""

import logging
import os
import pickle
import platform
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
import ray.data

from evoscene_pipeline.executors.executor import attempt, make_stage
from evoscene_pipeline.executors.progress import Progress
from evoscene_pipeline.stages.job import BuildJob, ShardResult
from evoscene_pipeline.utils.parallel import every
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import FRAMES
from evoscene_schemas.storage.folder import Folder
from evoscene_schemas.writer.receipts import PLAN

MAX_TRIES = 3
CPUS_PER_GPU = 2  # For reading, decoding and hashing beside each teacher.
SHARDS_PER_GPU = 2

Row = dict[str, Any]


class ProgressActor:
    """What workers tell the driver while a shard is still in hand."""

    def __init__(self) -> None:
        self.frames: Counter[str] = Counter()
        self.started: Counter[tuple[str, int]] = Counter()
        self.news: list[str] = []

    def advance(self, column: str, frames: int) -> None:
        self.frames[column] += frames

    def report(self) -> tuple[Counter[str], list[str]]:
        news, self.news = self.news, []
        return self.frames, news

    def tries(self, stage: str, shard: int, more: int) -> int:
        if more and self.started[stage, shard]:
            self.news.append(f"A worker died with shard {shard} in the {stage} stage. Trying that again.")
        self.started[stage, shard] += more
        return self.started[stage, shard]


class _Worker:
    """Ray Data reruns the row of a dead worker without limit, and buries an exception in advice of its own."""

    def __init__(self, stage: str, job: list[ray.ObjectRef], tally: Any, environment: dict[str, str]) -> None:
        os.environ.update(environment)
        with suppress(OSError):  # A user's own teacher is named from the folder that the command ran in.
            os.chdir(environment["PWD"])
        self.name, self.tally = stage, tally
        self.job: BuildJob = ray.get(job[0])
        self.stage = make_stage(stage, self.job, lambda *count: tally.advance.remote(*count))
        self.door, self.seats = threading.Lock(), threading.Semaphore(SHARDS_PER_GPU)

    def __call__(self, row: Row) -> Row:
        outcome: ShardResult = pickle.loads(row["outcome"])
        if outcome.failure or outcome.bad_episodes:
            return row
        shard = outcome.shard
        if not Folder(self.job.store).exists(PLAN):
            failure = (
                f"The node {platform.node()} cannot see {self.job.store}. Use a folder that all nodes share, or s3://."
            )
            return {"outcome": pickle.dumps(ShardResult(shard, failure=failure))}
        tried = ray.get(self.tally.tries.remote(self.name, shard.number, 0))
        if tried >= MAX_TRIES:
            failure = (
                f"Shard {shard.number} ({', '.join(piece.episode for piece in shard.pieces)}) killed its worker "
                f"{tried} times in the {self.name} stage. Look for a lack of memory, or leave its episodes out."
            )
            return {"outcome": pickle.dumps(ShardResult(shard, failure=failure))}
        with self._seated(alone=tried > 0):  # So that a shard is not blamed for its neighbour's crash.
            ray.get(self.tally.tries.remote(self.name, shard.number, 1))
            return {"outcome": pickle.dumps(attempt(self.stage, shard))}

    @contextmanager
    def _seated(self, alone: bool) -> Iterator[None]:
        count = SHARDS_PER_GPU if alone else 1
        with self.door:
            for _ in range(count):
                self.seats.acquire()
        try:
            yield
        finally:
            self.seats.release(count)


class FramesWorker(_Worker):
    pass


class TeacherWorker(_Worker):
    pass


def run(
    job: BuildJob, progress: Progress, environment: dict[str, str], asked_gpus: int | None
) -> Iterator[ShardResult]:
    """Yields each shard as it leaves the last stage. Ray must be connected."""
    _quieten()
    shards = job.todo()
    gpus = _gpus(job, progress, asked_gpus)
    cpus = _present("CPU")
    if not cpus:
        raise EvoSceneError("The Ray cluster has no CPUs to work on. Start a worker node, and run the command again.")
    nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    progress.say(f"Working on {len(nodes)} {'node' if len(nodes) == 1 else 'nodes'} with {cpus} CPUs and {gpus} GPUs.")
    tally: Any = ray.remote(num_cpus=0)(ProgressActor).options(scheduling_strategy=_beside_driver()).remote()
    shared = [ray.put(job)]  # In a list, or Ray would copy it into each worker's arguments.

    to_decode = sum(FRAMES not in shard.tars for shard in shards)
    decoders = min(to_decode, max(1, cpus - CPUS_PER_GPU * gpus))
    teachers = min(len(shards), gpus or sum(map(bool, nodes)))
    # By default the first worker that dies while it starts, as on a node that is taken away, ends the build.
    ray.data.DataContext.get_current().max_consecutive_actor_init_deaths = decoders + MAX_TRIES * teachers

    rows = [{"outcome": pickle.dumps(ShardResult(shard))} for shard in shards]
    dataset: ray.data.Dataset = ray.data.from_items(rows, override_num_blocks=len(rows))
    if decoders:
        dataset = dataset.map(
            FramesWorker,
            fn_constructor_args=("frames", shared, tally, environment),
            compute=ray.data.ActorPoolStrategy(size=decoders, max_tasks_in_flight_per_actor=1),
            num_cpus=1,
        )
    at_once = SHARDS_PER_GPU if gpus else 1
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(1 if gpus else min(filter(None, nodes)))}
    devices = {"CUDA_VISIBLE_DEVICES": ""} if asked_gpus == 0 else {}
    dataset = dataset.map(
        TeacherWorker,
        fn_constructor_args=("teacher", shared, tally, environment | threads | devices),
        compute=ray.data.ActorPoolStrategy(
            size=teachers,
            max_tasks_in_flight_per_actor=at_once,
            max_concurrent_calls_per_actor=at_once,
            enable_true_multi_threading=True,
        ),
        num_cpus=0,  # If both stages reserved CPUs, one could hold them all and wait for the other for ever.
        num_gpus=1 if gpus else 0,
    )

    def report() -> None:
        frames, news = ray.get(tally.report.remote())
        progress.show(frames)
        for message in news:
            progress.say(message)
        if idle := progress.stalled_for():
            free = ray.available_resources()
            progress.say(
                f"No frame has finished for {idle:.0f} s. Workers may be loading, compiling, or waiting for resources: "
                f"{free.get('CPU', 0):g} of {cpus} CPUs and {free.get('GPU', 0):g} of {gpus} GPUs are free."
            )

    try:
        with every(0.5, report):
            for block in dataset.iter_batches(batch_size=None, prefetch_batches=0):
                yield from map(pickle.loads, block["outcome"])
        report()
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise EvoSceneError(
            f"Ray failed ({cause}). Check that every node has this EvoScene, and run the command again."
        ) from None


def _present(resource: str) -> int:
    return int(ray.cluster_resources().get(resource, 0))


def _gpus(job: BuildJob, progress: Progress, asked: int | None) -> int:
    """How many to use. They are there when this returns."""
    present = _present("GPU")
    if asked is None:
        if job.on_cluster and not present:
            raise EvoSceneError(
                "The Ray cluster shows no GPU. Pass --gpus N to request N from its autoscaler and wait for them, or "
                "--gpus 0 to run the teachers on CPUs, which is far slower."
            )
        return present
    if asked > present and not job.on_cluster:
        raise EvoSceneError(
            f"--gpus {asked} asks for more than the {present} that PyTorch finds here. Lower it, or give a "
            "cluster with --ray-address."
        )
    wanted = min(asked, len(job.todo()))  # More would have no work.
    if wanted > present:
        _wait_for_gpus(wanted, progress)
    return wanted


def _wait_for_gpus(count: int, progress: Progress) -> None:
    # An autoscaler adds nodes for a pending placement group. Unlike `request_resources`, that ends with this process.
    demand = ray.util.placement_group([{"GPU": 1}] * count)
    try:
        progress.say(f"Requested {count} GPUs; the cluster has {_present('GPU')}. Waiting for the rest.")
        while (present := _present("GPU")) < count:
            if idle := progress.stalled_for():
                progress.say(
                    f"The cluster has {present} of {count} GPUs after {idle:.0f} s. If it cannot grow that far, stop "
                    "this command and lower --gpus."
                )
            time.sleep(1)
    finally:
        ray.util.remove_placement_group(demand)
    progress.restart_clock()


def _beside_driver() -> Any:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)


def _quieten() -> None:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
