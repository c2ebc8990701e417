"""What must not be mixed in one store or one run: frame rates, units, and dimensions that mean different things."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from evoscene_schemas.format.robot import TRACKS_CHANGE, UNRELATED, Dimension, contradict, plain_name

Mix = Literal["rates", "units", "names"]

SAME_RATE = 0.05
BEYOND_RADIANS = 7  # No angle in radians is larger, and no reach in metres.
UNIT_GAP = 10  # Degrees are 57 times radians, and episodes in one unit leave no such gap between them.
GRIPPER_GAP = 30
AT_REST, IN_MOTION = 0.05, 0.2  # A size that shows no unit, and a travel that is more than an encoder's jitter.
UNIT_FACTORS = (180 / np.pi, 1000)


class Conflict(NamedTuple):
    topic: Mix | Literal["kinds"]
    text: str


@dataclass(frozen=True)
class Description:
    """The state and the action of a dataset or a store."""

    owner: str
    state: Sequence[Dimension]
    action: Sequence[Dimension]


@dataclass(frozen=True)
class Extents:
    """The range of the values of some episodes."""

    owner: str
    episodes: Sequence[str]
    bounds: Float[np.ndarray, "episode 2 state+action"]  # The least and the greatest value.

    @classmethod
    def of(cls, owner: str, spans: Mapping[str, slice], *vectors: Float[np.ndarray, "rows _"]) -> "Extents":
        rows = [np.hstack([[v[span].min(axis=0), v[span].max(axis=0)] for v in vectors]) for span in spans.values()]
        return cls(owner, list(spans), np.array(rows).reshape(len(spans), 2, sum(v.shape[1] for v in vectors)))


def meaning_conflict(descriptions: Sequence[Description], allowed: Collection[str]) -> Conflict | None:
    """The first difference in what the dimensions are. The vectors have equal widths."""
    distinct = {(tuple(found.state), tuple(found.action)): found for found in reversed(descriptions)}
    # Thousands of datasets have few ways to describe a robot between them.
    for first, second in combinations(reversed(distinct.values()), 2):
        for conflict in _differences(first, second):
            if conflict.topic not in allowed:
                return conflict
    return None


def rate_conflict(rates: Mapping[float, str]) -> Conflict | None:
    """`rates` names one dataset or store for each frame rate."""
    if not rates or max(rates) <= min(rates) * (1 + SAME_RATE):
        return None
    low, high = min(rates), max(rates)
    stated = f"{low:.3g} frames/s in {rates[low]} but {high:.3g} in {rates[high]}"
    return Conflict("rates", f"Chunks are counted in frames, and there are {stated}")


def unit_conflict(groups: Sequence[Extents], description: Description) -> Conflict | None:
    """Looks for episodes whose values are of another order than the rest."""
    groups = [group for group in groups if group.episodes]
    if not groups:
        return None
    names = [name for group in groups for name in group.episodes]
    bounds = np.concatenate([group.bounds for group in groups]).astype(np.float64)
    largest, travel = np.abs(bounds).max(axis=1), bounds[:, 1] - bounds[:, 0]
    for what, values in zip(("state", "action"), np.split(largest, [len(description.state)], axis=1), strict=True):
        # The upper quartile, because an arm can be idle and a gripper can have a unit of its own.
        sizes = np.quantile(values, 0.75, axis=1)
        if gap := _gap(sizes, UNIT_GAP, least=1e-3):
            return _other_units(f"The {what}", [(names[index], sizes[index]) for index in gap])
    # Whole datasets are compared too, since episodes in which a joint hardly moves can fill the gap.
    starts = np.cumsum([0, *(len(group.episodes) for group in groups[:-1])])
    by_owner = [g.owner for g in groups], np.maximum.reduceat(largest, starts), np.maximum.reduceat(travel, starts)
    for position, dimension in enumerate((*description.state, *description.action)):
        is_gripper = dimension.kind == "gripper"
        for owners, its_largest, its_travel in [by_owner] if is_gripper else [by_owner, (names, largest, travel)]:
            sizes = its_largest[:, position]
            if gap := _gap(sizes, GRIPPER_GAP, least=0.5) if is_gripper else _unit_gap(sizes, its_travel[:, position]):
                return _other_units(dimension.name, [(owners[index], sizes[index]) for index in gap])
    return None


def _unit_gap(sizes: Float[np.ndarray, " item"], travels: Float[np.ndarray, " item"]) -> tuple[int, int] | None:
    """A jump in one dimension, unless that only rests near zero on the lower side of it."""
    if not (gap := _gap(sizes, UNIT_GAP, least=AT_REST)):
        return None
    sides = (sizes >= AT_REST) & (sizes <= sizes[gap[0]]), sizes >= sizes[gap[1]]
    (low, low_travel), (high, high_travel) = ((np.median(sizes[side]), np.median(travels[side])) for side in sides)
    both_move = low_travel >= IN_MOTION and high_travel >= UNIT_GAP * low_travel
    # A hand that always points down has a roll of 3.14 or 180, and hardly moves in either unit.
    is_scaled = any(2 / 3 < high / low / f < 3 / 2 and high_travel <= 3 * f * low_travel for f in UNIT_FACTORS)
    return gap if both_move or is_scaled else None


def _gap(sizes: Float[np.ndarray, " item"], factor: float, least: float) -> tuple[int, int] | None:
    """The items on either side of a jump. Those under `least` are at rest, and show no unit."""
    order = sizes.argsort()
    order = order[sizes[order] >= least]
    lower, upper = sizes[order[:-1]], sizes[order[1:]]
    jumps = np.flatnonzero((upper > BEYOND_RADIANS) & (upper > factor * lower))
    return (int(order[jumps[0]]), int(order[jumps[0] + 1])) if len(jumps) else None


def _other_units(what: str, sides: Sequence[tuple[str, float]]) -> Conflict:
    ranges = " and ".join(f"{size:.3g} in {owner}" for owner, size in sides)
    return Conflict(
        "units", f"{what} ranges up to {ranges}. They seem to be in other units, such as radians and degrees"
    )


def _differences(first: Description, second: Description) -> Iterator[Conflict]:
    for what in ("state", "action"):
        for position, (ours, theirs) in enumerate(zip(getattr(first, what), getattr(second, what), strict=True)):
            if plain_name(ours) and plain_name(theirs) and plain_name(ours) != plain_name(theirs):
                text = f"is named {ours.name} in {first.owner} and {theirs.name} in {second.owner}"
                yield Conflict("names", f"Dimension {position} of the {what} {text}")
    pairs = list(zip(first.action, second.action, strict=True))
    for position, (ours, theirs) in enumerate(pairs):
        if contradict(ours, theirs):
            text = f"is {_stated(ours)} in {first.owner}, and {_stated(theirs)} in {second.owner}"
            yield Conflict("kinds", f"Dimension {position} of the action {text}")
    # With no names, this is how joints differ from poses: only one of them is what the state holds.
    for tracking, unrelated in ((first, second), (second, first)):
        both = zip(tracking.action, unrelated.action, strict=True)
        lone = [(one, other) for one, other in both if UNRELATED in other.evidence]
        counts = {
            "the state": sum(bool(one.tracks) for one, _ in lone),
            "the state's change": sum(one.evidence == TRACKS_CHANGE and other.kind == "unknown" for one, other in lone),
        }
        for what in (what for what, count in counts.items() if 2 * count > len(pairs)):
            yield Conflict("names", f"The action tracks {what} in {tracking.owner}, and does not in {unrelated.owner}")
    moved = [
        f"Dimension {position} of the action tracks {ours.tracks[0]}[{ours.tracks[1]}] in {first.owner}, and "
        f"{theirs.tracks[0]}[{theirs.tracks[1]}] in {second.owner}"
        for position, (ours, theirs) in enumerate(pairs)
        if ours.tracks and theirs.tracks and ours.tracks != theirs.tracks
    ]
    if len(moved) > 1:  # Another order moves at least two.
        yield Conflict("names", f"{moved[0]}, so they seem to be in another order")


def _stated(dimension: Dimension) -> str:
    return f"a {dimension.kind} ({dimension.evidence})" if dimension.evidence else f"a {dimension.kind}"
