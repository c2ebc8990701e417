"""The videos that lie in a LeRobot dataset, checked against what its metadata and its data files say."""

import glob
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from string import Formatter

import numpy as np
import pyarrow.parquet as pq

from evoscene_pipeline.sources.lerobot.layout import Location
from evoscene_pipeline.sources.lerobot.meta import Meta
from evoscene_pipeline.sources.media import video
from evoscene_pipeline.sources.recording import BadInput, reading


def find_videos(meta: Meta) -> dict[str, list[Path]]:
    """Every file that fits the video template, by its camera."""
    meta.video_file("camera", 0)  # Refuses a template that cannot be filled in.
    pattern, expression = "", ""
    for text, field, _, _ in Formatter().parse(Path(meta.video_template).as_posix()):
        pattern += glob.escape(text) + ("*" if field and (text or not pattern.endswith("*")) else "")
        expression += re.escape(text) + (r"([^/.][^/]*)" if field == "video_key" else r"\d+" if field else "")
    fitting, start, found = re.compile(expression), len(meta.root.as_posix()) + 1, defaultdict(list)
    for path in meta.root.glob(pattern):
        if (match := fitting.fullmatch(path.as_posix(), start)) and match.groups():
            found[match[1]].append(path)
    return dict(sorted(found.items()))


def removal_question(meta: Meta, videos: Mapping[str, Sequence[Path]], locations: Sequence[Location]) -> str | None:
    """Before v3.0, only a file's name ties a video to its rows. So a video with no rows puts every name in doubt."""
    question = None
    present = [location for location in locations if location.spans[0].path.exists()]
    for key, paths in videos.items():
        if meta.shares_files or not meta.features[key].is_camera or not meta.features[key].is_declared:
            continue
        if orphans := set(paths) - {location.clips[key].path for location in present}:
            _check_not_renumbered(meta, key, orphans, present, {location.number for location in locations})
        # A listed episode with no data file is reported on its own.
        if unlisted := sorted(orphans - {location.clips[key].path for location in locations}):
            question = question or (
                f"{unlisted[0]} belongs to no episode. If the data files were renumbered, rename the videos to match. "
                "If it is only left over, pass --removed-episodes drop."
            )
    return question


def _check_not_renumbered(
    meta: Meta, key: str, orphans: set[Path], locations: Sequence[Location], listed: set[int]
) -> None:
    """Refuses the dataset if any episode's rows point at a video that no other episode fits."""
    spare = {path: _frames(path) for path in sorted(orphans)}
    rows = {location.number: _rows(location.spans[0].path) for location in locations}
    for location in locations:
        own = location.clips[key].path
        if (frames := _frames(own)) != rows[location.number][0]:
            spare[own] = frames
    # Renumbering closes gaps. Where only a gap is left, a data file was lost, and equal counts are chance.
    first, last = min(rows, default=0), max(rows, default=0)
    is_gap = orphans <= {meta.video_file(key, number) for number in listed if first < number < last}
    by_frames = {frames: path for path, frames in spare.items() if frames and not is_gap}
    for location in locations:
        (count, claimed), own = rows[location.number], location.clips[key].path
        named = meta.video_file(key, location.number if claimed is None else claimed)
        other = named if named in orphans else by_frames.get(count or 0) if own in spare else None
        if other:
            raise BadInput(
                f"{min(orphans)} has no data file, and the rows in {location.spans[0].path} fit {other} and not their "
                "own video, so files were renumbered. Give each video the number of its data file, and move away "
                "those that are left over"
            )


def _frames(path: Path) -> int | None:
    with suppress(BadInput):  # Opening its episode reports that.
        return len(video.read_timeline(path, exact=False).seconds)
    return None


def _rows(path: Path) -> tuple[int | None, int | None]:
    """How many there are, and the episode that they say they are."""
    count = claimed = None
    with suppress(BadInput), reading(path), pq.ParquetFile(path) as file:
        count = file.metadata.num_rows
        claimed = int(np.ravel(file.read(["episode_index"])[0][0].as_py())[0])
    return count, claimed
