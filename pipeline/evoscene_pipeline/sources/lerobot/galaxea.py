"""Galaxea Open-World: LeRobot with a column for each body part, and with quality labels among its task texts."""

import re
from collections import Counter
from collections.abc import Container
from dataclasses import replace

import numpy as np

from evoscene_pipeline.sources.lerobot.meta import Meta
from evoscene_pipeline.sources.recording import BadInput, Recording, dimensions, numbered, task_from_name
from evoscene_schemas.format.members import Rows
from evoscene_schemas.format.robot import Dimension, Kind

ARMS = ("left_arm", "left_gripper", "right_arm", "right_gripper")
_NOT_INSTRUCTIONS = {"", "null", "none", "qualified", "unqualified"}
_DATED = re.compile(r"(.+?)_?\d{8}_\d+")  # Connect_Router_Cables_20250625_002


def matches(signals: Container[str]) -> bool:
    return "action" not in signals and all(
        f"{kind}.{part}" in signals for kind in ("observation.state", "action") for part in ARMS
    )


def adapt(meta: Meta, recording: Recording) -> Recording:
    signals = dict(recording.rows.signals)
    for arm in ("left_arm", "right_arm"):
        # The 2025 export appends the gripper's motor, which would put the state out of step with the action.
        key, joints = f"observation.state.{arm}", signals[f"action.{arm}"].shape[1]
        if signals[key].shape[1] > joints:
            signals[key], signals[f"{key}.extra"] = np.split(signals[key], [joints], axis=1)

    state = [f"observation.state.{part}" for part in (*ARMS, "torso", "chassis")]
    if "observation.state.chassis" in signals and signals["observation.state.chassis"].shape[1] == 10:
        state.pop()  # In the 2025 export this column holds the IMU.
    torso = "torso.velocities" if "action.torso.velocities" in signals else "torso"
    action = [f"action.{part}" for part in (*ARMS, torso, "chassis.velocities")]

    def labels(key: str) -> list[str]:
        numbers = signals[key][:, 0].tolist() if key in signals else [-1] * len(recording.rows.usable)
        return [meta.tasks.get(number, "").strip() for number in numbers]

    if meta.rival_tasks:
        raise BadInput(f"{meta.tasks_file} gives task_index {min(meta.rival_tasks)} several texts. Number them apart")
    for key in signals.keys() & {"quality_index", "coarse_quality_index"}:
        if unknown := set(signals[key][:, 0].tolist()) - meta.tasks.keys():
            raise BadInput(f"{recording.file} has {key} {min(unknown):g}, which the dataset's tasks do not list")
    quality = zip(labels("quality_index"), labels("coarse_quality_index"), strict=True)
    usable = np.array([not any(label.lower() == "unqualified" for label in pair) for pair in quality])
    subtasks = labels("task_index")
    task = _whole_task(meta, labels("coarse_task_index"), subtasks)
    english = {text: _english(text) or task for text in set(subtasks)}
    texts = {
        "task": [task] * len(usable),
        "subtask": [english[text] for text in subtasks],
        "subtask_original": [task if text.lower() in _NOT_INSTRUCTIONS else text for text in subtasks],
    }
    return replace(
        recording,
        rows=Rows(signals, recording.rows.texts | texts, usable),
        dimensions={key: _dimensions(key, values.shape[1]) for key, values in signals.items()},
        state=tuple(key for key in state if key in signals),
        action=tuple(key for key in action if key in signals),
    )


def _dimensions(key: str, width: int) -> tuple[Dimension, ...]:
    """Named by body part, so that the state and the action of one joint have one name, in either export."""
    part = key.removeprefix("observation.state.").removeprefix("action.")
    kind: Kind = "velocity" if part.endswith(".velocities") else "position" if part in (*ARMS, "torso") else "unknown"
    return dimensions(key, numbered(part, width), (kind,) * width, "Galaxea's format")


def _english(text: str) -> str | None:
    """Texts are `<Chinese>@<English>`, or Chinese alone where nobody translated them."""
    last = text.rpartition("@")[2].strip()
    return None if last.lower() in _NOT_INSTRUCTIONS or re.search(r"[\u4e00-\u9fff]", last) else last


def _whole_task(meta: Meta, coarse: list[str], subtasks: list[str]) -> str:
    """The episode's own label; failing that, the task in the archive's name; failing that, its main subtask."""
    dated = _DATED.fullmatch(meta.name)
    candidates = [
        *(_english(text) or text.partition("@")[0] for text, _ in Counter(coarse).most_common()),
        task_from_name(dated[1]).lower() if dated else "",
        *(_english(text) or text.partition("@")[0] for text, _ in Counter(subtasks).most_common()),
    ]
    return next((text for text in candidates if text.lower() not in _NOT_INSTRUCTIONS), task_from_name(meta.name))
