"""Reads LeRobot's cameras: videos, or images inside the Parquet files, for colour or for depth."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Float

from evoscene_pipeline.sources.lerobot.clips import Clip
from evoscene_pipeline.sources.lerobot.columns import nested_numbers
from evoscene_pipeline.sources.lerobot.features import Feature
from evoscene_pipeline.sources.lerobot.meta import Meta
from evoscene_pipeline.sources.lerobot.pairing import Pairing, pair
from evoscene_pipeline.sources.lerobot.spans import Span
from evoscene_pipeline.sources.lerobot.timing import RowTimes
from evoscene_pipeline.sources.media import images, video
from evoscene_pipeline.sources.recording import BadInput, reading
from evoscene_schemas.format.images import MILLIMETRES_PER_METRE

MAX_DEPTH_CODE = 4095  # LeRobot's depth videos have 12 bits.
UNITS_PER_METRE = {"m": 1, "mm": MILLIMETRES_PER_METRE}
_IMAGES_PER_BATCH = 8


@dataclass(frozen=True)
class VideoTrack:
    """Reads one camera of an episode from a video."""

    key: str
    feature: Feature
    clip: Clip
    row_times: RowTimes
    is_depth: bool = False

    @property
    def files(self) -> tuple[Path]:
        """The video, which other episodes may share."""
        return (self.clip.path,)

    def check(self) -> str | None:
        """Refuses a video that cannot be paired with the rows, and says if anything unusual is done to it."""
        remarks = []
        timeline = video.read_timeline(self.clip.path, exact=False)
        if timeline.orientation != video.Orientation():
            remarks.append("turned upright, as its rotation says")
        if self._is_paired_by_time():
            remarks.append("paired with the rows by their timestamps")
        if not remarks:
            return None
        return f"the video of {self.key} is {' and '.join(remarks)}"

    def read(self, rows: range) -> Iterator[np.ndarray]:
        """Decodes the frames of these rows, as RGB or as depth in metres."""
        positions = self._pair(exact=True).frames[rows.start : rows.stop]
        if self.is_depth:
            return map(self._to_metres, video.decode(self.clip.path, positions, pixel_format=None))
        return video.decode(self.clip.path, positions, pixel_format="rgb24")

    def _is_paired_by_time(self) -> bool:
        """Tries the video's index first, so that the whole file is read only if the times of its frames matter."""
        with suppress(BadInput):
            if not self._pair(exact=False).by_time:
                return False
        return self._pair(exact=True).by_time

    def _pair(self, exact: bool) -> Pairing:
        timeline = video.read_timeline(self.clip.path, exact=exact)
        return pair(self.key, self.clip, timeline.seconds, self.row_times)

    def _to_metres(self, codes: np.ndarray) -> Float[np.ndarray, "height width"]:
        """Undoes LeRobot's quantisation of depth, with its defaults where info.json is silent."""
        if codes.dtype != np.uint16 or codes.ndim != 2 or codes.max() > MAX_DEPTH_CODE:
            raise BadInput(f"{self.clip.path} is not LeRobot's 12-bit depth, so it has no unit. Omit --sensor-depth")
        details = self.feature.details
        near = details.get("video.depth_min", 0.01)
        far = details.get("video.depth_max", 10.0)
        fraction = codes / np.float32(MAX_DEPTH_CODE)
        if details.get("video.use_log", True):
            shift = details.get("video.shift", 3.5)
            metres = (near + shift) * ((far + shift) / (near + shift)) ** fraction - shift
        else:
            metres = near + (far - near) * fraction
        return np.where(codes == 0, 0, metres)  # The encoder clips a hole to the lowest code.


