"""Measures the black bars of the training frames, so that the policy can be served frames of the same look."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from jaxtyping import Int

from evoscene_trainer.config.schema import Config
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.probing import evenly, rows_at_hand
from evoscene_trainer.data.store_data import StoreData
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.policy.bars import Bars, Widths, find_bars
from evoscene_trainer.runs.record import RunRecord

FRAMES_PER_STORE = 48
USUAL = 1 / 8  # Of a store's frames. Fewer than that are dark moments, and not a way of recording.


def with_bars(record: RunRecord, corpus: Corpus, ranks: DistContext) -> RunRecord:
    """Adds the bars to the record. Every rank calls this, and only the main one reads: a download is a whole shard."""
    bars: dict[str, Bars] = {}
    with ranks.sync_errors():
        if ranks.is_main and corpus.resize == "stretch":  # Padding gives a frame the same bars, once or twice.
            bars = _measure(corpus, record.config, ranks.world_size)
    bars = ranks.from_main(bars)
    if bars:
        ranks.say(f"The frames of {', '.join(bars)} have black bars, which serving will keep.")
    return record.replace(policy=record.policy.replace(bars=bars))


def _measure(corpus: Corpus, config: Config, rank_count: int) -> dict[str, Bars]:
    """For each view that usually has bars in some store."""
    narrowest: dict[str, list[Int[np.ndarray, " axis"]]] = defaultdict(list)  # By view, one for each store.
    widest: dict[str, list[Int[np.ndarray, " axis"]]] = defaultdict(list)
    for source, rows in rows_at_hand(corpus, config, rank_count):
        for view, widths in _sample(source, evenly(rows, FRAMES_PER_STORE)).items():
            narrowest[view].append(np.min(widths, axis=0))
            widest[view].append(np.quantile(widths, 1 - USUAL, axis=0, method="lower"))
    bars = {}
    for view in corpus.views:
        if np.any(widest[view]):
            bars[view] = Bars(
                narrowest=np.min(narrowest[view], axis=0).tolist(), widest=np.max(widest[view], axis=0).tolist()
            )
    return bars


def _sample(source: StoreData, rows: Int[np.ndarray, " row"]) -> Mapping[str, list[Widths]]:
    """The bars of these frames, by view."""
    store = source.store
    widths: dict[str, list[Widths]] = defaultdict(list)
    for row in rows.tolist():
        for view, frame in zip(store.views, store.images([row])[0], strict=True):
            bars = find_bars(frame)
            if bars is not None:
                widths[view].append(bars)
    return widths
