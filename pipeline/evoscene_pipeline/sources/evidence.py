"""What an episode's numbers show: whether each dimension tracks the state, or the state's change."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from evoscene_pipeline.sources.names import is_bookkeeping
from evoscene_schemas.format.robot import Signals, are_unnamed_alike, namesakes

EPISODES_LOOKED_AT = 24  # Of each dataset.
ROWS_LOOKED_AT = 4000
WIDEST = 256  # A wider signal is no action.
FEWEST_FOR_NEARNESS, FEWEST_FOR_CORRELATION = 7, 16  # Rows. In fewer, only equal values count.
LAG, DELAY = 5, 2  # In rows. A controller is given time to follow.
NEAR = 0.5  # Of the state's deviation, for any of its dimensions.
NEAR_COUNTERPART = 0.3  # Of the state's size, for the dimension with the same name or place.
CORRELATED, CORRELATED_COUNTERPART, CORRELATED_STEPS = 0.9, 0.8, 0.5
CLEARLY_NEAR, CLEARLY_CORRELATED = 0.25, 0.99

Values = Float[np.ndarray, "rows dimension"]
Pairwise = Float[np.ndarray, "dimension state"]


class Sign(NamedTuple):
    tracks: Literal["state", "change", "neither", "untested"]
    which: int = -1  # Of the state's dimensions.
    is_clear: bool = False  # Slow curves can resemble each other by chance, so any other sign must show twice.
    is_sole: bool = False  # It is near that one of the state's dimensions, and no other.


Signs = dict[str, tuple[Sign, ...]]  # By signal.


def spread_out(count: int, most: int = EPISODES_LOOKED_AT) -> list[int]:
    """Positions from the first to the last."""
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int)).tolist()


def gather(signals: Mapping[str, np.ndarray], described: Signals, state_keys: Sequence[str]) -> Signs:
    """For every signal that could be an action and whose kinds are not declared."""
    state = np.concatenate([signals[key][:ROWS_LOOKED_AT] for key in state_keys], axis=1, dtype=np.float64)
    state_dimensions = [dimension for key in state_keys for dimension in described[key]]
    found = {}
    for key, dimensions in described.items():
        is_open = any(dimension.kind == "unknown" for dimension in dimensions) and key not in state_keys
        if is_open and not is_bookkeeping(key) and len(dimensions) <= WIDEST and len(state) > 2:
            by_name = namesakes(dimensions, state_dimensions)
            counterparts = range(len(dimensions)) if are_unnamed_alike(dimensions, state_dimensions) else by_name
            found[key] = _signs(signals[key][:ROWS_LOOKED_AT].astype(np.float64), state, counterparts, by_name)
    return found


def alike(episodes: Mapping[str, Signs], action: Sequence[str]) -> list[dict[str, Signs]]:
    """Groups episodes by what most of the action tracks, and in which order. Those that are unclear are left out."""
    groups: list[tuple[str, dict[int, int], dict[str, Signs]]] = []
    for name, signs in episodes.items():
        own = [sign for key in action for sign in signs.get(key, ())]
        shown = [sign.tracks for sign in own if sign.tracks != "untested"]
        if not (way := next((way for way in shown if 3 * shown.count(way) > 2 * len(shown)), None)):
            continue
        order = {position: sign.which for position, sign in enumerate(own) if sign.is_sole and sign.is_clear}
        for its_way, its_order, members in groups:
            if its_way == way and sum(its_order.get(position, which) != which for position, which in order.items()) < 2:
                members[name] = signs
                its_order |= order
                break
        else:
            groups.append((way, order, {name: signs}))
    # Noise hides that deltas track the state's change in some episodes, which is no difference.
    has_positions = any(way == "state" for way, _, _ in groups)
    return [members for way, _, members in groups if has_positions or way != "neither"]


@np.errstate(all="ignore")  # A constant or missing value gives NaN, which passes no test below.
def _signs(
    values: Values, state: Values, counterparts: Sequence[int | None], by_name: Sequence[int | None]
) -> tuple[Sign, ...]:
    rows, commands = len(values), values[:-1]
    # An action is the state that is to come, or is recorded with the present one.
    miss = np.fmin(_distance(commands, state[:-1]), _distance(commands, state[1:]))
    size, deviation, step = np.sqrt(np.mean(state**2, axis=0)), state.std(axis=0), np.diff(state, axis=0)
    is_moving = deviation > 1e-6 * size
    is_near = is_moving & (miss <= (NEAR if rows >= FEWEST_FOR_NEARNESS else 1e-4) * deviation)
    is_near_in_size = (size > 0) & (miss <= (NEAR_COUNTERPART if rows >= FEWEST_FOR_NEARNESS else 1e-6) * size)
    is_step = is_moving & (_distance(commands, step) <= 1e-3 * np.sqrt(np.mean(step**2, axis=0)))

    change, level = np.where(is_step, 1.0, 0.0), np.zeros_like(miss)
    if rows >= FEWEST_FOR_CORRELATION:
        sums = np.lib.stride_tricks.sliding_window_view(commands, LAG, axis=0).sum(axis=2)
        moves = state[LAG:] - state[:-LAG]
        for asked, done in ((commands, step), (sums, moves), (sums[:-DELAY], moves[DELAY:])):
            # Also without their means, since for a velocity zero must mean staying put.
            change = np.fmax(change, np.minimum(_correlation(asked, done), _cosine(asked, done)))
        # Slow curves correlate by chance, so their steps must agree too.
        steps_agree = _correlation(values[LAG:] - values[:-LAG], moves) >= CORRELATED_STEPS
        level = np.where(steps_agree, _correlation(values, state), 0)

    signs = []
    for position, counterpart in enumerate(counterparts):
        distances = np.where(is_near[position], miss[position], np.inf)
        nearest, driven = int(distances.argmin()), int(change[position].argmax())
        tracks_state, tracks_change = is_near[position].any(), change[position, driven] >= CORRELATED
        if counterpart is not None and (is_near | is_near_in_size)[position, counterpart]:
            is_outdone = miss[position, counterpart] > 4 * distances[nearest] + 1e-6 * size[counterpart]
            sign = Sign("state", nearest if is_outdone else counterpart, is_clear=True)
        elif counterpart is not None and change[position, counterpart] >= CORRELATED_COUNTERPART:
            sign = Sign("change", counterpart, bool(change[position, counterpart] >= CORRELATED))
        elif tracks_state and not tracks_change:
            sign = Sign("state", nearest, bool(distances[nearest] <= CLEARLY_NEAR * deviation[nearest]))
        elif tracks_change and not tracks_state:
            sign = Sign("change", driven, bool(change[position, driven] >= CLEARLY_CORRELATED))
        elif (namesake := by_name[position]) is not None and level[position, namesake] >= CORRELATED_COUNTERPART:
            sign = Sign("state", namesake)  # In another unit.
        else:
            is_tested = rows >= FEWEST_FOR_CORRELATION and np.ptp(values[:, position]) > 0
            sign = Sign("neither" if is_tested else "untested")
        is_sole = sign.tracks == "state" and np.flatnonzero(is_near[position]).tolist() == [sign.which]
        signs.append(sign._replace(is_sole=is_sole))
    return tuple(signs)


def _distance(values: Values, state: Values) -> Pairwise:
    """The root of the mean squared difference."""
    offset = values.mean(axis=0)[:, None] - state.mean(axis=0)
    covariance = (values - values.mean(axis=0)).T @ (state - state.mean(axis=0)) / len(values)
    return np.sqrt((values.var(axis=0)[:, None] + state.var(axis=0) - 2 * covariance).clip(min=0) + offset**2)


def _cosine(values: Values, state: Values) -> Pairwise:
    return (values / np.linalg.norm(values, axis=0)).T @ (state / np.linalg.norm(state, axis=0))


def _correlation(values: Values, state: Values) -> Pairwise:
    def centred(columns: Values) -> Values:
        varies = np.ptp(columns, axis=0) > 1e-5 * np.abs(columns).max(axis=0)  # By more than rounding.
        return np.where(varies, columns - columns.mean(axis=0), np.nan)

    return _cosine(centred(values), centred(state))
