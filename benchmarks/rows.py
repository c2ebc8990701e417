"""A benchmark's result, and fair timing."""

import statistics
import sys
import time
from typing import NamedTuple

import torch


class Row(NamedTuple):
    name: str
    ours: float
    baseline: float | None  # None where the rival was not run.
    ratio: float | None  # Higher is better.
    unit: str
    note: str = ""
    passes: bool = True  # Only a check can fail. A slow result is a result.

    @classmethod
    def of_rates(cls, name, ours, baseline, unit, note=""):
        return cls(name, ours, baseline, baseline and ours / baseline, unit, note)

    @classmethod
    def of_costs(cls, name, ours, baseline, unit, note=""):
        return cls(name, ours, baseline, baseline / ours if baseline and ours else None, unit, note)

    @classmethod
    def of_check(cls, name, ours, limit, unit, note=""):
        return cls.of_costs(name, ours, limit, unit, note)._replace(passes=bool(ours <= limit))

    def cells(self):
        numbers = ("not measured" if value is None else _number(value) for value in self[1:4])
        return self.name, *numbers, self.unit, self.note if self.passes else f"FAILED {self.note}"


def _number(value):
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def device_clock():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def alternate(*sides, rounds, clock=device_clock):
    """Each side's median seconds, or None for a side that is None. They take turns, so a busy moment hits all alike."""
    seconds = [[] for _ in sides]
    for _ in range(rounds):
        for side, taken in zip(sides, seconds, strict=True):
            if side:
                start = clock()
                side()
                taken.append(clock() - start)
    return [statistics.median(taken) if taken else None for taken in seconds]


def fastest(candidates):
    """The name and the call of the quickest that runs, or two Nones. All do the same work, and are warm afterwards."""
    seconds = {}
    for name, call in candidates.items():
        try:
            call()
            [seconds[name]] = alternate(call, rounds=1)
        except Exception as error:  # Out of memory, or a kernel that this device lacks.
            print(f"Left out {name}: {type(error).__name__}: {str(error)[:200]}", file=sys.stderr)
    best = min(seconds, key=seconds.get, default=None)
    return best, candidates.get(best)


def relative_error(ours, theirs):
    ours, theirs = (torch.as_tensor(values).float().cpu() for values in (ours, theirs))
    return ((ours - theirs).norm() / theirs.norm()).item()
