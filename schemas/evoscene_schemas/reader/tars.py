"""Reads a whole tar from start to end, for work that needs every record and no index."""

import hashlib
import tarfile
from collections.abc import Iterator
from itertools import groupby

from evoscene_schemas.format.manifest import Shard
from evoscene_schemas.storage.checked import damaged
from evoscene_schemas.storage.folder import Folder, Stream


def read_records(folder: Folder, shard: Shard, column: str) -> Iterator[dict[str, bytes]]:
    """Each record's members by name. The tar's checksum is checked at the end, so commit nothing before that."""
    path, expected = shard.path(column), shard.tars[column]
    try:
        with folder.open(path) as stream:
            for _, members in groupby(_members(stream, expected.size, expected.sha256), lambda member: member[0]):
                yield {name: data for _, name, data in members}
    except FileNotFoundError:
        raise damaged(folder, path, "is missing") from None
    except (tarfile.HeaderError, ValueError):
        raise damaged(folder, path, "does not match its checksum") from None


def _members(stream: Stream, size: int, sha256: str) -> Iterator[tuple[str, str, bytes]]:
    digest = hashlib.sha256()

    def read(count: int) -> bytes:
        if not 0 <= count <= size or len(data := stream.read(count)) != count:
            raise ValueError("cut")
        digest.update(data)
        return data

    while any(block := read(tarfile.BLOCKSIZE)):
        header = tarfile.TarInfo.frombuf(block, "utf-8", "strict")
        key, _, name = header.name.partition(".")
        yield key, name, read(header.size)
        read(-header.size % tarfile.BLOCKSIZE)
    read(tarfile.BLOCKSIZE)
    if digest.hexdigest() != sha256:
        raise ValueError("changed")
