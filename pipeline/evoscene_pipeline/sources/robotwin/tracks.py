"""The colour and depth arrays of RoboTwin's HDF5 files."""

from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from evoscene_pipeline.sources.media import images
from evoscene_pipeline.sources.recording import MAX_PIXELS, BadInput, check_size, reading
from evoscene_schemas.format.images import MILLIMETRES_PER_METRE

_TRUE_COLOUR_MARK = b"XPL-RGB1"


class _Array:
    def __init__(self, path: Path, array: h5py.Dataset, rows: int) -> None:
        self.files = (path,)
        self.path, self.key, self.shape, self.rows = path, array.name.lstrip("/"), array.shape, rows
        self.row_bytes = array.nbytes // max(len(array), 1)

    def check(self) -> None:
        if self.shape[0] != self.rows:
            raise BadInput(f"{self.path} has {self.shape[0]} frames in {self.key}, but {self.rows} rows of joints")
        if len(self.shape) > 2:
            check_size(self.path, *sorted(self.shape[1:])[-2:])
        if self.row_bytes > 8 * MAX_PIXELS:
            raise BadInput(f"{self.path} has {self.row_bytes:,} bytes a frame in {self.key}, more than any image")

    def _values(self, rows: range) -> Iterator[tuple[int, np.ndarray]]:
        with reading(self.path), h5py.File(self.path, locking=False) as file:
            array = file[self.key]
            yield from ((row, array[row]) for row in rows)


class Hdf5Images(_Array):
    """Plain arrays are true RGB. JPEGs are not, unless marked: RoboTwin handed RGB to an encoder that expects BGR."""

    def __init__(self, path: Path, array: h5py.Dataset, rows: int, written_by_robotwin: bool) -> None:
        super().__init__(path, array, rows)
        self.written_by_robotwin = written_by_robotwin
        self.dtype, self.is_encoded = array.dtype, array.ndim < 3

    def check(self) -> None:
        super().check()
        if not self.is_encoded:
            images.check_array(self.path, self.dtype, self.shape[1:])

    def read(self, rows: range) -> Iterator[np.ndarray]:
        if self.is_encoded:
            return (
                self._decoded(value if isinstance(value, bytes) else value.tobytes(), row)
                for row, value in self._values(rows)
            )
        return images.from_arrays(self.path, (value for _, value in self._values(rows)), self.rows, self._value)

    def _value(self, row: int) -> np.ndarray:
        return dict(self._values(range(row, row + 1)))[row]

    def _decoded(self, encoded: bytes, row: int) -> np.ndarray:
        image = images.open_image(self.path, encoded, row)
        # Old and new frames can share a file, so each one is asked.
        marked = any(kind == "COM" and _TRUE_COLOUR_MARK in text for kind, text in getattr(image, "applist", ()))
        rgb = images.to_rgb(self.path, image, row)
        return rgb[..., ::-1] if self.written_by_robotwin and not marked else rgb


class Hdf5Depth(_Array):
    def read(self, rows: range) -> Iterator[np.ndarray]:
        for _, millimetres in self._values(rows):
            yield millimetres.reshape(millimetres.shape[:2]) / MILLIMETRES_PER_METRE
