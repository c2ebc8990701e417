"""Draws cameras and teachers' features side by side, for the store's page and its dataset card."""

from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageDraw

from evoscene_schemas.format.chunks import target_rows
from evoscene_schemas.format.manifest import FRAMES, Episode
from evoscene_schemas.pca import Palette
from evoscene_schemas.reader.store import Store

TILE_SIZE = 160  # In pixels.
LABEL_HEIGHT = 18


@dataclass(frozen=True)
class SamplePictures:
    """The pictures of one sample, at its start and at each key frame."""

    episode: Episode
    frames: list[int]
    pictures: dict[str, UInt8[np.ndarray, "frame view height width 3"]]  # By column.


def choose_starts(store: Store, episodes: int, per_episode: int) -> list[tuple[Episode, int]]:
    """Chooses samples, spread over the store and over each episode, among the starts that have all their targets."""
    settings = store.settings
    is_start = store.index.starts(settings.horizon)
    candidates = []
    for episode in store.episodes:
        is_start_on_stride = is_start[store.index.rows_of(episode)][:: settings.stride]
        if is_start_on_stride.any():
            candidates.append((episode, is_start_on_stride))

    chosen = []
    for episode, is_start_on_stride in _spread(candidates, episodes):
        frames = np.flatnonzero(is_start_on_stride) * settings.stride
        early_frames = frames[frames + settings.horizon < episode.length]  # Later ones repeat the last frame.
        if len(early_frames) == 0:
            early_frames = frames[:1]
        for frame in _spread(early_frames.tolist(), per_episode):
            chosen.append((episode, frame))
    return chosen


def draw_sample(store: Store, episode: Episode, start: int) -> SamplePictures:
    """Reads a sample's images, and paints each teacher's features in the colours of their principal components."""
    frames = target_rows(start, episode.length - 1, store.settings.key_frames).tolist()
    first_row = store.index.first_row[episode.name]
    rows = [first_row + frame for frame in frames]
    pictures = {FRAMES: store.images(rows)}
    for column in store.columns:
        features = store.read_features(column, rows)
        grid = store.manifest.columns[column].teacher.grid
        pictures[column] = Palette.fit(features).paint(features, grid).numpy()
    return SamplePictures(episode, frames, pictures)


def draw_preview(store: Store) -> bytes | None:
    """Draws one sample as a JPEG: a row for each column, with each view now and at the last key frame."""
    starts = choose_starts(store, episodes=1, per_episode=1)
    if not starts:
        return None
    episode, start = starts[0]
    sample = draw_sample(store, episode, start)

    moments = (0, -1)
    row_height = TILE_SIZE + LABEL_HEIGHT
    width = len(moments) * len(store.views) * TILE_SIZE
    sheet = Image.new("RGB", (width, len(sample.pictures) * row_height), "white")
    pen = ImageDraw.Draw(sheet)
    for row, (column, pictures) in enumerate(sample.pictures.items()):
        resampling = Image.Resampling.BILINEAR if column == FRAMES else Image.Resampling.NEAREST
        top = row * row_height
        left = 0
        for position, view in enumerate(store.views):
            for moment in moments:
                label = f"{view}, frame {sample.frames[moment]}" if column == FRAMES else column
                pen.text((left + 3, top + 3), label, "black")
                tile = Image.fromarray(pictures[moment, position]).resize((TILE_SIZE, TILE_SIZE), resampling)
                sheet.paste(tile, (left, top + LABEL_HEIGHT))
                left += TILE_SIZE
    return encode_picture(np.asarray(sheet), "JPEG")


def encode_picture(picture: UInt8[np.ndarray, "height width 3"], file_format: str) -> bytes:
    """Returns the bytes of an image file, in a format such as "JPEG" or "PNG"."""
    file = BytesIO()
    Image.fromarray(picture).save(file, file_format, quality=85)
    return file.getvalue()


def _spread[T](items: Sequence[T], count: int) -> list[T]:
    """Picks the middle item of each of `count` equal stretches."""
    count = min(count, len(items))
    picked = []
    for stretch in range(count):
        middle = (2 * stretch + 1) * len(items) // (2 * count)
        picked.append(items[middle])
    return picked
