"""Measures how much of its time a GPU spends working, for the progress bar."""

import threading
import time

from evoscene_pipeline.stages.job import GpuTime


class GpuTimer:
    """Adds up the GPU's own time for each batch, and the time from the end of one batch to the end of the next.

    Several threads may use it at once.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._time = GpuTime()
        self._last_batch_end: float | None = None

    def add_batch(self, busy_seconds: float) -> None:
        """Counts a batch that has just ended."""
        with self._lock:
            now = time.monotonic()
            if self._last_batch_end is not None:  # The first batch waits for the start-up and the compiler.
                self._time += GpuTime(busy=busy_seconds, total=now - self._last_batch_end)
            self._last_batch_end = now

    def take(self) -> GpuTime:
        """Returns the time that was counted since the last call."""
        with self._lock:
            counted = self._time
            self._time = GpuTime()
        return counted
