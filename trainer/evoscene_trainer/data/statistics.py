"""The normalisation of states and actions, from the training episodes' usable frames in the index."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.robot import are_unnamed_alike, namesakes
from evoscene_schemas.text import listing
from evoscene_trainer.config.schema import DataConfig, Normalisation
from evoscene_trainer.data.compatibility import SignalChoice
from evoscene_trainer.data.corpus import Corpus, StoreData
from evoscene_trainer.policy.normalisation import LIMIT, Vector, places

EPSILON = 1e-6  # LingBot-VLA's.
RELATIVE_SAMPLE = 500_000  # Values per dimension from which the quantiles of relative actions are taken.
Column = Float[np.ndarray, " value"]
Scale = tuple[float, float]  # A centre and a spread.


class Kept(NamedTuple):
    """The centre and the spread that starting weights were trained with, for each dimension that has them."""

    state: Sequence[Scale | None]
    action: Sequence[Scale | None]


def between(low: float, high: float) -> Scale:
    spread = (high - low + EPSILON) / 2
    return low + spread, spread


def fit(values: Column, extremes: tuple[float, float], method: Normalisation, kept: Scale | None = None) -> Scale:
    """One dimension's centre and spread. Upstream's formulas, widened only as far as keeps `extremes` within LIMIT.

    A gripper that closes in under 1% of the frames has equal quantiles, and would otherwise normalise to a million.
    """
    lowest, highest = extremes
    if kept and kept[1]:
        centre, spread = kept
    elif highest - lowest <= EPSILON * max(1, abs(highest)):
        return (lowest + highest) / 2, 0.0
    elif method == "meanstd":
        centre, spread = float(values.mean(dtype=np.float64)), float(values.std(dtype=np.float64)) + EPSILON
    else:
        centre, spread = between(*(np.quantile(values, [0.01, 0.99]).tolist() if method == "bounds_99" else extremes))
    return float(centre), float(max(spread, (highest - centre) / LIMIT, (centre - lowest) / LIMIT))


def pair_with_state(corpus: Corpus, relative: bool) -> tuple[int | None, ...]:
    """For each action position, the state dimension of its name, or else the one that it was seen to track.

    Grippers, velocities and dimensions of unknown kind stay absolute.
    """
    state, action = corpus.state.dimensions, corpus.action.dimensions
    positions = [index for index, dimension in enumerate(action) if relative and dimension.kind == "position"]
    if relative and not positions:
        raise EvoSceneError(
            "Relative actions need positions, and no dimension of the action is known to be one. Say which are, with "
            "`evoscene-pipeline build-teachers STORE --out STORE --kind 0-5=position`."
        )
    by_name, places = namesakes(action, state), corpus.sources[0].store.robot.places(corpus.state.keys)
    pairs: dict[int, int] = {}
    for index in positions:
        if (namesake := by_name[index]) is not None:
            pairs[index] = namesake
        elif (tracked := action[index].tracks) and tracked in places:
            pairs[index] = places.index(tracked)
        elif are_unnamed_alike(action, state):
            pairs[index] = index
    if alone := [action[index].name for index in positions if index not in pairs]:
        raise EvoSceneError(
            f"Relative actions need a state dimension for each position, and {listing(alone)} has none. Choose "
            "matching signals with --set data.state=KEY,KEY, or name the dimensions alike with `evoscene-pipeline "
            "build-teachers STORE --out STORE --names state=NAME,NAME`."
        )
    return tuple(pairs.get(index) for index in range(len(action)))


def fit_vectors(
    corpus: Corpus, data: DataConfig, relative_to: Sequence[int | None], kept: Kept | None = None
) -> tuple[Vector, Vector]:
    """The state's and the action's."""
    starts = [np.flatnonzero(rows.usable) for rows in corpus.starts(held_out=False)]
    parts = list(zip(corpus.sources, starts, strict=True))

    def states() -> Iterator[tuple[Column, tuple[float, float]]]:
        for dimension in range(len(corpus.state.dimensions)):
            values = np.concatenate([source.state[rows, dimension] for source, rows in parts])
            yield values, (float(values.min()), float(values.max()))

    def actions() -> Iterator[tuple[Column, tuple[float, float]]]:
        thinning = 1 + sum(map(len, starts)) * corpus.timing.horizon // RELATIVE_SAMPLE
        samples = [source.actions(rows[::thinning]) for source, rows in parts] if data.relative_actions else []
        reached = [_reached(source, rows) for source, rows in parts]
        for dimension, origin in enumerate(relative_to):
            if origin is None:
                found = [s.action[rows, dimension] for s, rows in zip(corpus.sources, reached, strict=True)]
                values = np.concatenate(found)
                # A velocity is zero past an episode's end.
                bounds = [values.min(), values.max(), *[0] * (corpus.action.dimensions[dimension].kind == "velocity")]
            else:
                origins = [source.state[rows[::thinning], origin, None] for source, rows in parts]
                values = (
                    np.concatenate([sample[..., dimension] for sample in samples]) - np.concatenate(origins)
                ).ravel()
                bounds = [
                    bound for source, rows in parts for bound in _relative_extremes(source, rows, dimension, origin)
                ]
            yield values, (float(min(bounds)), float(max(bounds)))

    def vector(
        signals: SignalChoice, columns: Iterator[tuple[Column, tuple[float, float]]], scales: Sequence[Scale | None]
    ) -> Vector:
        pairs = zip(columns, scales or [None] * len(signals.dimensions), strict=True)
        centre, spread = zip(*(fit(*column, data.normalisation, scale) for column, scale in pairs), strict=True)
        where = places(signals.dimensions, data.layout)
        return Vector(signals=signals.keys, dimensions=signals.dimensions, centre=centre, spread=spread, places=where)

    kept = kept or Kept((), ())
    return vector(corpus.state, states(), kept.state), vector(corpus.action, actions(), kept.action)


def _reached(source: StoreData, starts: Int[np.ndarray, " start"]) -> Bool[np.ndarray, " rows"]:
    """The rows whose action is in some chunk."""
    end_of_latest = np.full_like(source.last, -1)
    end_of_latest[starts] = np.minimum(starts + source.horizon - 1, source.last[starts])
    return np.maximum.accumulate(end_of_latest) >= np.arange(len(source.last), dtype=np.int32)


def _relative_extremes(
    source: StoreData, starts: Int[np.ndarray, " start"], dimension: int, origin: int
) -> list[float]:
    """Exact, since a sample could miss the one time that a joint moves. Each pass doubles the steps covered."""
    low = high = np.ascontiguousarray(source.action[:, dimension])
    rows, covered = np.arange(len(low), dtype=np.int32), 1
    while covered < source.horizon:
        jump = min(covered, source.horizon - covered)
        ahead = np.minimum(rows + jump, source.last)
        low, high, covered = np.minimum(low, low[ahead]), np.maximum(high, high[ahead]), covered + jump
    now = source.state[starts, origin]
    return [(low[starts] - now).min(), (high[starts] - now).max()]
