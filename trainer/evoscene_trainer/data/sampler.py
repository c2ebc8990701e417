"""The order of the data.

A chain is the chunks t, t + spacing, t + 2 spacing, ... of one episode, up to its end or an unusable start. Each
epoch, a store's chains are shuffled into a deck. A lane follows one chain and takes the next from the deck when it
ends, so the prior that a lane carries always belongs to the chunk before.

A shuffle window of W keeps only W shards in play, so that they fit a cache. The epoch's shards are then dealt in
hands to teams of neighbouring lanes, and a team uses up the chains of one hand before it takes the next. With no
window there is one team, and its hand is the whole store.

Every rank plays all the lanes, which costs no I/O. The order thus depends on the seed alone.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from evoscene_schemas.format.record import Record


class Starts(NamedTuple):
    """One store's rows."""

    usable: Bool[np.ndarray, " rows"]
    last: Int[np.ndarray, " rows"]  # Of the row's episode.
    cuts: Sequence[int] = ()  # The rows at which a shard begins with a new episode.
    window: int | None = None


class GroupCursor(NamedTuple):
    number: int  # Among all that its deck has ever dealt.
    taken: int  # Chains.


class Position(Record):
    """All that is needed to carry on."""

    hands: tuple[tuple[GroupCursor, ...], ...]  # By store and team.
    chunks_dealt: tuple[int, ...]
    lanes: tuple[tuple[int, int] | None, ...]  # The store and row that continue each lane's chain.


class StepIndices(NamedTuple):
    """One step's chunks."""

    source: Int[np.ndarray, "unroll lane"]
    row: Int[np.ndarray, "unroll lane"]
    is_chain_start: Bool[np.ndarray, "unroll lane"]  # Starts a chain.
    after: Position


class ChainShuffler:
    def __init__(self, starts: Starts, spacing: int, seed: Sequence[int], lanes: int) -> None:
        rows = np.flatnonzero(starts.usable)
        inside = rows[rows + spacing <= starts.last[rows]]
        linked = inside[starts.usable[inside + spacing]]
        self.continues = np.zeros_like(starts.usable)
        self.continues[linked] = True
        is_head = starts.usable.copy()
        is_head[linked + spacing] = False
        self.chunks = len(rows)
        self._seed, self._lanes, heads = seed, lanes, np.flatnonzero(is_head)
        self._piles = [pile for pile in np.split(heads, heads.searchsorted(starts.cuts)) if len(pile)]
        window = starts.window or len(self._piles)
        if window >= len(self._piles):
            self._piles, window = [heads], 1
        teams = min(window, lanes)
        self._hand_size = window // teams
        self.hands = [GroupCursor(-1, 0)] * teams
        self._orders: dict[int, Int[np.ndarray, " chain"]] = {}

    def head(self, lane: int) -> int:
        """The first row of the lane's next chain."""
        team = lane * len(self.hands) // self._lanes
        number, taken = self.hands[team]
        if number < 0 or taken == len(self._order(number)):
            self._orders.pop(number, None)
            number, taken = max(self.hands).number + 1, 0
        self.hands[team] = GroupCursor(number, taken + 1)
        return int(self._order(number)[taken])

    def _order(self, hand: int) -> Int[np.ndarray, " chain"]:
        if hand not in self._orders:
            epoch, place = divmod(hand, math.ceil(len(self._piles) / self._hand_size))
            piles = np.random.default_rng([*self._seed, epoch, 1]).permutation(len(self._piles))
            heads = np.concatenate([self._piles[pile] for pile in piles[place * self._hand_size :][: self._hand_size]])
            self._orders[hand] = np.random.default_rng([*self._seed, hand]).permutation(heads)
        return self._orders[hand]


class LaneSampler:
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
        self._decks = [ChainShuffler(rows, spacing, (seed, source), lanes) for source, rows in enumerate(starts)]
        shares = weights or [deck.chunks for deck in self._decks]
        self._shares = {source: shares[source] for source, deck in enumerate(self._decks) if deck.chunks}
        self._spacing, self._unroll = spacing, unroll
        for deck, hands in zip(self._decks, position.hands if position else (), strict=False):
            deck.hands = list(hands)
        self._chunks = list(position.chunks_dealt) if position else [0] * len(starts)
        self._next: list[tuple[int, int] | None] = list(position.lanes) if position else [None] * lanes

    def __iter__(self) -> Iterator[StepIndices]:
        while True:
            yield self.next_step()

    def next_step(self) -> StepIndices:
        chunks = np.array([[self._advance(lane) for lane in range(len(self._next))] for _ in range(self._unroll)])
        hands = tuple(tuple(deck.hands) for deck in self._decks)
        after = Position(hands=hands, chunks_dealt=tuple(self._chunks), lanes=tuple(self._next))
        return StepIndices(chunks[..., 0], chunks[..., 1], chunks[..., 2] > 0, after)

    def _advance(self, lane: int) -> tuple[int, int, bool]:
        continued = self._next[lane]
        source, row = continued or self._new_chain(lane)
        self._chunks[source] += 1
        self._next[lane] = (source, row + self._spacing) if self._decks[source].continues[row] else None
        return source, row, continued is None

    def _new_chain(self, lane: int) -> tuple[int, int]:
        """From the store that is furthest behind its share of the chunks."""
        source = min(self._shares, key=lambda source: self._chunks[source] / self._shares[source])
        return source, self._decks[source].head(lane)
