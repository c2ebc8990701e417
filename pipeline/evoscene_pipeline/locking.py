"""Keeps two builds out of one store, without ever letting a killed one block the next."""

from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.folder import Folder
from evoscene_schemas.manifest import WORKSPACE

LOCK = f"{WORKSPACE}/lock"


@contextmanager
def locked(folder: Folder) -> Iterator[None]:
    try:
        held = FileLock(folder.full(LOCK)).acquire(timeout=0)  # The kernel releases it when its owner dies.
    except Timeout:
        raise EvoSceneError(f"Another command is writing to {folder}. Wait for it, or use another --out.") from None
    with held:
        try:
            yield
        finally:
            folder.remove(LOCK)
