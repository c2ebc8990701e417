"""Overlapping work on one machine."""

import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice, repeat


def cpu_count() -> int:
    """The cores that this process may use, which a scheduler can make fewer than the machine's."""
    return len(os.sched_getaffinity(0))


def map_in_processes[T, R](function: Callable[[T], R], items: Sequence[T], worthwhile: int) -> Generator[R]:
    """In order. Processes, because h5py and the readers' own Python hold the interpreter's lock."""
    workers = min(cpu_count(), len(items) // worthwhile)
    if workers < 2:
        yield from map(function, items)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), initializer=_end_with_parent)
    try:
        yield from pool.map(function, items, chunksize=max(1, min(128, len(items) // (4 * workers))))
    finally:
        pool.shutdown(cancel_futures=True)


def _end_with_parent() -> None:
    """The workers of a killed process would otherwise wait for work for ever."""
    parent = multiprocessing.parent_process()
    assert parent

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def map_ahead[T, R](
    pool: ThreadPoolExecutor, function: Callable[[T], R], items: Iterable[T], ahead: int
) -> Iterator[R]:
    """In order, and unlike `pool.map` with a bounded number of results in memory."""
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
    """Runs an iterator in a thread of its own."""
    with ThreadPoolExecutor(1) as thread:
        for found in map_ahead(thread, lambda count: list(islice(items, count)), repeat(1), ahead):
            if not found:
                return
            yield found[0]


@contextmanager
def every(seconds: float, action: Callable[[], None]) -> Iterator[None]:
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
