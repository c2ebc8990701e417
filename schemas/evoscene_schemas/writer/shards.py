"""The store's one writer of tars. Each tar is followed by its receipt."""

import hashlib
import json
import os
import tarfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import xxhash
from jaxtyping import UInt8

from evoscene_schemas.format.chunks import teacher_frames, usable_starts
from evoscene_schemas.format.manifest import FRAMES, Defaults, Manifest, Piece, Settings, Shard, Tar
from evoscene_schemas.format.members import FrameInfo, Rows, feature_member, frame_members, phrasings
from evoscene_schemas.format.packing import NO_FEATURES
from evoscene_schemas.reader.tars import read_records
from evoscene_schemas.storage.folder import Folder
from evoscene_schemas.writer.receipts import receipt_path, write_receipt
from evoscene_schemas.writer.tables import concat_tables, list_column, text_column


@dataclass(frozen=True)
class Frame:
    """Holds one frame's encoded pixels, in the order of the store's views."""

    images: Sequence[bytes]
    depths: Sequence[bytes] = ()


@dataclass(frozen=True)
class PieceData:
    """Holds what a source gives for one piece of an episode."""

    rows: Rows  # Of the whole episode.
    frames: Iterable[Frame]  # For `Manifest.frames_of(piece)`.
    digest: str  # Of the source's files.


@dataclass(frozen=True)
class PackedFeatures:
    """Holds one frame's output of `codec.encode` and `codec.squared_error`."""

    packed: UInt8[np.ndarray, " row_bytes"]
    squared_error: float
    squared_norm: float


def write_frames(folder: Folder, plan: Manifest, shard: Shard, pieces: Iterable[PieceData]) -> Tar:
    """Writes a shard's `frames` tar and its receipt. `pieces` follows the order of `shard.pieces`."""
    names = frame_members(plan.settings)
    defaults = shard.written_with or plan.defaults
    source_tables = []
    source_digests = []
    with _open_tar(folder, shard, FRAMES) as writer:
        for piece, data in zip(shard.pieces, pieces, strict=True):
            frames = plan.frames_of(piece)
            infos = frame_infos(piece.episode, data.rows, defaults, plan.settings, frames, piece.stop)
            for info, frame in zip(infos, data.frames, strict=True):
                members = dict(zip(names, frame_record(info, frame), strict=True))
                writer.add_record(members, info["repeat"])
            source_tables.append(_source_table(piece, frames, data.rows))
            source_digests.append(data.digest)

    table = writer.index_table()
    source_table = concat_tables(source_tables)
    for name, values in zip(source_table.column_names, source_table.columns, strict=True):
        table = table.append_column(name, values)
    tar = writer.describe(made_from=source_digests)
    write_receipt(folder, plan, shard, FRAMES, tar, table)
    return tar


def frame_infos(
    episode: str,
    rows: Rows,
    defaults: Defaults,
    settings: Settings,
    frames: Iterable[int],
    stop: int,
) -> Iterator[FrameInfo]:
    """Yields the JSON member of each of these frames. Frames from `stop` on are marked as repeats."""
    states = rows.joined(defaults.state)
    actions = rows.joined(defaults.action)
    is_usable_start = usable_starts(rows.usable, settings.horizon)
    has_features = teacher_frames(rows.usable, settings.stride, settings.horizon)
    for frame in frames:
        text = rows.texts[defaults.instruction][frame]
        yield FrameInfo(
            episode=episode,
            frame=frame,
            state=states[frame].tolist(),
            action=actions[frame].tolist(),
            instruction=phrasings(text)[0],
            repeat=frame >= stop,
            usable_start=bool(is_usable_start[frame]),
            has_features=bool(has_features[frame]),
        )


def frame_record(info: FrameInfo, frame: Frame) -> list[bytes]:
    """Returns the bytes of a frame's members, in the order of `frame_members`."""
    json_member = json.dumps(info, ensure_ascii=False).encode()
    return [json_member, *frame.images, *frame.depths]


def write_features(
    folder: Folder, plan: Manifest, shard: Shard, column: str, frames: Iterable[PackedFeatures | None]
) -> Tar:
    """Writes a shard's tar of one teacher's features, and its receipt.

    `frames` follows the shard's frames tar, with None where a frame needs no features.
    """
    packing = plan.packing(column)
    squared_error = 0.0
    squared_norm = 0.0
    with _open_tar(folder, shard, column) as writer:
        for is_repeat, features in zip(_repeat_flags(plan, shard), frames, strict=True):
            member: bytes | memoryview = NO_FEATURES
            if features is not None:
                member = features.packed.data[: packing.member_bytes]
                member[: len(packing.header)] = packing.header
                squared_error += features.squared_error
                squared_norm += features.squared_norm
            writer.add_record({feature_member(column): member}, is_repeat)

    tar = writer.describe(made_from=[shard.tars[FRAMES].sha256])
    tar = tar.replace(squared_error=_rounded(squared_error), squared_norm=_rounded(squared_norm))
    write_receipt(folder, plan, shard, column, tar, writer.index_table())
    return tar


