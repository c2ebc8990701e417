"""Files that appear whole or not at all, and JSON that carries a format version and a checksum of its own."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import xxhash

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.record import Record

FORMAT_VERSION = 2  # Format 1 lacks the fields that have defaults.
PARTIAL = ".partial"


def flush(path: Path) -> None:
    """Forces a file or a folder to disk, or a power cut could leave a final name on blocks that were never written."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: Path, text: str) -> None:
    """Writes a text file so that a reader sees either the old one or all of the new one."""
    partial = path.with_name(path.name + PARTIAL)
    partial.write_text(text, encoding="utf-8")
    flush(partial)
    partial.replace(path)


def file_checksum(path: Path) -> str:
    """Returns a file's XXH3."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def write_checked_json(path: Path, record: Record) -> None:
    """Writes a record with the format's version and a checksum."""
    body = {"format_version": FORMAT_VERSION, **record.model_dump(mode="json")}
    write_whole(path, json.dumps({**body, "checksum": _checksum(body)}, indent=1, ensure_ascii=False))


def read_checked_json[R: Record](path: Path, kind: type[R], remedy: str) -> R:
    """Reads what `write_checked_json` wrote, and refuses a damaged file or a newer format."""
    try:
        body = json.loads(path.read_bytes())
        if body.pop("checksum") != _checksum(body):
            raise ValueError("its checksum does not match")
        version = body.pop("format_version")
        if version > FORMAT_VERSION:
            raise EvoSceneError(
                f"{path} has format version {version}, and this EvoScene reads up to {FORMAT_VERSION}. "
                "Upgrade EvoScene."
            )
        return kind.model_validate(body)
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise EvoSceneError(f"{path} is damaged, or is not EvoScene's ({error}). {remedy}") from None


def _checksum(body: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(body).encode())
