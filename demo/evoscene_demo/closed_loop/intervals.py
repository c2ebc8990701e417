"""95% intervals, with the layout as the unit."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

Z = NormalDist().inv_cdf(0.975)
RESAMPLES = 2000


class Interval(NamedTuple):
    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


def wilson(successes: int, count: int) -> Interval:
    centre = (successes + Z**2 / 2) / (count + Z**2)
    half = Z * math.sqrt(successes * (count - successes) / count + Z**2 / 4) / (count + Z**2)
    return Interval(successes / count, max(0, centre - half), min(1, centre + half))


def mean(values: ArrayLike) -> Interval:
    """By the normal approximation. For a paired comparison, pass the differences."""
    array = np.asarray(values, float)
    centre, half = float(array.mean()), Z * float(array.std(ddof=1)) / math.sqrt(len(array))
    return Interval(centre, centre - half, centre + half)


def auroc(calm: ArrayLike, disturbed: ArrayLike) -> Interval:
    """The chance that a disturbed chunk scores above a calm one. The bootstrap keeps each layout's two together."""
    wins = (1 + np.sign(np.asarray(disturbed, float)[:, None] - np.asarray(calm, float))) / 2
    shares = np.random.default_rng(0).multinomial(len(wins), np.full(len(wins), 1 / len(wins)), RESAMPLES) / len(wins)
    low, high = np.quantile((shares @ wins * shares).sum(axis=1), [0.025, 0.975]).tolist()
    return Interval(float(wins.mean()), low, high)
