"""Between the robot's states and actions and the network's normalised, padded vectors."""

from collections.abc import Sequence
from itertools import count
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float

from evoscene_schemas.format.record import Record
from evoscene_schemas.format.robot import Dimension, words

Layout = Literal["flat", "grouped", "arms"]
ARM_PLACES, GRIPPER_PLACES = 14, 2
SIDES, PLACES_PER_ARM = ("left", "right"), 7
FIRST_OTHER_PLACE = 30  # LingBot-VLA was pretrained with the hands' poses at 16 to 29.
LIMIT = 5.0  # No normalised value of the training data lies further from zero.


def places(dimensions: Sequence[Dimension], layout: Layout) -> tuple[int, ...]:
    """Where each dimension goes. Grouped: the arms from 0, two grippers at 14 and 15, and all else after those."""
    if layout == "flat":
        return tuple(range(len(dimensions)))
    if layout == "arms":
        return _by_arm(dimensions)
    reserved = ARM_PLACES + GRIPPER_PLACES
    arms, grippers = iter(range(ARM_PLACES)), iter(range(ARM_PLACES, reserved))
    free = {"position": arms, "unknown": arms, "gripper": grippers, "velocity": iter(())}
    rest = iter(range(reserved, reserved + len(dimensions)))
    found = (next(free[dimension.kind], None) for dimension in dimensions)
    return tuple(next(rest) if place is None else place for place in found)


def _by_arm(dimensions: Sequence[Dimension]) -> tuple[int, ...]:
    """As LingBot-VLA was pretrained: 7 places for each arm, the grippers at 14 and 15, and all else from 30."""
    sides = _sides(dimensions)
    joints = [iter(range(side * PLACES_PER_ARM, (side + 1) * PLACES_PER_ARM)) for side in range(len(SIDES))]
    grippers = [iter([ARM_PLACES + side]) for side in range(len(SIDES))]
    if 1 not in sides:  # One arm, or two that nothing tells apart.
        joints[0], grippers[0] = iter(range(ARM_PLACES)), iter(range(ARM_PLACES, ARM_PLACES + GRIPPER_PLACES))
    rest, found = count(FIRST_OTHER_PLACE), []
    for dimension, side in zip(dimensions, sides, strict=True):
        free = grippers if dimension.kind == "gripper" else joints
        place = None if side is None or dimension.kind == "velocity" else next(free[side], None)
        found.append(next(rest) if place is None else place)
    return tuple(found)


def _sides(dimensions: Sequence[Dimension]) -> list[int | None]:
    """Each dimension's arm, by its name, or else by the gripper that ends each of two runs of joints."""
    named = [next((SIDES.index(word) for word in words(d.name) if word in SIDES), None) for d in dimensions]
    if {0, 1} <= set(named):
        return named
    ends = [index for index, dimension in enumerate(dimensions) if dimension.kind == "gripper"]
    if len(ends) == len(SIDES) and 0 < ends[0] < ends[1] - 1:
        return [0 if index <= ends[0] else 1 if index <= ends[1] else None for index in range(len(dimensions))]
    return [0] * len(dimensions)


class Vector(Record):
    """A state or an action, normalised as (x - centre) / spread.

    A dimension that never moved in training has spread 0. The network sees 0 there, and the robot gets the constant.
    """

    signals: tuple[str, ...]
    dimensions: tuple[Dimension, ...]
    centre: tuple[float, ...]
    spread: tuple[float, ...]
    places: tuple[int, ...]

    def pack(self, raw: Float[np.ndarray, "*batch dimension"], width: int) -> Float[np.ndarray, "*batch width"]:
        packed = np.zeros((*raw.shape[:-1], width), np.float32)
        packed[..., self.places] = (raw - np.array(self.centre)) / np.where(self.spread, self.spread, np.inf)
        return packed

    def unpack(self, packed: Float[np.ndarray, "*batch width"]) -> Float[np.ndarray, "*batch dimension"]:
        return (packed[..., self.places] * np.array(self.spread) + np.array(self.centre)).astype(np.float32)

    def mask(self, width: int) -> Bool[np.ndarray, " width"]:
        return np.isin(np.arange(width), self.places)


def action_origin(
    state: Float[np.ndarray, "*batch state"], relative_to: Sequence[int | None]
) -> Float[np.ndarray, "*batch 1 action"]:
    """What a chunk's actions are measured from: a dimension of the state at its start, or zero."""
    paired = state[..., None, [index or 0 for index in relative_to]]
    return np.where([index is not None for index in relative_to], paired, 0)
