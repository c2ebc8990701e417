"""Fits the normalisation of states and actions to the usable frames of the training episodes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.robot import are_unnamed_alike, namesakes
from evoscene_schemas.text import listing
from evoscene_trainer.config.schema import DataConfig, Normalisation
from evoscene_trainer.data.compatibility import SignalChoice
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.store_data import StoreData
from evoscene_trainer.policy.normalisation import LIMIT, Vector, places

EPSILON = 1e-6  # LingBot-VLA's.
RELATIVE_SAMPLE = 500_000  # Values per dimension from which the quantiles of relative actions are taken.
Scale = tuple[float, float]  # A centre and a spread.


class KeptScales(NamedTuple):
    """The scales that starting weights were trained with. A vector that has none has an empty list."""

    state: Sequence[Scale | None]
    action: Sequence[Scale | None]


class _Observed(NamedTuple):
    """One dimension's values, or a sample of them, and the exact extremes of all."""

    values: Float[np.ndarray, " value"]
    extremes: tuple[float, float]


class _Chunks(NamedTuple):
    """One store's training chunks."""

    source: StoreData
    starts: Int[np.ndarray, " start"]


def scale_between(low: float, high: float) -> Scale:
    """Returns the scale that maps `low` to -1 and `high` to 1."""
    spread = (high - low + EPSILON) / 2
    return low + spread, spread


def fit(
    values: Float[np.ndarray, " value"], extremes: tuple[float, float], method: Normalisation, kept: Scale | None = None
) -> Scale:
    """Fits one dimension with LingBot-VLA's formulas, and widens it only as far as keeps `extremes` within LIMIT.

    A gripper that closes in under 1% of the frames has equal quantiles, and would otherwise normalise to a million.
    """
    lowest, highest = extremes
    if kept and kept[1]:
        centre, spread = kept
    elif highest - lowest <= EPSILON * max(1, abs(highest)):
        return (lowest + highest) / 2, 0.0
    elif method == "meanstd":
        centre = float(values.mean(dtype=np.float64))
        spread = float(values.std(dtype=np.float64)) + EPSILON
    elif method == "bounds_99":
        low, high = np.quantile(values, [0.01, 0.99]).tolist()
        centre, spread = scale_between(low, high)
    else:
        centre, spread = scale_between(lowest, highest)
    spread = max(spread, (highest - centre) / LIMIT, (centre - lowest) / LIMIT)
    return float(centre), float(spread)


def pair_with_state(corpus: Corpus, relative: bool) -> tuple[int | None, ...]:
    """Finds, for each position of the action, the state dimension to subtract from it.

    That is the one of the same name, or else the one that it was seen to track. Grippers, velocities and dimensions of
    unknown kind stay absolute, and get None.
    """
    state = corpus.state.dimensions
    action = corpus.action.dimensions
    pairs: list[int | None] = [None] * len(action)
    if not relative:
        return tuple(pairs)
    positions = [index for index, dimension in enumerate(action) if dimension.kind == "position"]
    if not positions:
        raise EvoSceneError(
            "Relative actions need positions, and no dimension of the action is known to be one. Say which are, with "
            "`evoscene-pipeline build-teachers STORE --out STORE --kind 0-5=position`."
        )
    by_name = namesakes(action, state)
    state_places = corpus.sources[0].store.robot.places(corpus.state.keys)
    for index in positions:
        tracked = action[index].tracks
        if by_name[index] is not None:
            pairs[index] = by_name[index]
        elif tracked and tracked in state_places:
            pairs[index] = state_places.index(tracked)
        elif are_unnamed_alike(action, state):
            pairs[index] = index
    unpaired = [action[index].name for index in positions if pairs[index] is None]
    if unpaired:
        raise EvoSceneError(
            f"Relative actions need a state dimension for each position, and {listing(unpaired)} has none. Choose "
            "matching signals with --set data.state=KEY,KEY, or name the dimensions alike with `evoscene-pipeline "
            "build-teachers STORE --out STORE --names state=NAME,NAME`."
        )
    return tuple(pairs)


