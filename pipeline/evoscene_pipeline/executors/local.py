"""Runs both stages in this process, one shard after another. This is what `--no-ray` does."""

from collections.abc import Generator

from evoscene_pipeline.executors.progress import Progress
from evoscene_pipeline.stages.job import BuildJob, ShardResult
from evoscene_pipeline.stages.run import attempt, make_stage


def run(job: BuildJob, progress: Progress) -> Generator[ShardResult]:
    """Builds the job's unfinished shards, and yields the result of each."""
    frames_stage = make_stage("frames", job, progress.advance)
    teacher_stage = make_stage("teacher", job, progress.advance)
    for shard in job.unfinished_shards():
        result = attempt(frames_stage, shard)
        if result.succeeded:
            result = attempt(teacher_stage, result.shard)
        yield result
