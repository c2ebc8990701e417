"""What must not be mixed in one store or one run: frame rates, units, and dimensions that mean different things."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from evoscene_schemas.robot import UNRELATED, Dimension, contradict, plain_name

Mix = Literal["rates", "units", "names"]

SAME_RATE = 0.05
BEYOND_RADIANS = 7  # No angle in radians is larger, and no reach in metres.
UNIT_GAP = 10  # Degrees are 57 times radians, and episodes in one unit leave no such gap between them.
GRIPPER_GAP = 30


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
    """How large the values of some episodes get."""

    owner: str
    episodes: Sequence[str]
    largest: Float[np.ndarray, "episode state+action"]  # In absolute value.

    @classmethod
    def of(cls, owner: str, spans: Mapping[str, slice], *vectors: Float[np.ndarray, "rows _"]) -> "Extents":
        rows = [np.concatenate([np.abs(vector[span]).max(axis=0) for vector in vectors]) for span in spans.values()]
        return cls(owner, list(spans), np.array(rows).reshape(len(spans), sum(v.shape[1] for v in vectors)))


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
    largest = np.concatenate([group.largest for group in groups])
    for what, values in zip(("state", "action"), np.split(largest, [len(description.state)], axis=1), strict=True):
        # The upper quartile, because an arm can be idle and a gripper can have a unit of its own.
        sizes = np.quantile(values, 0.75, axis=1)
        if gap := _gap(sizes, UNIT_GAP, least=1e-3):
            return _other_units(f"The {what}", [(names[index], sizes[index]) for index in gap])
    for position, dimension in enumerate((*description.state, *description.action)):
        sizes = np.array([group.largest[:, position].max() for group in groups])
        if dimension.kind == "gripper" and (gap := _gap(sizes, GRIPPER_GAP, least=0.5)):
            return _other_units(dimension.name, [(groups[index].owner, sizes[index]) for index in gap])
    return None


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
        if 2 * sum(bool(one.tracks) and other.evidence == UNRELATED for one, other in both) > len(pairs):
            yield Conflict(
                "names", f"The action tracks the state in {tracking.owner}, and does not in {unrelated.owner}"
            )


def _stated(dimension: Dimension) -> str:
    return f"a {dimension.kind} ({dimension.evidence})" if dimension.evidence else f"a {dimension.kind}"
