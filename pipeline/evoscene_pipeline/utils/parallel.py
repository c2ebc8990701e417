"""Helpers that overlap work on one machine, in threads or in processes."""

import itertools
import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager

MAX_ITEMS_PER_TASK = 128


def cpu_count() -> int:
    """Counts the cores that this process may use. A scheduler can allow fewer than the machine has."""
    # Builds also run on GPU machines with Python 3.12, which lacks `os.process_cpu_count`.
    return len(os.sched_getaffinity(0))


def map_in_processes[T, R](function: Callable[[T], R], items: Sequence[T], worthwhile: int) -> Generator[R]:
    """Yields `function(item)` for each item in order, with a process for every `worthwhile` items.

    Threads would not help, because h5py and the readers' own Python hold the interpreter's lock.
    """
    workers = min(cpu_count(), len(items) // worthwhile)
    if workers < 2:
        yield from map(function, items)
        return

    items_per_task = max(1, min(MAX_ITEMS_PER_TASK, len(items) // (4 * workers)))
    # With Python's default way to start a worker, each would import everything again.
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, initializer=_end_with_parent)
    try:
        yield from pool.map(function, items, chunksize=items_per_task)
    finally:
        pool.shutdown(cancel_futures=True)


def _end_with_parent() -> None:
    """Ends this worker when its parent ends. After a kill, it would otherwise wait for work for ever."""
    parent = multiprocessing.parent_process()
    assert parent

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def map_ahead[T, R](
    pool: ThreadPoolExecutor, function: Callable[[T], R], items: Iterable[T], ahead: int
) -> Iterator[R]:
    """Yields `function(item)` for each item in order, working at most `ahead` items ahead of the caller.

    This is `pool.map(..., buffersize=ahead)`, which GPU machines with Python 3.12 lack.
    """
    running: deque[Future[R]] = deque()
    try:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > ahead:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        for future in running:
            future.cancel()


def read_ahead[T](items: Iterator[T], ahead: int) -> Iterator[T]:
    """Yields the items of an iterator that runs in a thread of its own, at most `ahead` items ahead."""

    def take(count: int) -> list[T]:
        return list(itertools.islice(items, count))

    with ThreadPoolExecutor(1) as thread:
        for taken in map_ahead(thread, take, itertools.repeat(1), ahead):
            if not taken:
                return
            yield taken[0]


@contextmanager
def every(seconds: float, action: Callable[[], None]) -> Generator[None]:
    """Calls `action` in a background thread at a fixed interval, until the `with` block ends."""
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(seconds):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
