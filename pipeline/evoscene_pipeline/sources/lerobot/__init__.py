"""LeRobot v2.0, v2.1 and v3.0, with Galaxea's variant. Metadata is often wrong, so it is checked against the data."""

from functools import partial
from pathlib import Path

from evoscene_pipeline.sources.lerobot.episode import open_episode
from evoscene_pipeline.sources.lerobot.layout import locate_episodes
from evoscene_pipeline.sources.lerobot.meta import read_meta
from evoscene_pipeline.sources.recording import BadInput, Dataset, Entry, Place


def find(place: Place) -> Dataset | None:
    if not (place.path / "meta" / "info.json").exists(follow_symlinks=False):
        if any((place.path / "meta" / name).exists() for name in ("episodes.jsonl", "tasks.jsonl", "tasks.parquet")):
            raise BadInput(f"{place.path}/meta/info.json is missing. Copy or download all of the dataset")
        return None
    meta, damaged = read_meta(place), dict[Path, str]()
    entries = [
        Entry(
            location.number,
            partial(open_episode, meta, location),
            held_out=any(location.number in split for split in meta.held_out),
            unlisted=not location.is_listed,
        )
        for location in locate_episodes(meta, damaged)
    ]
    strays = {place / str(path.relative_to(place.path)): cause for path, cause in damaged.items()}
    return Dataset(place=place, format=f"LeRobot {meta.version}", entries=entries, notes=meta.notes, strays=strays)
