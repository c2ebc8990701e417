"""The build's progress bar."""

import sys
import time
from collections import Counter
from collections.abc import Mapping

from tqdm import tqdm

from evoscene_pipeline.stages.job import BuildJob, GpuTime
from evoscene_schemas.format.manifest import FRAMES

LOG_FILE_SECONDS = 30
PATIENCE_SECONDS = 60
NOTABLE_WAITING = 0.2


class Progress:
    """Counts the frames that all teachers are through with, since they set the pace."""

    def __init__(self, job: BuildJob) -> None:
        self.total: Counter[str] = Counter()
        self.done: Counter[str] = Counter()
        for shard in job.plan.shards:
            self.total.update(dict.fromkeys(job.missing(shard), job.records(shard)))
        self.gpu_time = GpuTime()
        self.columns = [column for column in self.total if column != FRAMES]
        self.moved_at, self.patience = time.monotonic(), PATIENCE_SECONDS
        self.bar = tqdm(
            desc="building",
            total=self._frames(self.total),
            unit=" frames",
            bar_format="{l_bar}{bar}| {n}/{total} frames, {rate_noinv_fmt}, {remaining} left{postfix}",
            mininterval=0.5 if sys.stderr.isatty() else LOG_FILE_SECONDS,
            miniters=0,
            smoothing=0.05,
            dynamic_ncols=True,
        )

    def advance(self, column: str, frames: int) -> None:
        self.show(self.done + Counter({column: frames}))

    def show(self, done: Mapping[str, int]) -> None:
        # A shard that is tried again is counted twice.
        done = Counter({column: min(count, self.total[column]) for column, count in done.items()})
        if done != self.done:
            self.done, self.moved_at, self.patience = done, time.monotonic(), PATIENCE_SECONDS
        notes = [f"{self.done[FRAMES] / self.total[FRAMES]:.0%} decoded"] if self.total[FRAMES] else []
        if self.gpu_time.total:
            notes.append(f"GPUs waiting {self.gpu_time.waiting_share:.0%}")
        self.bar.set_postfix_str(", ".join(notes), refresh=False)
        self.bar.update(self._frames(self.done) - self.bar.n)

    def stalled_for(self) -> float | None:
        """Seconds without progress, when that is worth saying, which it is ever less often."""
        if (idle := time.monotonic() - self.moved_at) < self.patience:
            return None
        self.patience *= 2
        return idle

    def restart_clock(self) -> None:
        """After a wait that says nothing about the build's pace."""
        self.moved_at, self.patience = time.monotonic(), PATIENCE_SECONDS
        self.bar.reset()

    def say(self, message: str) -> None:
        self.bar.write(message, sys.stderr)

    def close(self) -> None:
        self.bar.close()
        if self.gpu_time.total:
            share = self.gpu_time.waiting_share
            advice = " More CPU cores for each GPU, or a faster disk, would shorten the build." * (
                share > NOTABLE_WAITING
            )
            self.say(f"The GPUs waited for {share:.0%} of their time.{advice}")

    def _frames(self, counts: Counter[str]) -> int:
        return sum(counts[column] for column in self.columns) // len(self.columns)
