"""Where each LeRobot episode's rows and frames lie."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from evoscene_pipeline.sources.lerobot.meta import Meta, read_episode_table
from evoscene_pipeline.sources.media.json_files import as_index
from evoscene_pipeline.sources.recording import BadInput, missing, reading
from evoscene_pipeline.utils.selection import episode_number

Listed = dict[int, dict[str, Any]]
_CONTENT_STORES = {"blobs", "annex"}  # The Hub's cache and git-annex link all files of equal content to one.


@dataclass(frozen=True)
class Span:
    """Rows of a Parquet file."""

    path: Path
    start: int = 0
    stop: int | None = None


@dataclass(frozen=True)
class Clip:
    """An episode's part of a video. Times are in seconds, and None where the metadata is silent."""

    path: Path
    start: float | None = None
    stop: float | None = None
    next_start: float | None = None  # Of the episode that follows it in the file.
    file_stop: float | None = None  # Of the last episode in the file.
    rows_before: int = 0  # With no times given: the rows of the episodes before it ...
    rows_in_file: int | None = None  # ... and of all that share the file.
    shared_with: int | None = None  # An episode to which the metadata or a link gives some of the same frames.


@dataclass(frozen=True)
class Location:
    number: int
    spans: list[Span]
    tasks: list[str]  # As the episode table lists them.
    length: int | None  # Likewise.
    is_listed: bool
    filmed: frozenset[str]  # The cameras of which the dataset has any video.
    clips: dict[str, Clip]  # For every camera, where its video would be.

    def lacks_rows(self) -> bool:
        """Whether it has fewer rows than are listed, and no video to show that it is whole or which were cut."""
        if self.filmed or not self.length:
            return False
        with suppress(BadInput), reading(self.spans[0].path):  # Opening the episode reports that.
            stops = [pq.read_metadata(s.path).num_rows if s.stop is None else s.stop for s in self.spans]
            return 0 < sum(stops) - sum(span.start for span in self.spans) < self.length
        return False


def locate_episodes(meta: Meta, damaged: dict[Path, str]) -> list[Location]:
    """The episodes that are in the data or in the metadata. `damaged` gets the files that may have held others."""
    listed = read_episode_table(meta, damaged)
    spans = _shared_spans(meta, damaged) if meta.shares_files else _own_spans(meta)
    if not spans and not any(_data_files(meta)):
        looked_for = _listed_data_file(meta, *next(iter(listed.items()), (0, {})))
        raise BadInput(f"{meta.root} has only metadata: {missing(looked_for)}. Copy or download all of it")
    for number in listed.keys() - spans.keys():  # Opening these reports what is wrong with the file.
        spans[number] = [Span(_listed_data_file(meta, number, listed[number]), stop=0)]
        damaged.pop(spans[number][0].path, None)
    if not spans:
        raise BadInput(f"no Parquet file of {meta.root} can be read as episodes, and its metadata lists none")

    find_clips = _shared_clips if meta.shares_files else _own_clips
    clips = {key: find_clips(meta, key, listed, spans) for key, feature in meta.features.items() if feature.is_camera}
    filming = [key for key in clips if meta.features[key].dtype == "video"]
    if len({clips[key][min(spans)].path for key in filming}) < len(filming):
        raise BadInput(f"{meta.root}/meta/info.json has a video_path that gives several cameras one file. Correct it")
    filmed = frozenset(key for key in clips if any(map(os.path.lexists, {clip.path for clip in clips[key].values()})))
    return [
        Location(
            number,
            spans[number],
            tasks=_as_list(listed.get(number, {}).get("tasks")),
            length=_listed_length(listed.get(number, {})),
            is_listed=(number in listed or not listed) and number not in meta.discarded,
            filmed=filmed,
            clips={key: clips[key][number] for key in clips},
        )
        for number in sorted(spans)
    ]


def shared_files(meta: Meta, numbers: Container[int]) -> Iterator[Path]:
    """The v3.0 files that hold these episodes, by the metadata alone."""
    for number, row in read_episode_table(meta, damaged={}).items():
        if number in numbers:
            yield _listed_data_file(meta, number, row)
            videos = (key for key, feature in meta.features.items() if feature.is_camera)
            yield from (_shared_video(meta, key, number, row) for key in videos)


def _as_list(tasks: object) -> list[str]:
    return [task for task in (tasks if isinstance(tasks, list) else [tasks]) if isinstance(task, str)]


def _listed_length(row: dict[str, Any]) -> int | None:
    with suppress(ValueError):  # The rows have the last word on it.
        return as_index(row.get("length"))
    return None


def _data_files(meta: Meta) -> list[Path]:
    top = meta.inside(meta.data_template.partition("{")[0] + "_").parent
    # A glob for each depth, because `**` does not follow links to folders.
    found = {path for depth in range(3) for path in top.glob("*/" * depth + "[!.]*.parquet")}
    return sorted(path for path in found if meta.root / "meta" not in path.parents)


def _listed_data_file(meta: Meta, number: int, row: dict[str, Any]) -> Path:
    if meta.shares_files:
        chunk, file = (int(row.get(f"data_{part}_index") or 0) for part in ("chunk", "file"))
        return meta.data_file(number, chunk, file)
    return meta.data_file(number)


