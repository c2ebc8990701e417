"""Finds the joints, cameras and instructions in each of RoboTwin's three HDF5 layouts.

Layout        Joints                           Colour images
classic       joint_action/                    observation/<camera>/rgb
2026          state/ and action/               vision/<camera>/colors
ALOHA-style   observations/qpos and action     observations/images/<camera>
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from evoscene_pipeline.sources.media.json_files import read_json
from evoscene_pipeline.sources.names import Shows, array_shows, camera_shows
from evoscene_pipeline.sources.recording import MAX_SIGNAL_WIDTH, BadInput, check_length, reading
from evoscene_pipeline.sources.robotwin.conventions import SIDES, Matrix, equal_arms

ALOHA_JOINTS = 6  # In each arm.
TASK_KEYS = ("instructions", "instruction", "language_instruction", "language_raw")
# Both are in the order left arm, left gripper, right arm, right gripper.
_CLASSIC_PARTS = ("left_arm", "left_gripper", "right_arm", "right_gripper")
_2026_PARTS = ("left_arm_joint_states", "left_ee_joint_states", "right_arm_joint_states", "right_ee_joint_states")


class CameraKeys(NamedTuple):
    """Says where in the file a camera's arrays are."""

    colour: str
    depth: str | None = None  # The file need not have this array.


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Holds what differs between the layouts, in one common form."""

    state: Matrix
    action: Matrix
    arm_joints: Sequence[int] | None  # How many joints the left and the right arm have, if that is known.
    cameras: dict[str, CameraKeys]
    stored_rows: int  # One more than there are actions, in the classic layout.
    instructions: dict[str, list[str]]  # The wordings of each text column.
    written_by_robotwin: bool = True
    # What each array seems to show, where the layout does not say which arrays are colour.
    camera_contents: dict[str, Shows] = field(default_factory=dict)


def read_layout(path: Path, file: h5py.File) -> Layout:
    """Recognises the layout of an open file by its groups, and reads its joints and instructions."""
    if "joint_action" in file:
        return _read_classic(path, file)
    if "vision" in file:
        return _read_2026(path, file)
    if "observations" in file:
        return _read_aloha_style(path, file)
    raise BadInput(f"{path} is in none of RoboTwin's layouts: its groups are {', '.join(file) or 'none'}")


def _read_classic(path: Path, file: h5py.File) -> Layout:
    group = file["joint_action"]
    parts = []
    if all(key in group for key in _CLASSIC_PARTS):
        parts = [_read_matrix(path, group[key]) for key in _CLASSIC_PARTS]
    has_only_parts = len(parts) > 0 and "vector" not in group
    joints = np.concatenate(parts, axis=1) if has_only_parts else _read_matrix(path, group["vector"])
    instruction_file = path.parent.parent / "instructions" / f"{path.stem}.json"
    instructions = _read_instruction_file(instruction_file, {"task": "seen", "unseen_task": "unseen"})
    return Layout(
        # There is no action array: the action at row t is the joints at row t + 1.
        state=joints[:-1],
        action=joints[1:],
        arm_joints=_count_arm_joints(parts) if parts else equal_arms(joints),
        cameras=_find_cameras(file, "observation", colour="rgb", depth="depth"),
        stored_rows=len(joints),
        instructions=instructions,
    )


def _read_2026(path: Path, file: h5py.File) -> Layout:
    state_parts = [_read_matrix(path, file["state"][key]) for key in _2026_PARTS]
    action_parts = [_read_matrix(path, file["action"][key]) for key in _2026_PARTS]
    return Layout(
        state=np.concatenate(state_parts, axis=1),
        action=np.concatenate(action_parts, axis=1),  # The file has shifted them by a row already.
        arm_joints=_count_arm_joints(state_parts),
        cameras=_find_cameras(file, "vision", colour="colors", depth="depths"),
        stored_rows=len(action_parts[0]),
        instructions=_read_embedded_instructions(path, file),
    )


def _read_aloha_style(path: Path, file: h5py.File) -> Layout:
    observations = file["observations"]
    action = _read_matrix(path, file["action"])
    written_by_robotwin = "left_arm_dim" in observations
    arm_joints: list[int] | None
    if written_by_robotwin:
        arm_joints = [int(np.ravel(observations[f"{side}_arm_dim"])[0]) for side in SIDES]
    else:
        arm_joints = _real_aloha_arm_joints(observations["images"], action)

    cameras = {}
    camera_contents = {}
    for name, array in observations["images"].items():
        shows = _guess_content(array)
        if shows is None:
            continue
        camera_contents[name] = shows
        if shows != "depth":
            cameras[name] = CameraKeys(colour=f"observations/images/{name}")

    instructions = _read_instruction_file(path.with_name("instructions.json"), {"task": "instructions"})
    if not instructions:
        instructions = _read_embedded_instructions(path, file)
    return Layout(
        state=_read_matrix(path, observations["qpos"]),
        action=action,
        arm_joints=arm_joints,
        cameras=cameras,
        stored_rows=len(action),
        instructions=instructions,
        written_by_robotwin=written_by_robotwin,
        camera_contents=camera_contents,
    )


def _count_arm_joints(parts: Sequence[Matrix]) -> list[int]:
    left_arm, _, right_arm, _ = parts
    return [left_arm.shape[1], right_arm.shape[1]]


def _real_aloha_arm_joints(images: h5py.Group, action: Matrix) -> list[int] | None:
    """Other robots use this layout too, so both the cameras and the width must be ALOHA's."""
    has_both_wrists = {"cam_left_wrist", "cam_right_wrist"} <= images.keys()
    arm_joints = equal_arms(action)
    if has_both_wrists and arm_joints == [ALOHA_JOINTS, ALOHA_JOINTS]:
        return arm_joints
    return None


