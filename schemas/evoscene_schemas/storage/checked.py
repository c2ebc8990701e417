"""Reads a store's file against its checksum, and words the error for one that is damaged."""

import hashlib

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import File
from evoscene_schemas.storage.folder import Folder


class DamagedFile(EvoSceneError):
    """Unlike a store that cannot be reached, which says nothing about its files."""


def damaged(folder: Folder, path: str, cause: str) -> DamagedFile:
    return DamagedFile(
        f"{folder}/{path} {cause}. Download it again, or run `evoscene-pipeline verify --repair` on the store and "
        "then the command that built it."
    )


def read_checked(folder: Folder, path: str, expected: File) -> bytes:
    try:
        data = folder.read(path)
    except FileNotFoundError:
        raise damaged(folder, path, "is missing") from None
    if hashlib.sha256(data).hexdigest() != expected.sha256:
        raise damaged(folder, path, "does not match its checksum")
    return data
