"""The build's progress bar."""

import sys
import time
from collections import Counter
from collections.abc import Mapping

from tqdm import tqdm

from evoscene_pipeline.stages.job import BuildJob, GpuTime
from evoscene_schemas.format.manifest import FRAMES

TERMINAL_REFRESH_SECONDS = 0.5
LOG_FILE_REFRESH_SECONDS = 30
PATIENCE_SECONDS = 60  # After this long without progress, the build says that it is still waiting.
NOTABLE_WAITING_SHARE = 0.2


class Progress:
    """Shows how far a job has come. The bar counts the teachers' frames, because the teachers set the pace."""

    def __init__(self, job: BuildJob) -> None:
        self.gpu_time = GpuTime()
        self._total: Counter[str] = Counter()  # Frames, by column.
        self._done: Counter[str] = Counter()
        for shard in job.plan.shards:
            records = job.record_count(shard)
            for column in job.missing_columns(shard):
                self._total[column] += records
        self._bar_columns = [column for column in self._total if column != FRAMES]
        if not self._bar_columns:  # The job only decodes lost frames again.
            self._bar_columns = [FRAMES]
        self._restart_stall_timer()
        self._bar = tqdm(
            desc="building",
            total=self._bar_frames(self._total),
            unit=" frames",
            bar_format="{l_bar}{bar}| {n}/{total} frames, {rate_noinv_fmt}, {remaining} left{postfix}",
            mininterval=TERMINAL_REFRESH_SECONDS if sys.stderr.isatty() else LOG_FILE_REFRESH_SECONDS,
            miniters=0,
            smoothing=0.05,
            dynamic_ncols=True,
        )

    def advance(self, column: str, frames: int) -> None:
        """Counts some more finished frames for one column."""
        self.show(self._done + Counter({column: frames}))

    def show(self, finished_frames: Mapping[str, int]) -> None:
        """Sets the number of frames that each column has finished so far."""
        done: Counter[str] = Counter()
        for column, count in finished_frames.items():
            done[column] = min(count, self._total[column])  # A shard that is tried again is counted twice.
        if done != self._done:
            self._done = done
            self._restart_stall_timer()

        notes = []
        if self._total[FRAMES]:
            notes.append(f"{self._done[FRAMES] / self._total[FRAMES]:.0%} decoded")
        if self.gpu_time.total:
            notes.append(f"GPUs waiting {self.gpu_time.waiting_share:.0%}")
        self._bar.set_postfix_str(", ".join(notes), refresh=False)
        self._bar.update(self._bar_frames(self._done) - self._bar.n)

    def stalled_for(self) -> float | None:
        """Returns the seconds without progress if they are worth a message, which they are ever less often."""
        seconds = time.monotonic() - self._last_progress
        if seconds < self._patience:
            return None
        self._patience *= 2
        return seconds

    def restart_clock(self) -> None:
        """Forgets the time that has passed, after a wait that says nothing about the build's pace."""
        self._restart_stall_timer()
        self._bar.reset()

    def say(self, message: str) -> None:
        """Prints a line above the bar."""
        self._bar.write(message, sys.stderr)

    def close(self) -> None:
        """Ends the bar, and says how long the GPUs waited."""
        self._bar.close()
        if not self.gpu_time.total:
            return
        share = self.gpu_time.waiting_share
        message = f"The GPUs waited for {share:.0%} of their time."
        if share > NOTABLE_WAITING_SHARE:
            message += " More CPU cores for each GPU, or a faster disk, would shorten the build."
        self.say(message)

    def _restart_stall_timer(self) -> None:
        self._last_progress = time.monotonic()
        self._patience = PATIENCE_SECONDS

    def _bar_frames(self, counts: Counter[str]) -> int:
        """Averages the counts of the columns that the bar follows."""
        return sum(counts[column] for column in self._bar_columns) // len(self._bar_columns)