def _read_matrix(path: Path, array: h5py.Dataset) -> Matrix:
    """Reads an array as [rows, width], after checking that it is small enough."""
    check_length(path, len(array))
    width = math.prod(array.shape[1:])
    if width > MAX_SIGNAL_WIDTH:
        raise BadInput(f"{path} has {width:,} values a row in {array.name}, and the limit is {MAX_SIGNAL_WIDTH:,}")
    return array[()].reshape(len(array), -1)


def _guess_content(array: h5py.Dataset) -> Shows | None:
    is_bytes = array.dtype.kind in "SOV" or array.dtype == np.uint8
    if array.ndim < 3 and is_bytes:  # Encoded images.
        return camera_shows(array.name, is_grey=False)
    return array_shows(array.name, array.shape[1:], is_bytes)


def _find_cameras(file: h5py.File, group: str, colour: str, depth: str) -> dict[str, CameraKeys]:
    cameras = {}
    for name in file[group]:
        keys = CameraKeys(colour=f"{group}/{name}/{colour}", depth=f"{group}/{name}/{depth}")
        if keys.colour in file:
            cameras[name] = keys
    return cameras


def _read_instruction_file(path: Path, json_keys: dict[str, str]) -> dict[str, list[str]]:
    """Reads a JSON file beside the episode. `json_keys` gives the file's key for each of our text columns."""
    if not path.exists():  # RoboTwin writes no file when none of its templates fits.
        return {}
    instructions = {}
    with reading(path):
        stored = read_json(path)
        for column, json_key in json_keys.items():
            instructions[column] = _as_strings(path, stored.get(json_key, []))
    return instructions


def _read_embedded_instructions(path: Path, file: h5py.File) -> dict[str, list[str]]:
    """Reads the instruction from an array or an attribute of the HDF5 file itself."""
    for key in TASK_KEYS:
        value = file[key][()] if key in file else file.attrs.get(key)
        if value is not None:
            return {"task": _as_strings(path, _decode_instruction(value))}
    return {}


def _decode_instruction(value: Any) -> list[Any] | str:
    """The value may be one plain text, an array of texts, or one text that holds a JSON list."""
    texts = []
    for item in np.ravel(value).tolist():
        texts.append(item.decode() if isinstance(item, bytes) else item)
    if len(texts) != 1:
        return texts
    try:
        parsed = json.loads(texts[0])
    except (ValueError, TypeError):
        return texts
    return parsed if isinstance(parsed, list | str) else texts


def _as_strings(path: Path, texts: object) -> list[str]:
    if isinstance(texts, str):
        return [texts]
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise BadInput(f"{path} has instructions that are not a list of strings")
    return texts
