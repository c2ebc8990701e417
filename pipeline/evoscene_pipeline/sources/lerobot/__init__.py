"""LeRobot v2.0, v2.1 and v3.0, with Galaxea's variant. Metadata is often wrong, so it is checked against the data."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from evoscene_pipeline.sources.lerobot.episode import open_episode
from evoscene_pipeline.sources.lerobot.features import UNDECLARED_VIDEO
from evoscene_pipeline.sources.lerobot.layout import Location, locate_episodes
from evoscene_pipeline.sources.lerobot.meta import read_meta
from evoscene_pipeline.sources.lerobot.video_files import find_videos, removal_question
from evoscene_pipeline.sources.recording import BadInput, Dataset, EpisodeRef, Place


def find(place: Place) -> Dataset | None:
    if not (place.path / "meta" / "info.json").exists(follow_symlinks=False):
        if any((place.path / "meta" / name).exists() for name in ("episodes.jsonl", "tasks.jsonl", "tasks.parquet")):
            raise BadInput(f"{place.path}/meta/info.json is missing. Copy or download all of the dataset")
        return None
    meta, damaged = read_meta(place), dict[Path, str]()
    videos = find_videos(meta)
    undeclared = {key: UNDECLARED_VIDEO for key in videos if key not in meta.features}
    meta = replace(meta, features=meta.features | undeclared)
    locations = locate_episodes(meta, damaged)
    entries = [
        EpisodeRef(
            location.number,
            partial(open_episode, meta, location),
            held_out=meta.splits.holds_out(location.number),
            dispute=_dispute(location),
        )
        for location in locations
    ]
    return Dataset(
        place=place,
        format=f"LeRobot {meta.version}",
        entries=entries,
        notes=meta.notes,
        strays={place / str(path.relative_to(place.path)): cause for path, cause in damaged.items()},
        removal_question=removal_question(meta, videos, locations),
    )


def _dispute(location: Location) -> str | None:
    if not location.is_listed:
        return "which its metadata does not list or marks as discarded"
    return "with fewer rows than its metadata lists" if location.lacks_rows() else None
