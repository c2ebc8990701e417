"""LeRobot's cameras: videos, or images inside the Parquet files, for colour or for depth."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Float

from evoscene_pipeline.sources.lerobot.columns import nested_numbers
from evoscene_pipeline.sources.lerobot.features import Feature
from evoscene_pipeline.sources.lerobot.layout import Clip, Span
from evoscene_pipeline.sources.lerobot.meta import Meta
from evoscene_pipeline.sources.lerobot.pairing import Pairing, RowClock, pair
from evoscene_pipeline.sources.media import images, video
from evoscene_pipeline.sources.recording import BadInput, reading
from evoscene_schemas.format.images import MILLIMETRES_PER_METRE

TOP_DEPTH_CODE = 4095
PER_METRE = {"m": 1, "mm": MILLIMETRES_PER_METRE}


@dataclass(frozen=True)
class Video:
    key: str
    feature: Feature
    clip: Clip
    clock: RowClock
    is_depth: bool = False

    @property
    def files(self) -> tuple[Path]:
        return (self.clip.path,)

    def check(self) -> str | None:
        is_turned = video.read_timeline(self.clip.path, exact=False).orientation != video.Orientation()
        remarks = ["turned upright, as its rotation says"] * is_turned
        if self._pairing().by_time:
            remarks.append("paired with the rows by their timestamps")
        return f"the video of {self.key} is {' and '.join(remarks)}" if remarks else None

    def read(self, rows: range) -> Iterator[np.ndarray]:
        wanted = self._pairing(exact=True).frames[rows.start : rows.stop]
        if self.is_depth:
            return map(self._metres, video.decode(self.clip.path, wanted, None))
        return video.decode(self.clip.path, wanted, "rgb24")

    def _pairing(self, exact: bool = False) -> Pairing:
        """Reads the whole file only if the times of its frames matter."""
        if not exact:
            with suppress(BadInput):
                quick = pair(self.key, self.clip, video.read_timeline(self.clip.path, exact=False).seconds, self.clock)
                if not quick.by_time:
                    return quick
        return pair(self.key, self.clip, video.read_timeline(self.clip.path, exact=True).seconds, self.clock)

    def _metres(self, codes: np.ndarray) -> Float[np.ndarray, "height width"]:
        if codes.dtype != np.uint16 or codes.ndim != 2 or codes.max() > TOP_DEPTH_CODE:
            raise BadInput(f"{self.clip.path} is not LeRobot's 12-bit depth, so it has no unit. Omit --sensor-depth")
        details, share = self.feature.details, codes / np.float32(TOP_DEPTH_CODE)
        near, far = details.get("video.depth_min", 0.01), details.get("video.depth_max", 10.0)
        if details.get("video.use_log", True):
            shift = details.get("video.shift", 3.5)
            metres = (near + shift) * ((far + shift) / (near + shift)) ** share - shift
        else:
            metres = near + (far - near) * share
        return np.where(codes == 0, 0, metres)  # The encoder clips a hole to the lowest code.


@dataclass(frozen=True)
class ParquetImages:
    key: str
    feature: Feature
    meta: Meta
    spans: Sequence[Span]
    rows: int
    is_depth: bool = False

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(span.path for span in self.spans))

    def check(self) -> None:
        """Each row holds its own image."""

    def read(self, rows: range) -> Iterator[np.ndarray]:
        pictures = self._pictures(rows)
        if self.is_depth:
            return map(self._metres, pictures)
        return images.from_arrays(
            self.files[0], pictures, self.rows, lambda row: next(self._pictures(range(row, row + 1)))
        )

    def _pictures(self, rows: range) -> Iterator[np.ndarray]:
        passed = 0
        for span in self.spans:
            # A small buffer, or Arrow reads a whole column of images before it gives the first.
            with reading(span.path), pq.ParquetFile(span.path, buffer_size=1 << 20, pre_buffer=False) as file:
                held = range(span.start, file.metadata.num_rows if span.stop is None else span.stop)
                wanted = held[max(rows.start - passed, 0) : max(rows.stop - passed, 0)]
                for row, cell in zip(wanted, self._cells(file, wanted), strict=True):
                    yield self._pixels(span.path, cell, row)
                passed += len(held)

    def _cells(self, file: pq.ParquetFile, wanted: range) -> Iterator[pa.Array]:
        """An array of one value for each row."""
        row = 0
        for group in range(file.num_row_groups if wanted else 0):
            if row + (size := file.metadata.row_group(group).num_rows) <= wanted.start:
                row += size
                continue
            for batch in file.iter_batches(8, [group], [self.key], use_threads=False):
                for position in range(max(wanted.start - row, 0), min(wanted.stop - row, len(batch))):
                    yield batch[self.key][position : position + 1]
                if (row := row + len(batch)) >= wanted.stop:
                    return

    def _pixels(self, path: Path, cell: pa.Array, row: int) -> np.ndarray:
        if (numbers := nested_numbers(cell)) is not None:
            is_flat = numbers.ndim == 2 and numbers.size == math.prod(self.feature.shape)
            return numbers.reshape(self.feature.shape) if is_flat else numbers[0]
        value = cell[0].as_py()
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path")
        if isinstance(value, str):
            path = self.meta.inside(value)
            with reading(path):
                value = path.read_bytes()
        image = images.open_image(path, value if isinstance(value, bytes) else b"", row)
        return images.to_array(path, image, row) if self.is_depth else images.to_rgb(path, image, row)

    def _metres(self, depth: np.ndarray) -> Float[np.ndarray, "height width"]:
        depth = depth.squeeze()
        if depth.ndim != 2 or depth.itemsize == 1:
            raise BadInput(
                f"{self.files[0]} holds {self.key} as an 8-bit picture, which has no unit. Omit --sensor-depth"
            )
        unit = self.feature.details.get("depth_unit") or ("m" if depth.dtype.kind == "f" else "mm")
        if unit not in PER_METRE:
            raise BadInput(f"{self.key} has the depth_unit {unit!r}, and only {', '.join(PER_METRE)} are known")
        return depth / PER_METRE[unit]
