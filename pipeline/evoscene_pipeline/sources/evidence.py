"""Tells from an episode's numbers whether each action dimension tracks the state, or the state's change.

A position command stays near one of the state's dimensions, and a velocity command correlates with
the steps of one. This module reports such a `Sign` for each episode, and `kinds.py` counts them.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from evoscene_pipeline.sources.names import is_bookkeeping
from evoscene_schemas.format.robot import Dimension, Signals, are_unnamed_alike, namesakes

EPISODES_LOOKED_AT = 24  # Of each dataset.
ROWS_LOOKED_AT = 4000
WIDEST = 256  # A wider signal is no action.
# In fewer rows than these, only equal values count.
FEWEST_FOR_NEARNESS = 7
FEWEST_FOR_CORRELATION = 16
# A controller is given time to follow: commands are summed over LAG rows, and may act DELAY rows late.
LAG = 5
DELAY = 2

# A counterpart is the state's dimension with the same name or place. Less is asked of it.
NEAR = 0.5  # As a share of the state's deviation.
NEAR_COUNTERPART = 0.3  # As a share of the state's size.
CLEARLY_NEAR = 0.25
CORRELATED = 0.9
CORRELATED_COUNTERPART = 0.8
CORRELATED_STEPS = 0.5
CLEARLY_CORRELATED = 0.99

Values = Float[np.ndarray, "rows dimension"]
Pairwise = Float[np.ndarray, "dimension state"]  # Each of a signal's dimensions against each of the state's.


class Sign(NamedTuple):
    """Says what one dimension was seen to track in one episode."""

    tracks: Literal["state", "change", "neither", "untested"]
    which: int = -1  # The position of the state's dimension that it tracks.
    is_clear: bool = False  # Slow curves can match by chance, so an unclear sign must show twice.
    is_sole: bool = False  # It is near that one of the state's dimensions, and no other.


Signs = dict[str, tuple[Sign, ...]]  # By signal.


def spread_out(count: int, most: int = EPISODES_LOOKED_AT) -> list[int]:
    """Picks at most `most` of `count` positions, evenly from the first to the last."""
    positions = np.linspace(0, count - 1, min(count, most)).round().astype(int)
    return np.unique(positions).tolist()


def gather(signals: Mapping[str, np.ndarray], described: Signals, state_keys: Sequence[str]) -> Signs:
    """Finds one episode's signs for every signal that could be an action and has an undeclared kind."""
    state_parts = [signals[key][:ROWS_LOOKED_AT] for key in state_keys]
    state = np.concatenate(state_parts, axis=1, dtype=np.float64)
    if len(state) <= 2:
        return {}
    state_dimensions: list[Dimension] = []
    for key in state_keys:
        state_dimensions.extend(described[key])

    signs = {}
    for key, dimensions in described.items():
        if key in state_keys or is_bookkeeping(key) or len(dimensions) > WIDEST:
            continue
        if all(dimension.kind != "unknown" for dimension in dimensions):
            continue
        by_name = namesakes(dimensions, state_dimensions)
        pairs_by_place = are_unnamed_alike(dimensions, state_dimensions)
        counterparts = range(len(dimensions)) if pairs_by_place else by_name
        values = signals[key][:ROWS_LOOKED_AT].astype(np.float64)
        signs[key] = _signal_signs(values, state, counterparts, by_name)
    return signs


@dataclass
class _Group:
    """Collects episodes whose actions mean the same."""

    tracks: str  # What most of the action tracks.
    order: dict[int, int]  # For an action dimension, the state dimension that it clearly tracks.
    episodes: dict[str, Signs]

    def accepts(self, tracks: str, order: dict[int, int]) -> bool:
        mismatches = 0
        for position, which in order.items():
            if position in self.order and self.order[position] != which:
                mismatches += 1
        return tracks == self.tracks and mismatches < 2


def group_alike(episodes: Mapping[str, Signs], action: Sequence[str]) -> list[dict[str, Signs]]:
    """Groups episodes by what most of the action tracks, and in which order. It leaves out unclear ones."""
    groups: list[_Group] = []
    for name, signs in episodes.items():
        action_signs: list[Sign] = []
        for key in action:
            action_signs.extend(signs.get(key, ()))
        tracks = _mostly_tracks(action_signs)
        if tracks is None:
            continue
        order = {}
        for position, sign in enumerate(action_signs):
            if sign.is_sole and sign.is_clear:
                order[position] = sign.which

        matching = [group for group in groups if group.accepts(tracks, order)]
        if matching:
            matching[0].episodes[name] = signs
            matching[0].order |= order
        else:
            groups.append(_Group(tracks, order, {name: signs}))

    # Noise hides that deltas track the state's change in some episodes, which is no difference.
    if not any(group.tracks == "state" for group in groups):
        groups = [group for group in groups if group.tracks != "neither"]
    return [group.episodes for group in groups]


def _mostly_tracks(signs: Sequence[Sign]) -> str | None:
    """Returns what more than two thirds of the tested dimensions track, if they agree so far."""
    counts = Counter(sign.tracks for sign in signs if sign.tracks != "untested")
    for tracks, count in counts.items():
        if 3 * count > 2 * counts.total():
            return tracks
    return None


