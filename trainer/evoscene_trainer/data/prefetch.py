"""Stores that are read through the cache: their pinned address, their shuffle window, and fetching ahead."""

import os
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from threading import Event

import numpy as np

from evoscene_schemas.format.manifest import FRAMES, Tar
from evoscene_schemas.storage.hub import HubPath
from evoscene_schemas.storage.retry import cancel_tries_on
from evoscene_trainer.config.schema import Config
from evoscene_trainer.data.corpus import Corpus, StoreData
from evoscene_trainer.data.sampler import LaneSampler, StepIndices
from evoscene_trainer.data.steps import Step, make_lanes
from evoscene_trainer.runs.folder import StorePin

DOWNLOADS_AT_ONCE = 4
STEPS_AHEAD, LOOKS_PER_STEP = 1000, 32
MIXING_STEPS = 100

Need = tuple[StoreData, str, int]  # A column, and a shard's position in the manifest.


def pinned(locations: Sequence[str], pins: Sequence[StorePin]) -> list[str]:
    """Hub datasets at one commit: the one that the run started on, unless the address names another."""
    started = {HubPath.parse(pin.location) for pin in pins if pin.location.startswith("hf://")}

    def pin(hub: HubPath) -> HubPath:
        same = (other for other in started if (other.repo, other.path) == (hub.repo, hub.path) and not hub.revision)
        return next(same, hub).pinned()

    return [str(pin(HubPath.parse(where))) if where.startswith("hf://") else where for where in locations]


def fetch_ahead(
    steps: Iterable[Step], deal_again: Callable[[], Iterator[StepIndices]], corpus: Corpus, lanes: range
) -> Generator[Step]:
    """Passes the steps on. `deal_again` gives the same steps' chunks, which tell what these lanes will read."""
    caches = [source.store.cache for source in corpus.sources if source.store.cache]
    if not caches:
        yield from steps
        return
    cache, upcoming = caches[0], (_needs(corpus, indices, lanes) for indices in deal_again())
    room = cache.limit / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    queue: deque[list[Need]] = deque()
    wanted: Counter[Need] = Counter()  # In the order of first use.
    started: dict[Need, Future[None]] = {}
    ended, following = Event(), next(upcoming, None)
    pool = ThreadPoolExecutor(DOWNLOADS_AT_ONCE, initializer=cancel_tries_on, initargs=(ended,))
    try:
        for step in steps:
            for _ in range(min(LOOKS_PER_STEP, STEPS_AHEAD - len(queue))):
                # To fetch more than fits would push out what is needed sooner.
                if following is None or (queue and sum(_tar(need).size for need in {*wanted, *following}) > room):
                    break
                queue.append(following)
                wanted.update(following)
                following = next(upcoming, None)
            for need in wanted:
                # A download that fails is left to the reader, which tries again and can name the sample.
                if not cache.keep(_tar(need)) and need not in started:
                    started[need] = pool.submit(_fetch, need)
            yield step
            wanted -= Counter(queue.popleft())
            started = {need: future for need, future in started.items() if need in wanted}
    finally:
        ended.set()
        pool.shutdown(wait=False, cancel_futures=True)


def describe_windows(corpus: Corpus, config: Config) -> list[str]:
    """Plays the run's first steps with and without the windows."""
    if not any(source.window for source in corpus.sources):
        return []
    starts = corpus.starts(held_out=False)
    unlimited = [rows._replace(window=None) for rows in starts]
    (step, many), (best_step, best_many) = (
        _episodes_seen(corpus, make_lanes(corpus, config, rows, config.seed)) for rows in (starts, unlimited)
    )
    return [
        *(
            f"{source.store.folder} is shuffled with data.window={source.window}."
            for source in corpus.sources
            if source.window
        ),
        f"Mixing: a step holds {step:.1f} episodes and {MIXING_STEPS} steps hold {many}; a full shuffle would give "
        f"{best_step:.1f} and {best_many}.",
    ]


def _episodes_seen(corpus: Corpus, lanes: LaneSampler) -> tuple[float, int]:
    seen = [
        {
            (index, corpus.sources[index].last[row])
            for index, row in zip(indices.source.flat, indices.row.flat, strict=True)
        }
        for indices in islice(lanes, MIXING_STEPS)
    ]
    return float(np.mean(list(map(len, seen)))), len(set().union(*seen))


def _needs(corpus: Corpus, indices: StepIndices, lanes: range) -> list[Need]:
    needs = []
    for index, source in enumerate(corpus.sources):
        rows = indices.row[:, lanes][indices.source[:, lanes] == index]
        taught = rows[source.has_targets(rows)]
        reads = [
            (FRAMES, rows),
            *((n.teacher.name, source.target_rows(role, taught)) for role, n in source.needs.items()),
        ]
        for column, read in reads if source.store.cache else ():
            needs += [(source, column, shard) for shard in np.unique(source.store.index.shard_of(read)).tolist()]
    return list(dict.fromkeys(needs))


def _tar(need: Need) -> Tar:
    source, column, shard = need
    return source.store.manifest.shards[shard].tars[column]


def _fetch(need: Need) -> None:
    source, column, shard = need
    os.close(source.store.open_tar(source.store.manifest.shards[shard], column))
