"""Reads LeRobot v2.0, v2.1 and v3.0, and Galaxea's variant.

Metadata is often wrong, so all of it is checked against the data. Reading has three steps:

1. `meta` reads the `meta` folder, with `features`, `splits`, `text_tables` and `episode_table`.
2. `layout` locates each episode: `spans` finds its rows, and `clips` its part of each video.
   `orphan_videos` looks at the videos that are left over.
3. `episode` opens one episode: its `columns`, its `timing`, its `tasks` and `annotations` (or those
   of `galaxea`), and the `tracks` of its cameras, which find the frame of each row by `pairing`.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

from evoscene_pipeline.sources.lerobot.episode import open_episode
from evoscene_pipeline.sources.lerobot.features import UNDECLARED_VIDEO
from evoscene_pipeline.sources.lerobot.layout import Location, locate_episodes
from evoscene_pipeline.sources.lerobot.meta import read_meta
from evoscene_pipeline.sources.lerobot.orphan_videos import check_orphan_videos, find_videos
from evoscene_pipeline.sources.recording import BadInput, Dataset, EpisodeRef, Place

_OTHER_META_FILES = ("episodes.jsonl", "tasks.jsonl", "tasks.parquet")


def find(place: Place) -> Dataset | None:
    """Lists the episodes of a LeRobot dataset. Returns None if `place` is no such dataset."""
    meta_folder = place.path / "meta"
    if not (meta_folder / "info.json").exists(follow_symlinks=False):
        if any((meta_folder / name).exists() for name in _OTHER_META_FILES):
            raise BadInput(f"{place.path}/meta/info.json is missing. Copy or download all of the dataset")
        return None

    meta = read_meta(place)
    videos = find_videos(meta)
    undeclared = {key: UNDECLARED_VIDEO for key in videos if key not in meta.features}
    meta = replace(meta, features=meta.features | undeclared)
    damaged_files: dict[Path, str] = {}
    locations = locate_episodes(meta, damaged_files)

    episodes = []
    for location in locations:
        episode = EpisodeRef(
            location.number,
            partial(open_episode, meta, location),
            held_out=meta.splits.holds_out(location.number),
            dispute=_dispute(location),
        )
        episodes.append(episode)
    strays = {}
    for path, cause in damaged_files.items():
        strays[place / str(path.relative_to(place.path))] = cause
    return Dataset(
        place=place,
        format=f"LeRobot {meta.version}",
        entries=episodes,
        notes=meta.notes,
        strays=strays,
        removal_question=check_orphan_videos(meta, videos, locations),
    )


def _dispute(location: Location) -> str | None:
    """Says how the list of episodes contradicts this one, as a clause to follow its name."""
    if not location.is_listed:
        return "which its metadata does not list or marks as discarded"
    if location.lacks_rows():
        return "with fewer rows than its metadata lists"
    return None
