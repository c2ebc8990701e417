"""Finds what must not be mixed in one store or one run.

That is other frame rates, other units, and dimensions that mean different things.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from evoscene_schemas.format.robot import TRACKS_CHANGE, UNRELATED, Dimension, contradict, plain_name

Mix = Literal["rates", "units", "names"]

SAME_RATE = 0.05  # Frame rates that differ by no more than this fraction count as one.
BEYOND_RADIANS = 7  # No angle in radians is larger, and no reach in metres.
UNIT_GAP = 10  # Degrees are 57 times radians, and episodes in one unit leave no such gap between them.
GRIPPER_GAP = 30
AT_REST = 0.05  # A smaller value shows no unit.
IN_MOTION = 0.2  # A travel that is more than an encoder's jitter.
UNIT_FACTORS = (180 / np.pi, 1000)  # From radians to degrees, and from metres to millimetres.


class Conflict(NamedTuple):
    """Gives one reason why some data should not be mixed. The user can allow any topic that is a `Mix`."""

    topic: Mix | Literal["kinds"]
    text: str


@dataclass(frozen=True)
class Description:
    """Describes the state and the action of a dataset or a store."""

    owner: str  # The name of that dataset or store, for messages.
    state: Sequence[Dimension]
    action: Sequence[Dimension]


@dataclass(frozen=True)
class Extents:
    """Holds the range of each dimension's values, for each episode of a dataset or a store."""

    owner: str
    episodes: Sequence[str]
    bounds: Float[np.ndarray, "episode 2 state+action"]  # The least and the greatest value.

    @classmethod
    def of(cls, owner: str, spans: Mapping[str, slice], *vectors: Float[np.ndarray, "rows _"]) -> "Extents":
        """Measures these vectors, joined end to end. `spans` gives each episode's rows."""
        bounds = []
        for span in spans.values():
            least = np.concatenate([vector[span].min(axis=0) for vector in vectors])
            greatest = np.concatenate([vector[span].max(axis=0) for vector in vectors])
            bounds.append([least, greatest])
        width = sum(vector.shape[1] for vector in vectors)
        return cls(owner, list(spans), np.array(bounds).reshape(len(spans), 2, width))


def rate_conflict(rates: Mapping[float, str]) -> Conflict | None:
    """Compares frame rates. `rates` names one dataset or store for each rate."""
    if not rates:
        return None
    low, high = min(rates), max(rates)
    if high <= low * (1 + SAME_RATE):
        return None
    stated = f"{low:.3g} frames/s in {rates[low]} but {high:.3g} in {rates[high]}"
    return Conflict("rates", f"Chunks are counted in frames, and there are {stated}")


def meaning_conflict(descriptions: Sequence[Description], allowed: Collection[str]) -> Conflict | None:
    """Returns the first difference in what the dimensions mean, unless its topic is allowed.

    The vectors must have equal widths.
    """
    for first, second in combinations(_distinct(descriptions), 2):
        for conflict in _differences(first, second):
            if conflict.topic not in allowed:
                return conflict
    return None


def _distinct(descriptions: Sequence[Description]) -> list[Description]:
    """Keeps one of each description, since thousands of datasets have few ways to describe a robot.

    Going backwards leaves each with its first owner.
    """
    by_dimensions = {}
    for description in reversed(descriptions):
        by_dimensions[tuple(description.state), tuple(description.action)] = description
    return list(reversed(by_dimensions.values()))


def _differences(first: Description, second: Description) -> Iterator[Conflict]:
    yield from _name_differences(first, second, "state")
    yield from _name_differences(first, second, "action")
    yield from _kind_differences(first, second)
    yield from _tracking_differences(first, second)
    yield from _tracking_differences(second, first)
    yield from _order_differences(first, second)


def _name_differences(first: Description, second: Description, vector: str) -> Iterator[Conflict]:
    pairs = zip(getattr(first, vector), getattr(second, vector), strict=True)
    for position, (one, other) in enumerate(pairs):
        name = plain_name(one)
        other_name = plain_name(other)
        if name and other_name and name != other_name:
            text = f"is named {one.name} in {first.owner} and {other.name} in {second.owner}"
            yield Conflict("names", f"Dimension {position} of the {vector} {text}")


def _kind_differences(first: Description, second: Description) -> Iterator[Conflict]:
    for position, (one, other) in enumerate(zip(first.action, second.action, strict=True)):
        if contradict(one, other):
            text = f"is {_describe_kind(one)} in {first.owner}, and {_describe_kind(other)} in {second.owner}"
            yield Conflict("kinds", f"Dimension {position} of the action {text}")


def _describe_kind(dimension: Dimension) -> str:
    if dimension.evidence:
        return f"a {dimension.kind} ({dimension.evidence})"
    return f"a {dimension.kind}"


def _tracking_differences(first: Description, second: Description) -> Iterator[Conflict]:
    """Finds an action that mostly follows the state in the first description, and not in the second.

    With no names, this is how joints differ from poses: only one of them is what the state holds.
    """
    counts = {"the state": 0, "the state's change": 0}
    for one, other in zip(first.action, second.action, strict=True):
        if UNRELATED not in other.evidence:
            continue
        if one.tracks:
            counts["the state"] += 1
        if one.evidence == TRACKS_CHANGE and other.kind == "unknown":
            counts["the state's change"] += 1
    for tracked, count in counts.items():
        if 2 * count > len(first.action):
            yield Conflict("names", f"The action tracks {tracked} in {first.owner}, and does not in {second.owner}")


