"""Runs the two stages as a Ray Data pipeline.

A row is one shard. The workers read and write the store themselves, so only receipts pass through Ray's object store.
"""

import logging
import os
import pickle
import time
from collections.abc import Generator
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
import ray.data
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from evoscene_pipeline.executors.progress import Progress
from evoscene_pipeline.executors.ray_workers import (
    MAX_TRIES,
    RESULT_KEY,
    SHARDS_PER_GPU,
    FramesWorker,
    ProgressActor,
    TeacherWorker,
    to_row,
)
from evoscene_pipeline.stages.job import BuildJob, ShardResult
from evoscene_pipeline.utils.parallel import every
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import FRAMES

CPUS_PER_GPU = 2  # For reading, decoding and hashing beside each teacher.
REPORT_SECONDS = 0.5


@dataclass(frozen=True)
class _Resources:
    """The part of the cluster that a job uses."""

    cpus: int
    gpus: int
    cpus_by_node: list[int]

    @property
    def working_nodes(self) -> list[int]:
        """The CPU count of each node that has any CPUs."""
        return [cpus for cpus in self.cpus_by_node if cpus]


def run(
    job: BuildJob, progress: Progress, environment: dict[str, str], requested_gpus: int | None
) -> Generator[ShardResult]:
    """Builds the job's unfinished shards, and yields each as it leaves the last stage. Ray must be connected."""
    _silence_ray_data()
    resources = _find_resources(job, progress, requested_gpus)
    progress_actor = _start_progress_actor()
    teacher_environment = environment | _teacher_variables(resources, requested_gpus)
    dataset = _make_pipeline(job, resources, progress_actor, environment, teacher_environment)

    show_progress = partial(_show_progress, progress, progress_actor, resources)
    try:
        with every(REPORT_SECONDS, show_progress):
            for block in dataset.iter_batches(batch_size=None, prefetch_batches=0):
                for pickled_result in block[RESULT_KEY]:
                    yield pickle.loads(pickled_result)
        show_progress()
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise EvoSceneError(
            f"Ray failed ({cause}). Check that every node has this EvoScene, and run the command again."
        ) from None


def _make_pipeline(
    job: BuildJob,
    resources: _Resources,
    progress_actor: Any,
    decoder_environment: dict[str, str],
    teacher_environment: dict[str, str],
) -> ray.data.Dataset:
    """Describes the flow of shards through a pool of workers for each stage. Nothing runs until it is iterated."""
    shards = job.unfinished_shards()
    job_ref = [ray.put(job)]  # In a list, or Ray would copy the job into each worker's arguments.

    shards_to_decode = sum(FRAMES not in shard.tars for shard in shards)
    cpus_for_decoding = max(1, resources.cpus - CPUS_PER_GPU * resources.gpus)
    decoder_count = min(shards_to_decode, cpus_for_decoding)
    devices = resources.gpus or len(resources.working_nodes)  # Without GPUs, each node runs one teacher.
    teacher_count = min(len(shards), devices)
    # By default the first worker that dies while it starts, as on a node that is taken away, ends the build.
    context = ray.data.DataContext.get_current()
    context.max_consecutive_actor_init_deaths = decoder_count + MAX_TRIES * teacher_count

    rows = [to_row(ShardResult(shard)) for shard in shards]
    dataset: ray.data.Dataset = ray.data.from_items(rows, override_num_blocks=len(rows))
    if decoder_count:
        dataset = dataset.map(
            FramesWorker,
            fn_constructor_args=("frames", job_ref, progress_actor, decoder_environment),
            compute=ray.data.ActorPoolStrategy(size=decoder_count, max_tasks_in_flight_per_actor=1),
            num_cpus=1,
        )
    shards_at_once = SHARDS_PER_GPU if resources.gpus else 1
    return dataset.map(
        TeacherWorker,
        fn_constructor_args=("teacher", job_ref, progress_actor, teacher_environment),
        compute=ray.data.ActorPoolStrategy(
            size=teacher_count,
            max_tasks_in_flight_per_actor=shards_at_once,
            max_concurrent_calls_per_actor=shards_at_once,
            enable_true_multi_threading=True,
        ),
        num_cpus=0,  # If both stages reserved CPUs, one could hold them all and wait for the other for ever.
        num_gpus=1 if resources.gpus else 0,
    )


