"""Two arms at a table.

A seed decides the whole layout, and a task decides what the right hand has to do there.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Float

from evoscene_demo.world.arm import GRIPPER, Arm, Point, position

Colour = tuple[int, int, int]
# As in RoboTwin: left arm 6, left gripper, right arm 6, right gripper.
JointVector = Float[np.ndarray, "14"]

ARMS = (Arm(-0.27, -0.12), Arm(0.27, -0.12))
LEFT = 0  # Indices into `ARMS` and `World.joints`.
RIGHT = 1
LEFT_HAND_AT = np.array([-0.2, 0.1, 0.24])  # The left hand only watches.
SPACING = 4  # Steps from one chunk to the next. The tasks are paced by it.
BLOCK_SIDE = 0.05
BLOCK_SIZE = (BLOCK_SIDE, BLOCK_SIDE, BLOCK_SIDE)
JOINT_SPEED = 0.5  # The most that a joint moves in one step.
GRIP_THRESHOLD = 0.5  # A gripper that closes past this holds what is between its fingers.
GRASP_RANGE = 0.045  # How near the fingertips must be to an object's centre to hold it.
PUSH_METRES = (0.02, 0.08)  # How far a disturbance of a demonstration moves things.

BLOCK_COLOURS: list[Colour] = [(226, 58, 48), (240, 110, 30), (222, 48, 130)]
TABLE_COLOURS: list[Colour] = [
    (214, 178, 134),
    (188, 156, 116),
    (226, 204, 168),
    (170, 184, 190),
    (178, 194, 168),
]


@dataclass
class SceneObject:
    """An upright box, such as a block, a post or a cup."""

    centre: Point
    size: tuple[float, float, float]
    colour: Colour


class Waypoint(NamedTuple):
    """Where the scripted expert takes the right hand next, and in how many steps."""

    steps: int
    tip: Point
    roll: float
    gripper: float


class World(ABC):
    """The state of one episode. Each task is a subclass.

    There is no physics: joints follow their targets, and a gripped object follows the hand.
    """

    instruction: ClassVar[str]
    step_limit: ClassVar[int]
    disturbed_steps: ClassVar[tuple[int, ...]]  # After one of these, a demonstration may be disturbed.

    def __init__(self, seed: int, home: Point, gripper: float) -> None:
        self.random = np.random.default_rng(seed)
        self.table_colour = TABLE_COLOURS[self.random.integers(len(TABLE_COLOURS))]
        self.block_colour = BLOCK_COLOURS[self.random.integers(len(BLOCK_COLOURS))]
        light_x, light_y = self.random.uniform(-0.3, 0.3, size=2)
        self.light = np.array([light_x, light_y, 1.0])  # Points towards the lamp.
        self.home = home + self.random.uniform(-0.01, 0.01, size=3)

        left_joints = ARMS[LEFT].reach(LEFT_HAND_AT, roll=0, gripper=1)
        right_joints = ARMS[RIGHT].reach(self.home, roll=0, gripper=gripper)
        self.joints = np.stack([left_joints, right_joints])  # [arm, 7]
        self.held: SceneObject | None = None
        self.succeeded: bool | None = None  # None until it is decided, and then it stays.

    @property
    def joint_vector(self) -> JointVector:
        """The joints of both arms in one vector."""
        return self.joints.flatten()

    @property
    def tip(self) -> Point:
        """The point between the right hand's fingertips."""
        return position(ARMS[RIGHT].tip(self.joints[RIGHT]))

    def step(self, action: JointVector) -> JointVector:
        """Moves the joints one step towards these targets, and returns where they are then."""
        start = self.tip
        was_open = self._is_gripper_open()
        wanted_change = np.reshape(action, (2, 7)) - self.joints
        self.joints = self.joints + np.clip(wanted_change, -JOINT_SPEED, JOINT_SPEED)
        self.joints[:, GRIPPER] = self.joints[:, GRIPPER].clip(0, 1)
        tip = self.tip
        is_open = self._is_gripper_open()

        if was_open and not is_open:
            self.held = self._object_near(tip)
        if self.held is not None:
            self.held.centre = tip
        released = None
        if is_open:
            released = self.held
            self.held = None

        verdict = self._judge(start, tip, released)
        if self.succeeded is None:
            self.succeeded = verdict
        return self.joint_vector

    @abstractmethod
    def objects(self) -> list[SceneObject]:
        """Lists all that can be seen on the table."""

    @abstractmethod
    def plan(self) -> list[Waypoint]:
        """Lists the expert's waypoints through the task."""

    @abstractmethod
    def disturb(self, step: int) -> None:
        """Changes the scene at random after this step, in a way that the expert can recover from."""

    def _random_push(self) -> Point:
        angle = self.random.uniform(0, 2 * np.pi)
        return self.random.uniform(*PUSH_METRES) * np.array([np.cos(angle), np.sin(angle), 0])

    @abstractmethod
    def _judge(self, start: Point, tip: Point, released: SceneObject | None) -> bool | None:
        """Follows one step of the hand from `start` to `tip`.

        Returns True if that step won the task, False if it lost it, and None if it did neither.
        """

    def _is_gripper_open(self) -> bool:
        return self.joints[RIGHT, GRIPPER] > GRIP_THRESHOLD

    def _object_near(self, tip: Point) -> SceneObject | None:
        for candidate in self.objects():
            if np.linalg.norm(candidate.centre - tip) < GRASP_RANGE:
                return candidate
        return None
