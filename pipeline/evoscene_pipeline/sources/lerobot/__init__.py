"""LeRobot v2.0, v2.1 and v3.0, with Galaxea's variant. Real metadata is often wrong, so the data has the last word."""

from functools import partial

from evoscene_pipeline.sources.lerobot.episode import open_episode
from evoscene_pipeline.sources.lerobot.layout import locate_episodes
from evoscene_pipeline.sources.lerobot.meta import read_meta
from evoscene_pipeline.sources.recording import Dataset, Entry, Place


def find(place: Place) -> Dataset | None:
    if not (place.path / "meta" / "info.json").exists():
        return None
    meta = read_meta(place)
    locations, notes = locate_episodes(meta)
    entries = [Entry(location.number, partial(open_episode, meta, location)) for location in locations]
    return Dataset(place=place, format=f"LeRobot {meta.version}", entries=entries, notes=notes)
