"""Chooses the chains that a calibration replays. No image is read here."""

import random
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import NamedTuple

from evoscene_schemas.format.manifest import Episode
from evoscene_trainer.data.replay import ChunkStart, ReplayData

LONGEST_CHAIN = 32  # In chunks. A few long episodes would otherwise use up the whole budget.
MOST_EPISODES = 256  # Of each kind. For a remote store, each may cost the download of a shard.


class Recording(NamedTuple):
    """An episode, and the store that has it."""

    data: ReplayData
    episode: Episode
    is_held_out: bool  # Whether the policy was not trained on it.


class Chain(NamedTuple):
    """Two or more consecutive chunks of one recording."""

    recording: Recording
    starts: Sequence[ChunkStart]


def choose_chains(recordings: Sequence[Recording], spacing: int, budget: int, seed: int) -> list[Chain]:
    """Chooses chains with at most `budget` chunks in all.

    Held-out episodes get up to half of them, or more if the others leave some over.
    """
    draws = random.Random(seed)
    held_out = [recording for recording in recordings if recording.is_held_out]
    trained = [recording for recording in recordings if not recording.is_held_out]
    held_out_chains = _take(_candidates(held_out, spacing, draws), budget)
    reserved = min(count_chunks(held_out_chains), budget // 2)
    chains = _take(_candidates(trained, spacing, draws), budget - reserved)
    return chains + _take(iter(held_out_chains), budget - count_chunks(chains))


def count_chunks(chains: Sequence[Chain]) -> int:
    """Counts the chunks of all chains."""
    return sum(len(chain.starts) for chain in chains)


def _take(candidates: Iterator[Chain], budget: int) -> list[Chain]:
    """Takes chains until the next one would not fit."""
    chains = []
    for chain in candidates:
        budget -= len(chain.starts)
        if budget < 0:
            break
        chains.append(chain)
    return chains


def _candidates(recordings: Sequence[Recording], spacing: int, draws: random.Random) -> Iterator[Chain]:
    """Yields a chain of every episode before a second one of any, since chains of one episode are much alike."""
    chosen = draws.sample(recordings, min(len(recordings), MOST_EPISODES))
    # A robot's chain begins at the first frame. The other offsets are for stores with few episodes.
    offsets = [0, *draws.sample(range(1, spacing), spacing - 1)]
    unused: list[list[Chain]] = []
    for offset in offsets:
        for recording in chosen:
            chains = _chains_of(recording, offset)
            draws.shuffle(chains)
            if chains:
                yield chains.pop()
                unused.append(chains)
    while any(unused):
        for chains in unused:
            if chains:
                yield chains.pop()


def _chains_of(recording: Recording, offset: int) -> list[Chain]:
    """Cuts an episode into chains, from the frame `offset` on."""
    unbroken: list[list[ChunkStart]] = []
    for start in recording.data.starts(recording.episode, offset):
        if start.place_in_chain == 0:
            unbroken.append([])
        unbroken[-1].append(start)

    chains = []
    for starts in unbroken:
        for part in batched(starts, LONGEST_CHAIN):
            if len(part) > 1:
                chains.append(Chain(recording, part))
    return chains
