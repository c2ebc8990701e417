"""Diffusion Policy's zarr stores, as RoboTwin makes them too: all episodes end to end, in true RGB, with no text."""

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
    MAX_SIGNAL_WIDTH,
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
from evoscene_pipeline.sources.robotwin.hdf5 import (
    ACTION,
    ROWS_PER_SECOND,
    STATE,
    describe_signals,
    equal_arms,
    task_of,
)
from evoscene_schemas.format.members import Rows


def find(place: Place) -> Dataset | None:
    if not (place.path / "meta" / "episode_ends").is_dir():
        return None
    if not (place.path / "data").is_dir():
        raise BadInput(f"{place.path} has no data group, only metadata. Copy or download the whole store")
    with reading(place.path):
        ends = [0, *map(int, _group(place.path, "meta")["episode_ends"][:])]
    if any(stop < start for start, stop in pairwise(ends)):
        raise BadInput(f"{place.path}/meta/episode_ends does not rise, so episodes would share rows. Count them again")
    with reading(place.path):
        rows = min((array.shape[0] for _, array in _group(place.path, "data").arrays()), default=0)
    if rows > ends[-1]:
        raise BadInput(f"{place.path} has {rows} rows, but meta/episode_ends stops at {ends[-1]}. Count them again")
    task = task_of(place.label)
    entries = [EpisodeRef(n, partial(_open, place.path, range(*span), task)) for n, span in enumerate(pairwise(ends))]
    note = f"it holds no instruction, so its name is used: {task!r}"
    return Dataset(place=place, format="RoboTwin zarr", entries=entries, notes=(note,))


def _group(root: Path, name: str) -> Any:
    import zarr  # Slow to import, and most builds never need it.

    return zarr.open_group(root / name, mode="r")


def _open(root: Path, rows: range, task: str) -> Recording:
    check_length(root, len(rows))
    with reading(root):
        arrays = {key: _Slice(root / "data" / key, array, rows) for key, array in _group(root, "data").arrays()}
        shown = {key: shows for key in sorted(arrays) if (shows := arrays[key].shows)}
        cameras: dict[str, Track] = {key: arrays[key] for key, shows in shown.items() if shows != "depth"}
        if not cameras:
            raise BadInput(f"{root} holds no images, only {', '.join(arrays)}. Build from the HDF5 files instead")
        others = {key: arrays[key].matrix() for key in sorted(arrays) if arrays[key].is_signal}
    # As RoboTwin's other layouts name them.
    signals = {{"state": STATE}.get(key, key): values for key, values in others.items()}
    by_robotwin = "head_camera" in cameras and {STATE, ACTION} <= signals.keys()
    doubts, spare = camera_doubts(shown)
    return Recording(
        file=root,
        rows=Rows(signals, {"task": [task] * len(rows)}, np.ones(len(rows), bool)),
        dimensions=describe_signals(signals, equal_arms(signals[STATE]) if by_robotwin else None, by_robotwin),
        cameras=cameras,
        doubts=doubts,
        spare_cameras=spare,
        fps=ROWS_PER_SECOND if by_robotwin else None,
    )


@dataclass(frozen=True)
class _Slice:
    """One episode's rows of an array."""

    path: Path
    array: Any
    rows: range

    @property
    def shows(self) -> Shows | None:
        array = self.array
        return array_shows(self.path.name, array.shape[1:], array.dtype == np.uint8) if array.ndim == 4 else None

    @property
    def is_signal(self) -> bool:
        array = self.array
        return not self.shows and array.dtype.kind in "fiub" and 0 < math.prod(array.shape[1:]) <= MAX_SIGNAL_WIDTH

    @property
    def files(self) -> list[Path]:
        first, *others = self.array.shards or self.array.chunks
        spans = [range(self.rows[0] // first, self.rows[-1] // first + 1)]
        spans += [range(math.ceil(size / chunk)) for size, chunk in zip(self.array.shape[1:], others, strict=True)]
        return [self.path / self.array.metadata.encode_chunk_key(position) for position in product(*spans)]

    def check(self) -> None:
        if self.array.shape[0] < self.rows.stop:
            raise BadInput(f"{self.path} has {self.array.shape[0]} rows, but the episode ends at {self.rows.stop}")
        if self.shows:
            images.check_array(self.path, self.array.dtype, self.array.shape[1:])
        for file in self.files:
            if not file.exists():  # Zarr would read it as zeros.
                raise BadInput(missing(file))

    def matrix(self) -> np.ndarray:
        self.check()
        return as_signal(self.array[self.rows.start : self.rows.stop])

    def read(self, rows: range) -> Iterator[np.ndarray]:
        return images.from_arrays(self.path, self._values(rows), len(self.rows), lambda row: self.array[self.rows[row]])

    def _values(self, rows: range) -> Iterator[np.ndarray]:
        start, stop, chunk = self.rows.start + rows.start, self.rows.start + rows.stop, self.array.chunks[0]
        with reading(self.path):
            for first in range(start - start % chunk, stop, chunk):  # Each chunk is decompressed once.
                yield from self.array[max(first, start) : min(first + chunk, stop)]
