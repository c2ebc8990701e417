"""Finds the videos that lie in a LeRobot dataset, and checks the orphans: those that have no data file.

Before v3.0, only a file's name ties a video to its rows. An orphan may be left over from a deleted
episode. But if the other data files were then renumbered, their rows now get the wrong videos.
"""

import glob
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from string import Formatter
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

from evoscene_pipeline.sources.lerobot.layout import Location
from evoscene_pipeline.sources.lerobot.meta import Meta
from evoscene_pipeline.sources.media import video
from evoscene_pipeline.sources.recording import BadInput, reading


class _RowSummary(NamedTuple):
    """Says what is in a data file. Each value is None if it cannot be read."""

    length: int | None
    episode_index: int | None  # As the first row states it.


def find_videos(meta: Meta) -> dict[str, list[Path]]:
    """Lists every file that fits the video template, by its camera."""
    meta.video_file("camera", 0)  # Refuses a template that cannot be filled in.
    glob_pattern, expression = _template_patterns(meta.video_template)
    root_length = len(meta.root.as_posix()) + 1  # With the slash after it.
    videos = defaultdict(list)
    for path in meta.root.glob(glob_pattern):
        match = expression.fullmatch(path.as_posix(), pos=root_length)
        if match and match.groups():
            camera = match[1]
            videos[camera].append(path)
    return dict(sorted(videos.items()))


def _template_patterns(template: str) -> tuple[str, re.Pattern[str]]:
    """Turns a path template into a glob, and into a stricter regular expression whose group is the camera."""
    glob_pattern = ""
    expression = ""
    for text, field, _, _ in Formatter().parse(Path(template).as_posix()):
        glob_pattern += glob.escape(text)
        expression += re.escape(text)
        if not field:
            continue
        if not glob_pattern.endswith("*"):  # Two fields in a row would make `**`, which means something else.
            glob_pattern += "*"
        expression += r"([^/.][^/]*)" if field == "video_key" else r"\d+"
    return glob_pattern, re.compile(expression)


def check_orphan_videos(meta: Meta, videos: Mapping[str, Sequence[Path]], locations: Sequence[Location]) -> str | None:
    """Refuses a dataset whose files were plainly renumbered.

    If there is an orphan but no such proof, it returns a question for `--removed-episodes` to settle.
    """
    if meta.shares_files:
        return None
    episodes_with_data = [location for location in locations if location.data_file.exists()]
    all_numbers = {location.number for location in locations}
    question = None
    for camera, paths in videos.items():
        feature = meta.features[camera]
        if not feature.is_camera or not feature.is_declared:
            continue
        orphans = set(paths) - _videos_of(episodes_with_data, camera)
        if orphans:
            _check_not_renumbered(meta, camera, orphans, episodes_with_data, all_numbers)
        # A listed episode with no data file is reported on its own.
        unlisted = orphans - _videos_of(locations, camera)
        if unlisted and question is None:
            question = (
                f"{min(unlisted)} belongs to no episode. If the data files were renumbered, rename the videos to "
                "match. If it is only left over, pass --removed-episodes drop."
            )
    return question


def _videos_of(locations: Sequence[Location], camera: str) -> set[Path]:
    return {location.clips[camera].path for location in locations}


def _check_not_renumbered(
    meta: Meta, camera: str, orphans: set[Path], locations: Sequence[Location], all_numbers: set[int]
) -> None:
    """Refuses the dataset if an episode's rows fit another video, by their episode_index or by their count."""
    summaries = {location.number: _summarise_rows(location.data_file) for location in locations}

    # The count of frames in each video that fits no episode under its present name.
    unmatched = {path: _count_frames(path) for path in sorted(orphans)}
    for location in locations:
        path = location.clips[camera].path
        frame_count = _count_frames(path)
        if frame_count != summaries[location.number].length:
            unmatched[path] = frame_count

    # Renumbering closes gaps. Where only a gap is left, a data file was lost, and equal counts are chance.
    first = min(summaries, default=0)
    last = max(summaries, default=0)
    inner_videos = {meta.video_file(camera, number) for number in all_numbers if first < number < last}
    unmatched_by_length: dict[int | None, Path] = {}
    if not orphans <= inner_videos:
        unmatched_by_length = {count: path for path, count in unmatched.items() if count}

    for location in locations:
        summary = summaries[location.number]
        stated_number = location.number if summary.episode_index is None else summary.episode_index
        stated_video = meta.video_file(camera, stated_number)
        better_video = None
        if stated_video in orphans:
            better_video = stated_video
        elif location.clips[camera].path in unmatched:
            better_video = unmatched_by_length.get(summary.length)
        if better_video:
            raise BadInput(
                f"{min(orphans)} has no data file, and the rows in {location.data_file} fit {better_video} and not "
                "their own video, so files were renumbered. Give each video the number of its data file, and move "
                "away those that are left over"
            )


def _count_frames(path: Path) -> int | None:
    try:
        return len(video.read_timeline(path, exact=False).ticks)
    except BadInput:  # Opening its episode reports that.
        return None


def _summarise_rows(path: Path) -> _RowSummary:
    length = None
    episode_index = None
    with suppress(BadInput), reading(path), pq.ParquetFile(path) as file:
        length = file.metadata.num_rows
        first_cell = file.read(["episode_index"])[0][0].as_py()
        episode_index = int(np.ravel(first_cell)[0])  # It may be in a list of one.
    return _RowSummary(length, episode_index)
