"""The kinematics of a six-joint arm with a parallel gripper.

The world's x points right, y away from the robot and z up from the table, in metres. Each link
lies along its own x.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

Point = Float[np.ndarray, "3"]
Pose = Float[np.ndarray, "4 4"]  # From a part's own frame to the world.
# Turn, shoulder, elbow, wrist pitch, wrist yaw and roll in radians; then the gripper, where 1 is open.
Joints = Float[np.ndarray, "7"]
ROLL = 5  # Indices into `Joints`.
GRIPPER = 6

SHOULDER_HEIGHT = 0.09
LINK_LENGTH = 0.27  # Of the upper arm, and of the forearm.
HAND_LENGTH = 0.13  # From the wrist to the point between the fingertips.
X, Y, Z = range(3)


def translation(x: float = 0, y: float = 0, z: float = 0) -> Pose:
    """Returns the pose that moves by (x, y, z) and does not turn."""
    pose = np.eye(4)
    pose[:3, 3] = (x, y, z)
    return pose


def rotation(axis: int, angle: float) -> Pose:
    """Returns the pose that turns about the axis X, Y or Z, by an angle in radians."""
    first = (axis + 1) % 3
    second = (axis + 2) % 3
    pose = np.eye(4)
    pose[first, first] = np.cos(angle)
    pose[first, second] = -np.sin(angle)
    pose[second, first] = np.sin(angle)
    pose[second, second] = np.cos(angle)
    return pose


def position(pose: Pose) -> Point:
    """Returns where a pose's origin lies in the world."""
    return pose[:3, 3]


@dataclass(frozen=True)
class Arm:
    """An arm whose base stands on the table at (x, y)."""

    x: float
    y: float

    def links(self, joints: Joints) -> tuple[Pose, Pose, Pose]:
        """Returns the poses of the upper arm, the forearm and the hand, each at its first joint."""
        turn, shoulder, elbow, pitch, yaw, roll = joints[:GRIPPER]
        base = translation(self.x, self.y, SHOULDER_HEIGHT)
        upper_arm = base @ rotation(Z, turn) @ rotation(Y, -shoulder)
        forearm = upper_arm @ translation(LINK_LENGTH) @ rotation(Y, -elbow)
        wrist = forearm @ translation(LINK_LENGTH)
        hand = wrist @ rotation(Y, -pitch) @ rotation(Z, yaw) @ rotation(X, roll)
        return upper_arm, forearm, hand

    def tip(self, joints: Joints) -> Pose:
        """Returns the pose of the point between the fingertips. This is the forward kinematics."""
        _, _, hand = self.links(joints)
        return hand @ translation(HAND_LENGTH)

    def reach(self, point: Point, roll: float, gripper: float) -> Joints:
        """Returns the joints that put the fingertips at a point. This is the inverse kinematics.

        The hand points straight down, and the elbow is up.
        """
        dx = point[0] - self.x
        dy = point[1] - self.y
        turn = np.arctan2(dy, dx)

        # The two links and the line from the shoulder to the wrist form an isosceles triangle.
        wrist_out = np.hypot(dx, dy)
        wrist_up = point[2] + HAND_LENGTH - SHOULDER_HEIGHT
        bend = np.arccos(np.hypot(wrist_out, wrist_up) / (2 * LINK_LENGTH))
        shoulder = np.arctan2(wrist_up, wrist_out) + bend
        elbow = -2 * bend
        pitch = -np.pi / 2 - shoulder - elbow
        return np.array([turn, shoulder, elbow, pitch, 0, roll, gripper])
