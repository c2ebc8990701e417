"""A six-joint arm with a parallel gripper.

The world's x points right, y away from the robot and z up from the table, in metres. Each link lies along its own x.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

Point = Float[np.ndarray, "3"]
Pose = Float[np.ndarray, "4 4"]  # From a part's own frame to the world.
Joints = Float[np.ndarray, "7"]  # Turn, shoulder, elbow, wrist pitch, wrist yaw, roll (radians); gripper, 1 is open.

SHOULDER_HEIGHT = 0.09
LINK = 0.27  # Of the upper arm, and of the forearm.
HAND = 0.13  # From the wrist to the point between the fingertips.
X, Y, Z = range(3)


def moved(x: float = 0, y: float = 0, z: float = 0) -> Pose:
    pose = np.eye(4)
    pose[:3, 3] = x, y, z
    return pose


def turned(axis: int, angle: float) -> Pose:
    first, second = (axis + 1) % 3, (axis + 2) % 3
    pose = np.eye(4)
    pose[first, first] = pose[second, second] = np.cos(angle)
    pose[second, first], pose[first, second] = np.sin(angle), -np.sin(angle)
    return pose


@dataclass(frozen=True)
class Arm:
    x: float
    y: float

    def links(self, joints: Joints) -> tuple[Pose, Pose, Pose]:
        """The upper arm, the forearm and the hand, each at its first joint."""
        turn, shoulder, elbow, pitch, yaw, roll = joints[:6]
        upper = moved(self.x, self.y, SHOULDER_HEIGHT) @ turned(Z, turn) @ turned(Y, -shoulder)
        fore = upper @ moved(LINK) @ turned(Y, -elbow)
        return upper, fore, fore @ moved(LINK) @ turned(Y, -pitch) @ turned(Z, yaw) @ turned(X, roll)

    def tip(self, joints: Joints) -> Pose:
        return self.links(joints)[2] @ moved(HAND)

    def bearing(self, point: Point) -> float:
        return float(np.arctan2(point[1] - self.y, point[0] - self.x))

    def reach(self, point: Point, roll: float, gripper: float) -> Joints:
        """The joints that put the fingertips at a point, with the hand straight down and the elbow up."""
        out, up = np.hypot(point[0] - self.x, point[1] - self.y), point[2] + HAND - SHOULDER_HEIGHT
        bend = np.arccos(np.hypot(out, up) / (2 * LINK))
        shoulder, elbow = np.arctan2(up, out) + bend, -2 * bend
        return np.array([self.bearing(point), shoulder, elbow, -np.pi / 2 - shoulder - elbow, 0, roll, gripper])
