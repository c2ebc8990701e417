"""A scripted expert: it follows a task's waypoints in straight lines."""

import numpy as np
from jaxtyping import Float

from evoscene_demo.world import ARMS, RIGHT, World


def demonstrate(world: World, rounds: int = 1) -> Float[np.ndarray, "step 14"]:
    """The actions that solve a world that has not been touched yet."""
    actions, start = [], np.array([*world.tip, *world.joints[RIGHT, 5:]])
    for steps, tip, roll, gripper in world.plan() * rounds:
        end = np.array([*tip, roll, gripper])
        for target in np.linspace(start, end, steps + 1)[1:]:
            actions.append([*world.joints[0], *ARMS[RIGHT].reach(target[:3], *target[3:])])
        start = end
    return np.array(actions)