def _own_spans(meta: Meta) -> dict[int, list[Span]]:
    spans: dict[int, list[Span]] = {}
    for path in _data_files(meta):
        number = episode_number(path.name) if not path.stem.isdigit() else int(path.stem)
        if number in spans:
            raise BadInput(f"{spans[number][0].path} and {path} are both episode {number}. Remove one")
        if number is not None:
            spans[number] = [Span(path)]
    return spans


def _shared_spans(meta: Meta, damaged: dict[Path, str]) -> dict[int, list[Span]]:
    """From each row's own episode number: the table's `dataset_from_index` is global, and often stale."""
    spans = defaultdict(list)
    for path in _data_files(meta):
        try:
            with reading(path):
                numbers = _episode_numbers(path)
        except BadInput as problem:
            damaged[path] = str(problem)
            continue
        for start, stop in pairwise([*np.flatnonzero(np.diff(numbers, prepend=-1)).tolist(), len(numbers)]):
            spans[int(numbers[start])].append(Span(path, start, stop))
    return dict(spans)


def _episode_numbers(path: Path) -> np.ndarray:
    column = pq.ParquetFile(path).read(["episode_index"])[0]
    numbers = pc.list_flatten(column) if pa.types.is_nested(column.type) else column
    if numbers.null_count or len(numbers) != len(column):
        raise BadInput(f"{path} does not have one episode_index in every row. Correct that column")
    return numbers.cast(pa.int64()).to_numpy()


def _own_clips(meta: Meta, key: str, _: Listed, spans: dict[int, list[Span]]) -> dict[int, Clip]:
    clips = {}
    for number, (span,) in spans.items():
        folder = re.fullmatch(r"chunk-(\d+)", span.path.parent.name)
        clips[number] = Clip(meta.video_file(key, number, int(folder[1]) if folder else None))
    owners = {clip.path: number for number, clip in clips.items()}
    if len(owners) < len(clips):
        raise BadInput(f"{meta.root}/meta/info.json has a video_path that gives several episodes one file. Correct it")
    linked: dict[tuple[int, int], int] = {}
    for number, clip in sorted(clips.items()):
        with suppress(OSError):  # Opening the episode reports a missing file.
            status = clip.path.stat()
            first = linked.setdefault((status.st_dev, status.st_ino), number)
            is_shared = status.st_ino and first != number
            if is_shared and not _may_share(clip.path, spans[first][0].path, spans[number][0].path):
                clips[first] = replace(clips[first], shared_with=number)
                clips[number] = replace(clip, shared_with=first)
    return clips


def _may_share(video: Path, first: Path, second: Path) -> bool:
    """Whether one video may serve the episodes of both data files."""
    return first.samefile(second) or not _CONTENT_STORES.isdisjoint(video.resolve().parts[-6:-1])


def _shared_video(meta: Meta, key: str, number: int, row: dict[str, Any]) -> Path:
    chunk, file = (int(_video_field(row, key, f"{part}_index") or 0) for part in ("chunk", "file"))
    return meta.video_file(key, number, chunk, file)


def _video_field(row: dict[str, Any], key: str, name: str) -> float | None:
    return row.get(f"videos/{key}/{name}".replace("/", "_"))


def _shared_clips(meta: Meta, key: str, listed: Listed, spans: dict[int, list[Span]]) -> dict[int, Clip]:
    """Each camera moves to its next file on its own, and each file starts at time 0."""
    by_file = defaultdict(list)
    for number in sorted(spans):
        by_file[_shared_video(meta, key, number, listed.get(number, {}))].append(number)
    clips = {}
    for path, numbers in by_file.items():
        starts, stops = (
            {number: _video_field(listed.get(number, {}), key, name) for number in numbers}
            for name in ("from_timestamp", "to_timestamp")
        )
        following = dict(pairwise(sorted({start for start in starts.values() if start is not None})))
        file_stop = max((stop for stop in stops.values() if stop is not None), default=None)
        lengths = [sum((span.stop or 0) - span.start for span in spans[number]) for number in numbers]
        total = sum(lengths) if len(numbers) > 1 else None
        rivals = _overlaps(starts, stops, dict(zip(numbers, lengths, strict=True)), meta.fps)
        for number, before in zip(numbers, np.cumsum([0, *lengths]).tolist(), strict=False):
            start = starts[number]
            after = None if start is None else following.get(start)
            clips[number] = Clip(path, start, stops[number], after, file_stop, before, total, rivals.get(number))
    return clips


def _overlaps(
    starts: dict[int, float | None], stops: dict[int, float | None], rows: dict[int, int], fps: float | None
) -> dict[int, int]:
    """For each episode of one video that claims another's frames, that other."""
    period, rivals = 1 / (fps or math.inf), dict[int, int]()
    reach, reached_by = -math.inf, 0
    for start, number in sorted((start, number) for number, start in starts.items() if start is not None):
        if start < reach - period / 2 - 1e-6:
            rivals |= {number: reached_by, reached_by: number}
        # A stale end or a wrong rate must not refuse sound episodes, so the nearer end counts.
        ends = [end for end in (stops[number], start + rows[number] * period if fps else None) if end is not None]
        if (end := max(min(ends, default=start), start + period + 1e-3)) > reach:
            reach, reached_by = end, number
    return rivals
