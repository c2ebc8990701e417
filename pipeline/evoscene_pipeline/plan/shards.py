"""Assigns episodes to shards. The result depends on the episodes and the settings, never on the machine."""

import math
from collections.abc import Iterator, Sequence

from evoscene_schemas.format.manifest import Episode, Piece, Settings
from evoscene_schemas.format.packing import Packing

LOSSLESS_SHARE = 0.35  # Of an image's raw size; a little above that of real footage.
# A small dataset is still spread over enough shards to keep several GPUs busy.
ENOUGH_SHARDS = 32
MIN_FRAMES = 256


def frames_per_shard(settings: Settings, packings: Sequence[Packing], megabytes: float) -> int:
    """Returns how many frames keep the largest column's tar within the size."""
    image_bytes = len(settings.views) * settings.image_size**2 * 3 * LOSSLESS_SHARE
    feature_bytes = [packing.member_bytes / settings.stride for packing in packings]
    return int(megabytes * 1e6 / max([image_bytes, *feature_bytes]))


def assign_shards(episodes: Sequence[Episode], settings: Settings, limit: int) -> Iterator[list[Piece]]:
    """Yields the pieces of each shard, filling the shards with whole episodes in order.

    An episode with more than `limit` frames is cut, and its pieces get a shard each.
    """
    total_frames = sum(episode.length for episode in episodes)
    target = min(limit, max(MIN_FRAMES, total_frames // ENOUGH_SHARDS))
    pieces: list[Piece] = []
    frames = 0
    for episode in episodes:
        if pieces and frames + episode.length > target:
            yield pieces
            pieces = []
            frames = 0
        if episode.length > limit:
            for piece in _cut(episode, settings, limit):
                yield [piece]
        else:
            pieces.append(Piece(episode=episode.name, start=0, stop=episode.length))
            frames += episode.length
    if pieces:
        yield pieces


def _cut(episode: Episode, settings: Settings, limit: int) -> Iterator[Piece]:
    """Cuts an episode into near-equal pieces that start on the stride."""
    # Each piece also repeats the next horizon's frames, which need room too.
    longest = max(limit - settings.horizon, settings.horizon)
    count = math.ceil(episode.length / longest)
    length = math.ceil(episode.length / count / settings.stride) * settings.stride
    for start in range(0, episode.length, length):
        yield Piece(episode=episode.name, start=start, stop=min(start + length, episode.length))