def write_receipt_again(folder: Folder, plan: Manifest, shard: Shard, column: str) -> None:
    """Rebuilds the receipt of a teacher's tar from that tar, so that a lost index part costs no GPU time."""
    # Writing the same records again, to nowhere, gives their offsets and checksums.
    with Path(os.devnull).open("wb") as nowhere:
        writer = _TarWriter(nowhere, shard.number)
        records = read_records(folder, shard, column)
        for is_repeat, record in zip(_repeat_flags(plan, shard), records, strict=True):
            writer.add_record(record, is_repeat)
    write_receipt(folder, plan, shard, column, shard.tars[column], writer.index_table())


def _rounded(total: float) -> float:
    """Keeps four digits: the later ones depend on the number of threads, and a rebuild should be byte-identical."""
    return float(f"{total:.4g}")


def _repeat_flags(plan: Manifest, shard: Shard) -> list[bool]:
    """Says for each record of a shard whether it is there only as a target."""
    flags: list[bool] = []
    for piece in shard.pieces:
        flags.extend(frame >= piece.stop for frame in plan.frames_of(piece))
    return flags


class _TarWriter:
    """Writes a tar, and notes the offset, the length and the checksum of each member for the index.

    Its metadata is fixed, so that the bytes depend on the contents alone.
    """

    def __init__(self, stream: BinaryIO, shard_number: int) -> None:
        self._stream = stream
        self._shard_number = shard_number
        self._size = 0
        self._sha256 = hashlib.sha256()
        # These have one entry for each record.
        self._repeats: list[bool] = []
        self._offsets: list[list[int]] = []
        self._lengths: list[list[int]] = []
        self._checksums: list[list[int]] = []

    def add_record(self, members: Mapping[str, bytes | memoryview], is_repeat: bool) -> None:
        key = f"{self._shard_number:06d}_{len(self._repeats):06d}"
        offsets = []
        lengths = []
        checksums = []
        for name, data in members.items():
            header = tarfile.TarInfo(f"{key}.{name}")
            header.size = len(data)
            self._write(header.tobuf(tarfile.USTAR_FORMAT, "utf-8"))
            offsets.append(self._size)
            lengths.append(len(data))
            checksums.append(xxhash.xxh3_64_intdigest(data))
            self._write(data)
            padding = -len(data) % tarfile.BLOCKSIZE
            self._write(bytes(padding))
        self._repeats.append(is_repeat)
        self._offsets.append(offsets)
        self._lengths.append(lengths)
        self._checksums.append(checksums)

    def finish(self) -> None:
        """Writes the two blocks of zeros that end a tar."""
        self._write(bytes(2 * tarfile.BLOCKSIZE))

    def describe(self, made_from: Sequence[str]) -> Tar:
        return Tar(size=self._size, sha256=self._sha256.hexdigest(), made_from=tuple(made_from))

    def index_table(self) -> pa.Table:
        return pa.table(
            {
                "shard": np.full(len(self._repeats), self._shard_number, np.int32),
                "repeat": self._repeats,
                "offset": list_column(np.array(self._offsets, np.uint64)),
                "length": list_column(np.array(self._lengths, np.uint32)),
                "checksum": list_column(np.array(self._checksums, np.uint64)),
            }
        )

    def _write(self, data: bytes | memoryview) -> None:
        self._stream.write(data)
        self._sha256.update(data)
        self._size += len(data)


@contextmanager
def _open_tar(folder: Folder, shard: Shard, column: str) -> Iterator[_TarWriter]:
    # An old receipt would vouch for a tar that is about to be replaced.
    folder.remove(receipt_path(shard, column))
    with folder.create(shard.path(column)) as stream:
        writer = _TarWriter(stream, shard.number)
        yield writer
        writer.finish()


def _source_table(piece: Piece, frames: range, rows: Rows) -> pa.Table:
    """Makes the index columns that hold the source's signals and texts for these frames."""
    span = slice(frames.start, frames.stop)
    columns = {
        "episode": text_column([piece.episode] * len(frames)),
        "frame": np.array(frames, np.int32),
        "usable": rows.usable[span],
    }
    for key, values in rows.signals.items():
        columns[f"signal/{key}"] = list_column(values[span])
    for key, texts in rows.texts.items():
        columns[f"text/{key}"] = text_column(texts[span])
    return pa.table(columns)
