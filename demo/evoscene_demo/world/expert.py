"""A scripted expert, which follows a task's waypoints in straight lines."""

from collections.abc import Iterator

import numpy as np

from evoscene_demo.world.arm import GRIPPER, ROLL
from evoscene_demo.world.tabletop import ARMS, LEFT, RIGHT, JointVector, World


def demonstrate(world: World, rounds: int = 1) -> Iterator[JointVector]:
    """Yields the actions that solve the task `rounds` times. The world must not have been stepped yet.

    It looks its waypoint up again for each action, and so follows an object that someone has moved.
    """
    left_joints = world.joints[LEFT]
    # The right hand is steered by five numbers: x, y, z, roll and gripper.
    target = np.array([*world.tip, world.joints[RIGHT, ROLL], world.joints[RIGHT, GRIPPER]])
    for number in list(range(len(world.plan()))) * rounds:
        for steps_left in range(world.plan()[number].steps, 0, -1):
            waypoint = world.plan()[number]
            end = np.array([*waypoint.tip, waypoint.roll, waypoint.gripper])
            target = target + (end - target) / steps_left
            right_joints = ARMS[RIGHT].reach(target[:3], roll=target[3], gripper=target[4])
            yield np.concatenate([left_joints, right_joints])
