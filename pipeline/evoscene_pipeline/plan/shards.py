"""Deals episodes to shards. The result depends on the episodes and the settings, never on the machine."""

import math
from collections.abc import Iterator, Sequence

from evoscene_schemas.format.manifest import Episode, Piece, Settings
from evoscene_schemas.format.packing import Packing

LOSSLESS_SHARE = 0.35  # Of an image's raw size; a little above that of real footage.
# A small dataset is still spread over enough shards to keep several GPUs busy.
ENOUGH_SHARDS, MIN_FRAMES = 32, 256


def frames_per_shard(settings: Settings, packings: Sequence[Packing], megabytes: float) -> int:
    """As many as keep the largest column's tar within the size."""
    images = len(settings.views) * settings.image_size**2 * 3 * LOSSLESS_SHARE
    return int(megabytes * 1e6 / max(images, *(packing.member_bytes / settings.stride for packing in packings)))


def assign_shards(episodes: Sequence[Episode], settings: Settings, limit: int) -> Iterator[list[Piece]]:
    """Whole episodes in order. One that is longer than `limit` is cut, and its pieces get a shard each."""
    target = min(limit, max(MIN_FRAMES, sum(episode.length for episode in episodes) // ENOUGH_SHARDS))
    shard: list[Piece] = []
    held = 0
    for episode in episodes:
        if shard and held + episode.length > target:
            yield shard
            shard, held = [], 0
        if episode.length > limit:
            yield from ([piece] for piece in _cut(episode, settings, limit))
        else:
            shard.append(Piece(episode=episode.name, start=0, stop=episode.length))
            held += episode.length
    if shard:
        yield shard


def _cut(episode: Episode, settings: Settings, limit: int) -> Iterator[Piece]:
    """Into near-equal pieces that start on the stride, with room for the horizon that each repeats."""
    pieces = math.ceil(episode.length / max(limit - settings.horizon, settings.horizon))
    size = math.ceil(episode.length / pieces / settings.stride) * settings.stride
    for start in range(0, episode.length, size):
        yield Piece(episode=episode.name, start=start, stop=min(start + size, episode.length))
