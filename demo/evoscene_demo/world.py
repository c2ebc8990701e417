"""Two arms at a table, with blocks to stack on a plate. A seed decides the whole layout."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from evoscene_demo.arm import Arm, Point, Pose, Z, moved, turned

Colour = tuple[int, int, int]
JointVector = Float[np.ndarray, "14"]  # As in RoboTwin: left arm 6, left gripper, right arm 6, right gripper.

ARMS = (Arm(-0.27, -0.12), Arm(0.27, -0.12))
BLOCK = 0.045
PLATE_RADIUS = 0.065
JOINT_SPEED = 0.5  # The most that a joint moves in one step.
GRIP = 0.5  # A gripper that closes past this holds the block between its fingers.
GRASP_RANGE = 0.02

BLOCK_COLOURS: dict[str, Colour] = {
    "red": (226, 68, 58),
    "green": (62, 168, 98),
    "blue": (54, 116, 220),
    "yellow": (246, 200, 56),
    "purple": (148, 92, 200),
}
TABLE_COLOURS: list[Colour] = [(214, 178, 134), (188, 146, 106), (226, 204, 168), (170, 184, 190), (178, 194, 168)]


@dataclass
class Block:
    colour: str
    pose: Pose

    @property
    def centre(self) -> Point:
        return self.pose[:3, 3]

    @property
    def heading(self) -> float:
        return float(np.arctan2(self.pose[1, 0], self.pose[0, 0]))


class World:
    """Kinematic: joints follow their targets, a gripped block follows the hand, and a released one drops straight."""

    def __init__(self, seed: int = 0) -> None:
        self.reset(seed)

    def reset(self, seed: int) -> JointVector:
        random = np.random.default_rng(seed)
        self.table_colour = TABLE_COLOURS[random.integers(len(TABLE_COLOURS))]
        self.light = np.array([*random.uniform(-0.45, 0.45, size=2), 1.0])  # Towards the lamp.
        self.plate = np.array([random.uniform(-0.04, 0.04), random.uniform(0.12, 0.2), 0])

        # One block in front of each arm, and one at the back that is not asked for.
        places = [(side * random.uniform(0.15, 0.28), random.uniform(0.1, 0.23)) for side in (-1, 1)]
        places.append((random.uniform(-0.25, 0.25), random.uniform(0.32, 0.38)))
        self.blocks = [
            Block(str(colour), moved(x, y, BLOCK / 2) @ turned(Z, random.uniform(0, np.pi / 2)))
            for colour, (x, y) in zip(random.permutation(list(BLOCK_COLOURS)), places, strict=False)
        ]
        self.order = [int(side) for side in random.permutation(2)]  # The bottom block, then the top one.

        starts = [np.array([arm.x, 0.08, 0.17]) + random.uniform(-0.02, 0.02, size=3) for arm in ARMS]
        self.joints = np.stack([arm.reach(start, 0, 1) for arm, start in zip(ARMS, starts, strict=True)])
        self._held: dict[int, tuple[Block, Pose]] = {}  # By arm: the block, and its pose as seen from the fingertips.
        return self.joint_vector

    def step(self, action: JointVector) -> JointVector:
        """Moves towards these joint targets."""
        was_open = self.joints[:, 6] > GRIP
        self.joints = self.joints + np.clip(np.reshape(action, (2, 7)) - self.joints, -JOINT_SPEED, JOINT_SPEED)
        self.joints[:, 6] = self.joints[:, 6].clip(0, 1)
        for side, arm in enumerate(ARMS):
            tip, is_open = arm.tip(self.joints[side]), self.joints[side, 6] > GRIP
            if side in self._held:
                block, in_hand = self._held[side]
                block.pose = tip @ in_hand
                if is_open:
                    del self._held[side]
                    self._drop(block)
            elif was_open[side] and not is_open:
                self._grasp(side, tip)
        return self.joint_vector

    @property
    def joint_vector(self) -> JointVector:
        return self.joints.flatten()

    @property
    def instructions(self) -> list[str]:
        """The task, in several wordings."""
        bottom, top = (self.blocks[side].colour for side in self.order)
        return [
            f"Put the {bottom} block on the plate, then stack the {top} block on it.",
            f"Stack the {top} block on the {bottom} block, on the plate.",
            f"Build a tower on the plate: {bottom} first, then {top}.",
            f"On the plate, place {bottom} at the bottom and {top} on top.",
        ]

    @property
    def succeeded(self) -> bool:
        bottom, top = (self.blocks[side] for side in self.order)
        on_plate = np.linalg.norm((bottom.centre - self.plate)[:2]) < PLATE_RADIUS
        return bool(not self._held and on_plate and _is_over(top, bottom))

    def _grasp(self, side: int, tip: Pose) -> None:
        for block in self.blocks:
            if np.linalg.norm(block.centre - tip[:3, 3]) < GRASP_RANGE:
                self._held[side] = block, np.linalg.inv(tip) @ block.pose

    def _drop(self, block: Block) -> None:
        x, y, _ = block.centre
        heights = [other.centre[2] + BLOCK for other in self.blocks if _is_over(block, other)]
        block.pose = moved(x, y, max(heights, default=BLOCK / 2)) @ turned(Z, block.heading)


def _is_over(block: Block, other: Block) -> bool:
    offset = block.centre - other.centre
    return bool(offset[2] > BLOCK / 2 and np.linalg.norm(offset[:2]) < BLOCK / 2)
