"""Runs a job's shards through both stages, in this process or on Ray."""

import platform
import traceback
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from pathlib import Path

from evoscene_pipeline.executors import ray_cluster
from evoscene_pipeline.executors.progress import Progress
from evoscene_pipeline.stages.decode import FramesStage
from evoscene_pipeline.stages.job import Advance, BuildJob, ShardResult
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import Shard

Stage = Callable[[Shard], ShardResult]


class Executor(ExitStack):
    """Starts Ray when there is first work for it, and keeps it until closed."""

    def __init__(self, use_ray: bool, address: str | None, gpus: int | None) -> None:
        super().__init__()
        self.use_ray, self.address, self.gpus, self.is_connected = use_ray, address, gpus, False
        # A private Ray runs under a temporary home, and teachers and storage look for their settings in the real one.
        self.environment = {"PWD": str(Path.cwd())} | ({} if address else {"HOME": str(Path.home())})

    def run(self, job: BuildJob) -> dict[str, str]:
        """Builds what it can, and gives the cause for each episode that could not be decoded."""
        if not (pending := {shard.number for shard in job.todo()}):
            return {}
        if self.use_ray and not self.is_connected:
            self.enter_context(ray_cluster.connected(self.address))
            self.is_connected = True
        bad_episodes: dict[str, str] = {}
        with closing(Progress(job)) as progress, closing(self._outcomes(job, progress)) as outcomes:
            for outcome in outcomes:
                if outcome.failure:
                    raise EvoSceneError(outcome.failure)
                bad_episodes = {**outcome.bad_episodes, **bad_episodes}
                pending.discard(outcome.shard.number)
                progress.gpu_time += outcome.gpu_time
        if pending:
            raise EvoSceneError(f"Ray gave no result for {len(pending)} shards. Run the command again.")
        return bad_episodes

    def _outcomes(self, job: BuildJob, progress: Progress) -> Generator[ShardResult]:
        if self.use_ray:
            from evoscene_pipeline.executors import ray_data  # Only after Ray's environment has been set.

            yield from ray_data.run(job, progress, self.environment, self.gpus)
            return
        decode, teach = (make_stage(name, job, progress.advance) for name in ("frames", "teacher"))
        for shard in job.todo():
            outcome = attempt(decode, shard)
            yield outcome if outcome.failure or outcome.bad_episodes else attempt(teach, outcome.shard)


def make_stage(name: str, job: BuildJob, advance: Advance) -> Stage:
    if name == "frames":
        return FramesStage(job, advance)
    from evoscene_pipeline.stages.features import TeacherStage  # The decoding workers do without torch.

    try:
        return TeacherStage(job, advance)
    except EvoSceneError as error:  # Ray would only say that a worker died.
        failure = f"On {platform.node()}: {error}"
        return lambda shard: ShardResult(shard, failure=failure)


def attempt(stage: Stage, shard: Shard) -> ShardResult:
    try:
        return stage(shard)
    except EvoSceneError as error:
        return ShardResult(shard, failure=str(error))
    except OSError as error:
        return ShardResult(shard, failure=f"Shard {shard.number} failed: {error}. Mend that and run the command again.")
    except Exception:
        return ShardResult(shard, failure=f"Shard {shard.number} failed:\n{traceback.format_exc()}")
