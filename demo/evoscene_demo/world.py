"""Two arms at a table. A seed decides the whole layout, and a task decides what the right hand has to do there."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Float

from evoscene_demo.arm import Arm, Point

Colour = tuple[int, int, int]
JointVector = Float[np.ndarray, "14"]  # As in RoboTwin: left arm 6, left gripper, right arm 6, right gripper.

ARMS = (Arm(-0.27, -0.12), Arm(0.27, -0.12))
RIGHT = 1
LEFT_HAND_AT = np.array([-0.2, 0.1, 0.24])  # It only watches.
SPACING = 4  # Steps from one chunk to the next. The tasks are paced by it.
BLOCK = 0.05
JOINT_SPEED = 0.5  # The most that a joint moves in one step.
GRIP = 0.5  # A gripper that closes past this holds what is between its fingers.
GRASP_RANGE = 0.045

BLOCK_COLOURS: list[Colour] = [(226, 58, 48), (240, 110, 30), (222, 48, 130)]
TABLE_COLOURS: list[Colour] = [(214, 178, 134), (188, 156, 116), (226, 204, 168), (170, 184, 190), (178, 194, 168)]


@dataclass
class Thing:
    """An upright box."""

    centre: Point
    size: tuple[float, float, float]
    colour: Colour


class Waypoint(NamedTuple):
    """Where the scripted expert takes the right hand next."""

    steps: int
    tip: Point
    roll: float
    gripper: float


class World(ABC):
    """Kinematic: joints follow their targets, and a gripped thing follows the hand."""

    instruction: ClassVar[str]
    step_limit: ClassVar[int]

    def __init__(self, seed: int, home: Point, gripper: float) -> None:
        self.random = np.random.default_rng(seed)
        self.table_colour = TABLE_COLOURS[self.random.integers(len(TABLE_COLOURS))]
        self.block_colour = BLOCK_COLOURS[self.random.integers(len(BLOCK_COLOURS))]
        self.light = np.array([*self.random.uniform(-0.3, 0.3, size=2), 1.0])  # Towards the lamp.
        self.home = home + self.random.uniform(-0.01, 0.01, size=3)
        self.joints = np.stack([ARMS[0].reach(LEFT_HAND_AT, 0, 1), ARMS[RIGHT].reach(self.home, 0, gripper)])
        self.held: Thing | None = None
        self.succeeded: bool | None = None  # None until it is decided, and then it stays.

    @property
    def joint_vector(self) -> JointVector:
        return self.joints.flatten()

    @property
    def tip(self) -> Point:
        """Between the right hand's fingertips."""
        return ARMS[RIGHT].tip(self.joints[RIGHT])[:3, 3]

    def step(self, action: JointVector) -> JointVector:
        """Moves towards these joint targets."""
        start, was_open = self.tip, self.joints[RIGHT, 6] > GRIP
        self.joints = self.joints + np.clip(np.reshape(action, (2, 7)) - self.joints, -JOINT_SPEED, JOINT_SPEED)
        self.joints[:, 6] = self.joints[:, 6].clip(0, 1)
        tip, is_open = self.tip, self.joints[RIGHT, 6] > GRIP
        if was_open and not is_open:
            near = (thing for thing in self.things() if np.linalg.norm(thing.centre - tip) < GRASP_RANGE)
            self.held = next(near, None)
        if self.held:
            self.held.centre = tip
        released, self.held = (self.held, None) if is_open else (None, self.held)
        verdict = self._judge(start, tip, released)
        if self.succeeded is None:
            self.succeeded = verdict
        return self.joint_vector

    @abstractmethod
    def things(self) -> list[Thing]:
        """All that can be seen on the table."""

    @abstractmethod
    def plan(self) -> list[Waypoint]:
        """The expert's way through the task."""

    @abstractmethod
    def _judge(self, start: Point, tip: Point, released: Thing | None) -> bool | None:
        """Follows one step of the hand from `start` to `tip`. Returns whether that won or lost the task, if either."""