def _order_differences(first: Description, second: Description) -> Iterator[Conflict]:
    moved = []
    for position, (one, other) in enumerate(zip(first.action, second.action, strict=True)):
        if one.tracks and other.tracks and one.tracks != other.tracks:
            signal, place = one.tracks
            other_signal, other_place = other.tracks
            moved.append(
                f"Dimension {position} of the action tracks {signal}[{place}] in {first.owner}, and "
                f"{other_signal}[{other_place}] in {second.owner}"
            )
    if len(moved) > 1:  # Another order moves at least two.
        yield Conflict("names", f"{moved[0]}, so they seem to be in another order")


class _Ranges(NamedTuple):
    """How large each dimension gets, and how far it moves, in some episodes or datasets."""

    names: Sequence[str]
    largest: Float[np.ndarray, "item state+action"]
    travel: Float[np.ndarray, "item state+action"]


def unit_conflict(groups: Sequence[Extents], description: Description) -> Conflict | None:
    """Looks for episodes whose values are of another order of magnitude than the rest."""
    groups = [group for group in groups if group.episodes]
    if not groups:
        return None
    episodes = _episode_ranges(groups)
    conflict = _vector_unit_conflict(episodes, len(description.state))
    if conflict:
        return conflict

    # Whole datasets are compared too, since episodes in which a joint hardly moves can fill the gap.
    datasets = _dataset_ranges(groups, episodes)
    for position, dimension in enumerate((*description.state, *description.action)):
        conflict = _dimension_unit_conflict(datasets, position, dimension)
        if not conflict and dimension.kind != "gripper":
            conflict = _dimension_unit_conflict(episodes, position, dimension)
        if conflict:
            return conflict
    return None


def _episode_ranges(groups: Sequence[Extents]) -> _Ranges:
    names: list[str] = []
    for group in groups:
        names.extend(group.episodes)
    bounds = np.concatenate([group.bounds for group in groups]).astype(np.float64)
    return _Ranges(names, largest=np.abs(bounds).max(axis=1), travel=bounds[:, 1] - bounds[:, 0])


def _dataset_ranges(groups: Sequence[Extents], episodes: _Ranges) -> _Ranges:
    """Takes the maximum over each group's episodes."""
    episode_counts = [len(group.episodes) for group in groups]
    first_episodes = np.cumsum([0, *episode_counts[:-1]])
    return _Ranges(
        names=[group.owner for group in groups],
        largest=np.maximum.reduceat(episodes.largest, first_episodes),
        travel=np.maximum.reduceat(episodes.travel, first_episodes),
    )


def _vector_unit_conflict(episodes: _Ranges, state_width: int) -> Conflict | None:
    """Compares the episodes by their state as a whole, and then by their action."""
    vectors = {
        "The state": episodes.largest[:, :state_width],
        "The action": episodes.largest[:, state_width:],
    }
    for subject, largest in vectors.items():
        # The upper quartile, because an arm can be idle and a gripper can have a unit of its own.
        sizes = np.quantile(largest, 0.75, axis=1)
        gap = _find_gap(sizes, UNIT_GAP, least=1e-3)
        if gap:
            return _other_units(subject, episodes.names, sizes, gap)
    return None


def _dimension_unit_conflict(ranges: _Ranges, position: int, dimension: Dimension) -> Conflict | None:
    sizes = ranges.largest[:, position]
    if dimension.kind == "gripper":
        gap = _find_gap(sizes, GRIPPER_GAP, least=0.5)
    else:
        gap = _find_unit_gap(sizes, ranges.travel[:, position])
    if not gap:
        return None
    return _other_units(dimension.name, ranges.names, sizes, gap)


def _find_unit_gap(sizes: Float[np.ndarray, " item"], travels: Float[np.ndarray, " item"]) -> tuple[int, int] | None:
    """Finds a jump in one dimension, unless that dimension only rests near zero on the lower side of it."""
    gap = _find_gap(sizes, UNIT_GAP, least=AT_REST)
    if not gap:
        return None
    below, above = gap
    is_low = (sizes >= AT_REST) & (sizes <= sizes[below])
    is_high = sizes >= sizes[above]
    low_travel = np.median(travels[is_low])
    high_travel = np.median(travels[is_high])
    if low_travel >= IN_MOTION and high_travel >= UNIT_GAP * low_travel:
        return gap

    # A hand that always points down has a roll of 3.14 or 180, and hardly moves in either unit.
    size_ratio = np.median(sizes[is_high]) / np.median(sizes[is_low])
    for factor in UNIT_FACTORS:
        is_near_factor = 2 / 3 < size_ratio / factor < 3 / 2
        if is_near_factor and high_travel <= 3 * factor * low_travel:
            return gap
    return None


def _find_gap(sizes: Float[np.ndarray, " item"], factor: float, least: float) -> tuple[int, int] | None:
    """Returns the items on either side of the first jump by `factor` among the sorted sizes.

    Items under `least` are at rest, and show no unit.
    """
    order = sizes.argsort()
    order = order[sizes[order] >= least]
    lower = sizes[order[:-1]]
    upper = sizes[order[1:]]
    jumps = np.flatnonzero((upper > BEYOND_RADIANS) & (upper > factor * lower))
    if len(jumps) == 0:
        return None
    first_jump = jumps[0]
    return int(order[first_jump]), int(order[first_jump + 1])


def _other_units(
    subject: str, names: Sequence[str], sizes: Float[np.ndarray, " item"], gap: tuple[int, int]
) -> Conflict:
    below, above = gap
    return Conflict(
        "units",
        f"{subject} ranges up to {sizes[below]:.3g} in {names[below]} and {sizes[above]:.3g} in {names[above]}. "
        "They seem to be in other units, such as radians and degrees",
    )
