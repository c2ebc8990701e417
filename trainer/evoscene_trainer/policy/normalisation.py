"""Converts between the robot's states and actions and the network's normalised, padded vectors.

The network's vectors have a fixed width. Each of the robot's dimensions has one place in them, and
the places that are left over hold zeros.
"""

from collections.abc import Sequence
from itertools import count
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float

from evoscene_schemas.format.record import Record
from evoscene_schemas.format.robot import Dimension, words

Layout = Literal["flat", "grouped", "arms"]
Side = Literal["left", "right"]

JOINT_PLACES = range(14)
GRIPPER_PLACES = range(14, 16)
PLACES_PER_ARM = 7
FIRST_OTHER_PLACE = 30  # LingBot-VLA was pretrained with the hands' poses at 16 to 29.
LIMIT = 5.0  # No normalised value of the training data lies further from zero.


def places(dimensions: Sequence[Dimension], layout: Layout) -> tuple[int, ...]:
    """Returns the index in the network's vector for each of the robot's dimensions.

    flat      in the robot's own order
    grouped   the joints from 0, two grippers at 14 and 15, and all else after those
    arms      as LingBot-VLA was pretrained: 7 places for each arm, the grippers at 14 and 15, and
              all else from 30
    """
    if layout == "flat":
        return tuple(range(len(dimensions)))
    if layout == "arms":
        return _places_by_arm(dimensions)
    return _places_by_kind(dimensions)


def _places_by_kind(dimensions: Sequence[Dimension]) -> tuple[int, ...]:
    free_joints = list(JOINT_PLACES)
    free_grippers = list(GRIPPER_PLACES)
    other_places = count(GRIPPER_PLACES.stop)
    assigned = []
    for dimension in dimensions:
        if dimension.kind in ("position", "unknown") and free_joints:
            assigned.append(free_joints.pop(0))
        elif dimension.kind == "gripper" and free_grippers:
            assigned.append(free_grippers.pop(0))
        else:
            assigned.append(next(other_places))
    return tuple(assigned)


def _places_by_arm(dimensions: Sequence[Dimension]) -> tuple[int, ...]:
    sides = _sides(dimensions)
    joints = list(JOINT_PLACES)
    grippers = list(GRIPPER_PLACES)
    if "right" in sides:
        free_joints = {"left": joints[:PLACES_PER_ARM], "right": joints[PLACES_PER_ARM:]}
        free_grippers = {"left": grippers[:1], "right": grippers[1:]}
    else:  # One arm, or two that nothing tells apart.
        free_joints = {"left": joints}
        free_grippers = {"left": grippers}

    other_places = count(FIRST_OTHER_PLACE)
    assigned = []
    for dimension, side in zip(dimensions, sides, strict=True):
        if side is None or dimension.kind == "velocity":
            free = []
        elif dimension.kind == "gripper":
            free = free_grippers[side]
        else:
            free = free_joints[side]
        assigned.append(free.pop(0) if free else next(other_places))
    return tuple(assigned)


def _sides(dimensions: Sequence[Dimension]) -> list[Side | None]:
    """Finds each dimension's arm: by its name, or else by the gripper that ends each run of joints."""
    named = [_side_in_name(dimension.name) for dimension in dimensions]
    if "left" in named and "right" in named:
        return named

    grippers = [index for index, dimension in enumerate(dimensions) if dimension.kind == "gripper"]
    has_two_arms = len(grippers) == 2 and 0 < grippers[0] < grippers[1] - 1
    sides: list[Side | None] = []
    for index in range(len(dimensions)):
        if not has_two_arms or index <= grippers[0]:
            sides.append("left")
        elif index <= grippers[1]:
            sides.append("right")
        else:
            sides.append(None)
    return sides


def _side_in_name(name: str) -> Side | None:
    for word in words(name):
        if word == "left":
            return "left"
        if word == "right":
            return "right"
    return None


class Vector(Record):
    """How a state or an action is normalised, as (x - centre) / spread, and where its values go.

    A dimension that never moved in training has spread 0. The network sees 0 there, and the robot
    gets the constant.
    """

    signals: tuple[str, ...]
    dimensions: tuple[Dimension, ...]
    centre: tuple[float, ...]
    spread: tuple[float, ...]
    places: tuple[int, ...]

    def pack(self, raw: Float[np.ndarray, "*batch dimension"], width: int) -> Float[np.ndarray, "*batch width"]:
        """Normalises the robot's values, and puts them at their places in a vector of zeros."""
        divisor = np.where(self.spread, self.spread, np.inf)  # A constant dimension becomes 0.
        packed = np.zeros((*raw.shape[:-1], width), np.float32)
        packed[..., self.places] = (raw - np.array(self.centre)) / divisor
        return packed

    def unpack(self, packed: Float[np.ndarray, "*batch width"]) -> Float[np.ndarray, "*batch dimension"]:
        """Turns the network's vector back into the robot's units and order."""
        raw = packed[..., self.places] * np.array(self.spread) + np.array(self.centre)
        return raw.astype(np.float32)

    def mask(self, width: int) -> Bool[np.ndarray, " width"]:
        """Marks the places that hold one of the robot's dimensions."""
        return np.isin(np.arange(width), self.places)


def action_origin(
    state: Float[np.ndarray, "*batch state"], relative_to: Sequence[int | None]
) -> Float[np.ndarray, "*batch 1 action"]:
    """Returns what a chunk's actions are measured from: the state at its start, or zero."""
    is_relative = [index is not None for index in relative_to]
    state_indices = [0 if index is None else index for index in relative_to]
    return np.where(is_relative, state[..., None, state_indices], 0)
