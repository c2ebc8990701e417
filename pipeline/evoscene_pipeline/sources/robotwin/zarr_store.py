"""Finds and opens Diffusion Policy's zarr stores, which RoboTwin makes too.

Each array under `data` holds all episodes end to end, and `meta/episode_ends` says where each one
stops. The images are true RGB, and there is no text.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np

from evoscene_pipeline.sources.media import images
from evoscene_pipeline.sources.names import Shows, array_shows, camera_doubts
from evoscene_pipeline.sources.recording import (
    BadInput,
    Dataset,
    EpisodeRef,
    Place,
    Recording,
    Track,
    as_signal,
    check_length,
    missing,
    reading,
)
from evoscene_pipeline.sources.robotwin.conventions import (
    ACTION,
    ROWS_PER_SECOND,
    STATE,
    Matrix,
    describe_signals,
    equal_arms,
    is_signal_array,
    task_from_folder,
)
from evoscene_schemas.format.members import Rows


def find(place: Place) -> Dataset | None:
    """Lists the episodes of a zarr store. Returns None if `place` is no such store."""
    root = place.path
    if not (root / "meta" / "episode_ends").is_dir():
        return None
    if not (root / "data").is_dir():
        raise BadInput(f"{root} has no data group, only metadata. Copy or download the whole store")
    task = task_from_folder(place.label)
    episodes = []
    for number, (start, stop) in enumerate(pairwise(_read_boundaries(root))):
        episodes.append(EpisodeRef(number, partial(_open_episode, root, range(start, stop), task)))
    note = f"it holds no instruction, so its name is used: {task!r}"
    return Dataset(place=place, format="RoboTwin zarr", entries=episodes, notes=(note,))


def _read_boundaries(root: Path) -> list[int]:
    """Returns 0 and the end of each episode, after checking them against the data."""
    with reading(root):
        ends = [int(end) for end in _open_group(root, "meta")["episode_ends"][:]]
    boundaries = [0, *ends]
    if boundaries != sorted(boundaries):
        raise BadInput(f"{root}/meta/episode_ends does not rise, so episodes would share rows. Count them again")
    with reading(root):
        lengths = [array.shape[0] for _, array in _open_group(root, "data").arrays()]
    row_count = min(lengths, default=0)
    last_end = boundaries[-1]
    if row_count > last_end:
        raise BadInput(f"{root} has {row_count} rows, but meta/episode_ends stops at {last_end}. Count them again")
    return boundaries


def _open_group(root: Path, name: str) -> Any:
    import zarr  # Slow to import, and most builds never need it.

    return zarr.open_group(root / name, mode="r")


def _open_episode(root: Path, rows: range, task: str) -> Recording:
    length = len(rows)
    check_length(root, length)
    with reading(root):
        arrays = {}
        for key, array in _open_group(root, "data").arrays():
            arrays[key] = _EpisodeArray(root / "data" / key, array, rows)
        cameras, camera_contents = _find_cameras(arrays)
        if not cameras:
            raise BadInput(f"{root} holds no images, only {', '.join(arrays)}. Build from the HDF5 files instead")
        signals = _read_signals(arrays)

    by_robotwin = "head_camera" in cameras and STATE in signals and ACTION in signals
    arm_joints = equal_arms(signals[STATE]) if by_robotwin else None
    doubts, spare_cameras = camera_doubts(camera_contents)
    return Recording(
        file=root,
        rows=Rows(signals, {"task": [task] * length}, np.ones(length, bool)),
        dimensions=describe_signals(signals, arm_joints, by_robotwin),
        cameras=cameras,
        doubts=doubts,
        spare_cameras=spare_cameras,
        fps=ROWS_PER_SECOND if by_robotwin else None,
    )


def _find_cameras(arrays: dict[str, "_EpisodeArray"]) -> tuple[dict[str, Track], dict[str, Shows]]:
    """Returns the arrays that may be colour cameras, and what every array of pictures seems to show."""
    cameras: dict[str, Track] = {}
    contents = {}
    for key in sorted(arrays):
        shows = arrays[key].shows
        if shows is None:
            continue
        contents[key] = shows
        if shows != "depth":
            cameras[key] = arrays[key]
    return cameras, contents


def _read_signals(arrays: dict[str, "_EpisodeArray"]) -> dict[str, Matrix]:
    signals = {}
    for key in sorted(arrays):
        if arrays[key].is_signal:
            name = STATE if key == "state" else key  # As RoboTwin's other layouts name it.
            signals[name] = arrays[key].read_signal()
    return signals


@dataclass(frozen=True)
class _EpisodeArray:
    """Reads one episode's rows of a zarr array, as a signal or as a camera's `Track`."""

    path: Path
    array: Any
    rows: range

    @property
    def shows(self) -> Shows | None:
        """What the array seems to show, or None if it holds no pictures."""
        if self.array.ndim != 4:
            return None
        is_bytes = self.array.dtype == np.uint8
        return array_shows(self.path.name, self.array.shape[1:], is_bytes)

    @property
    def is_signal(self) -> bool:
        return self.shows is None and is_signal_array(self.array.dtype, self.array.shape)

    @property
    def files(self) -> list[Path]:
        """The files that hold these rows. Zarr cuts an array into a grid of blocks, with a file for each."""
        block_shape = self.array.shards or self.array.chunks
        first_block = self.rows[0] // block_shape[0]
        last_block = self.rows[-1] // block_shape[0]
        blocks_by_axis = [range(first_block, last_block + 1)]
        for size, block_size in zip(self.array.shape[1:], block_shape[1:], strict=True):
            blocks_by_axis.append(range(math.ceil(size / block_size)))
        file_name = self.array.metadata.encode_chunk_key
        return [self.path / file_name(block) for block in product(*blocks_by_axis)]

    def check(self) -> None:
        """Refuses an array that lacks some of these rows, or whose pictures cannot be colour."""
        if self.array.shape[0] < self.rows.stop:
            raise BadInput(f"{self.path} has {self.array.shape[0]} rows, but the episode ends at {self.rows.stop}")
        if self.shows:
            images.check_array(self.path, self.array.dtype, self.array.shape[1:])
        for file in self.files:
            if not file.exists():  # Zarr would read it as zeros.
                raise BadInput(missing(file))

    def read_signal(self) -> Matrix:
        self.check()
        return as_signal(self.array[self.rows.start : self.rows.stop])

    def read(self, rows: range) -> Iterator[images.RgbImage]:
        """Yields the frames of `rows`, which are counted from the start of the episode."""
        return images.from_arrays(self.path, self._stored_frames(rows), len(self.rows), self._stored_frame)

    def _stored_frame(self, row: int) -> np.ndarray:
        return self.array[self.rows[row]]

    def _stored_frames(self, rows: range) -> Iterator[np.ndarray]:
        start = self.rows.start + rows.start
        stop = self.rows.start + rows.stop
        chunk_rows = self.array.chunks[0]
        first_chunk_start = start - start % chunk_rows
        with reading(self.path):
            # A chunk at a time, so that each is decompressed once.
            for chunk_start in range(first_chunk_start, stop, chunk_rows):
                chunk_stop = chunk_start + chunk_rows
                yield from self.array[max(chunk_start, start) : min(chunk_stop, stop)]
