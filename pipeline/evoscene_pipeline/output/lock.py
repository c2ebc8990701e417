"""Keeps two writers out of one store, without ever letting a killed writer block the next."""

import signal
import sys
import time
import uuid
from collections.abc import Generator
from contextlib import AbstractContextManager, contextmanager, suppress

from filelock import FileLock, Timeout

from evoscene_pipeline.utils.parallel import every
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import WORKSPACE
from evoscene_schemas.storage.folder import Folder

LOCK = f"{WORKSPACE}/lock"
RENEW_SECONDS = 3.0
LEASE_SECONDS = 30.0  # A lease that was not renewed for this long belongs to a dead writer.
LOST_LEASE = signal.SIGUSR2  # It stops the main thread. SIGINT would not do, since a job in the background ignores it.


def locked(folder: Folder) -> AbstractContextManager[None]:
    """Holds the store's lock for a `with` block. Raises an error if another command holds it."""
    return _file_lock(folder) if folder.is_local else _lease(folder)


def _busy_error(folder: Folder) -> EvoSceneError:
    return EvoSceneError(f"Another command is writing to {folder}. Wait for it, or use another --out.")


@contextmanager
def _file_lock(folder: Folder) -> Generator[None]:
    """Locks a local store. The kernel releases the lock when its owner dies."""
    try:
        lock = FileLock(folder.full(LOCK)).acquire(timeout=0)
    except Timeout:
        raise _busy_error(folder) from None
    with lock:
        try:
            yield
        finally:
            folder.remove(LOCK)


@contextmanager
def _lease(folder: Folder) -> Generator[None]:
    """Locks a store in object storage, which has no locks, with an empty file that is written again and again.

    Each writer first writes its lease and then looks for others, so of two writers at least one gives way.
    """
    lease = f"{LOCK}/{uuid.uuid4().hex}"
    # A renewal that waited out a fault could bring back a lease that another writer has ended meanwhile.
    without_retries = folder.without_retries()

    def renew() -> None:
        with suppress(OSError):  # One missed renewal does no harm.
            if without_retries.exists(lease):
                without_retries.write(lease, b"")
            else:
                print(f"Another command took {folder} over while this one could not reach it.", file=sys.stderr)
                signal.raise_signal(LOST_LEASE)

    def release(folder: Folder) -> None:
        folder.remove(lease)

    folder.write(lease, b"")
    with _interrupted_by(LOST_LEASE), folder.afterwards(release), every(RENEW_SECONDS, renew):
        _wait_for_other_leases(folder, lease)
        yield


@contextmanager
def _interrupted_by(number: int) -> Generator[None]:
    old_handler = signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(number, old_handler)


def _wait_for_other_leases(folder: Folder, our_lease: str) -> None:
    """Waits until every other lease has expired. Raises an error if one of them is renewed.

    It compares only the server's own times, so the machines' clocks need not agree.
    """
    first_times = {path: info.mtime_ns for path, info in folder.list(LOCK).items()}
    if len(first_times) > 1:
        print(f"Waiting up to {LEASE_SECONDS:g} s to see if another writer of {folder} is alive.", file=sys.stderr)
    while True:
        leases = folder.list(LOCK)
        if len(leases) <= 1:
            return
        now = leases.pop(our_lease).mtime_ns
        for path, info in leases.items():
            if info.mtime_ns != first_times.get(path):
                raise _busy_error(folder)
            if now - info.mtime_ns > LEASE_SECONDS * 1e9:
                folder.remove(path)
        time.sleep(RENEW_SECONDS / 3)
