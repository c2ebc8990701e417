"""Makes a stage and runs it on a shard. Every executor does both through this module."""

import platform
import traceback
from collections.abc import Callable
from typing import Literal

from evoscene_pipeline.stages.decode import FramesStage
from evoscene_pipeline.stages.job import BuildJob, ProgressCallback, ShardResult
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import Shard

Stage = Callable[[Shard], ShardResult]
StageName = Literal["frames", "teacher"]


def make_stage(name: StageName, job: BuildJob, on_progress: ProgressCallback) -> Stage:
    """Makes one of the two stages. If the teacher stage cannot start here, each shard fails with the reason."""
    if name == "frames":
        return FramesStage(job, on_progress)

    from evoscene_pipeline.stages.features import TeacherStage  # The decoding workers do without torch.

    try:
        return TeacherStage(job, on_progress)
    except EvoSceneError as error:  # If this were raised, Ray would only say that a worker died.
        failure = f"On {platform.node()}: {error}"
        return lambda shard: ShardResult(shard, failure=failure)


def attempt(stage: Stage, shard: Shard) -> ShardResult:
    """Runs a stage on a shard, and turns any exception into a result with a message for the user."""
    try:
        return stage(shard)
    except EvoSceneError as error:
        failure = str(error)
    except OSError as error:
        failure = f"Shard {shard.number} failed: {error}. Mend that and run the command again."
    except Exception:
        failure = f"Shard {shard.number} failed:\n{traceback.format_exc()}"
    return ShardResult(shard, failure=failure)
