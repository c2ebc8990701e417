"""Decides which video frame belongs to which row. Where that cannot be known, the episode is refused.

Usually the episode has one frame for each row, and they are paired in order. Otherwise they are paired
by time, which is sound in two cases: rows were cut but kept their timestamps, or the camera ran at
another rate than the rows. A video that has lost frames looks much like both, hence the many checks.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from evoscene_pipeline.sources.lerobot.clips import Clip
from evoscene_pipeline.sources.lerobot.timing import RowTimes
from evoscene_pipeline.sources.recording import BadInput

RATE_TOLERANCE = 0.02  # Rates closer than this are one rate, measured twice.
# A row is on a frame if it is within this share of the time between frames. Timestamps that were
# counted, and not read from a clock, are far nearer.
ON_FRAME_TOLERANCE = 0.1

Seconds = Float[np.ndarray, " _"]
Positions = Int[np.ndarray, " rows"]


class Pairing(NamedTuple):
    """Says which frame each row gets."""

    frames: Positions  # For each row, the position of its frame in the file.
    by_time: bool  # False if they are simply paired in order.


@dataclass(frozen=True)
class _Times:
    """Holds the times of an episode's frames, which start at 0, and of its rows."""

    frames: Seconds
    rows: Seconds
    frame_period: float
    row_period: float

    @property
    def have_same_rate(self) -> bool:
        if len(self.rows) == 1:
            return True
        return abs(self.frame_period - self.row_period) <= RATE_TOLERANCE * self.frame_period

    @property
    def rows_are_inside_video(self) -> bool:
        half_frame = self.frame_period / 2
        return bool(self.rows[0] >= -half_frame and self.rows[-1] <= self.frames[-1] + half_frame)

    def nearest_frames(self, rows: Seconds) -> tuple[Positions, Seconds]:
        """Returns the frame that is nearest to each of these times, and how far away it is."""
        frames = _nearest(self.frames, rows)
        return frames, np.abs(self.frames[frames] - rows)


def pair(camera: str, clip: Clip, video_seconds: Seconds, row_times: RowTimes) -> Pairing:
    """Finds the frame of each row. `video_seconds` has the time of every frame in the clip's file."""
    if clip.shared_with is not None:
        raise BadInput(
            f"the metadata or a link gives the same frames of {clip.path} to this episode and to "
            f"episode{clip.shared_with}, as a faulty merge does. Give each its own file or times"
        )
    row_count = len(row_times.seconds)
    row_period = _period(row_times.seconds)
    frame_period = _period(video_seconds) or row_period
    if not frame_period and clip.next_start is not None:
        raise BadInput(f"{clip.path} shows one moment for {camera}, but the metadata puts several episodes in it")
    edges = np.append(video_seconds, video_seconds[-1] + frame_period)
    window = _find_window(camera, clip, edges, row_count)
    mismatch = f"{clip.path} has {len(window)} frames for {camera}, but the episode has {row_count} rows"
    if not window:
        raise BadInput(mismatch)

    frame_seconds = video_seconds[window.start : window.stop] - video_seconds[window.start]
    times = _Times(frame_seconds, row_times.seconds, frame_period, row_period)
    if len(window) != row_count:
        frames = _pair_by_time(times, row_times.flaw, mismatch)
        return Pairing(window.start + frames, by_time=True)
    frames, distances = times.nearest_frames(times.rows)
    if _has_lost_and_repeated_rows(times, frames, distances):
        return Pairing(window.start + frames, by_time=True)
    return Pairing(np.array(window), by_time=False)


def _has_lost_and_repeated_rows(times: _Times, frames: Positions, distances: Seconds) -> bool:
    """One row lost and another repeated leave the counts equal, but pairing in order would be wrong."""
    all_on_frames = distances.max() <= ON_FRAME_TOLERANCE * times.frame_period
    if not times.have_same_rate or not all_on_frames:
        return False
    steps = np.diff(frames)
    never_goes_back = (steps >= 0).all()
    repeats_a_frame = (steps == 0).any()
    ends_on_last_frame = frames[-1] == len(frames) - 1
    return bool(never_goes_back and repeats_a_frame and ends_on_last_frame)


