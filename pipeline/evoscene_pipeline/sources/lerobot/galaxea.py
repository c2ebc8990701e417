"""Adapts Galaxea Open-World: LeRobot with a column for each body part, and quality labels among its tasks."""

import re
from collections import Counter
from collections.abc import Container
from dataclasses import replace

import numpy as np
from jaxtyping import Bool

from evoscene_pipeline.config.reading import ARMS
from evoscene_pipeline.sources.lerobot.meta import Meta
from evoscene_pipeline.sources.recording import BadInput, Recording, dimensions, numbered, task_from_name
from evoscene_schemas.format.members import Rows
from evoscene_schemas.format.robot import Dimension, Kind

_QUALITY_COLUMNS = ("quality_index", "coarse_quality_index")
_NOT_INSTRUCTIONS = {"", "null", "none", "qualified", "unqualified"}
_DATED_NAME = re.compile(r"(.+?)_?\d{8}_\d+")  # Connect_Router_Cables_20250625_002
_CHINESE = re.compile(r"[\u4e00-\u9fff]")
_IMU_WIDTH = 10


def matches(signals: Container[str]) -> bool:
    """Says whether an episode has Galaxea's columns: a state and an action for each arm and gripper."""
    if "action" in signals:
        return False
    return all(f"observation.state.{part}" in signals and f"action.{part}" in signals for part in ARMS)


def adapt(meta: Meta, recording: Recording) -> Recording:
    """Chooses an episode's state and action, and turns its labels into instructions and usable rows."""
    signals = _split_off_gripper_motors(recording.rows.signals)
    _check_labels(meta, recording)
    usable = _usable_rows(meta, recording.rows)
    texts = recording.rows.texts | _instructions(meta, recording.rows)
    return replace(
        recording,
        rows=Rows(signals, texts, usable),
        dimensions={key: _dimensions(key, values.shape[1]) for key, values in signals.items()},
        state=_state_columns(signals),
        action=_action_columns(signals),
    )


def _split_off_gripper_motors(signals: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The 2025 export appends the gripper's motor to each arm, which puts the state out of step with the action."""
    signals = dict(signals)
    for arm in ("left_arm", "right_arm"):
        key = f"observation.state.{arm}"
        state = signals[key]
        joint_count = signals[f"action.{arm}"].shape[1]
        if state.shape[1] > joint_count:
            signals[key] = state[:, :joint_count]
            signals[f"{key}.extra"] = state[:, joint_count:]
    return signals


def _state_columns(signals: dict[str, np.ndarray]) -> tuple[str, ...]:
    parts = [*ARMS, "torso"]
    chassis = signals.get("observation.state.chassis")
    if chassis is not None and chassis.shape[1] != _IMU_WIDTH:  # In the 2025 export this column holds the IMU.
        parts.append("chassis")
    keys = [f"observation.state.{part}" for part in parts]
    return tuple(key for key in keys if key in signals)


def _action_columns(signals: Container[str]) -> tuple[str, ...]:
    torso = "torso.velocities" if "action.torso.velocities" in signals else "torso"
    keys = [f"action.{part}" for part in (*ARMS, torso, "chassis.velocities")]
    return tuple(key for key in keys if key in signals)


def _dimensions(key: str, width: int) -> tuple[Dimension, ...]:
    """Names them by body part, so that the state and the action of one joint have one name, in either export."""
    part = key.removeprefix("observation.state.").removeprefix("action.")
    kind: Kind = "unknown"
    if part.endswith(".velocities"):
        kind = "velocity"
    elif part in ARMS or part == "torso":
        kind = "position"
    return dimensions(key, numbered(part, width), (kind,) * width, "Galaxea's format")


def _check_labels(meta: Meta, recording: Recording) -> None:
    """Refuses a quality label that cannot be read, because a failed row would then pass as a good one."""
    if meta.ambiguous_tasks:
        number = min(meta.ambiguous_tasks)
        raise BadInput(f"{meta.tasks_file} gives task_index {number} several texts. Number them apart")
    signals = recording.rows.signals
    for key in _QUALITY_COLUMNS:
        if key not in signals:
            continue
        unlisted = set(signals[key][:, 0].tolist()) - meta.tasks.keys()
        if unlisted:
            raise BadInput(f"{recording.file} has {key} {min(unlisted):g}, which the dataset's tasks do not list")


def _labels(meta: Meta, rows: Rows, key: str) -> list[str]:
    """Looks up each row's number in the table of tasks, which holds all of Galaxea's labels."""
    numbers = [-1] * len(rows.usable)  # No label.
    if key in rows.signals:
        numbers = rows.signals[key][:, 0].tolist()
    return [meta.tasks.get(number, "").strip() for number in numbers]


def _usable_rows(meta: Meta, rows: Rows) -> Bool[np.ndarray, " rows"]:
    usable = np.ones(len(rows.usable), bool)
    for key in _QUALITY_COLUMNS:
        usable &= [label.lower() != "unqualified" for label in _labels(meta, rows, key)]
    return usable


def _instructions(meta: Meta, rows: Rows) -> dict[str, list[str]]:
    subtasks = _labels(meta, rows, "task_index")
    task = _whole_task(meta, _labels(meta, rows, "coarse_task_index"), subtasks)
    translations = {label: _english(label) or task for label in set(subtasks)}
    return {
        "task": [task] * len(subtasks),
        "subtask": [translations[label] for label in subtasks],
        "subtask_original": [label if _is_instruction(label) else task for label in subtasks],
    }


def _whole_task(meta: Meta, coarse_tasks: list[str], subtasks: list[str]) -> str:
    """Takes the episode's own label; failing that, the task in the archive's name; failing that, its main subtask."""
    candidates = _commonest_first(coarse_tasks)
    dated_name = _DATED_NAME.fullmatch(meta.name)
    if dated_name:
        candidates.append(task_from_name(dated_name[1]).lower())
    candidates += _commonest_first(subtasks)
    for text in candidates:
        if _is_instruction(text):
            return text
    return task_from_name(meta.name)


def _commonest_first(labels: list[str]) -> list[str]:
    """Lists the distinct labels, in English where they have been translated."""
    texts = []
    for label, _ in Counter(labels).most_common():
        chinese = label.partition("@")[0]
        texts.append(_english(label) or chinese)
    return texts


def _english(label: str) -> str | None:
    """Labels are `<Chinese>@<English>`, or Chinese alone where nobody translated them."""
    text = label.rpartition("@")[2].strip()
    if not _is_instruction(text) or _CHINESE.search(text):
        return None
    return text


def _is_instruction(text: str) -> bool:
    return text.lower() not in _NOT_INSTRUCTIONS
