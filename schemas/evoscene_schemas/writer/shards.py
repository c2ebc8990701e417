"""The store's one writer of tars. Each is followed by its receipt."""

import hashlib
import json
import os
import tarfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import xxhash
from jaxtyping import UInt8

from evoscene_schemas.format.chunks import teacher_frames, usable_starts
from evoscene_schemas.format.manifest import (
    FRAMES,
    Defaults,
    Manifest,
    Piece,
    Settings,
    Shard,
    Tar,
)
from evoscene_schemas.format.members import FrameInfo, Rows, feature_member, frame_members, phrasings
from evoscene_schemas.format.packing import NO_FEATURES
from evoscene_schemas.reader.tars import read_records
from evoscene_schemas.storage.folder import Folder
from evoscene_schemas.writer.receipts import joined_tables, receipt_path, write_receipt


@dataclass(frozen=True)
class Frame:
    """One frame's encoded pixels, in the order of the store's views."""

    images: Sequence[bytes]
    depths: Sequence[bytes] = ()


@dataclass(frozen=True)
class PieceData:
    rows: Rows  # Of the whole episode.
    frames: Iterable[Frame]  # For `Manifest.frames_of(piece)`.
    digest: str  # Of the source's files.


@dataclass(frozen=True)
class PackedFeatures:
    """One frame's output of `codec.encode` and `codec.squared_error`."""

    packed: UInt8[np.ndarray, " row_bytes"]
    squared_error: float
    squared_norm: float


def write_frames(folder: Folder, plan: Manifest, shard: Shard, pieces: Iterable[PieceData]) -> Tar:
    names, tables, digests = frame_members(plan.settings), [], []
    with _open_tar(folder, shard, FRAMES) as tar:
        for piece, data in zip(shard.pieces, pieces, strict=True):
            held, defaults = plan.frames_of(piece), shard.written_with or plan.defaults
            infos = frame_infos(piece.episode, data.rows, defaults, plan.settings, held, piece.stop)
            for info, frame in zip(infos, data.frames, strict=True):
                tar.add(dict(zip(names, frame_record(info, frame), strict=True)), info["repeat"])
            tables.append(_source_columns(piece, held, data.rows))
            digests.append(data.digest)
    table = tar.index()
    source_columns = joined_tables(tables)
    for name, column in zip(source_columns.column_names, source_columns.columns, strict=True):
        table = table.append_column(name, column)
    return write_receipt(folder, plan, shard, FRAMES, tar.describe(digests), table)


def frame_infos(
    episode: str,
    rows: Rows,
    defaults: Defaults,
    settings: Settings,
    frames: Iterable[int],
    stop: int,
) -> Iterator[FrameInfo]:
    """Frames from `stop` on are repeats."""
    states, actions = rows.joined(defaults.state), rows.joined(defaults.action)
    starts = usable_starts(rows.usable, settings.horizon)
    needed = teacher_frames(rows.usable, settings.stride, settings.horizon)
    for frame in frames:
        yield FrameInfo(
            episode=episode,
            frame=frame,
            state=states[frame].tolist(),
            action=actions[frame].tolist(),
            instruction=phrasings(rows.texts[defaults.instruction][frame])[0],
            repeat=frame >= stop,
            usable_start=bool(starts[frame]),
            has_features=bool(needed[frame]),
        )


def frame_record(info: FrameInfo, frame: Frame) -> list[bytes]:
    return [json.dumps(info, ensure_ascii=False).encode(), *frame.images, *frame.depths]


def write_features(
    folder: Folder, plan: Manifest, shard: Shard, column: str, frames: Iterable[PackedFeatures | None]
) -> Tar:
    """`frames` follows the shard's frames tar, with None where a frame needs no features."""
    packing, error, norm = plan.packing(column), 0.0, 0.0
    with _open_tar(folder, shard, column) as tar:
        for repeat, features in zip(_repeats(plan, shard), frames, strict=True):
            member: bytes | memoryview = NO_FEATURES
            if features is not None:
                member = features.packed.data[: packing.member_bytes]
                member[: len(packing.header)] = packing.header
                error, norm = error + features.squared_error, norm + features.squared_norm
            tar.add({feature_member(column): member}, repeat)
    # The last digits of a sum depend on the number of threads, and a rebuild should be byte-identical.
    sums = {"squared_error": float(f"{error:.4g}"), "squared_norm": float(f"{norm:.4g}")}
    entry = tar.describe([shard.tars[FRAMES].sha256]).replace(**sums)
    return write_receipt(folder, plan, shard, column, entry, tar.index())


