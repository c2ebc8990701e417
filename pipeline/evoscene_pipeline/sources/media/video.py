"""Reads video files: when each frame is shown, and the frames themselves."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Self

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from jaxtyping import Float, Int

from evoscene_pipeline.sources.recording import MAX_PIXELS, BadInput, check_size, reading

# No playlists, which would have FFmpeg open other files and addresses.
_SAFE_CONTAINERS = {"format_whitelist": "mov,mp4,matroska,webm,avi", "protocol_whitelist": "file"}
# FFmpeg would decode a frame just to describe the stream. These codecs alone leave the size to their decoder.
_HEADERS_ONLY = {"codec_whitelist": "mpeg4,h263,flv", "skip_frame": "all"}
# How many frames before its target a seek aims, on the first try and on the second. Where frames
# are stored out of order, a seek can land on a key frame that is shown after its target.
SEEK_MARGINS = (0, 32)


class Orientation(NamedTuple):
    """Says how a stored frame is set upright, as players do. The default changes nothing."""

    transposed: bool = False
    column_step: int = 1  # -1 reverses the columns, after any transposing.
    row_step: int = 1  # -1 reverses the rows, likewise.

    @classmethod
    def from_display_matrix(cls, display_matrix: bytes | None) -> Self:
        """Reads the quarter turns and mirrorings from FFmpeg's 3 x 3 display matrix."""
        if not display_matrix:
            return cls()
        matrix = np.frombuffer(display_matrix, np.int32).reshape(3, 3).tolist()
        transposed = abs(matrix[0][1]) > abs(matrix[0][0])
        if transposed:
            column_scale = matrix[1][0]
            row_scale = matrix[0][1]
        else:
            column_scale = matrix[0][0]
            row_scale = matrix[1][1]
        column_step = -1 if column_scale < 0 else 1
        row_step = -1 if row_scale < 0 else 1
        return cls(transposed, column_step, row_step)

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """Returns an upright view of a frame [height, width, ...]."""
        if self.transposed:
            pixels = pixels.swapaxes(0, 1)
        return pixels[:: self.row_step, :: self.column_step]


@dataclass(frozen=True)
class Timeline:
    """Says when each frame of a video is shown, and which way up."""

    ticks: Int[np.ndarray, " frames"]  # Sorted timestamps, in the stream's own unit.
    tick_seconds: float
    orientation: Orientation

    @property
    def seconds(self) -> Float[np.ndarray, " frames"]:
        """The time of each frame, counted from the first."""
        return (self.ticks - self.ticks[0]) * self.tick_seconds


def read_timeline(path: Path, *, exact: bool) -> Timeline:
    """Reads the times of a video's frames, without decoding them.

    Unless `exact`, an MP4's own index answers, so that the file need not be read. That index has the
    right count, but the times of decoding and not of showing, which can differ by a few frames.
    """
    with reading(path):
        stat = path.stat()
        return _read_timeline_cached(path, exact, stat.st_size, stat.st_ctime_ns)


@lru_cache(maxsize=16)  # Many episodes can share one video.
def _read_timeline_cached(path: Path, exact: bool, file_size: int, _changed_at: int) -> Timeline:
    with av.open(f"file:{path}", options=_SAFE_CONTAINERS | _HEADERS_ONLY) as container:
        stream = container.streams.video[0]
        check_size(path, stream.codec_context.height, stream.codec_context.width)
        ticks = _ticks_from_index(path, stream, file_size)
        if exact or ticks is None:
            ticks = _ticks_from_packets(container, stream)
        if not ticks or stream.time_base is None:
            raise BadInput(f"{path} has 0 frames")
        display_matrix = stream.codec_context.coded_side_data.get("display_matrix")
        return Timeline(
            ticks=np.sort(np.array(ticks, np.int64)),
            tick_seconds=float(stream.time_base),
            orientation=Orientation.from_display_matrix(display_matrix),
        )


def _ticks_from_index(path: Path, stream: av.VideoStream, file_size: int) -> list[int | None] | None:
    """Returns None unless the index lists every frame. Refuses a file that is shorter than it says."""
    ticks: list[int | None] = []
    frame_ends = []  # In bytes.
    for entry in stream.index_entries:
        frame_ends.append(entry.pos + entry.size)
        if not entry.is_discard:
            ticks.append(entry.timestamp)
    if not frame_ends:
        return None
    needed_size = max(frame_ends)
    if needed_size > file_size:
        raise BadInput(f"{path} is cut short: it has {file_size:,} bytes and should have at least {needed_size:,}")
    return ticks if len(frame_ends) == stream.frames else None


def _ticks_from_packets(container: InputContainer, stream: av.VideoStream) -> list[int | None]:
    ticks = []
    for packet in container.demux(stream):
        if packet.size and not packet.is_discard:
            ticks.append(packet.dts if packet.pts is None else packet.pts)
    return ticks


def decode(path: Path, positions: Int[np.ndarray, " rows"], pixel_format: str | None) -> Iterator[np.ndarray]:
    """Decodes the frames at these positions, which may repeat but never decrease.

    With no `pixel_format`, the frames come in the format in which they are stored.
    """
    timeline = read_timeline(path, exact=True)
    ticks = timeline.ticks
    reformatter = VideoReformatter()
    with reading(path), av.open(f"file:{path}", options=_SAFE_CONTAINERS) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1  # The pipeline's parallelism is across shards.
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        frame, position, later_frames = _seek(container, stream, ticks, positions[0])
        for target in positions:
            while frame is not None and position < target and not frame.is_corrupt:
                frame = next(later_frames, None)
                position += 1
            # Decoders skip or patch what they cannot read, and every later row would get the wrong picture.
            if frame is None or frame.is_corrupt or position != target or frame.pts != ticks[target]:
                raise BadInput(f"{path} is damaged: frame {target} of its {len(ticks)} cannot be decoded")
            pixels = reformatter.reformat(frame, format=pixel_format, threads=1).to_ndarray()
            yield timeline.orientation.apply(pixels)


def _seek(
    container: InputContainer, stream: av.VideoStream, ticks: Int[np.ndarray, " frames"], target: int
) -> tuple[av.VideoFrame | None, int, Iterator[av.VideoFrame]]:
    """Starts decoding at or before `target`. Returns the first frame, its position and the later frames."""
    for margin in SEEK_MARGINS:
        if target > 0:
            aim = max(target - margin, 0)
            container.seek(int(ticks[aim]), stream=stream)
        frames = container.decode(stream)
        first_frame = next(frames, None)
        position = 0
        if first_frame is not None and target > 0:
            position = int(ticks.searchsorted(first_frame.pts or 0))
        if position <= target:
            break
    return first_frame, position, frames
