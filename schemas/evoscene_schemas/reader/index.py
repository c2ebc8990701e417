"""Reads the Parquet index into NumPy arrays, with one row for each frame of the store.

Rows run shard by shard, so an episode's rows are consecutive. Each array is read when it is first asked for.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Bool, Float, Int, UInt32, UInt64

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.chunks import usable_starts
from evoscene_schemas.format.manifest import FRAMES, Episode, IndexPart, Manifest, Shard
from evoscene_schemas.format.members import Rows
from evoscene_schemas.storage.checked import damaged, read_checked
from evoscene_schemas.storage.folder import Folder


@dataclass(frozen=True)
class Members:
    """Says where a column's members lie in their tars.

    In `frames` the JSON comes first, then the image of each view. A teacher's column has one member.
    """

    offset: UInt64[np.ndarray, "rows member"]
    length: UInt32[np.ndarray, "rows member"]
    checksum: UInt64[np.ndarray, "rows member"]


class Index:
    """Gives all that a store knows of its frames, apart from their pixels and features."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self._folder = folder
        self._manifest = manifest
        self._members: dict[str, Members] = {}
        self.first_row: dict[str, int] = {}  # By episode name.
        shard_bounds = [0]
        row = 0
        for shard in manifest.shards:
            for piece in shard.pieces:
                first_row = self.first_row.setdefault(piece.episode, row)
                if first_row + piece.start != row:
                    raise EvoSceneError(f"{folder} scatters {piece.episode!r} over its shards. Build it again.")
                row += piece.stop - piece.start
            shard_bounds.append(row)
        self.rows = row
        # Shard i has the rows from shard_bounds[i] up to shard_bounds[i + 1].
        self.shard_bounds: Int[np.ndarray, " shards+1"] = np.array(shard_bounds)

    def rows_of(self, episode: Episode) -> slice:
        """Returns the rows of an episode's frames."""
        first = self.first_row[episode.name]
        return slice(first, first + episode.length)

    def shard_of(self, rows: Int[np.ndarray, "*batch"] | int) -> Int[np.ndarray, "*batch"]:
        """Returns the position in `manifest.shards` of each row's shard."""
        return np.asarray(self.shard_bounds.searchsorted(rows, side="right") - 1)

    def locate(self, row: int) -> str:
        """Names a row's episode and frame, for a message."""
        started = [name for name, first in self.first_row.items() if first <= row]
        name = started[-1]  # `first_row` was filled in the order of the rows.
        return f"episode {name!r}, frame {row - self.first_row[name]}"

    @cached_property
    def usable(self) -> Bool[np.ndarray, " rows"]:
        """Which rows may be trained on. No row of a dropped episode may."""
        usable = np.empty(self.rows, bool)
        for rows, table in self._read_parts(FRAMES, ["usable"]):
            usable[rows] = table["usable"].to_numpy()
        for episode in self._manifest.episodes:
            if episode.dropped:
                usable[self.rows_of(episode)] = False
        return usable

    def starts(self, horizon: int) -> Bool[np.ndarray, " rows"]:
        """Marks the rows at which a training chunk may start."""
        starts = np.empty(self.rows, bool)
        for episode in self._manifest.episodes:
            rows = self.rows_of(episode)
            starts[rows] = usable_starts(self.usable[rows], horizon)
        return starts

    def signals(self, keys: Sequence[str]) -> Float[np.ndarray, "rows width"]:
        """Returns these signals joined end to end, in float32 and in the source's units."""
        joined = np.empty(0)
        for rows, table in self._read_parts(FRAMES, [f"signal/{key}" for key in keys]):
            matrices = [_to_matrix(self._source_column(table, "signal", key)) for key in keys]
            values = np.concatenate(matrices, axis=1)
            if not joined.size:  # The first part tells the width.
                joined = np.empty((self.rows, values.shape[1]), np.float32)
            joined[rows] = values
        bad_rows = np.flatnonzero(~np.isfinite(joined).all(axis=1))
        if len(bad_rows):
            place = self.locate(int(bad_rows[0]))
            raise EvoSceneError(f"{', '.join(keys)} is not finite at {place} of {self._folder}. Choose other signals.")
        return joined

    def texts(self, key: str) -> tuple[Int[np.ndarray, " rows"], list[str]]:
        """Returns a text column as each row's position in a list of the distinct values, and that list.

        `members.phrasings` splits a value into its wordings.
        """
        codes = np.empty(self.rows, np.int32)
        code_of_text: dict[str, int] = {}
        for rows, table in self._read_parts(FRAMES, [f"text/{key}"]):
            # Each part numbers its texts in its own way.
            column = self._source_column(table, "text", key).combine_chunks()
            store_codes = []
            for text in column.dictionary.to_pylist():
                store_codes.append(code_of_text.setdefault(text, len(code_of_text)))
            codes[rows] = np.array(store_codes)[column.indices.to_numpy()]
        return codes, list(code_of_text)

    def members(self, column: str) -> Members:
        """Returns where each row's members lie in the tars of a column."""
        if column not in self._members:
            self._members[column] = self._read_members(column)
        return self._members[column]

    def has_features(self, column: str) -> Bool[np.ndarray, " rows"]:
        """Marks the rows that have features. Frames off the stride, or that no usable chunk needs, have none."""
        return self.members(column).length[:, 0] == self._manifest.packing(column).member_bytes

    def checksums(self, column: str, shard: Shard) -> UInt64[np.ndarray, "records member"]:
        """Returns the checksum of every member of one tar, including those of repeated frames."""
        table = self._read_shard(column, shard, ["shard", "checksum"])
        return _to_matrix(table["checksum"])

    def source_rows(self, shard: Shard) -> Iterator[Rows]:
        """Yields, for each piece of a shard, all that its source held for `Manifest.frames_of(piece)`."""
        table = self._read_shard(FRAMES, shard, None)
        start = 0
        for piece in shard.pieces:
            stop = start + len(self._manifest.frames_of(piece))
            yield _to_rows(table[start:stop])
            start = stop

    def _read_members(self, column: str) -> Members:
        count = 1
        if column == FRAMES:
            count += len(self._manifest.settings.views)
        shape = (self.rows, count)
        members = Members(
            offset=np.empty(shape, np.uint64),
            length=np.empty(shape, np.uint32),
            checksum=np.empty(shape, np.uint64),
        )
        for rows, table in self._read_parts(column, ["offset", "length", "checksum"]):
            # The members after `count` are sensor depths, which no sample reads.
            members.offset[rows] = _to_matrix(table["offset"])[:, :count]
            members.length[rows] = _to_matrix(table["length"])[:, :count]
            members.checksum[rows] = _to_matrix(table["checksum"])[:, :count]
        return members

    def _source_column(self, table: pa.Table, kind: str, key: str) -> pa.ChunkedArray:
        """Returns a signal or a text column that every row of the table has.

        It goes by the index, and not the manifest: early shards can have a column that later ones lack.
        """
        name = f"{kind}/{key}"
        if name in table.column_names and not table[name].null_count:
            return table[name]
        if kind == "signal":
            choices = ", ".join(self._manifest.robot.signals)
            raise EvoSceneError(f"There is no signal {key!r}. Choose from: {choices}.")
        choices = ", ".join(self._manifest.texts)
        raise EvoSceneError(f"There is no text column {key!r}. Choose from: {choices}.")

    def _parts_of(self, column: str) -> list[IndexPart]:
        return [part for part in self._manifest.index if part.column == column]

    def _read_shard(self, column: str, shard: Shard, names: Sequence[str] | None) -> pa.Table:
        """Reads the index rows of one tar, including those of repeated frames."""
        part = next(part for part in self._parts_of(column) if shard.number in part.shards)
        table = self._read_part(part, names)
        return table.filter(table["shard"].to_numpy() == shard.number)

    def _read_part(self, part: IndexPart, names: Sequence[str] | None) -> pa.Table:
        """Reads the named Parquet columns of one part, or all of them for None."""
        if names is not None:
            names = list(dict.fromkeys(names))
        data = read_checked(self._folder, part.path, part)
        # Arrow's thread pool does not survive the fork into a DataLoader worker.
        return pq.ParquetFile(pa.BufferReader(data)).read(names, use_threads=False)

    def _read_parts(self, column: str, names: Sequence[str]) -> Iterator[tuple[Int[np.ndarray, " part"], pa.Table]]:
        """Yields, for each part, the store's rows that it fills, and its table without the repeated frames."""
        position_of_shard = {shard.number: i for i, shard in enumerate(self._manifest.shards)}
        self._check_parts_cover(column, position_of_shard)
        for part in self._parts_of(column):
            # After `Manifest.first_shards`, a part can hold shards that the manifest no longer has.
            numbers = [number for number in part.shards if number in position_of_shard]
            table = self._read_part(part, ["shard", "repeat", *names])
            is_repeat = table["repeat"].to_numpy()
            is_listed = np.isin(table["shard"].to_numpy(), numbers)
            table = table.filter(~is_repeat & is_listed)

            bounds = []
            for number in numbers:
                position = position_of_shard[number]
                bounds.append((self.shard_bounds[position], self.shard_bounds[position + 1]))
            if len(table) != sum(stop - start for start, stop in bounds):
                raise damaged(self._folder, part.path, "does not have a row for each frame")
            rows = np.concatenate([np.arange(start, stop) for start, stop in bounds])
            yield rows, table

    def _check_parts_cover(self, column: str, position_of_shard: dict[int, int]) -> None:
        covered: list[int] = []
        for part in self._parts_of(column):
            covered.extend(number for number in part.shards if number in position_of_shard)
        if sorted(covered) != list(position_of_shard):
            raise damaged(self._folder, f"index/{column}", "does not cover each shard once")


def _to_rows(table: pa.Table) -> Rows:
    """Turns the index rows of one piece back into what its source held."""
    signals = {}
    texts = {}
    for name in table.column_names:
        if table[name].null_count:  # Only other episodes of this part have the column.
            continue
        kind, _, key = name.partition("/")
        if kind == "signal":
            signals[key] = _to_matrix(table[name])
        elif kind == "text":
            texts[key] = table[name].to_pylist()
    return Rows(signals=signals, texts=texts, usable=table["usable"].to_numpy())


def _to_matrix(lists: pa.ChunkedArray) -> np.ndarray:
    """Turns a column of equally long lists into a matrix with one row for each list."""
    return lists.combine_chunks().flatten().to_numpy().reshape(len(lists), -1)
