"""Works out when each row of a LeRobot episode was recorded, and how far those times can be trusted."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from evoscene_pipeline.sources.lerobot.columns import read_columns
from evoscene_pipeline.sources.lerobot.layout import Location
from evoscene_pipeline.sources.lerobot.meta import Meta
from evoscene_pipeline.sources.lerobot.spans import Span
from evoscene_pipeline.sources.recording import BadInput

FPS_TOLERANCE = 0.1  # A loop that runs a little slow still has the rate that it declares.
# Beyond these rates, the timestamps are not in seconds.
MIN_FPS = 1.5
MAX_FPS = 1000


class RowTimes(NamedTuple):
    """Holds the time of each row."""

    seconds: Float[np.ndarray, " rows"]
    flaw: str | None = None  # Why these times cannot say which of a video's frames are left over.


def read_row_times(meta: Meta, location: Location, signals: dict[str, np.ndarray], length: int) -> RowTimes:
    """Takes the rows' times from their timestamps, or failing that from their frame_index or their order."""
    times = _stated_times(signals, length, meta.fps)
    stated_number = _stated_episode(signals)
    if stated_number is None or stated_number == location.number:
        return times
    _check_not_exchanged(meta, location, stated_number)
    return RowTimes(times.seconds, flaw=f"its rows say that they are episode {stated_number}")


def _stated_times(signals: dict[str, np.ndarray], length: int, fps: float | None) -> RowTimes:
    positions = np.arange(length)
    frame_indices = signals["frame_index"][:, 0] if "frame_index" in signals else None
    if "timestamp" not in signals:
        if frame_indices is None:
            return RowTimes(positions / (fps or 1), flaw="it has no timestamps")
        return RowTimes(frame_indices / (fps or 1))

    seconds = signals["timestamp"][:, 0].astype(np.float64)
    # If rows were cut and the timestamps then counted anew from 0, only frame_index still shows the cut.
    is_counted_from_zero = np.allclose(seconds * (fps or 0), positions, atol=0.1)
    if is_counted_from_zero and frame_indices is not None and (frame_indices != positions).any():
        return RowTimes(seconds, flaw="its frame_index and its timestamps disagree")
    return RowTimes(seconds)


def _stated_episode(numbers: dict[str, np.ndarray]) -> int | None:
    """Returns the episode_index of the first row, if it has one."""
    if "episode_index" not in numbers:
        return None
    first = numbers["episode_index"].flat[0]
    return int(first) if np.isfinite(first) else None


def _check_not_exchanged(meta: Meta, location: Location, stated_number: int | None) -> None:
    """Follows the episode_index from file to file, and refuses the episode if that leads back to it.

    Merging by renaming files leaves old numbers in the rows, which is harmless. Numbers that form a ring are not.
    """
    visited: set[int] = set()
    while stated_number is not None and stated_number not in visited:
        if stated_number == location.number:
            raise BadInput(
                f"{location.data_file} and the files of episodes {sorted(visited)} have each other's episode_index, "
                "so either they or their videos were renamed. Correct the names, or that column"
            )
        visited.add(stated_number)
        path = meta.data_file(stated_number)
        if not path.exists():
            return
        columns = read_columns(meta, [Span(path)])
        stated_number = _stated_episode(columns.numbers)


def episode_fps(declared_fps: float | None, signals: dict[str, np.ndarray]) -> float | None:
    """Returns the declared rate, unless the timestamps show another, as they do after a merge."""
    if "timestamp" not in signals:
        return declared_fps
    steps = np.diff(signals["timestamp"][:, 0].astype(np.float64))
    if len(steps) < 2 or not (steps > 0).all():
        return declared_fps
    measured_fps = 1 / float(np.median(steps))
    if not MIN_FPS < measured_fps < MAX_FPS:
        return declared_fps
    if declared_fps and abs(measured_fps / declared_fps - 1) <= FPS_TOLERANCE:
        return declared_fps
    return float(f"{measured_fps:.3g}")
