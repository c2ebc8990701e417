"""Finds each LeRobot episode's part of a camera's videos, and notices episodes that claim the same frames."""

import math
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from evoscene_pipeline.sources.lerobot.episode_table import Listing
from evoscene_pipeline.sources.lerobot.meta import Meta
from evoscene_pipeline.sources.lerobot.spans import Span, count_rows
from evoscene_pipeline.sources.recording import BadInput

_CONTENT_STORES = {"blobs", "annex"}  # The Hub's cache and git-annex link all files of equal content to one.


@dataclass(frozen=True)
class Clip:
    """Names an episode's part of a video. Times are in seconds, and None where the metadata is silent."""

    path: Path
    start: float | None = None
    stop: float | None = None
    next_start: float | None = None  # Of the episode that follows it in the file.
    file_stop: float | None = None  # Of the last episode in the file.
    # If no times are given, the rows are counted instead.
    rows_before: int = 0  # Of the episodes before it in the file.
    rows_in_file: int | None = None  # Of all episodes in the file, or None if there is only this one.
    shared_with: int | None = None  # An episode to which the metadata or a link gives some of the same frames.


def find_v2_clips(meta: Meta, camera: str, spans: dict[int, list[Span]]) -> dict[int, Clip]:
    """Gives each episode a whole video, in the chunk where its data file lies."""
    data_files = {number: episode_spans[0].path for number, episode_spans in spans.items()}
    clips = {}
    for number, data_file in data_files.items():
        chunk_folder = re.fullmatch(r"chunk-(\d+)", data_file.parent.name)
        chunk = int(chunk_folder[1]) if chunk_folder else None
        clips[number] = Clip(meta.video_file(camera, number, chunk))
    if len({clip.path for clip in clips.values()}) < len(clips):
        raise BadInput(f"{meta.root}/meta/info.json has a video_path that gives several episodes one file. Correct it")
    for number, other in _find_linked_videos(clips, data_files).items():
        clips[number] = replace(clips[number], shared_with=other)
    return clips


def _find_linked_videos(clips: dict[int, Clip], data_files: dict[int, Path]) -> dict[int, int]:
    """Maps each episode whose video is another's, through a link, to that other episode."""
    first_users: dict[tuple[int, int], int] = {}  # By the device and the inode of the video.
    shared_with = {}
    for number, clip in sorted(clips.items()):
        with suppress(OSError):  # Opening the episode reports a missing file.
            status = clip.path.stat()
            if not status.st_ino:  # Some file systems have no inodes.
                continue
            first = first_users.setdefault((status.st_dev, status.st_ino), number)
            if first != number and not _is_harmless_link(clip.path, data_files[first], data_files[number]):
                shared_with[first] = number
                shared_with[number] = first
    return shared_with


def _is_harmless_link(video: Path, first_data_file: Path, second_data_file: Path) -> bool:
    """One video may serve two episodes if their rows are one file too, or if it lies in a content store."""
    if first_data_file.samefile(second_data_file):
        return True
    nearest_folders = video.resolve().parts[-6:-1]
    return not _CONTENT_STORES.isdisjoint(nearest_folders)


def find_v3_clips(
    meta: Meta, camera: str, listings: dict[int, Listing], spans: dict[int, list[Span]]
) -> dict[int, Clip]:
    """Gives each episode the part of a shared video that its listing names.

    Each camera moves on to its next file on its own, and each file starts at time 0.
    """
    listings_by_video = defaultdict(list)
    for number in sorted(spans):
        listing = listings[number]
        listings_by_video[listing.video_file(meta, camera)].append(listing)
    clips = {}
    for path, video_listings in listings_by_video.items():
        starts = {listing.number: listing.video_cell(camera, "from_timestamp") for listing in video_listings}
        stops = {listing.number: listing.video_cell(camera, "to_timestamp") for listing in video_listings}
        lengths = {number: count_rows(spans[number]) for number in starts}
        clips.update(_divide_video(path, starts, stops, lengths, meta.fps))
    return clips


def _divide_video(
    path: Path,
    starts: dict[int, float | None],
    stops: dict[int, float | None],
    lengths: dict[int, int],
    fps: float | None,
) -> dict[int, Clip]:
    """Makes the clips of one video, from the start, the stop and the count of rows of each of its episodes."""
    known_starts = sorted({start for start in starts.values() if start is not None})
    next_starts = dict(pairwise(known_starts))
    known_stops = [stop for stop in stops.values() if stop is not None]
    file_stop = max(known_stops, default=None)
    rows_in_file = sum(lengths.values()) if len(lengths) > 1 else None
    shared_with = _find_overlaps(starts, stops, lengths, fps)
    clips = {}
    rows_before = 0
    for number, start in starts.items():
        clips[number] = Clip(
            path,
            start=start,
            stop=stops[number],
            next_start=None if start is None else next_starts.get(start),
            file_stop=file_stop,
            rows_before=rows_before,
            rows_in_file=rows_in_file,
            shared_with=shared_with.get(number),
        )
        rows_before += lengths[number]
    return clips


def _find_overlaps(
    starts: dict[int, float | None], stops: dict[int, float | None], lengths: dict[int, int], fps: float | None
) -> dict[int, int]:
    """Maps each episode of one video that claims some of another's frames to that other episode."""
    period = 1 / fps if fps else 0.0
    in_order = sorted((start, number) for number, start in starts.items() if start is not None)
    shared_with = {}
    claimed_until = -math.inf
    claimed_by = 0
    for start, number in in_order:
        if start < claimed_until - period / 2 - 1e-6:  # Less than half a frame is only rounding.
            shared_with[number] = claimed_by
            shared_with[claimed_by] = number
        end = _earliest_end(start, stops[number], lengths[number], period)
        if end > claimed_until:
            claimed_until = end
            claimed_by = number
    return shared_with


def _earliest_end(start: float, stop: float | None, length: int, period: float) -> float:
    """Returns the time until which an episode surely runs. `period` is 0 if the rate is unknown.

    A stale stop or a wrong rate must not refuse sound episodes, so the nearer of the two ends counts.
    """
    ends = []
    if stop is not None:
        ends.append(stop)
    if period:
        ends.append(start + length * period)
    after_first_frame = start + period + 1e-3  # Every episode claims at least its first frame.
    return max(min(ends, default=start), after_first_frame)
