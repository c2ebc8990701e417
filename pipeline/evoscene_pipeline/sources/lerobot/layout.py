"""Where each LeRobot episode's rows and frames lie."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from evoscene_pipeline.sources.lerobot.meta import Meta, read_episode_table
from evoscene_pipeline.sources.recording import BadInput, episode_number, reading

Listed = dict[int, dict[str, Any]]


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


@dataclass(frozen=True)
class Location:
    number: int
    spans: list[Span]
    tasks: list[str]  # As the episode table lists them.
    clips: dict[str, Clip] = field(default_factory=dict)


def locate_episodes(meta: Meta) -> tuple[list[Location], tuple[str, ...]]:
    """The episodes in the data or in the metadata, and notes on where the two differ."""
    listed = read_episode_table(meta)
    spans = _shared_spans(meta) if meta.shares_files else _own_spans(meta)
    if not spans:
        raise BadInput(f"{meta.root} has no Parquet file under data/, only metadata. Copy or download all of it")
    notes = []
    if listed and (unlisted := spans.keys() - listed.keys()):
        notes.append(f"{len(unlisted)} episodes are in the data but not in the metadata, and are included")
    for number in listed.keys() - spans.keys():  # Opening these reports what is wrong with the file.
        spans[number] = [Span(_listed_data_file(meta, number, listed[number]), stop=0)]

    locations = [Location(n, spans[n], _as_list(listed.get(n, {}).get("tasks"))) for n in sorted(spans)]
    for key in (key for key, feature in meta.features.items() if feature.dtype == "video"):
        clips = (_shared_clips if meta.shares_files else _own_clips)(meta, key, listed, spans)
        if not any(clip.path.exists() for clip in clips.values()):
            notes.append(f"the camera {key} is declared but has no files, and is left out")
            continue
        for location in locations:
            location.clips[key] = clips[location.number]
    return locations, tuple(notes)


def shared_files(meta: Meta, numbers: Container[int]) -> Iterator[Path]:
    """The v3.0 files that hold these episodes, by the metadata alone."""
    for number, row in read_episode_table(meta).items():
        if number in numbers:
            yield _listed_data_file(meta, number, row)
            videos = (key for key, feature in meta.features.items() if feature.dtype == "video")
            yield from (_shared_video(meta, key, row) for key in videos)


def _as_list(tasks: object) -> list[str]:
    return [task for task in (tasks if isinstance(tasks, list) else [tasks]) if isinstance(task, str)]


def _data_files(meta: Meta) -> list[Path]:
    top = meta.file(meta.data_template.partition("{")[0] + "_").parent
    # A glob for each depth, because `**` does not follow links to folders.
    found = {path for depth in range(3) for path in top.glob("*/" * depth + "[!.]*.parquet")}
    return sorted(path for path in found if meta.root / "meta" not in path.parents)


def _listed_data_file(meta: Meta, number: int, row: dict[str, Any]) -> Path:
    if meta.shares_files:
        chunk, file = (int(row.get(f"data_{part}_index") or 0) for part in ("chunk", "file"))
        return meta.file(meta.data_template, chunk_index=chunk, file_index=file)
    return meta.file(meta.data_template, episode_chunk=number // meta.chunk_size, episode_index=number)


def _own_spans(meta: Meta) -> dict[int, list[Span]]:
    spans: dict[int, list[Span]] = {}
    for path in _data_files(meta):
        number = episode_number(path.name) if not path.stem.isdigit() else int(path.stem)
        if number in spans:
            raise BadInput(f"{spans[number][0].path} and {path} are both episode {number}. Remove one")
        if number is not None:
            spans[number] = [Span(path)]
    return spans


def _shared_spans(meta: Meta) -> dict[int, list[Span]]:
    """From each row's own episode number: the table's `dataset_from_index` is global, and often stale."""
    spans = defaultdict(list)
    for path in _data_files(meta):
        try:
            with reading(path):
                numbers = pq.ParquetFile(path).read(["episode_index"])[0].to_numpy().astype(np.int64)
        except BadInput:
            continue  # It is reported for each episode that the metadata puts in it.
        for start, stop in pairwise([*np.flatnonzero(np.diff(numbers, prepend=-1)).tolist(), len(numbers)]):
            spans[int(numbers[start])].append(Span(path, start, stop))
    return dict(spans)


def _own_clips(meta: Meta, key: str, _: Listed, spans: dict[int, list[Span]]) -> dict[int, Clip]:
    clips = {}
    for number, (span,) in spans.items():
        folder = re.fullmatch(r"chunk-(\d+)", span.path.parent.name)
        chunk = int(folder[1]) if folder else number // meta.chunk_size
        clips[number] = Clip(meta.file(meta.video_template, episode_chunk=chunk, episode_index=number, video_key=key))
    return clips


def _shared_video(meta: Meta, key: str, row: dict[str, Any]) -> Path:
    chunk, file = (int(_video_field(row, key, f"{part}_index") or 0) for part in ("chunk", "file"))
    return meta.file(meta.video_template, chunk_index=chunk, file_index=file, video_key=key)


def _video_field(row: dict[str, Any], key: str, name: str) -> float | None:
    return row.get(f"videos/{key}/{name}".replace("/", "_"))


def _shared_clips(meta: Meta, key: str, listed: Listed, spans: dict[int, list[Span]]) -> dict[int, Clip]:
    """Each camera moves to its next file on its own, and each file starts at time 0."""
    by_file = defaultdict(list)
    for number in sorted(spans):
        by_file[_shared_video(meta, key, listed.get(number, {}))].append(number)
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
        for number, before in zip(numbers, np.cumsum([0, *lengths]).tolist(), strict=False):
            start = starts[number]
            after = None if start is None else following.get(start)
            clips[number] = Clip(path, start, stops[number], after, file_stop, before, total)
    return clips
