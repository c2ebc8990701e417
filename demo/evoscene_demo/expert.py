"""A scripted expert: each arm in turn carries its block to the plate."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from evoscene_demo.world import ARMS, BLOCK, JointVector, World

CLEARANCE = 0.09
METRES_PER_STEP = 0.022
FEWEST_STEPS = 5  # Of one motion, so that opening and closing take time too.


def demonstrate(world: World) -> Iterator[JointVector]:
    """Actions that solve the task when each is given to `world.step` before the next is asked for."""
    for level, side in enumerate(world.order):
        arm, block = ARMS[side], world.blocks[side]
        home = arm.tip(world.joints[side])[:3, 3]
        pick, place = block.centre.copy(), world.plate + np.array([0, 0, (level + 0.5) * BLOCK])
        above = np.array([0, 0, CLEARANCE])
        pick_roll, place_roll = _square_up(arm.bearing(pick) - block.heading), _square_up(arm.bearing(place))
        waypoints = [  # Fingertips, roll, gripper.
            (*home, 0, 1),
            (*pick + above, pick_roll, 1),
            (*pick, pick_roll, 1),
            (*pick, pick_roll, 0),
            (*pick + above, pick_roll, 0),
            (*place + above, place_roll, 0),
            (*place, place_roll, 0),
            (*place, place_roll, 1),
            (*place + above, place_roll, 1),
            (*home, 0, 1),
        ]
        for start, end in pairwise(np.array(waypoints)):
            steps = max(FEWEST_STEPS, round(float(np.linalg.norm((end - start)[:3])) / METRES_PER_STEP))
            for eased in (1 - np.cos(np.linspace(0, np.pi, steps + 1)[1:])) / 2:
                target = start + eased * (end - start)
                action = world.joints.copy()
                action[side] = arm.reach(target[:3], *target[3:])
                yield action.flatten()


def _square_up(angle: float) -> float:
    """The smallest turn that lines the fingers up with a cube's faces."""
    return (angle + np.pi / 4) % (np.pi / 2) - np.pi / 4
