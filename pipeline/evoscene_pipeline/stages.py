"""Runs a job's shards through both stages, in this process or on Ray."""

import platform
import traceback
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from pathlib import Path

from evoscene_pipeline import cluster
from evoscene_pipeline.frames_stage import FramesStage
from evoscene_pipeline.job import Advance, Job, Outcome
from evoscene_pipeline.progress import Progress
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.manifest import Shard

Stage = Callable[[Shard], Outcome]


class Runner(ExitStack):
    """Starts Ray when there is first work for it, and keeps it until closed."""

    def __init__(self, use_ray: bool, address: str | None, gpus: int | None) -> None:
        super().__init__()
        self.use_ray, self.address, self.gpus, self.is_connected = use_ray, address, gpus, False
        # A private Ray runs under a temporary home, and teachers and storage look for their settings in the real one.
        self.environment = {"PWD": str(Path.cwd())} | ({} if address else {"HOME": str(Path.home())})

    def run(self, job: Job) -> dict[str, str]:
        """Builds what it can, and gives the cause for each episode that could not be decoded."""
        if not (pending := {shard.number for shard in job.todo()}):
            return {}
        if self.use_ray and not self.is_connected:
            self.enter_context(cluster.connected(self.address))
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

    def _outcomes(self, job: Job, progress: Progress) -> Generator[Outcome]:
        if self.use_ray:
            from evoscene_pipeline import ray_stages  # Only after `cluster` has set Ray's environment.

            yield from ray_stages.run(job, progress, self.environment, self.gpus)
            return
        decode, teach = (make_stage(name, job, progress.advance) for name in ("frames", "teacher"))
        for shard in job.todo():
            outcome = attempt(decode, shard)
            yield outcome if outcome.failure or outcome.bad_episodes else attempt(teach, outcome.shard)


def make_stage(name: str, job: Job, advance: Advance) -> Stage:
    if name == "frames":
        return FramesStage(job, advance)
    from evoscene_pipeline.teacher_stage import TeacherStage  # The decoding workers do without torch.

    try:
        return TeacherStage(job, advance)
    except EvoSceneError as error:  # Ray would only say that a worker died.
        failure = f"On {platform.node()}: {error}"
        return lambda shard: Outcome(shard, failure=failure)


def attempt(stage: Stage, shard: Shard) -> Outcome:
    try:
        return stage(shard)
    except EvoSceneError as error:
        return Outcome(shard, failure=str(error))
    except OSError as error:
        return Outcome(shard, failure=f"Shard {shard.number} failed: {error}. Mend that and run the command again.")
    except Exception:
        return Outcome(shard, failure=f"Shard {shard.number} failed:\n{traceback.format_exc()}")