def write_receipt_again(folder: Folder, plan: Manifest, shard: Shard, column: str) -> None:
    """From a teacher's tar, so that a lost index part costs no GPU time."""
    with Path(os.devnull).open("wb") as nowhere:
        tar = _TarWriter(nowhere, shard.number)
        for repeat, record in zip(_repeats(plan, shard), read_records(folder, shard, column), strict=True):
            tar.add(record, repeat)
    write_receipt(folder, plan, shard, column, shard.tars[column], tar.index())


def _repeats(plan: Manifest, shard: Shard) -> list[bool]:
    return [frame >= piece.stop for piece in shard.pieces for frame in plan.frames_of(piece)]


@dataclass
class _TarWriter:
    """Fixed metadata, so that the bytes depend on the contents alone."""

    stream: BinaryIO
    shard: int
    size: int = 0
    sha256: "hashlib._Hash" = field(default_factory=hashlib.sha256)
    repeats: list[bool] = field(default_factory=list)
    members: list[list[tuple[int, int, int]]] = field(default_factory=list)

    def add(self, members: Mapping[str, bytes | memoryview], repeat: bool) -> None:
        places = []
        for name, data in members.items():
            header = tarfile.TarInfo(f"{self.shard:06d}_{len(self.members):06d}.{name}")
            header.size = len(data)
            self.write(header.tobuf(tarfile.USTAR_FORMAT, "utf-8"))
            places.append((self.size, len(data), xxhash.xxh3_64_intdigest(data)))
            self.write(data)
            self.write(bytes(-len(data) % tarfile.BLOCKSIZE))
        self.members.append(places)
        self.repeats.append(repeat)

    def write(self, data: bytes | memoryview) -> None:
        self.stream.write(data)
        self.sha256.update(data)
        self.size += len(data)

    def describe(self, made_from: Sequence[str]) -> Tar:
        return Tar(size=self.size, sha256=self.sha256.hexdigest(), made_from=tuple(made_from))

    def index(self) -> pa.Table:
        offset, length, checksum = np.array(self.members, np.uint64).transpose(2, 0, 1)
        places = {"offset": _lists(offset), "length": _lists(length.astype(np.uint32)), "checksum": _lists(checksum)}
        return pa.table({"shard": np.full(len(offset), self.shard, np.int32), "repeat": self.repeats, **places})


@contextmanager
def _open_tar(folder: Folder, shard: Shard, column: str) -> Iterator[_TarWriter]:
    folder.remove(receipt_path(shard, column))  # It would vouch for a tar that is about to be replaced.
    with folder.create(shard.path(column)) as stream:
        tar = _TarWriter(stream, shard.number)
        yield tar
        tar.write(bytes(2 * tarfile.BLOCKSIZE))


def _source_columns(piece: Piece, frames: range, rows: Rows) -> pa.Table:
    held = slice(frames.start, frames.stop)
    return pa.table(
        {
            "episode": _words([piece.episode] * len(frames)),
            "frame": np.array(frames, np.int32),
            "usable": rows.usable[held],
            **{f"signal/{key}": _lists(values[held]) for key, values in rows.signals.items()},
            **{f"text/{key}": _words(values[held]) for key, values in rows.texts.items()},
        }
    )


def _lists(values: np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(np.arange(len(values) + 1, dtype=np.int32) * values.shape[1], values.ravel())


def _words(values: Sequence[str]) -> pa.Array:
    codes: dict[str, int] = {}
    indices = [codes.setdefault(value, len(codes)) for value in values]
    return pa.DictionaryArray.from_arrays(pa.array(indices, pa.int32()), pa.array(list(codes), pa.string()))
