"""A scripted expert, which follows a task's waypoints in straight lines."""

import numpy as np
from jaxtyping import Float

from evoscene_demo.world.arm import GRIPPER, ROLL
from evoscene_demo.world.tabletop import ARMS, LEFT, RIGHT, World


def demonstrate(world: World, rounds: int = 1) -> Float[np.ndarray, "step 14"]:
    """Returns the actions that solve the task `rounds` times. The world must not have been stepped yet."""
    left_joints = world.joints[LEFT]
    # The right hand is steered by five numbers: x, y, z, roll and gripper.
    start = np.array([*world.tip, world.joints[RIGHT, ROLL], world.joints[RIGHT, GRIPPER]])
    actions = []
    for waypoint in world.plan() * rounds:
        end = np.array([*waypoint.tip, waypoint.roll, waypoint.gripper])
        for target in np.linspace(start, end, waypoint.steps + 1)[1:]:
            right_joints = ARMS[RIGHT].reach(target[:3], roll=target[3], gripper=target[4])
            actions.append(np.concatenate([left_joints, right_joints]))
        start = end
    return np.array(actions)
