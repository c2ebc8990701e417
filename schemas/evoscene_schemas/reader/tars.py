"""Reads a whole tar from start to end, for work that needs every record and no index."""

import hashlib
import tarfile
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from evoscene_schemas.format.manifest import Shard, Tar
from evoscene_schemas.storage.checked import damaged
from evoscene_schemas.storage.folder import Folder, Stream


class _Member(NamedTuple):
    key: str  # The members of one record share it.
    name: str
    data: bytes


def read_records(folder: Folder, shard: Shard, column: str) -> Iterator[dict[str, bytes]]:
    """Yields each record of a tar, as the bytes of its members by name.

    The tar's checksum is checked at the end, so commit nothing before that.
    """
    path = shard.path(column)
    try:
        with folder.open(path) as stream:
            members = _read_members(stream, shard.tars[column])
            for _, record in groupby(members, lambda member: member.key):
                yield {member.name: member.data for member in record}
    except FileNotFoundError:
        raise damaged(folder, path, "is missing") from None
    except (tarfile.HeaderError, ValueError):
        raise damaged(folder, path, "does not match its checksum") from None


def _read_members(stream: Stream, expected: Tar) -> Iterator[_Member]:
    """Parses the tar by hand, so that every byte is hashed. Damage is a ValueError or a HeaderError."""
    digest = hashlib.sha256()

    def read(count: int) -> bytes:
        if not 0 <= count <= expected.size:  # A damaged header can claim any size.
            raise ValueError("cut")
        data = stream.read(count)
        if len(data) != count:
            raise ValueError("cut")
        digest.update(data)
        return data

    while True:
        block = read(tarfile.BLOCKSIZE)
        if not any(block):  # A tar ends with two blocks of zeros.
            break
        header = tarfile.TarInfo.frombuf(block, "utf-8", "strict")
        key, _, name = header.name.partition(".")
        yield _Member(key, name, read(header.size))
        padding = -header.size % tarfile.BLOCKSIZE
        read(padding)
    read(tarfile.BLOCKSIZE)
    if digest.hexdigest() != expected.sha256:
        raise ValueError("changed")
