"""Cameras and teachers' features side by side, for the store's page and its dataset card."""

from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from itertools import product

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageDraw

from evoscene_schemas.format.chunks import target_rows
from evoscene_schemas.format.manifest import FRAMES, Episode
from evoscene_schemas.pca import Palette
from evoscene_schemas.reader.store import Store

TILE, LABEL = 160, 18


@dataclass(frozen=True)
class Shown:
    """One sample, now and at each key frame."""

    episode: Episode
    frames: list[int]
    pictures: dict[str, UInt8[np.ndarray, "frame view height width 3"]]  # By column.


def choose_starts(store: Store, episodes: int, per_episode: int) -> list[tuple[Episode, int]]:
    """Spread over the store and over each episode, among the usable starts that have all their targets."""
    settings, chosen = store.settings, []
    starts = store.index.starts(settings.horizon)
    candidates = [
        episode for episode in store.episodes if starts[store.index.rows_of(episode)][:: settings.stride].any()
    ]
    for episode in _spread(candidates, episodes):
        frames = np.flatnonzero(starts[store.index.rows_of(episode)][:: settings.stride]) * settings.stride
        early = frames[frames + settings.horizon < episode.length]  # Later ones repeat the last frame.
        chosen += [(episode, frame) for frame in _spread((early if len(early) else frames[:1]).tolist(), per_episode)]
    return chosen


def show(store: Store, episode: Episode, start: int) -> Shown:
    frames = target_rows(start, episode.length - 1, store.settings.key_frames).tolist()
    rows = [store.index.first_row[episode.name] + frame for frame in frames]
    pictures = {FRAMES: store.images(rows)}
    for column in store.columns:
        features = store.read_features(column, rows)
        pictures[column] = Palette.fit(features).paint(features, store.manifest.columns[column].teacher.grid).numpy()
    return Shown(episode, frames, pictures)


def preview(store: Store) -> bytes | None:
    """A JPEG of one sample: a row for each column, with each view now and at the last key frame."""
    if not (starts := choose_starts(store, 1, 1)):
        return None
    shown = show(store, *starts[0])
    sheet = Image.new("RGB", (2 * len(store.views) * TILE, len(shown.pictures) * (TILE + LABEL)), "white")
    for row, (column, pictures) in enumerate(shown.pictures.items()):
        resampling = Image.Resampling.BILINEAR if column == FRAMES else Image.Resampling.NEAREST
        for place, (view, moment) in enumerate(product(range(len(store.views)), (0, -1))):
            left, top = place * TILE, row * (TILE + LABEL)
            label = f"{store.views[view]}, frame {shown.frames[moment]}" if column == FRAMES else column
            ImageDraw.Draw(sheet).text((left + 3, top + 3), label, "black")
            sheet.paste(Image.fromarray(pictures[moment, view]).resize((TILE, TILE), resampling), (left, top + LABEL))
    return encoded(np.asarray(sheet), "JPEG")


def encoded(picture: UInt8[np.ndarray, "height width 3"], kind: str) -> bytes:
    data = BytesIO()
    Image.fromarray(picture).save(data, kind, quality=85)
    return data.getvalue()


def _spread[T](items: Sequence[T], count: int) -> list[T]:
    """The middle of each of `count` equal stretches."""
    count = min(count, len(items))
    return [items[(2 * position + 1) * len(items) // (2 * count)] for position in range(count)]
