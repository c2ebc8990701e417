"""A benchmark's result, and fair timing."""

import statistics
import time
from typing import NamedTuple


class Row(NamedTuple):
    name: str
    ours: float
    baseline: float | None  # None where the rival was not run.
    ratio: float | None  # Higher is better.
    unit: str
    note: str = ""

    @classmethod
    def of_rates(cls, name, ours, baseline, unit, note=""):
        return cls(name, ours, baseline, baseline and ours / baseline, unit, note)

    @classmethod
    def of_costs(cls, name, ours, baseline, unit, note=""):
        return cls(name, ours, baseline, baseline / ours, unit, note)


def alternate(*sides, rounds, clock=time.perf_counter):
    """Each side's median seconds. They take turns, so that a busy moment hits all alike."""
    seconds = [[] for _ in sides]
    for _ in range(rounds):
        for side, taken in zip(sides, seconds, strict=True):
            start = clock()
            side()
            taken.append(clock() - start)
    return [statistics.median(taken) for taken in seconds]


def relative_error(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()
