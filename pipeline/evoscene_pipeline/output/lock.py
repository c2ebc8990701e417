"""Keeps two writers out of one store, without ever letting a killed one block the next."""

import _thread
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from filelock import FileLock, Timeout

from evoscene_pipeline.utils.parallel import every
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import WORKSPACE
from evoscene_schemas.storage.folder import Folder

LOCK = f"{WORKSPACE}/lock"
RENEW_SECONDS, LEASE_SECONDS = 3.0, 30.0


def locked(folder: Folder) -> AbstractContextManager[None]:
    return _file_lock(folder) if folder.is_local else _lease(folder)


def _busy(folder: Folder) -> EvoSceneError:
    return EvoSceneError(f"Another command is writing to {folder}. Wait for it, or use another --out.")


@contextmanager
def _file_lock(folder: Folder) -> Iterator[None]:
    try:
        held = FileLock(folder.full(LOCK)).acquire(timeout=0)  # The kernel releases it when its owner dies.
    except Timeout:
        raise _busy(folder) from None
    with held:
        try:
            yield
        finally:
            folder.remove(LOCK)


@contextmanager
def _lease(folder: Folder) -> Iterator[None]:
    """Object storage has no locks. Each writer announces itself and then looks, so of two at least one gives way."""
    own = f"{LOCK}/{uuid.uuid4().hex}"
    # A renewal that waited out a fault could bring back a lease that another writer has ended meanwhile.
    hasty = folder.hasty()

    def renew() -> None:
        with suppress(OSError):  # One missed renewal does no harm.
            if hasty.exists(own):
                hasty.write(own, b"")
            else:
                print(f"Another command took {folder} over while this one could not reach it.", file=sys.stderr)
                _thread.interrupt_main()

    folder.write(own, b"")
    with folder.afterwards(lambda folder: folder.remove(own)), every(RENEW_SECONDS, renew):
        _outwait_others(folder, own)
        yield


def _outwait_others(folder: Folder, own: str) -> None:
    """Compares only the server's own times, so the machines' clocks need not agree."""
    first = {path: info.mtime_ns for path, info in folder.list(LOCK).items()}
    if len(first) > 1:
        print(f"Waiting up to {LEASE_SECONDS:g} s to see if another writer of {folder} is alive.", file=sys.stderr)
    while len(leases := folder.list(LOCK)) > 1:
        now = leases.pop(own).mtime_ns
        for path, info in leases.items():
            if info.mtime_ns != first.get(path):
                raise _busy(folder)
            if now - info.mtime_ns > LEASE_SECONDS * 1e9:
                folder.remove(path)
        time.sleep(RENEW_SECONDS / 3)
