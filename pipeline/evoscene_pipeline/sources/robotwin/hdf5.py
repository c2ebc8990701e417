"""Finds and opens RoboTwin 2.0 HDF5 files, each of which holds one episode."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath

import h5py
import numpy as np

from evoscene_pipeline.sources.names import camera_doubts
from evoscene_pipeline.sources.recording import (
    Dataset,
    EpisodeRef,
    Place,
    Recording,
    Track,
    as_signal,
    check_length,
    is_blank,
    reading,
)
from evoscene_pipeline.sources.robotwin.conventions import (
    ACTION,
    BASE_ACTION,
    ROWS_PER_SECOND,
    STATE,
    Matrix,
    describe_signals,
    is_signal_array,
    robot_from_folder,
    task_from_folder,
)
from evoscene_pipeline.sources.robotwin.layouts import TASK_KEYS, Layout, read_layout
from evoscene_pipeline.sources.robotwin.tracks import Hdf5Depth, Hdf5Images
from evoscene_pipeline.utils.selection import episode_number
from evoscene_schemas.format.members import PHRASING_SEPARATOR, Rows

FORMAT = "RoboTwin HDF5"
MAX_TEXT_BYTES = 1 << 16  # In one value. More is an encoded image or a scene's description.
_SUFFIXES = (".hdf5", ".h5")
_RED_BLUE_DOUBT = (
    "Mobile ALOHA's recorder writes its JPEGs with red and blue exchanged, and its forks may not. Pass "
    "--red-blue swap for the original or --red-blue keep, and check a few episodes with `inspect --html`"
)


def find(place: Place) -> Dataset | None:
    """Lists the episodes in an HDF5 file or a folder of them. Returns None if `place` is neither."""
    if place.path.is_file():
        return _find_in_file(place)
    return _find_in_folder(place)


def _find_in_file(place: Place) -> Dataset | None:
    if place.path.suffix.lower() not in _SUFFIXES:
        return None
    if not _is_named_as_episode(place.path):  # With no number, it is a dataset of its own.
        episode = EpisodeRef(0, partial(_open_episode, place.path, place.label.parent))
        return Dataset(place=place, format=FORMAT, entries=[episode], name_parts=2)
    return _make_dataset(_parent(place), [place.path], is_whole=False, strays={})


def _find_in_folder(place: Place) -> Dataset | None:
    hdf5_files = _list_hdf5_files(place.path)
    episode_files = [path for path in hdf5_files if _is_named_as_episode(path)]
    if not episode_files:
        return None
    strays = {}
    for path in sorted(set(hdf5_files) - set(episode_files)):
        if re.search(r"\d|episode", path.stem, re.IGNORECASE):
            strays[place / str(path.relative_to(place.path))] = (
                f"{path} lies among episodes, but is not named like one. Rename it to episodeN{path.suffix}, with "
                "a free N, or move it away"
            )
    is_whole = not _is_named_as_episode(place.path)
    return _make_dataset(place, episode_files, is_whole, strays)


def _list_hdf5_files(root: Path) -> list[Path]:
    """Looks in the folder itself, in its `data` folder, and in folders that each hold one episode."""
    episode_folders = [path for path in root.glob("*/") if _is_named_as_episode(path)]
    files = []
    for folder in (root, root / "data", *episode_folders):
        for path in folder.glob("[!.]*"):
            if path.suffix.lower() in _SUFFIXES:
                files.append(path)
    return files


def _make_dataset(folder: Place, files: list[Path], is_whole: bool, strays: dict[Place, str]) -> Dataset:
    if folder.path.name == "data" or _is_named_as_episode(folder.path):
        folder = _parent(folder)  # The dataset gets the same name, wherever in the tree the user points.
    episodes = []
    for path in files:
        number = episode_number(path.name) or 0
        episodes.append(EpisodeRef(number, partial(_open_episode, path, folder.label), path))
    return Dataset(place=folder, format=FORMAT, entries=episodes, name_parts=2, is_whole=is_whole, strays=strays)


def _is_named_as_episode(path: Path) -> bool:
    return episode_number(path.name) is not None


def _parent(place: Place) -> Place:
    return Place(place.path.parent, place.label.parent)


@dataclass
class _Columns:
    """Holds the arrays of a file that are not images, by their keys."""

    numbers: dict[str, Matrix] = field(default_factory=dict)
    texts: dict[str, Sequence[str]] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)  # Why an array cannot be a signal.


def _open_episode(path: Path, folder_label: PurePosixPath) -> Recording:
    with reading(path), h5py.File(path, locking=False) as file:
        layout = read_layout(path, file)
        length = len(layout.action)
        is_compressed_aloha = "compress_len" in file and not layout.written_by_robotwin
        check_length(path, length)
        columns = _read_columns(file, layout)
        cameras, depths = _make_tracks(path, file, layout)

    signals = _collect_signals(layout, columns.numbers)
    faults = {key: cause for key, cause in columns.faults.items() if key not in signals}
    is_mobile = BASE_ACTION in signals or BASE_ACTION in faults

    instructions = _join_wordings(layout.instructions)
    notes: tuple[str, ...] = ()
    if "task" not in instructions:
        folder_task = task_from_folder(folder_label)
        instructions = {"task": folder_task} | instructions
        notes = (f"no instruction, so the folder's name is used: {folder_task!r}",)
    texts = _collect_texts(instructions, columns.texts, length)

    doubts, spare_cameras = camera_doubts(layout.camera_contents)
    if is_compressed_aloha:
        doubts["red_blue"] = _RED_BLUE_DOUBT
    return Recording(
        file=path,
        rows=Rows(signals, texts, np.ones(length, bool)),
        dimensions=describe_signals(signals, layout.arm_joints, layout.written_by_robotwin),
        cameras=cameras,
        depths=depths,
        action=(ACTION, BASE_ACTION) if is_mobile else (),
        robot=robot_from_folder(folder_label),
        faults=faults,
        doubts=doubts,
        spare_cameras=spare_cameras,
        fps=ROWS_PER_SECOND if layout.written_by_robotwin else None,
        notes=notes,
    )


def _read_columns(file: h5py.File, layout: Layout) -> _Columns:
    """Reads every array that has a few numbers or one text for each row."""
    image_keys: set[str | None] = set()
    for camera_keys in layout.cameras.values():
        image_keys.update(camera_keys)
    columns = _Columns()

    def read_array(key: str, item: h5py.HLObject) -> None:
        if key in image_keys or not isinstance(item, h5py.Dataset) or not item.shape:
            return
        if len(item) != layout.stored_rows:
            columns.faults[key] = f"has {len(item)} rows, and the joints have {layout.stored_rows}"
        elif is_signal_array(item.dtype, item.shape):
            columns.numbers[key] = as_signal(item[()])
        elif _may_hold_text(item):
            with suppress(UnicodeDecodeError):
                item[0].decode()  # Fails for encoded images, before all of them are read.
                columns.texts[key] = [text.decode() for text in item[: len(layout.action)]]

    file.visititems(read_array)
    return columns


def _may_hold_text(array: h5py.Dataset) -> bool:
    is_string = h5py.check_string_dtype(array.dtype) is not None
    return array.ndim == 1 and is_string and array.dtype.itemsize <= MAX_TEXT_BYTES


def _make_tracks(path: Path, file: h5py.File, layout: Layout) -> tuple[dict[str, Track], dict[str, Track]]:
    """Returns the colour tracks and the depth tracks, both by camera."""
    colours: dict[str, Track] = {}
    depths: dict[str, Track] = {}
    for camera, keys in layout.cameras.items():
        colours[camera] = Hdf5Images(path, file[keys.colour], layout.stored_rows, layout.written_by_robotwin)
        if keys.depth and keys.depth in file:
            depths[camera] = Hdf5Depth(path, file[keys.depth], layout.stored_rows)
    return colours, depths


def _collect_signals(layout: Layout, numbers: dict[str, Matrix]) -> dict[str, Matrix]:
    """Returns the state, the action, and every other array cut to the rows that have an action."""
    length = len(layout.action)
    has_extra_row = layout.stored_rows > length
    signals = {STATE: layout.state, ACTION: layout.action}
    for key, values in numbers.items():
        signals.setdefault(key, values[:length])
        if has_extra_row and not key.startswith("observation/"):
            signals[f"next/{key}"] = values[1:]  # So that any of them can be chosen as the action.
    return signals


def _join_wordings(instructions: dict[str, list[str]]) -> dict[str, str]:
    """Joins the distinct wordings of each instruction, and drops an instruction that has none."""
    joined = {}
    for key, wordings in instructions.items():
        distinct = [text for text in dict.fromkeys(wordings) if not is_blank(text)]
        if distinct:
            joined[key] = PHRASING_SEPARATOR.join(distinct)
    return joined


def _collect_texts(
    instructions: dict[str, str], stored_texts: dict[str, Sequence[str]], length: int
) -> dict[str, Sequence[str]]:
    """Returns the file's own text columns, and a column for each instruction of the whole episode."""
    texts = dict(stored_texts)
    for key, instruction in instructions.items():
        texts[key] = [instruction] * length
    for key, column in stored_texts.items():
        # A text that holds for some rows and then changes is each row's task, and no list of wordings.
        if key in TASK_KEYS and 1 < len(set(column)) < length:
            texts["task"] = column
            break
    return texts