@dataclass(frozen=True)
class ParquetTrack:
    """Reads one camera of an episode from a column of its Parquet files."""

    key: str
    feature: Feature
    meta: Meta
    spans: Sequence[Span]
    length: int
    is_depth: bool = False

    @property
    def files(self) -> list[Path]:
        """The Parquet files that hold the episode."""
        return list(dict.fromkeys(span.path for span in self.spans))

    def check(self) -> None:
        """Has nothing to check, because each row holds its own image."""

    def read(self, rows: range) -> Iterator[np.ndarray]:
        """Decodes the images of these rows, as RGB or as depth in metres."""
        frames = self._stored_frames(rows)
        if self.is_depth:
            return map(self._to_metres, frames)
        return images.from_arrays(self.files[0], frames, self.length, self._stored_frame)

    def _stored_frame(self, row: int) -> np.ndarray:
        return next(self._stored_frames(range(row, row + 1)))

    def _stored_frames(self, rows: range) -> Iterator[np.ndarray]:
        rows_before = 0  # Of the episode, in earlier spans.
        for span in self.spans:
            # A small buffer, or Arrow reads a whole column of images before it gives the first.
            with reading(span.path), pq.ParquetFile(span.path, buffer_size=1 << 20, pre_buffer=False) as file:
                span_stop = file.metadata.num_rows if span.stop is None else span.stop
                span_rows = range(span.start, span_stop)
                start = max(rows.start - rows_before, 0)
                stop = max(rows.stop - rows_before, 0)
                file_rows = span_rows[start:stop]
                for row, cell in zip(file_rows, self._read_cells(file, file_rows), strict=True):
                    yield self._decode_cell(span.path, cell, row)
                rows_before += len(span_rows)

    def _read_cells(self, file: pq.ParquetFile, file_rows: range) -> Iterator[pa.Array]:
        """Yields the camera's cell in each of these rows of the file, as an array of length 1."""
        if not file_rows:
            return
        rows_passed = 0
        for group in range(file.num_row_groups):
            group_size = file.metadata.row_group(group).num_rows
            if rows_passed + group_size <= file_rows.start:
                rows_passed += group_size
                continue
            batches = file.iter_batches(_IMAGES_PER_BATCH, row_groups=[group], columns=[self.key], use_threads=False)
            for batch in batches:
                start = max(file_rows.start - rows_passed, 0)
                stop = min(file_rows.stop - rows_passed, len(batch))
                for position in range(start, stop):
                    yield batch[self.key][position : position + 1]
                rows_passed += len(batch)
                if rows_passed >= file_rows.stop:
                    return

    def _decode_cell(self, path: Path, cell: pa.Array, row: int) -> np.ndarray:
        """A cell holds plain numbers, an encoded image, or the name of an image file."""
        numbers = nested_numbers(cell)
        if numbers is not None:
            is_flattened = numbers.ndim == 2 and numbers.size == math.prod(self.feature.shape)
            return numbers.reshape(self.feature.shape) if is_flattened else numbers[0]
        value = cell[0].as_py()
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path")
        if isinstance(value, str):
            path = self.meta.path_inside(value)
            with reading(path):
                value = path.read_bytes()
        encoded = value if isinstance(value, bytes) else b""  # Which is reported as no readable image.
        image = images.open_image(path, encoded, row)
        if self.is_depth:
            return images.to_array(path, image, row)
        return images.to_rgb(path, image, row)

    def _to_metres(self, depth: np.ndarray) -> Float[np.ndarray, "height width"]:
        depth = depth.squeeze()
        if depth.ndim != 2 or depth.itemsize == 1:
            raise BadInput(
                f"{self.files[0]} holds {self.key} as an 8-bit picture, which has no unit. Omit --sensor-depth"
            )
        usual_unit = "m" if depth.dtype.kind == "f" else "mm"
        unit = self.feature.details.get("depth_unit") or usual_unit
        if unit not in UNITS_PER_METRE:
            raise BadInput(f"{self.key} has the depth_unit {unit!r}, and only {', '.join(UNITS_PER_METRE)} are known")
        return depth / UNITS_PER_METRE[unit]
