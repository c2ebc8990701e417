"""LeRobot's cameras: videos, or images inside the Parquet files, for colour or for depth."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from jaxtyping import Float, Int

from evoscene_pipeline.sources import stills, video
from evoscene_pipeline.sources.lerobot.layout import Clip, Span
from evoscene_pipeline.sources.lerobot.meta import Feature, Meta
from evoscene_pipeline.sources.lerobot.pairing import pair
from evoscene_pipeline.sources.recording import BadInput, reading
from evoscene_schemas.images import MILLIMETRES_PER_METRE

TOP_DEPTH_CODE = 4095


@dataclass(frozen=True)
class Video:
    key: str
    feature: Feature
    clip: Clip
    row_seconds: Float[np.ndarray, " rows"]

    @property
    def files(self) -> tuple[Path]:
        return (self.clip.path,)

    def check(self) -> None:
        self._frames(exact=False)

    def read(self, rows: range) -> Iterator[np.ndarray]:
        wanted = self._frames(exact=True)[rows.start : rows.stop]
        if self.feature.is_depth:
            return map(self._metres, video.decode(self.clip.path, wanted, None))
        return video.decode(self.clip.path, wanted, "rgb24")

    def _frames(self, exact: bool) -> Int[np.ndarray, " rows"]:
        return pair(self.key, self.clip, video.timeline(self.clip.path, exact=exact).seconds, self.row_seconds)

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

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(span.path for span in self.spans))

    def check(self) -> None:
        """Each row holds its own image."""

    def read(self, rows: range) -> Iterator[np.ndarray]:
        passed = 0
        for span in self.spans:
            # A small buffer, or Arrow reads a whole column of images before it gives the first.
            with reading(span.path), pq.ParquetFile(span.path, buffer_size=1 << 20, pre_buffer=False) as file:
                held = range(span.start, file.metadata.num_rows if span.stop is None else span.stop)
                wanted = held[max(rows.start - passed, 0) : max(rows.stop - passed, 0)]
                for row, cell in zip(wanted, self._cells(file, wanted), strict=True):
                    yield self._pixels(span.path, cell, row)
                passed += len(held)

    def _cells(self, file: pq.ParquetFile, wanted: range) -> Iterator[object]:
        row = 0
        for group in range(file.num_row_groups if wanted else 0):
            if row + (size := file.metadata.row_group(group).num_rows) <= wanted.start:
                row += size
                continue
            for batch in file.iter_batches(8, [group], [self.key], use_threads=False):
                yield from batch[0][max(wanted.start - row, 0) : wanted.stop - row].to_pylist()
                if (row := row + len(batch)) >= wanted.stop:
                    return

    def _pixels(self, path: Path, cell: object, row: int) -> np.ndarray:
        if isinstance(cell, dict) and cell.get("bytes") is None and cell.get("path"):
            path = self.meta.file("{name}", name=cell["path"])
            with reading(path):
                cell = path.read_bytes()
        encoded = cell.get("bytes") if isinstance(cell, dict) else cell
        image = stills.open_image(path, encoded if isinstance(encoded, bytes) else b"", row)
        if not self.feature.is_depth:
            return stills.to_rgb(path, image, row)
        depth = stills.to_array(path, image, row)
        if depth.ndim != 2 or depth.itemsize == 1:
            raise BadInput(f"{path} holds {self.key} as an 8-bit picture, which has no unit. Omit --sensor-depth")
        unit = self.feature.details.get("depth_unit") or ("m" if depth.dtype.kind == "f" else "mm")
        return depth / {"m": 1, "mm": MILLIMETRES_PER_METRE}[unit]
