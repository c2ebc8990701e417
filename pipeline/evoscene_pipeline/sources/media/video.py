"""Video files: when each frame is shown, and the frames themselves, decoded in order."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from jaxtyping import Float, Int

from evoscene_pipeline.sources.recording import MAX_PIXELS, BadInput, check_size, reading

# No playlists, which would have FFmpeg open other files and addresses.
_CONTAINERS = {"format_whitelist": "mov,mp4,matroska,webm,avi", "protocol_whitelist": "file"}
# FFmpeg would decode a frame just to describe the stream. These codecs alone leave the size to their decoder.
_HEADERS_ONLY = {"codec_whitelist": "mpeg4,h263,flv", "skip_frame": "all"}
# In frames. Where frames are stored out of order, a seek can land on a key frame that is shown after its target.
SEEK_MARGINS = (0, 32)


class Turn(NamedTuple):
    """How a stored frame is set upright, as players do."""

    transposed: bool = False
    across: int = 1  # -1 reverses the columns ...
    down: int = 1  # ... or the rows, after any transposing.

    @classmethod
    def of(cls, display_matrix: bytes | None) -> "Turn":
        if not display_matrix:
            return cls()
        (a, b, _), (c, d, _), _ = np.frombuffer(display_matrix, np.int32).reshape(3, 3).tolist()
        transposed = abs(b) > abs(a)
        across, down = (c, b) if transposed else (a, d)
        return cls(transposed, -1 if across < 0 else 1, -1 if down < 0 else 1)

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        return (pixels.swapaxes(0, 1) if self.transposed else pixels)[:: self.down, :: self.across]


@dataclass(frozen=True)
class Timeline:
    ticks: Int[np.ndarray, " frames"]  # Sorted.
    tick_seconds: float
    turn: Turn

    @property
    def seconds(self) -> Float[np.ndarray, " frames"]:
        return (self.ticks - self.ticks[0]) * self.tick_seconds


def timeline(path: Path, *, exact: bool) -> Timeline:
    """Unless `exact`, an MP4's own index answers without the file being read.

    That index has the right count, but the times of decoding and not of showing, which can differ by a few frames.
    """
    with reading(path):
        stat = path.stat()
        return _timeline(path, exact, stat.st_size, stat.st_ctime_ns)


@lru_cache(maxsize=16)  # Many episodes can share one video.
def _timeline(path: Path, exact: bool, size: int, _changed: int) -> Timeline:
    with av.open(f"file:{path}", options=_CONTAINERS | _HEADERS_ONLY) as container:
        stream = container.streams.video[0]
        check_size(path, stream.codec_context.height, stream.codec_context.width)
        index = [(entry.timestamp, entry.pos + entry.size, entry.is_discard) for entry in stream.index_entries]
        if index and (needed := max(end for _, end, _ in index)) > size:
            raise BadInput(f"{path} is cut short: it has {size:,} bytes and should have at least {needed:,}")
        if exact or not index or len(index) != stream.frames:
            packets = (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)
            ticks = [packet.dts if packet.pts is None else packet.pts for packet in packets]
        else:
            ticks = [tick for tick, _, discarded in index if not discarded]
        if not ticks or stream.time_base is None:
            raise BadInput(f"{path} has 0 frames")
        turn = Turn.of(stream.codec_context.coded_side_data.get("display_matrix"))
        return Timeline(np.sort(np.array(ticks, np.int64)), float(stream.time_base), turn)


def decode(path: Path, wanted: Int[np.ndarray, " rows"], pixel_format: str | None) -> Iterator[np.ndarray]:
    """The frames at these positions, which never decrease. With no `pixel_format`, they come as stored."""
    shown, reformatter = timeline(path, exact=True), VideoReformatter()
    ticks = shown.ticks
    with reading(path), av.open(f"file:{path}", options=_CONTAINERS) as container:
        stream = container.streams.video[0]
        # The pipeline's parallelism is across shards.
        stream.codec_context.thread_count = 1
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        for margin in SEEK_MARGINS:
            if wanted[0] > 0:
                container.seek(int(ticks[max(wanted[0] - margin, 0)]), stream=stream)
            frames = container.decode(stream)
            frame = next(frames, None)
            position = 0 if frame is None or wanted[0] == 0 else int(ticks.searchsorted(frame.pts or 0))
            if position <= wanted[0]:
                break
        for target in wanted:
            while frame is not None and position < target and not frame.is_corrupt:
                frame, position = next(frames, None), position + 1
            # Decoders skip or patch what they cannot read, and every later row would get the wrong picture.
            if frame is None or frame.is_corrupt or position != target or frame.pts != ticks[target]:
                raise BadInput(f"{path} is damaged: frame {target} of its {len(ticks)} cannot be decoded")
            yield shown.turn.apply(reformatter.reformat(frame, format=pixel_format, threads=1).to_ndarray())
