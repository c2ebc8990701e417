"""RoboTwin 2.0 HDF5 files: the classic layout, the 2026 one, and the ALOHA-style files that its converters make."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import filterfalse
from pathlib import Path, PurePosixPath

import h5py
import numpy as np

from evoscene_pipeline.sources.media.json_files import read_json
from evoscene_pipeline.sources.names import Shows, array_shows, camera_doubts, camera_shows
from evoscene_pipeline.sources.recording import (
    MAX_SIGNAL_WIDTH,
    BadInput,
    Dataset,
    EpisodeRef,
    Place,
    Recording,
    Track,
    as_signal,
    check_length,
    dimensions,
    is_blank,
    numbered,
    reading,
    task_from_name,
)
from evoscene_pipeline.sources.robotwin.tracks import Hdf5Depth, Hdf5Images
from evoscene_pipeline.utils.selection import episode_number
from evoscene_schemas.format.members import PHRASING_SEPARATOR, Rows
from evoscene_schemas.format.robot import Signals

FORMAT = "RoboTwin HDF5"
ROWS_PER_SECOND = 250 / 15  # Every 15th physics step. The 15, 30 and 50 found in its files are only labels.
STATE, ACTION = "observation.state", "action"  # As its LeRobot export names them, so that all its formats mix.
BASE_ACTION = "base_action"  # Mobile ALOHA's linear and angular velocity.
ALOHA_JOINTS = 6
LONGEST_TEXT = 1 << 16  # Bytes in one value. More is an encoded image or a scene's description.
_ROBOTS = re.compile(
    r"(aloha[-_]agilex|arx[-_]x5|franka|piper|ur5)(?:[-_](?:panda|wsg))?(?:_(?:clean|randomized)_\d+)?", re.IGNORECASE
)
_SUFFIXES = (".hdf5", ".h5")
_OPENCV_DOUBT = (
    "Mobile ALOHA's recorder writes its JPEGs with red and blue exchanged, and its forks may not. Pass "
    "--red-blue swap for the original or --red-blue keep, and check a few episodes with `inspect --html`"
)
_TASK_KEYS = ("instructions", "instruction", "language_instruction", "language_raw")


def find(place: Place) -> Dataset | None:
    is_whole, strays = place.path.is_dir() and episode_number(place.path.name) is None, {}
    if place.path.is_file():
        if place.path.suffix.lower() not in _SUFFIXES:
            return None
        if episode_number(place.path.name) is None:  # With no number, it is a dataset of its own.
            entry = EpisodeRef(0, partial(_open, place.path, place.label.parent))
            return Dataset(place=place, format=FORMAT, entries=[entry], name_parts=2)
        files, place = [place.path], Place(place.path.parent, place.label.parent)
    else:
        own_folders = [path for path in place.path.glob("*/") if episode_number(path.name) is not None]
        found = (path for folder in (place.path, place.path / "data", *own_folders) for path in folder.glob("[!.]*"))
        hdf5 = [path for path in found if path.suffix.lower() in _SUFFIXES]
        files = [path for path in hdf5 if episode_number(path.name) is not None]
        for path in sorted(set(hdf5) - set(files)):
            if re.search(r"\d|episode", path.stem, re.IGNORECASE):
                strays[place / str(path.relative_to(place.path))] = (
                    f"{path} lies among episodes, but is not named like one. Rename it to episodeN{path.suffix}, with "
                    "a free N, or move it away"
                )
    if not files:
        return None
    if place.path.name == "data" or episode_number(place.path.name) is not None:
        place = Place(place.path.parent, place.label.parent)  # The same name, wherever in the tree the user points.
    entries = [EpisodeRef(episode_number(path.name) or 0, partial(_open, path, place.label), path) for path in files]
    return Dataset(place=place, format=FORMAT, entries=entries, name_parts=2, is_whole=is_whole, strays=strays)


def equal_arms(joints: np.ndarray) -> list[int] | None:
    """For a file that is known to hold two arms with a gripper each, and does not say how long they are."""
    return None if joints.shape[1] % 2 else [joints.shape[1] // 2 - 1] * 2


def describe_signals(signals: dict[str, np.ndarray], arms: Sequence[int] | None, by_robotwin: bool) -> Signals:
    """`arms` has the joints of the left and of the right arm, each of which is followed by its gripper."""
    sides = zip(("left", "right"), arms or (), strict=False)
    limbs = tuple(name for side, joints in sides for name in (*numbered(f"{side}_arm", joints), f"{side}_gripper"))
    described = {}
    for key, values in signals.items():
        width = values.shape[1]
        names = limbs if key in (STATE, ACTION) and len(limbs) == width else numbered(key, width)
        if by_robotwin:  # It records only targets and poses.
            described[key] = dimensions(key, names, ("position",) * width, "RoboTwin's format")
        elif key == BASE_ACTION:
            described[key] = dimensions(key, names, ("velocity",) * width, "Mobile ALOHA's format")
        else:
            described[key] = dimensions(key, names)
    return described


def task_of(label: PurePosixPath) -> str:
    """From `<task>/<config>`, `sim-<task>/<config>-<n>` or `<task>-<config>-<n>`."""
    if (converted := re.fullmatch(r"(.+)-\w+-\d+(\.zarr)?", label.name)) and not label.parent.name.startswith("sim-"):
        return task_from_name(converted[1])
    is_config = re.match(r"demo_|.*-\d+$", label.name) or _ROBOTS.fullmatch(label.name)
    return task_from_name(label.parent.name.removeprefix("sim-") if is_config else label.name.removesuffix(".zarr"))


@dataclass(frozen=True)
class _Layout:
    state: np.ndarray
    action: np.ndarray
    arms: Sequence[int] | None
    cameras: dict[str, tuple[str, str | None]]  # The keys of each camera's colour and depth.
    stored_rows: int  # One more than there are actions, in the classic layout.
    instructions: dict[str, list[str]]
    written_by_robotwin: bool = True
    shown: dict[str, Shows] = field(default_factory=dict)  # Where the layout does not say which arrays are colour.


def _open(path: Path, label: PurePosixPath) -> Recording:
    with reading(path), h5py.File(path, locking=False) as file:
        if "joint_action" in file:
            layout = _classic(path, file)
        elif "vision" in file:
            layout = _from_2026(path, file)
        elif "observations" in file:
            layout = _aloha_style(path, file)
        else:
            raise BadInput(f"{path} is in none of RoboTwin's layouts: its groups are {', '.join(file) or 'none'}")
        length, is_compressed_aloha = len(layout.action), "compress_len" in file and not layout.written_by_robotwin
        check_length(path, length)
        signals = {STATE: layout.state, ACTION: layout.action}
        numbers, other_texts, faults = _columns(file, layout)
        for key, values in numbers.items():
            signals.setdefault(key, values[:length])
            if layout.stored_rows > length and not key.startswith("observation/"):
                signals[f"next/{key}"] = values[1:]  # So that any of them can be chosen as the action.
        faults = {key: cause for key, cause in faults.items() if key not in signals}
        cameras: dict[str, Track] = {}
        depths: dict[str, Track] = {}
        for camera, (colour, depth) in layout.cameras.items():
            cameras[camera] = Hdf5Images(path, file[colour], layout.stored_rows, layout.written_by_robotwin)
            if depth and depth in file:
                depths[camera] = Hdf5Depth(path, file[depth], layout.stored_rows)

    wordings = {key: dict.fromkeys(filterfalse(is_blank, texts)) for key, texts in layout.instructions.items()}
    texts = {key: PHRASING_SEPARATOR.join(found) for key, found in wordings.items() if found}
    columns = {key: [text] * length for key, text in ({"task": task_of(label)} | texts).items()}
    # A text that changes from row to row is no list of wordings.
    by_row = [found for key, found in other_texts.items() if key in _TASK_KEYS and 1 < len(set(found)) < length]
    robot, is_mobile = _ROBOTS.fullmatch(label.name), BASE_ACTION in (*signals, *faults)
    doubts, spare = camera_doubts(layout.shown)
    return Recording(
        file=path,
        rows=Rows(
            signals,
            other_texts | columns | ({"task": by_row[0]} if by_row else {}),
            np.ones(length, bool),
        ),
        dimensions=describe_signals(signals, layout.arms, layout.written_by_robotwin),
        cameras=cameras,
        depths=depths,
        action=(ACTION, BASE_ACTION) if is_mobile else (),
        robot=robot[1].lower().replace("_", "-") if robot else None,
        faults=faults,
        doubts=doubts | ({"red_blue": _OPENCV_DOUBT} if is_compressed_aloha else {}),
        spare_cameras=spare,
        fps=ROWS_PER_SECOND if layout.written_by_robotwin else None,
        notes=() if "task" in texts else (f"no instruction, so the folder's name is used: {task_of(label)!r}",),
    )


def _classic(path: Path, file: h5py.File) -> _Layout:
    """There is no action array: the action at row t is the joints at row t + 1."""
    group = file["joint_action"]
    keys = [f"{side}_{part}" for side in ("left", "right") for part in ("arm", "gripper")]
    parts = [_matrix(path, group[key]) for key in keys] if all(key in group for key in keys) else None
    joints = _matrix(path, group["vector"]) if "vector" in group or not parts else np.concatenate(parts, axis=1)
    seen = _instructions(path.parent.parent / "instructions" / f"{path.stem}.json", task="seen", unseen_task="unseen")
    arms = [parts[0].shape[1], parts[2].shape[1]] if parts else equal_arms(joints)
    return _Layout(joints[:-1], joints[1:], arms, _cameras(file, "observation", "rgb", "depth"), len(joints), seen)


def _from_2026(path: Path, file: h5py.File) -> _Layout:
    """Its actions are already shifted."""
    keys = [f"{side}_{part}_joint_states" for side in ("left", "right") for part in ("arm", "ee")]
    state, action = ([_matrix(path, file[group][key]) for key in keys] for group in ("state", "action"))
    return _Layout(
        np.concatenate(state, axis=1),
        np.concatenate(action, axis=1),
        [state[0].shape[1], state[2].shape[1]],
        _cameras(file, "vision", "colors", "depths"),
        len(action[0]),
        _own_instructions(path, file),
    )


def _aloha_style(path: Path, file: h5py.File) -> _Layout:
    group, action = file["observations"], _matrix(path, file["action"])
    by_robotwin = "left_arm_dim" in group
    arms = [int(np.ravel(group[f"{side}_arm_dim"])[0]) for side in ("left", "right")] if by_robotwin else None
    has_both_wrists = {"cam_left_wrist", "cam_right_wrist"} <= group["images"].keys()
    if not by_robotwin and has_both_wrists and equal_arms(action) == [ALOHA_JOINTS] * 2:
        arms = equal_arms(action)
    shown = {name: shows for name, array in group["images"].items() if (shows := _shows(array))}
    cameras: dict[str, tuple[str, str | None]] = {
        name: (f"observations/images/{name}", None) for name, shows in shown.items() if shows != "depth"
    }
    texts = _instructions(path.with_name("instructions.json"), task="instructions") or _own_instructions(path, file)
    return _Layout(_matrix(path, group["qpos"]), action, arms, cameras, len(action), texts, by_robotwin, shown)


def _shows(array: h5py.Dataset) -> Shows | None:
    is_bytes = array.dtype.kind in "SOV" or array.dtype == np.uint8
    if array.ndim < 3 and is_bytes:  # Encoded images.
        return camera_shows(array.name, is_grey=False)
    return array_shows(array.name, array.shape[1:], is_bytes)


def _cameras(file: h5py.File, group: str, colour: str, depth: str) -> dict[str, tuple[str, str | None]]:
    names = [name for name in file[group] if f"{group}/{name}/{colour}" in file]
    return {name: (f"{group}/{name}/{colour}", f"{group}/{name}/{depth}") for name in names}


def _instructions(path: Path, **keys: str) -> dict[str, list[str]]:
    if not path.exists():  # RoboTwin writes no file when none of its templates fits.
        return {}
    with reading(path):
        lists = read_json(path)
        return {name: _strings(path, lists.get(key, [])) for name, key in keys.items()}


def _own_instructions(path: Path, file: h5py.File) -> dict[str, list[str]]:
    """Under any of its keys, the text may be plain, a JSON list or an array."""
    for key in _TASK_KEYS:
        value = file[key][()] if key in file else file.attrs.get(key)
        if value is not None:
            texts = [text.decode() if isinstance(text, bytes) else text for text in np.ravel(value).tolist()]
            with suppress(ValueError, TypeError):
                (only,) = texts
                if isinstance(parsed := json.loads(only), list | str):
                    return {"task": _strings(path, parsed)}
            return {"task": _strings(path, texts)}
    return {}


def _strings(path: Path, texts: object) -> list[str]:
    texts = [texts] if isinstance(texts, str) else texts
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise BadInput(f"{path} has instructions that are not a list of strings")
    return texts


def _matrix(path: Path, array: h5py.Dataset) -> np.ndarray:
    check_length(path, len(array))
    if (width := math.prod(array.shape[1:])) > MAX_SIGNAL_WIDTH:
        raise BadInput(f"{path} has {width:,} values a row in {array.name}, and the limit is {MAX_SIGNAL_WIDTH:,}")
    return array[()].reshape(len(array), -1)


def _columns(
    file: h5py.File, layout: _Layout
) -> tuple[dict[str, np.ndarray], dict[str, Sequence[str]], dict[str, str]]:
    """Every array with a few numbers for each row, every text for each row, and why other numbers are no signal."""
    rows, pictures = layout.stored_rows, {key for keys in layout.cameras.values() for key in keys}
    numbers, texts, faults = {}, dict[str, Sequence[str]](), {}

    def take(key: str, item: h5py.HLObject) -> None:
        if key in pictures or not isinstance(item, h5py.Dataset) or not item.shape:
            return
        if len(item) != rows:
            faults[key] = f"has {len(item)} rows, and the joints have {rows}"
        elif item.dtype.kind in "fiub" and 0 < math.prod(item.shape[1:]) <= MAX_SIGNAL_WIDTH:
            numbers[key] = as_signal(item[()])
        elif item.ndim == 1 and h5py.check_string_dtype(item.dtype) and item.dtype.itemsize <= LONGEST_TEXT:
            with suppress(UnicodeDecodeError):  # Then it holds encoded images, and the first shows that.
                item[0].decode()
                texts[key] = [text.decode() for text in item[: len(layout.action)]]

    file.visititems(take)
    return numbers, texts, faults
