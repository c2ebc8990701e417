"""Works out where each LeRobot episode's rows and frames lie, from both the files and the metadata."""

import os
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path

from evoscene_pipeline.sources.lerobot.clips import Clip, find_v2_clips, find_v3_clips
from evoscene_pipeline.sources.lerobot.episode_table import Listing, read_episode_table
from evoscene_pipeline.sources.lerobot.meta import Meta
from evoscene_pipeline.sources.lerobot.spans import Span, count_rows, find_v2_spans, find_v3_spans, list_data_files
from evoscene_pipeline.sources.recording import BadInput, missing, reading


@dataclass(frozen=True, kw_only=True)
class Location:
    """Says where one episode lies, and what the list of episodes claims about it."""

    number: int
    spans: list[Span]
    clips: dict[str, Clip]  # For every camera, where its video would be.
    cameras_with_videos: frozenset[str]  # Those of which the dataset has any video.
    is_listed: bool
    listed_tasks: list[str]
    listed_length: int | None

    @property
    def data_file(self) -> Path:
        """The Parquet file in which the episode starts."""
        return self.spans[0].path

    def lacks_rows(self) -> bool:
        """Says whether it has fewer rows than are listed, and no video to show that it is whole or which were cut."""
        if self.cameras_with_videos or not self.listed_length:
            return False
        try:
            with reading(self.data_file):
                return 0 < count_rows(self.spans) < self.listed_length
        except BadInput:  # Opening the episode reports that.
            return False


def locate_episodes(meta: Meta, damaged_files: dict[Path, str]) -> list[Location]:
    """Locates every episode that is in the data or in the metadata.

    Unreadable files that may have held other episodes are added to `damaged_files`, with the cause.
    """
    table = read_episode_table(meta, damaged_files)
    spans = _find_spans(meta, table, damaged_files)
    listings = {number: table.get(number) or Listing(number) for number in sorted(spans)}
    clips = _find_clips(meta, listings, spans)
    cameras_with_videos = frozenset(camera for camera in clips if _has_any_video(clips[camera]))

    locations = []
    for number, listing in listings.items():
        is_in_table = number in table or not table  # With no table, there is nothing to contradict.
        location = Location(
            number=number,
            spans=spans[number],
            clips={camera: clips[camera][number] for camera in clips},
            cameras_with_videos=cameras_with_videos,
            is_listed=is_in_table and number not in meta.discarded,
            listed_tasks=listing.tasks,
            listed_length=listing.length,
        )
        locations.append(location)
    return locations


def _find_spans(meta: Meta, table: dict[int, Listing], damaged_files: dict[Path, str]) -> dict[int, list[Span]]:
    data_files = list_data_files(meta)
    if not data_files:
        first_listing = next(iter(table.values())) if table else Listing(0)
        expected_file = first_listing.data_file(meta)
        raise BadInput(f"{meta.root} has only metadata: {missing(expected_file)}. Copy or download all of it")
    spans = find_v3_spans(data_files, damaged_files) if meta.shares_files else find_v2_spans(data_files)

    # A listed episode with no rows gets an empty span, so that opening it reports what is wrong with its file.
    for number in table.keys() - spans.keys():
        data_file = table[number].data_file(meta)
        spans[number] = [Span(data_file, stop=0)]
        damaged_files.pop(data_file, None)
    if not spans:
        raise BadInput(f"no Parquet file of {meta.root} can be read as episodes, and its metadata lists none")
    return spans


def _find_clips(meta: Meta, listings: dict[int, Listing], spans: dict[int, list[Span]]) -> dict[str, dict[int, Clip]]:
    """Returns the clips by camera and then by episode."""
    first_episode = min(spans)
    clips = {}
    first_videos = []
    for camera, feature in meta.cameras.items():
        if meta.shares_files:
            clips[camera] = find_v3_clips(meta, camera, listings, spans)
        else:
            clips[camera] = find_v2_clips(meta, camera, spans)
        if feature.dtype == "video":
            first_videos.append(clips[camera][first_episode].path)
    if len(set(first_videos)) < len(first_videos):
        raise BadInput(f"{meta.root}/meta/info.json has a video_path that gives several cameras one file. Correct it")
    return clips


def _has_any_video(clips: dict[int, Clip]) -> bool:
    paths = {clip.path for clip in clips.values()}
    return any(os.path.lexists(path) for path in paths)  # A broken link counts, so that it is reported.


def shared_files(meta: Meta, numbers: Container[int]) -> Iterator[Path]:
    """Yields the v3.0 files that hold these episodes. It needs only the metadata, so it can plan a download."""
    for number, listing in read_episode_table(meta, damaged_files={}).items():
        if number not in numbers:
            continue
        yield listing.data_file(meta)
        for camera in meta.cameras:
            yield listing.video_file(meta, camera)