def _teacher_variables(resources: _Resources, requested_gpus: int | None) -> dict[str, str]:
    """Returns the environment variables that give a teacher worker its threads and its device."""
    threads = os.environ.get("OMP_NUM_THREADS")
    if not threads:
        threads = "1" if resources.gpus else str(min(resources.working_nodes))
    variables = {"OMP_NUM_THREADS": threads}
    if requested_gpus == 0:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return variables


def _start_progress_actor() -> Any:
    """Starts the actor on the driver's node, so that it outlasts the loss of any other node."""
    driver_node = ray.get_runtime_context().get_node_id()
    beside_driver = NodeAffinitySchedulingStrategy(driver_node, soft=False)
    actor_class = ray.remote(num_cpus=0)(ProgressActor)
    return actor_class.options(scheduling_strategy=beside_driver).remote()


def _show_progress(progress: Progress, progress_actor: Any, resources: _Resources) -> None:
    finished_frames, messages = ray.get(progress_actor.report.remote())
    progress.show(finished_frames)
    for message in messages:
        progress.say(message)
    seconds = progress.stalled_for()
    if seconds:
        free = ray.available_resources()
        progress.say(
            f"No frame has finished for {seconds:.0f} s. Workers may be loading, compiling, or waiting for resources: "
            f"{free.get('CPU', 0):g} of {resources.cpus} CPUs and {free.get('GPU', 0):g} of {resources.gpus} GPUs "
            "are free."
        )


def _find_resources(job: BuildJob, progress: Progress, requested_gpus: int | None) -> _Resources:
    """Decides what the job will run on, and tells the user."""
    gpus = _obtain_gpus(job, progress, requested_gpus)
    cpus = _cluster_total("CPU")
    if not cpus:
        raise EvoSceneError("The Ray cluster has no CPUs to work on. Start a worker node, and run the command again.")
    cpus_by_node = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    noun = "node" if len(cpus_by_node) == 1 else "nodes"
    progress.say(f"Working on {len(cpus_by_node)} {noun} with {cpus} CPUs and {gpus} GPUs.")
    return _Resources(cpus, gpus, cpus_by_node)


def _obtain_gpus(job: BuildJob, progress: Progress, requested: int | None) -> int:
    """Decides how many GPUs to use, and waits until the cluster has them."""
    present = _cluster_total("GPU")
    if requested is None:
        if job.on_cluster and not present:
            raise EvoSceneError(
                "The Ray cluster shows no GPU. Pass --gpus N to request N from its autoscaler and wait for them, or "
                "--gpus 0 to run the teachers on CPUs, which is far slower."
            )
        return present
    if requested > present and not job.on_cluster:
        raise EvoSceneError(
            f"--gpus {requested} asks for more than the {present} that PyTorch finds here. Lower it, or give a "
            "cluster with --ray-address."
        )
    count = min(requested, len(job.unfinished_shards()))  # More GPUs would have no work.
    if count > present:
        _wait_for_gpus(count, progress)
    return count


def _wait_for_gpus(count: int, progress: Progress) -> None:
    # An autoscaler adds nodes for a pending placement group. Unlike `request_resources`, that ends with this process.
    demand = ray.util.placement_group([{"GPU": 1}] * count)
    try:
        progress.say(f"Requested {count} GPUs; the cluster has {_cluster_total('GPU')}. Waiting for the rest.")
        while True:
            present = _cluster_total("GPU")
            if present >= count:
                break
            seconds = progress.stalled_for()
            if seconds:
                progress.say(
                    f"The cluster has {present} of {count} GPUs after {seconds:.0f} s. If it cannot grow that far, "
                    "stop this command and lower --gpus."
                )
            time.sleep(1)
    finally:
        ray.util.remove_placement_group(demand)
    progress.restart_clock()


def _cluster_total(resource: str) -> int:
    return int(ray.cluster_resources().get(resource, 0))


def _silence_ray_data() -> None:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
