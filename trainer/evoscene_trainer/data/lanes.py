"""The order of the data.

A chain is the chunks t, t + spacing, t + 2 spacing, ... of one episode, up to its end or an unusable start. Each
epoch, a store's chains are shuffled into a deck. A lane follows one chain and takes the next from the deck when it
ends, so the prior that a lane carries always belongs to the chunk before.

Every rank plays all the lanes, which costs no I/O. The order thus depends on the seed alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from evoscene_schemas.record import Record


class Starts(NamedTuple):
    """One store's rows."""

    usable: Bool[np.ndarray, " rows"]
    last: Int[np.ndarray, " rows"]  # Of the row's episode.


class Position(Record):
    """All that is needed to carry on."""

    chains_dealt: tuple[int, ...]  # By store, over all epochs.
    chunks_dealt: tuple[int, ...]
    lanes: tuple[tuple[int, int] | None, ...]  # The store and row that continue each lane's chain.


class Deal(NamedTuple):
    """One step's chunks."""

    source: Int[np.ndarray, "unroll lane"]
    row: Int[np.ndarray, "unroll lane"]
    fresh: Bool[np.ndarray, "unroll lane"]  # Starts a chain.
    after: Position


class Deck:
    def __init__(self, starts: Starts, spacing: int, seed: Sequence[int]) -> None:
        rows = np.flatnonzero(starts.usable)
        inside = rows[rows + spacing <= starts.last[rows]]
        linked = inside[starts.usable[inside + spacing]]
        self.continues = np.zeros_like(starts.usable)
        self.continues[linked] = True
        is_head = starts.usable.copy()
        is_head[linked + spacing] = False
        self.chunks = len(rows)
        self._heads, self._seed = np.flatnonzero(is_head), seed
        self._epoch, self._order = -1, self._heads

    def head(self, chain: int) -> int:
        """The first row of the nth chain that is ever dealt."""
        epoch, place = divmod(chain, len(self._heads))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([*self._seed, epoch]).permutation(self._heads)
        return int(self._order[place])


class Lanes:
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
        self._decks = [Deck(rows, spacing, (seed, source)) for source, rows in enumerate(starts)]
        shares = weights or [deck.chunks for deck in self._decks]
        self._shares = {source: shares[source] for source, deck in enumerate(self._decks) if deck.chunks}
        self._spacing, self._unroll = spacing, unroll
        self._chains = list(position.chains_dealt) if position else [0] * len(starts)
        self._chunks = list(position.chunks_dealt) if position else [0] * len(starts)
        self._next: list[tuple[int, int] | None] = list(position.lanes) if position else [None] * lanes

    def deal(self) -> Deal:
        chunks = np.array([[self._advance(lane) for lane in range(len(self._next))] for _ in range(self._unroll)])
        after = Position(chains_dealt=tuple(self._chains), chunks_dealt=tuple(self._chunks), lanes=tuple(self._next))
        return Deal(chunks[..., 0], chunks[..., 1], chunks[..., 2] > 0, after)

    def _advance(self, lane: int) -> tuple[int, int, bool]:
        continued = self._next[lane]
        source, row = continued or self._new_chain()
        self._chunks[source] += 1
        self._next[lane] = (source, row + self._spacing) if self._decks[source].continues[row] else None
        return source, row, continued is None

    def _new_chain(self) -> tuple[int, int]:
        """From the store that is furthest behind its share of the chunks."""
        source = min(self._shares, key=lambda source: self._chunks[source] / self._shares[source])
        self._chains[source] += 1
        return source, self._decks[source].head(self._chains[source] - 1)
