"""Runs a job's shards through both stages, in this process or on Ray."""

from collections.abc import Generator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self

from evoscene_pipeline.executors import local, ray_cluster
from evoscene_pipeline.executors.progress import Progress
from evoscene_pipeline.stages.job import BuildJob, ShardResult
from evoscene_schemas.errors import EvoSceneError


class Executor:
    """Runs build jobs, inside a `with` block.

    It starts Ray only when there is first work for it, and keeps Ray until the block ends.
    """

    def __init__(self, use_ray: bool, ray_address: str | None, gpus: int | None) -> None:
        self._use_ray = use_ray
        self._ray_address = ray_address
        self._gpus = gpus
        self._is_connected = False
        self._exit_stack = ExitStack()
        self._worker_environment = {"PWD": str(Path.cwd())}
        if not ray_address:
            # A private Ray runs under a temporary home, but teachers and storage keep their settings in the real one.
            self._worker_environment["HOME"] = str(Path.home())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._exit_stack.__exit__(*exception)

    def run(self, job: BuildJob) -> dict[str, str]:
        """Builds every shard that it can, and returns the cause for each episode that could not be decoded."""
        pending = {shard.number for shard in job.unfinished_shards()}
        if not pending:
            return {}
        if self._use_ray and not self._is_connected:
            self._exit_stack.enter_context(ray_cluster.connected(self._ray_address))
            self._is_connected = True

        bad_episodes: dict[str, str] = {}
        with closing(Progress(job)) as progress, closing(self._results(job, progress)) as results:
            for result in results:
                if result.failure:
                    raise EvoSceneError(result.failure)
                for name, cause in result.bad_episodes.items():
                    bad_episodes.setdefault(name, cause)  # A long episode can fail in several shards.
                pending.discard(result.shard.number)
                progress.gpu_time += result.gpu_time
        if pending:
            raise EvoSceneError(f"Ray gave no result for {len(pending)} shards. Run the command again.")
        return bad_episodes

    def _results(self, job: BuildJob, progress: Progress) -> Generator[ShardResult]:
        if not self._use_ray:
            return local.run(job, progress)

        from evoscene_pipeline.executors import ray_data  # Ray may be imported only once its environment is set.

        return ray_data.run(job, progress, self._worker_environment, self._gpus)
