"""Chooses the training frames that a new run looks at before its first step."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from evoscene_trainer.config.schema import Config
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.steps import make_sampler
from evoscene_trainer.data.store_data import StoreData

REMOTE_SHARDS = 4

Rows = Int[np.ndarray, " row"]


def rows_at_hand(corpus: Corpus, config: Config, rank_count: int) -> Iterator[tuple[StoreData, Rows]]:
    """Yields each store with those of its training rows that the main rank can read cheaply.

    For a local store that is all of them. For a cached one, it is the rows of a few shards that the
    first step is about to fetch, since a download is a whole shard.
    """
    indices = make_sampler(corpus, config, held_out=False).next_step()
    own_lanes = slice(max(1, config.batch.lanes // rank_count))
    for number, source in enumerate(corpus.sources):
        rows = np.flatnonzero(source.training)
        if source.store.cache:
            first_rows = indices.row[:, own_lanes][indices.source[:, own_lanes] == number]
            rows = _in_shards_of(source, rows, first_rows)
        yield source, rows


def rows_in_play(corpus: Corpus, config: Config) -> Iterator[tuple[StoreData, Rows]]:
    """Yields each store with training rows that, like the data's order, depend on neither its place nor the ranks.

    That is all of them, unless a shuffle window limits the shards in play. Then the store may be
    far larger than the cache, so it is the rows of a few shards that the first step reads.
    """
    indices = make_sampler(corpus, config, held_out=False).next_step()
    for number, source in enumerate(corpus.sources):
        rows = np.flatnonzero(source.training)
        if source.window:
            rows = _in_shards_of(source, rows, indices.row[indices.source == number])
        yield source, rows


def evenly(rows: Rows, count: int) -> Rows:
    """Picks up to `count` of the rows, spread evenly from the first to the last."""
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), count), dtype=int)]


def _in_shards_of(source: StoreData, rows: Rows, first_rows: Rows) -> Rows:
    """Keeps the rows that lie in the first few shards of `first_rows`, or in their own first if those are none."""
    index = source.store.index
    shards = index.shard_of(first_rows if len(first_rows) else rows[:1]).tolist()
    return rows[np.isin(index.shard_of(rows), list(dict.fromkeys(shards))[:REMOTE_SHARDS])]
