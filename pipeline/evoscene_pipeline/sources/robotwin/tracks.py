"""Reads the colour and depth arrays of RoboTwin's HDF5 files."""

from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
from jaxtyping import Float
from PIL import Image

from evoscene_pipeline.sources.media import images
from evoscene_pipeline.sources.recording import MAX_PIXELS, BadInput, reading
from evoscene_schemas.format.images import MILLIMETRES_PER_METRE

_TRUE_COLOUR_MARK = b"XPL-RGB1"  # In the comment of a JPEG whose red and blue are not exchanged.
_MAX_FRAME_BYTES = 8 * MAX_PIXELS


class _Hdf5Track:
    """Remembers where an array is, so that it can be read after the file has been closed."""

    def __init__(self, path: Path, array: h5py.Dataset, length: int) -> None:
        self.path = path
        self.files = (path,)
        self.key = array.name.lstrip("/")
        self.shape = array.shape
        self.length = length  # The rows of joints.
        self.frame_bytes = array.nbytes // max(len(array), 1)

    def check(self) -> None:
        """Refuses an array that lacks a frame for each row, or whose frames are too large."""
        if self.shape[0] != self.length:
            raise BadInput(f"{self.path} has {self.shape[0]} frames in {self.key}, but {self.length} rows of joints")
        if len(self.shape) > 2:
            images.check_array_size(self.path, self.shape[1:])
        if self.frame_bytes > _MAX_FRAME_BYTES:
            raise BadInput(f"{self.path} has {self.frame_bytes:,} bytes a frame in {self.key}, more than any image")

    def _stored_frames(self, rows: range) -> Iterator[np.ndarray]:
        with reading(self.path), h5py.File(self.path, locking=False) as file:
            array = file[self.key]
            for row in rows:
                yield array[row]


class Hdf5Images(_Hdf5Track):
    """Reads a colour camera, whose frames are encoded images or plain arrays.

    Plain arrays are true RGB. RoboTwin's JPEGs have red and blue exchanged unless they are marked,
    because it handed RGB to an encoder that expects BGR.
    """

    def __init__(self, path: Path, array: h5py.Dataset, length: int, written_by_robotwin: bool) -> None:
        super().__init__(path, array, length)
        self.written_by_robotwin = written_by_robotwin
        self.dtype = array.dtype
        self.is_encoded = array.ndim < 3

    def check(self) -> None:
        """Refuses an array that cannot hold a colour image for each row."""
        super().check()
        if not self.is_encoded:
            images.check_array(self.path, self.dtype, self.shape[1:])

    def read(self, rows: range) -> Iterator[images.RgbImage]:
        """Yields the frames of these rows in true RGB."""
        stored_frames = self._stored_frames(rows)
        if self.is_encoded:
            for row, stored in zip(rows, stored_frames, strict=True):
                yield self._decode(stored, row)
        else:
            yield from images.from_arrays(self.path, stored_frames, self.length, self._stored_frame)

    def _stored_frame(self, row: int) -> np.ndarray:
        (frame,) = self._stored_frames(range(row, row + 1))
        return frame

    def _decode(self, stored: np.ndarray | bytes, row: int) -> images.RgbImage:
        encoded = stored if isinstance(stored, bytes) else stored.tobytes()
        image = images.open_image(self.path, encoded, row)
        # Old and new frames can share a file, so each one is asked.
        is_swapped = self.written_by_robotwin and not _has_true_colour_mark(image)
        pixels = images.to_rgb(self.path, image, row)
        return pixels[..., ::-1] if is_swapped else pixels


def _has_true_colour_mark(image: Image.Image) -> bool:
    segments = getattr(image, "applist", ())  # Only a JPEG has these.
    comments = [content for kind, content in segments if kind == "COM"]
    return any(_TRUE_COLOUR_MARK in comment for comment in comments)


class Hdf5Depth(_Hdf5Track):
    """Reads a camera's depth, which RoboTwin stores in millimetres."""

    def read(self, rows: range) -> Iterator[Float[np.ndarray, "height width"]]:
        """Yields the depth maps of these rows in metres."""
        for millimetres in self._stored_frames(rows):
            height_and_width = millimetres.shape[:2]  # Some files add an axis of one channel.
            yield millimetres.reshape(height_and_width) / MILLIMETRES_PER_METRE
