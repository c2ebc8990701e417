"""95% confidence intervals, in which each layout counts as one sample."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

Z = NormalDist().inv_cdf(0.975)
RESAMPLES = 2000


class Interval(NamedTuple):
    """An estimate with its bounds. It is formatted as "value [low, high]"."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


def wilson(successes: int, count: int) -> Interval:
    """Returns a success rate with Wilson's score interval."""
    failures = count - successes
    centre = (successes + Z**2 / 2) / (count + Z**2)
    half_width = Z * math.sqrt(successes * failures / count + Z**2 / 4) / (count + Z**2)
    return Interval(successes / count, max(0, centre - half_width), min(1, centre + half_width))


def mean(values: ArrayLike) -> Interval:
    """Returns the mean, with an interval from the normal approximation.

    For a paired comparison, pass the differences.
    """
    array = np.asarray(values, float)
    centre = float(array.mean())
    half_width = Z * float(array.std(ddof=1)) / math.sqrt(len(array))
    return Interval(centre, centre - half_width, centre + half_width)


def auroc(calm: ArrayLike, disturbed: ArrayLike) -> Interval:
    """Returns the chance that a disturbed chunk scores above a calm one, with a bootstrap interval.

    The bootstrap draws layouts, so it keeps each layout's two scores together.
    """
    differences = np.asarray(disturbed, float)[:, None] - np.asarray(calm, float)
    wins = (1 + np.sign(differences)) / 2  # [disturbed, calm]: 1 for a win, 0.5 for a tie, 0 for a loss.

    layouts = len(wins)
    random = np.random.default_rng(0)
    draws = random.multinomial(layouts, np.full(layouts, 1 / layouts), RESAMPLES)
    shares = draws / layouts  # [resample, layout]
    resampled = (shares @ wins * shares).sum(axis=1)
    low, high = np.quantile(resampled, [0.025, 0.975]).tolist()
    return Interval(float(wins.mean()), low, high)