def fit_vectors(
    corpus: Corpus, data: DataConfig, relative_to: Sequence[int | None], kept: KeptScales | None = None
) -> tuple[Vector, Vector]:
    """Fits the state's normalisation and the action's."""
    kept = kept or KeptScales(state=(), action=())
    stores = [_Chunks(source, np.flatnonzero(source.training)) for source in corpus.sources]
    state = _fit_vector(corpus.state, _observed_states(corpus, stores), kept.state, data)
    action = _fit_vector(corpus.action, _observed_actions(corpus, stores, relative_to), kept.action, data)
    return state, action


def _fit_vector(
    signals: SignalChoice, observations: Iterator[_Observed], kept: Sequence[Scale | None], data: DataConfig
) -> Vector:
    centres = []
    spreads = []
    for index, observed in enumerate(observations):
        centre, spread = fit(observed.values, observed.extremes, data.normalisation, kept[index] if kept else None)
        centres.append(centre)
        spreads.append(spread)
    return Vector(
        signals=signals.keys,
        dimensions=signals.dimensions,
        centre=tuple(centres),
        spread=tuple(spreads),
        places=places(signals.dimensions, data.layout),
    )


def _observed_states(corpus: Corpus, stores: Sequence[_Chunks]) -> Iterator[_Observed]:
    """One dimension at a time, which bounds the memory."""
    for dimension in range(len(corpus.state.dimensions)):
        values = np.concatenate([source.state[starts, dimension] for source, starts in stores])
        yield _Observed(values, (float(values.min()), float(values.max())))


def _observed_actions(
    corpus: Corpus, stores: Sequence[_Chunks], relative_to: Sequence[int | None]
) -> Iterator[_Observed]:
    reached = [_reached_rows(source, starts) for source, starts in stores]
    any_relative = any(partner is not None for partner in relative_to)
    sample = _sample_chunks(stores, corpus.timing.horizon) if any_relative else None
    for dimension, partner in enumerate(relative_to):
        if sample is None or partner is None:
            parts = [store.source.action[rows, dimension] for store, rows in zip(stores, reached, strict=True)]
            values = np.concatenate(parts)
            bounds = [values.min(), values.max()]
            if corpus.action.dimensions[dimension].kind == "velocity":
                bounds.append(0)  # A velocity is zero past an episode's end.
        else:
            states, actions = sample
            values = (actions[..., dimension] - states[:, partner, None]).ravel()
            bounds = []
            for source, starts in stores:
                bounds += _relative_extremes(source, starts, dimension, partner)
        yield _Observed(values, (float(min(bounds)), float(max(bounds))))


def _sample_chunks(
    stores: Sequence[_Chunks], horizon: int
) -> tuple[Float[np.ndarray, "chunk state"], Float[np.ndarray, "chunk horizon action"]]:
    chunks = sum(len(store.starts) for store in stores)
    stride = 1 + chunks * horizon // RELATIVE_SAMPLE
    states = [source.state[starts[::stride]] for source, starts in stores]
    actions = [source.actions(starts[::stride]) for source, starts in stores]
    return np.concatenate(states), np.concatenate(actions)


def _reached_rows(source: StoreData, starts: Int[np.ndarray, " start"]) -> Bool[np.ndarray, " rows"]:
    """The rows whose action is in some chunk."""
    chunk_ends = np.full_like(source.last, -1)
    chunk_ends[starts] = np.minimum(starts + source.horizon - 1, source.last[starts])
    return np.maximum.accumulate(chunk_ends) >= np.arange(len(source.last), dtype=np.int32)


def _relative_extremes(
    source: StoreData, starts: Int[np.ndarray, " start"], dimension: int, partner: int
) -> list[float]:
    """Exact, since a sample could miss the one time that a joint moves. Each pass doubles the steps covered."""
    low = high = np.ascontiguousarray(source.action[:, dimension])
    rows = np.arange(len(low), dtype=np.int32)
    covered = 1
    while covered < source.horizon:
        jump = min(covered, source.horizon - covered)
        ahead = np.minimum(rows + jump, source.last)
        low = np.minimum(low, low[ahead])
        high = np.maximum(high, high[ahead])
        covered += jump
    state = source.state[starts, partner]
    return [(low[starts] - state).min(), (high[starts] - state).max()]
