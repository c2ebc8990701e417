"""Decides the order of the data.

A chain is the chunks t, t + spacing, t + 2 spacing, ... of one episode, up to its end or an unusable start. Each
epoch, a store's chains are shuffled. A lane follows one chain and takes the next when it ends, so the prior that a
lane carries always belongs to the chunk before.

A shuffle window of W keeps only W shards in play, so that they fit a cache. Neighbouring lanes then form lane groups.
Each takes a group of shards, trains on all their chains, and then takes the next group. With no window there is one
lane group, and its shard group is the whole store.

Every rank runs all the lanes, which costs no I/O. The order thus depends on the seed alone.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from evoscene_trainer.runs.record import GroupCursor, Position


class Starts(NamedTuple):
    """The rows of one store at which a chunk may start."""

    usable: Bool[np.ndarray, " rows"]
    last: Int[np.ndarray, " rows"]  # The last row of each row's episode.
    cuts: Sequence[int] = ()  # The rows at which a shard begins with a new episode.
    window: int | None = None


class StepIndices(NamedTuple):
    """Where one step's chunks lie, and where the sampler stands after them."""

    source: Int[np.ndarray, "unroll lane"]
    row: Int[np.ndarray, "unroll lane"]
    is_chain_start: Bool[np.ndarray, "unroll lane"]
    after: Position


class ChainShuffler:
    """Hands out one store's chains in a shuffled order, each by its first row."""

    def __init__(self, starts: Starts, spacing: int, seed: Sequence[int], lanes: int) -> None:
        self._seed = seed
        self._lanes = lanes
        rows = np.flatnonzero(starts.usable)
        self.chunks = len(rows)

        within_episode = rows[rows + spacing <= starts.last[rows]]
        with_successor = within_episode[starts.usable[within_episode + spacing]]
        self.continues = np.zeros_like(starts.usable)
        self.continues[with_successor] = True
        is_chain_start = starts.usable.copy()
        is_chain_start[with_successor + spacing] = False
        chains = np.flatnonzero(is_chain_start)

        by_shard = np.split(chains, chains.searchsorted(starts.cuts))
        self._shards = [shard for shard in by_shard if len(shard)]
        window = starts.window or len(self._shards)
        if window >= len(self._shards):
            self._shards = [chains]
            window = 1
        lane_groups = min(window, lanes)
        self._shards_per_group = window // lane_groups
        self.cursors = [GroupCursor(number=-1, taken=0)] * lane_groups
        self._orders: dict[int, Int[np.ndarray, " chain"]] = {}

    def next_chain(self, lane: int) -> int:
        """Returns the first row of the lane's next chain."""
        lane_group = lane * len(self.cursors) // self._lanes
        number, taken = self.cursors[lane_group]
        if number < 0 or taken == len(self._order(number)):
            self._orders.pop(number, None)
            number = max(self.cursors).number + 1
            taken = 0
        self.cursors[lane_group] = GroupCursor(number, taken + 1)
        return int(self._order(number)[taken])

    def _order(self, group: int) -> Int[np.ndarray, " chain"]:
        """The chains of a shard group, shuffled. Groups are numbered on from one epoch to the next."""
        if group not in self._orders:
            groups_per_epoch = math.ceil(len(self._shards) / self._shards_per_group)
            epoch, place = divmod(group, groups_per_epoch)
            shard_order = np.random.default_rng([*self._seed, epoch, 1]).permutation(len(self._shards))
            first = place * self._shards_per_group
            members = shard_order[first : first + self._shards_per_group]
            chains = np.concatenate([self._shards[shard] for shard in members])
            self._orders[group] = np.random.default_rng([*self._seed, group]).permutation(chains)
        return self._orders[group]


class LaneSampler:
    """Yields the chunks of step after step, without end. Given a `position`, it carries on from there."""

    def __init__(
        self,
        starts: Sequence[Starts],
        *,
        spacing: int,
        lanes: int,
        unroll: int,
        seed: int,
        weights: Sequence[float] | None = None,
        position: Position | None = None,
    ) -> None:
        self._spacing = spacing
        self._unroll = unroll
        self._shufflers = [ChainShuffler(rows, spacing, (seed, source), lanes) for source, rows in enumerate(starts)]
        self._shares: dict[int, float] = {}
        for source, shuffler in enumerate(self._shufflers):
            if shuffler.chunks:
                self._shares[source] = weights[source] if weights else shuffler.chunks
        self._chunks_taken = [0] * len(starts)
        self._next_chunks: list[tuple[int, int] | None] = [None] * lanes
        if position:
            self._chunks_taken = list(position.chunks_taken)
            self._next_chunks = list(position.lanes)
            for shuffler, cursors in zip(self._shufflers, position.cursors, strict=True):
                shuffler.cursors = list(cursors)

    def __iter__(self) -> Iterator[StepIndices]:
        while True:
            yield self.next_step()

    def next_step(self) -> StepIndices:
        """Advances every lane by `unroll` chunks."""
        lanes = range(len(self._next_chunks))
        advanced = []
        for _ in range(self._unroll):
            advanced.append([self._advance(lane) for lane in lanes])
        source, row, is_chain_start = np.moveaxis(np.array(advanced), -1, 0)
        position = Position(
            cursors=tuple(tuple(shuffler.cursors) for shuffler in self._shufflers),
            chunks_taken=tuple(self._chunks_taken),
            lanes=tuple(self._next_chunks),
        )
        return StepIndices(source, row, is_chain_start > 0, position)

    def _advance(self, lane: int) -> tuple[int, int, bool]:
        continuation = self._next_chunks[lane]
        source, row = continuation or self._new_chain(lane)
        self._chunks_taken[source] += 1
        has_successor = self._shufflers[source].continues[row]
        self._next_chunks[lane] = (source, row + self._spacing) if has_successor else None
        return source, row, continuation is None

    def _new_chain(self, lane: int) -> tuple[int, int]:
        """Takes it from the store that is furthest behind its share of the chunks."""
        source = min(self._shares, key=lambda source: self._chunks_taken[source] / self._shares[source])
        return source, self._shufflers[source].next_chain(lane)