def _pair_by_time(times: _Times, flaw: str | None, mismatch: str) -> Positions:
    """Pairs unequal counts of rows and frames. `mismatch` starts the message if that is not safe."""
    rows = times.rows
    if not (np.diff(rows) > 0).all():
        raise BadInput(f"{mismatch}, and its timestamps do not rise, so they cannot be paired by time")
    video_duration = times.frames[-1]
    extents = f"the rows run from {rows[0]:.2f} to {rows[-1]:.2f} s, the video {video_duration:.2f} s"
    longer_period = max(times.frame_period, times.row_period)
    frames, distances = times.nearest_frames(rows)

    if times.have_same_rate:  # Then rows were cut, and the others must lie on their frames.
        if flaw:
            raise BadInput(f"{mismatch}, and {flaw}, so they cannot be paired by time")
        rows_miss_frames = np.median(distances) > ON_FRAME_TOLERANCE * times.frame_period
        # A video that ends early has lost frames, and nothing says where.
        if not times.rows_are_inside_video or rows_miss_frames:
            raise BadInput(f"{mismatch}, and their timestamps do not match: {extents}")
    else:
        frame_count = len(times.frames)
        counts_are_close = abs(frame_count - len(rows)) <= max(1, RATE_TOLERANCE * len(rows))
        if frame_count < 2 or counts_are_close:
            raise BadInput(mismatch)  # Nearly equal counts mean lost frames, whatever rates the two claim.
        durations_match = abs(video_duration - (rows[-1] - rows[0])) <= 1.5 * longer_period
        if durations_match and not times.rows_are_inside_video:
            # The two cover the same stretch, whatever clock the rows were stamped by.
            frames, distances = times.nearest_frames(rows - rows[0])

    if distances.max() > 1.01 * longer_period:
        raise BadInput(f"{mismatch}, and some rows have no frame near their timestamp: {extents}")
    return frames


def _find_window(camera: str, clip: Clip, edges: Seconds, row_count: int) -> range:
    """Finds the frames of the file that are the episode's. `edges` has each frame's start, and the last one's end."""
    frame_count = len(edges) - 1
    if clip.start is None:
        return _window_by_counting(camera, clip, frame_count, row_count)

    period = edges[-1] - edges[-2]
    is_last_in_file = clip.next_start is None  # Then its own count of frames shows any loss.
    if not is_last_in_file and clip.file_stop is not None and clip.file_stop > edges[-1] + period / 2:
        raise BadInput(
            f"{clip.path} has {frame_count} frames for {camera}, but the metadata puts "
            f"{round(clip.file_stop / period)} in it, so this episode's {row_count} may have moved"
        )

    # Times are sums of floats and drift, so each is rounded to the nearest frame.
    first = int(_nearest(edges, clip.start))
    next_start = edges[-1] if clip.next_start is None else clip.next_start
    until_next = range(first, int(_nearest(edges, next_start)))
    if clip.stop is None:
        return until_next
    until_stop = range(first, int(_nearest(edges, clip.stop)))
    stop_is_stale = len(until_stop) != row_count and len(until_next) == row_count
    return until_next if stop_is_stale else until_stop


def _window_by_counting(camera: str, clip: Clip, frame_count: int, row_count: int) -> range:
    """With no start time, a shared video can be divided only if it has exactly one frame for each row."""
    if clip.rows_in_file is None:
        return range(frame_count)
    if clip.rows_in_file != frame_count or clip.rows_before + row_count > frame_count:
        raise BadInput(
            f"{clip.path} has {frame_count} frames for {camera}, its episodes have {clip.rows_in_file} rows, and the "
            "metadata gives no start times"
        )
    return range(clip.rows_before, clip.rows_before + row_count)


def _period(times: Seconds) -> float:
    """Returns the usual time from one frame or row to the next, or 0 if there is only one."""
    if len(times) < 2:
        return 0.0
    return float(np.median(np.diff(times)))


def _nearest(times: Seconds, targets: Seconds | float) -> np.ndarray:
    """Returns the position in the sorted `times` that is nearest to each target."""
    midpoints = (times[1:] + times[:-1]) / 2
    return np.asarray(midpoints.searchsorted(targets))
