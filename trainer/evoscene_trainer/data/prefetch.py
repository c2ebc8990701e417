"""Training from stores that are read through the cache: their pinned address, and fetching their shards ahead."""

import os
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from threading import Event
from typing import NamedTuple

import numpy as np

from evoscene_schemas.format.manifest import FRAMES, Tar
from evoscene_schemas.storage.cache import Cache
from evoscene_schemas.storage.hub import HubPath
from evoscene_schemas.storage.retry import cancel_tries_on
from evoscene_trainer.config.schema import Config
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.sampler import LaneSampler, StepIndices
from evoscene_trainer.data.steps import Step, make_sampler
from evoscene_trainer.data.store_data import StoreData
from evoscene_trainer.runs.record import StorePin

DOWNLOADS_AT_ONCE = 4
STEPS_AHEAD = 1000
LOOKS_PER_STEP = 32  # How many more steps are looked at before each one, so that no step waits long for that.
MIXING_STEPS = 100


class NeededTar(NamedTuple):
    """One tar that a step will read."""

    source: StoreData
    column: str
    shard: int  # Its position in the manifest.

    @property
    def tar(self) -> Tar:
        return self.source.store.manifest.shards[self.shard].tars[self.column]


def pin_hub_commits(locations: Sequence[str], pins: Sequence[StorePin]) -> list[str]:
    """Puts each Hub dataset at one commit: the one that the run started on, unless the address names another."""
    started_on = {}
    for pin in pins:
        if pin.location.startswith("hf://"):
            address = HubPath.parse(pin.location)
            started_on[address.repo, address.path] = address
    pinned = []
    for location in locations:
        if location.startswith("hf://"):
            address = HubPath.parse(location)
            if not address.revision:
                address = started_on.get((address.repo, address.path), address)
            location = str(address.pinned())
        pinned.append(location)
    return pinned


def fetch_ahead(
    steps: Iterable[Step], same_indices: Iterator[StepIndices], corpus: Corpus, lanes: range
) -> Generator[Step]:
    """Passes the steps on, while it downloads the tars that these lanes will read in the steps to come.

    `same_indices` gives the same steps' chunks a second time, and is read ahead.
    """
    caches = [source.store.cache for source in corpus.sources if source.store.cache]
    upcoming = (_needed_tars(corpus, indices, lanes) for indices in same_indices)
    prefetcher = _Prefetcher(caches[0], upcoming)
    try:
        for step in steps:
            prefetcher.look_ahead()
            prefetcher.start_downloads()
            yield step
            prefetcher.finish_step()
    finally:
        prefetcher.close()


def describe_windows(corpus: Corpus, config: Config) -> list[str]:
    """Says how well the shuffle windows mix, by sampling the run's first steps with and without them."""
    windowed = [source for source in corpus.sources if source.window]
    if not windowed:
        return []
    lines = [f"{source.store.folder} is shuffled with data.window={source.window}." for source in windowed]
    no_windows = [starts._replace(window=None) for starts in corpus.starts(held_out=False)]
    per_step, in_all = _episodes_seen(corpus, make_sampler(corpus, config, held_out=False))
    best_per_step, best_in_all = _episodes_seen(corpus, make_sampler(corpus, config, held_out=False, starts=no_windows))
    lines.append(
        f"Mixing: a step holds {per_step:.1f} episodes and {MIXING_STEPS} steps hold {in_all}; a full shuffle would "
        f"give {best_per_step:.1f} and {best_in_all}."
    )
    return lines


class _Prefetcher:
    def __init__(self, cache: Cache, upcoming: Iterator[list[NeededTar]]) -> None:
        self._cache = cache
        self._room = cache.limit / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._upcoming = upcoming
        self._next_step = next(upcoming, None)
        self._steps: deque[list[NeededTar]] = deque()  # Those that have been looked at, and not yet trained.
        self._wanted: Counter[NeededTar] = Counter()  # In the order of first use.
        self._downloads: dict[NeededTar, Future[None]] = {}
        self._ended = Event()
        self._pool = ThreadPoolExecutor(DOWNLOADS_AT_ONCE, initializer=cancel_tries_on, initargs=(self._ended,))

    def look_ahead(self) -> None:
        for _ in range(min(LOOKS_PER_STEP, STEPS_AHEAD - len(self._steps))):
            if self._next_step is None:
                return
            size = sum(needed.tar.size for needed in {*self._wanted, *self._next_step})
            if self._steps and size > self._room:  # To fetch more would push out what is needed sooner.
                return
            self._steps.append(self._next_step)
            self._wanted.update(self._next_step)
            self._next_step = next(self._upcoming, None)

    def start_downloads(self) -> None:
        for needed in self._wanted:
            # A download that fails is left to the reader, which tries again and can name the sample.
            if not self._cache.keep(needed.tar) and needed not in self._downloads:
                self._downloads[needed] = self._pool.submit(_fetch, needed)

    def finish_step(self) -> None:
        self._wanted -= Counter(self._steps.popleft())
        self._downloads = {needed: future for needed, future in self._downloads.items() if needed in self._wanted}

    def close(self) -> None:
        self._ended.set()
        self._pool.shutdown(wait=False, cancel_futures=True)


def _episodes_seen(corpus: Corpus, sampler: LaneSampler) -> tuple[float, int]:
    """The mean number of episodes in a step, and the number in all of the first steps."""
    counts = []
    all_episodes: set[tuple[int, int]] = set()
    for indices in islice(sampler, MIXING_STEPS):
        chunks = zip(indices.source.flat, indices.row.flat, strict=True)
        episodes = {(source, corpus.sources[source].last[row]) for source, row in chunks}
        counts.append(len(episodes))
        all_episodes |= episodes
    return float(np.mean(counts)), len(all_episodes)


def _needed_tars(corpus: Corpus, indices: StepIndices, lanes: range) -> list[NeededTar]:
    needed = []
    for index, source in enumerate(corpus.sources):
        if not source.store.cache:
            continue
        rows = indices.row[:, lanes][indices.source[:, lanes] == index]
        rows_with_targets = rows[source.has_targets(rows)]
        reads = [(FRAMES, rows)]
        for role, target in source.targets.items():
            reads.append((target.teacher.name, source.target_rows(role, rows_with_targets)))
        for column, rows_read in reads:
            for shard in np.unique(source.store.index.shard_of(rows_read)).tolist():
                needed.append(NeededTar(source, column, shard))
    return list(dict.fromkeys(needed))


def _fetch(needed: NeededTar) -> None:
    store = needed.source.store
    os.close(store.open_tar(store.manifest.shards[needed.shard], needed.column))