@np.errstate(all="ignore")  # A constant or missing value gives NaN, which passes no test below.
def _signal_signs(
    values: Values, state: Values, counterparts: Sequence[int | None], by_name: Sequence[int | None]
) -> tuple[Sign, ...]:
    comparison = _Comparison(values, state)
    signs = []
    for position, counterpart in enumerate(counterparts):
        sign = comparison.sign(position, counterpart, by_name[position])
        near_dimensions = np.flatnonzero(comparison.is_near[position]).tolist()
        is_sole = sign.tracks == "state" and near_dimensions == [sign.which]
        signs.append(sign._replace(is_sole=is_sole))
    return tuple(signs)


class _Comparison:
    """Compares each dimension of one signal with each dimension of the state."""

    def __init__(self, values: Values, state: Values) -> None:
        self.values = values
        self.size: Float[np.ndarray, " state"] = _root_mean_square(state)
        self.deviation: Float[np.ndarray, " state"] = state.std(axis=0)
        is_moving = self.deviation > 1e-6 * self.size

        # An action is the state that is to come, or is recorded with the present one.
        commands = values[:-1]
        self.distance: Pairwise = np.fmin(_distance(commands, state[:-1]), _distance(commands, state[1:]))
        is_long_enough = len(values) >= FEWEST_FOR_NEARNESS
        share_of_deviation = NEAR if is_long_enough else 1e-4
        share_of_size = NEAR_COUNTERPART if is_long_enough else 1e-6
        self.is_near = is_moving & (self.distance <= share_of_deviation * self.deviation)
        self.is_near_in_size = (self.size > 0) & (self.distance <= share_of_size * self.size)

        steps = np.diff(state, axis=0)
        equals_steps = is_moving & (_distance(commands, steps) <= 1e-3 * _root_mean_square(steps))
        self.change_correlation: Pairwise = np.where(equals_steps, 1.0, 0.0)
        self.level_correlation: Pairwise = np.zeros_like(self.distance)
        if len(values) >= FEWEST_FOR_CORRELATION:
            self._correlate(values, state, steps)

    def _correlate(self, values: Values, state: Values, steps: Values) -> None:
        commands = values[:-1]
        summed = np.lib.stride_tricks.sliding_window_view(commands, LAG, axis=0).sum(axis=2)
        moves = state[LAG:] - state[:-LAG]
        for commanded, moved in ((commands, steps), (summed, moves), (summed[:-DELAY], moves[DELAY:])):
            # The cosine keeps the means in, since for a velocity zero must mean staying put.
            agreement = np.minimum(_correlation(commanded, moved), _cosine(commanded, moved))
            self.change_correlation = np.fmax(self.change_correlation, agreement)
        # Slow curves correlate by chance, so their steps must agree too.
        steps_agree = _correlation(values[LAG:] - values[:-LAG], moves) >= CORRELATED_STEPS
        self.level_correlation = np.where(steps_agree, _correlation(values, state), 0)

    def sign(self, position: int, counterpart: int | None, namesake: int | None) -> Sign:
        """Judges one dimension: first against its counterpart, then against all of the state."""
        is_near = self.is_near[position]
        distance = self.distance[position]
        change = self.change_correlation[position]
        near_distance = np.where(is_near, distance, np.inf)
        nearest = int(near_distance.argmin())
        most_correlated = int(change.argmax())

        if counterpart is not None:
            if is_near[counterpart] or self.is_near_in_size[position, counterpart]:
                far_behind = 4 * near_distance[nearest] + 1e-6 * self.size[counterpart]
                which = nearest if distance[counterpart] > far_behind else counterpart
                return Sign("state", which, is_clear=True)
            if change[counterpart] >= CORRELATED_COUNTERPART:
                return Sign("change", counterpart, bool(change[counterpart] >= CORRELATED))

        tracks_state = is_near.any()
        tracks_change = change[most_correlated] >= CORRELATED
        if tracks_state and not tracks_change:
            is_clear = near_distance[nearest] <= CLEARLY_NEAR * self.deviation[nearest]
            return Sign("state", nearest, bool(is_clear))
        if tracks_change and not tracks_state:
            is_clear = change[most_correlated] >= CLEARLY_CORRELATED
            return Sign("change", most_correlated, bool(is_clear))
        if namesake is not None and self.level_correlation[position, namesake] >= CORRELATED_COUNTERPART:
            return Sign("state", namesake)  # It follows the state in another unit.

        is_tested = len(self.values) >= FEWEST_FOR_CORRELATION and np.ptp(self.values[:, position]) > 0
        return Sign("neither" if is_tested else "untested")


def _root_mean_square(values: Values) -> Float[np.ndarray, " dimension"]:
    return np.sqrt(np.mean(values**2, axis=0))


def _distance(values: Values, state: Values) -> Pairwise:
    """Returns the root of the mean squared difference, for each pair of dimensions."""
    values_mean = values.mean(axis=0)
    state_mean = state.mean(axis=0)
    offset = values_mean[:, None] - state_mean
    covariance = (values - values_mean).T @ (state - state_mean) / len(values)
    variance_of_difference = values.var(axis=0)[:, None] + state.var(axis=0) - 2 * covariance
    return np.sqrt(variance_of_difference.clip(min=0) + offset**2)


def _cosine(values: Values, state: Values) -> Pairwise:
    return (values / np.linalg.norm(values, axis=0)).T @ (state / np.linalg.norm(state, axis=0))


def _correlation(values: Values, state: Values) -> Pairwise:
    return _cosine(_centred(values), _centred(state))


def _centred(values: Values) -> Values:
    """Subtracts each dimension's mean. One that varies by no more than rounding becomes NaN."""
    varies = np.ptp(values, axis=0) > 1e-5 * np.abs(values).max(axis=0)
    return np.where(varies, values - values.mean(axis=0), np.nan)
