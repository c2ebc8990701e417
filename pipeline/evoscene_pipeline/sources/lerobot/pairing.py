"""Which video frame belongs to which row. Where that cannot be known, the episode is refused."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from evoscene_pipeline.sources.lerobot.layout import Clip
from evoscene_pipeline.sources.recording import BadInput

SAME_RATE = 0.02  # Rates closer than this are one rate, measured twice.
ON_A_FRAME = 0.1  # Of a frame's time. Timestamps that were counted, and not read from a clock, are far nearer.

Seconds = Float[np.ndarray, " _"]


class RowClock(NamedTuple):
    seconds: Seconds
    flaw: str | None = None  # Why they cannot say which of a video's frames are left over.


class Pairing(NamedTuple):
    frames: Int[np.ndarray, " rows"]  # For each row, the position of its frame in the file.
    by_time: bool


def pair(camera: str, clip: Clip, video: Seconds, clock: RowClock) -> Pairing:
    if clip.shared_with is not None:
        raise BadInput(
            f"the metadata or a link gives the same frames of {clip.path} to this episode and to "
            f"episode{clip.shared_with}, as a faulty merge does. Give each its own file or times"
        )
    rows = clock.seconds
    period, row_period = _period(video) or _period(rows), _period(rows)
    windows = _windows(camera, clip, np.append(video, video[-1] + period), len(rows))
    window = next((window for window in windows if len(window) == len(rows)), windows[0])
    mismatch = f"{clip.path} has {len(window)} frames for {camera}, but the episode has {len(rows)} rows"
    if not window:
        raise BadInput(mismatch)
    shown = video[window.start : window.stop] - video[window.start]
    same_rate = len(rows) == 1 or abs(period - row_period) <= SAME_RATE * period
    frames = _nearest(shown, rows)
    misses = np.abs(shown[frames] - rows)

    if len(window) == len(rows):
        # One row lost and another repeated leave the counts equal.
        is_edited = same_rate and misses.max() <= ON_A_FRAME * period and (np.diff(frames) >= 0).all()
        if is_edited and frames[-1] == len(rows) - 1 and (np.diff(frames) == 0).any():
            return Pairing(window.start + frames, by_time=True)
        return Pairing(np.array(window), by_time=False)
    if not (np.diff(rows) > 0).all():
        raise BadInput(f"{mismatch}, and its timestamps do not rise, so they cannot be paired by time")
    spans = f"the rows run from {rows[0]:.2f} to {rows[-1]:.2f} s, the video {shown[-1]:.2f} s"
    is_inside = rows[0] >= -period / 2 and rows[-1] <= shown[-1] + period / 2
    slack = max(period, row_period)
    if same_rate:
        if clock.flaw:
            raise BadInput(f"{mismatch}, and {clock.flaw}, so they cannot be paired by time")
        # A video that ends early has lost frames, and nothing says where.
        if not is_inside or np.median(misses) > ON_A_FRAME * period:
            raise BadInput(f"{mismatch}, and their timestamps do not match: {spans}")
    elif len(window) < 2 or abs(len(window) - len(rows)) <= max(1, SAME_RATE * len(rows)):
        raise BadInput(mismatch)  # Nearly equal counts mean lost frames, whatever rates the two claim.
    elif not is_inside and abs(shown[-1] - (rows[-1] - rows[0])) <= 1.5 * slack:
        rows = rows - rows[0]  # The two cover the same stretch, whatever clock the rows were stamped by.
        frames = _nearest(shown, rows)
    if np.abs(shown[frames] - rows).max() > 1.01 * slack:
        raise BadInput(f"{mismatch}, and some rows have no frame near their timestamp: {spans}")
    return Pairing(window.start + frames, by_time=True)


def _windows(camera: str, clip: Clip, edges: Seconds, rows: int) -> list[range]:
    """The frames that the episode may own, the likelier first. `edges` ends with the end of the last frame."""
    count = len(edges) - 1
    if clip.start is None:
        if clip.rows_in_file is None:
            return [range(count)]
        if clip.rows_in_file != count:
            raise BadInput(
                f"{clip.path} has {count} frames for {camera}, its episodes have {clip.rows_in_file} rows, and the "
                "metadata gives no start times"
            )
        return [range(clip.rows_before, clip.rows_before + rows)]

    # Times are sums of floats and drift, so each is rounded to the nearest frame.
    first = int(_nearest(edges, clip.start))
    ends = [end for end in (clip.stop, edges[-1] if clip.next_start is None else clip.next_start) if end is not None]
    windows = [range(first, int(_nearest(edges, end))) for end in ends]
    period = edges[-1] - edges[-2]
    if clip.file_stop is not None and clip.next_start is not None and clip.file_stop > edges[-1] + period / 2:
        raise BadInput(
            f"{clip.path} has {count} frames for {camera}, but the metadata puts {round(clip.file_stop / period)} in "
            f"it, so this episode's {rows} may have moved"
        )
    return windows


def _period(times: Seconds) -> float:
    return float(np.median(np.diff(times))) if len(times) > 1 else 0.0


def _nearest(times: Seconds, wanted: Seconds | float) -> np.ndarray:
    return np.asarray(((times[1:] + times[:-1]) / 2).searchsorted(wanted))
