"""Reads a store's file against its checksum, and words the error for one that is damaged."""

import hashlib

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import File
from evoscene_schemas.storage.folder import Folder


class DamagedFile(EvoSceneError):
    """Reports a file of a store that is missing or wrong.

    A store that cannot be reached is another error, since that says nothing about its files.
    """


def damaged(folder: Folder, path: str, cause: str) -> DamagedFile:
    """Makes the error for a damaged file. `cause` continues the sentence that the file's path begins."""
    return DamagedFile(
        f"{folder}/{path} {cause}. Download it again, or run `evoscene-pipeline verify --repair` on the store and "
        "then the command that built it."
    )


def read_checked(folder: Folder, path: str, expected: File) -> bytes:
    """Reads a whole file, and refuses one that is missing or does not match its checksum."""
    try:
        data = folder.read(path)
    except FileNotFoundError:
        raise damaged(folder, path, "is missing") from None
    if hashlib.sha256(data).hexdigest() != expected.sha256:
        raise damaged(folder, path, "does not match its checksum")
    return data
