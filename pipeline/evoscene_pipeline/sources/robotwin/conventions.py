"""Supplies what RoboTwin's files leave unsaid: their rate, signals, joint names, task and robot."""

import math
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np
from jaxtyping import Shaped

from evoscene_pipeline.sources.recording import MAX_SIGNAL_WIDTH, dimensions, numbered, task_from_name
from evoscene_schemas.format.robot import Signals

# Every 15th physics step is a row. The 15, 30 and 50 found in RoboTwin's files are only labels.
ROWS_PER_SECOND = 250 / 15
# Named as RoboTwin's LeRobot export names them, so that all its formats mix.
STATE = "observation.state"
ACTION = "action"
BASE_ACTION = "base_action"  # Mobile ALOHA's linear and angular velocity.
SIDES = ("left", "right")

Matrix = Shaped[np.ndarray, "rows width"]

# A folder such as `aloha-agilex_clean_50` or `franka-panda`.
_ROBOT_FOLDER = re.compile(
    r"(aloha[-_]agilex|arx[-_]x5|franka|piper|ur5)(?:[-_](?:panda|wsg))?(?:_(?:clean|randomized)_\d+)?", re.IGNORECASE
)


def is_signal_array(dtype: np.dtype, shape: tuple[int, ...]) -> bool:
    """Says whether an array [rows, ...] holds numbers, and few enough of them in a row for a signal."""
    width = math.prod(shape[1:])
    return dtype.kind in "fiub" and 0 < width <= MAX_SIGNAL_WIDTH


def equal_arms(joints: Matrix) -> list[int] | None:
    """Counts the joints of the left and of the right arm, if the values divide into two equal halves.

    This is for a file that is known to hold two arms with a gripper each, and does not say how long they are.
    """
    width = joints.shape[1]
    if width % 2:
        return None
    joint_count = width // 2 - 1
    return [joint_count, joint_count]


def describe_signals(signals: dict[str, Matrix], arm_joints: Sequence[int] | None, by_robotwin: bool) -> Signals:
    """Names the dimensions of each signal, and gives their kinds where the format settles them.

    `arm_joints` counts the joints of the left and of the right arm. Each arm is followed by its gripper.
    """
    joint_names = _joint_names(arm_joints) if arm_joints else ()
    described = {}
    for key, values in signals.items():
        width = values.shape[1]
        holds_joints = key in (STATE, ACTION) and len(joint_names) == width
        names = joint_names if holds_joints else numbered(key, width)
        if by_robotwin:  # It records only targets and poses.
            described[key] = dimensions(key, names, ("position",) * width, "RoboTwin's format")
        elif key == BASE_ACTION:
            described[key] = dimensions(key, names, ("velocity",) * width, "Mobile ALOHA's format")
        else:
            described[key] = dimensions(key, names)
    return described


def _joint_names(arm_joints: Sequence[int]) -> tuple[str, ...]:
    names: list[str] = []
    for side, joint_count in zip(SIDES, arm_joints, strict=True):
        names.extend(numbered(f"{side}_arm", joint_count))
        names.append(f"{side}_gripper")
    return tuple(names)


def task_from_folder(label: PurePosixPath) -> str:
    """Reads the task from a path that ends in `<task>/<config>`, `sim-<task>/<config>-<n>` or `<task>-<config>-<n>`."""
    name = label.name
    parent_name = label.parent.name
    task_and_config = re.fullmatch(r"(.+)-\w+-\d+(\.zarr)?", name)
    if task_and_config and not parent_name.startswith("sim-"):
        return task_from_name(task_and_config[1])
    if re.match(r"demo_|.*-\d+$", name) or _ROBOT_FOLDER.fullmatch(name):  # The name of a config.
        return task_from_name(parent_name.removeprefix("sim-"))
    return task_from_name(name.removesuffix(".zarr"))


def robot_from_folder(label: PurePosixPath) -> str | None:
    """Reads the robot from a folder's name, if that names one of RoboTwin's robots."""
    match = _ROBOT_FOLDER.fullmatch(label.name)
    if match is None:
        return None
    return match[1].lower().replace("_", "-")
