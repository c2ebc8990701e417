"""The store's one reader. Every member is checked against the index as it is read."""

import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from jaxtyping import Float, Int, UInt8
from torch import Tensor

from evoscene_schemas import codec
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.chunks import action_chunks, has_loss, target_rows
from evoscene_schemas.format.images import decode_image
from evoscene_schemas.format.manifest import FRAMES, Episode, Manifest, Shard
from evoscene_schemas.format.members import phrasings
from evoscene_schemas.reader.index import Index
from evoscene_schemas.reader.sample import Sample, channels_first
from evoscene_schemas.reader.validate import check_tars_present, known_columns, read_manifest
from evoscene_schemas.storage.cache import Cache, default_cache_folder
from evoscene_schemas.storage.checked import damaged
from evoscene_schemas.storage.folder import Folder, HubFolder, open_folder

# WebDataset reads a path as an address or a pattern, and has no escape that works in all its modes.
_MISREAD_BY_WEBDATASET = re.compile(r"[{}\[\]*?#\\\t\r\n]|::")


class _MemberRead(NamedTuple):
    row: int
    member: int  # Its position in the row's record.
    out: memoryview


class _DefaultColumns(NamedTuple):
    states: Float[np.ndarray, "rows state"]
    actions: Float[np.ndarray, "rows action"]
    instruction_codes: Int[np.ndarray, " rows"]  # Positions in `instructions`.
    instructions: list[str]


def open_store(
    location: str | os.PathLike[str],
    columns: Sequence[str] | None = None,
    cache: Cache | None = None,
) -> "Store":
    """Opens a finished store: a folder, `s3://BUCKET/PATH` or `hf://datasets/OWNER/NAME[@REVISION]`.

    `columns` limits the teachers that `sample` reads. A remote store always goes through a cache, and a slow folder
    does if one is given.
    """
    folder = open_folder(location)
    manifest = read_manifest(folder)
    if not cache and not folder.is_local:
        cache = Cache()
    return Store(folder, manifest, columns, cache)


class Store:
    """Reads samples, images and features from a finished store. `open_store` makes one.

    It holds no open file, so it can be shared between threads, forked and pickled.
    """

    def __init__(self, folder: Folder, manifest: Manifest, columns: Sequence[str] | None, cache: Cache | None) -> None:
        self.folder = folder
        self.manifest = manifest
        self.cache = cache
        self.index = Index(folder, manifest)
        self.settings = manifest.settings
        self.robot = manifest.robot
        self.episodes = manifest.kept_episodes
        self.views = manifest.settings.views
        self.packings = {column: manifest.packing(column) for column in manifest.columns}
        self.columns = tuple(manifest.columns if columns is None else columns)
        for column in self.columns:
            self._check_teacher_column(column)
        # A list, because NumPy is the slower search for one row.
        self._shard_bounds: list[int] = self.index.shard_bounds.tolist()

    def episode(self, name: str) -> Episode:
        """Returns the manifest's entry for the episode of this name."""
        if name not in self.manifest.episode_by_name:
            raise EvoSceneError(
                f"{self.folder} has no episode {name!r}. Take a name from store.episodes, such as "
                f"{self.episodes[0].name!r}."
            )
        return self.manifest.episode_by_name[name]

    def sample(self, episode: str, frame: int) -> Sample:
        """Reads the chunk that starts at `frame`, with the default state, action, instruction and key frames."""
        row = self._row(episode, frame)
        last_row = self.index.rows_of(self.episode(episode)).stop - 1
        defaults = self._defaults
        horizon = self.settings.horizon
        dimensions = self.robot.dimensions(self.robot.action)
        actions = action_chunks(defaults.actions, row, last_row, horizon, dimensions)
        return Sample(
            episode=episode,
            frame=frame,
            images=channels_first(self.images([row])[0]),
            state=torch.tensor(defaults.states[row]),
            actions=torch.from_numpy(actions),
            has_loss=torch.from_numpy(has_loss(row, last_row, horizon, dimensions)),
            instruction=self._instruction(row),
            targets=self._read_targets(row, last_row),
        )

    def defaults_at(self, episode: str, frame: int) -> tuple[list[float], list[float], str]:
        """Returns one frame's default state, action and instruction."""
        row = self._row(episode, frame)
        state = self._defaults.states[row].tolist()
        action = self._defaults.actions[row].tolist()
        return state, action, self._instruction(row)

    def features(self, column: str, episode: str, frame: int) -> Float[Tensor, "view token width"]:
        """Reads one teacher's features for one frame, in float32."""
        self._check_teacher_column(column)
        return self.read_features(column, [self._row(episode, frame)])[0]

    def urls(self, column: str = FRAMES) -> list[str]:
        """Lists a column's tars, in order, for stock WebDataset.

        A path that WebDataset would misread is given through a link.
        """
        if not self.folder.is_local:
            raise EvoSceneError(f"Stock WebDataset cannot open {self.folder}. Download the store, and open the copy.")
        root = _path_for_webdataset(self.folder.root)
        return [f"{root}/{shard.path(column)}" for shard in self.manifest.shards]

    def images(self, rows: Sequence[int]) -> UInt8[np.ndarray, "frame view size size 3"]:
        """Reads the RGB images of these rows of the index."""
        size = self.settings.image_size
        images = np.empty((len(rows), len(self.views), size, size, 3), np.uint8)
        for row, out in zip(rows, images, strict=True):
            self.read_images(row, out)
        return images

    def read_features(self, column: str, rows: Sequence[int]) -> Float[Tensor, "frame view token width"]:
        """Reads and decodes one teacher's features for these rows of the index."""
        packing = self.packings[column]
        packed = torch.empty((len(rows), packing.row_bytes), dtype=torch.uint8)
        self.read_packed(column, rows, packed.numpy())
        return codec.decode(packed, packing)

    def read_images(self, row: int, out: Iterable[UInt8[np.ndarray, "size size 3"]]) -> None:
        """Decodes one row's images into `out`, which has one array for each view."""
        size = self.settings.image_size
        # No honest image is larger than its pixels and a little more, whatever the index claims.
        max_length = 6 * size**2 + 4096
        lengths = self.index.members(FRAMES).length[row, 1:].tolist()  # Member 0 is the JSON.
        reads = []
        for member, length in enumerate(lengths, start=1):
            buffer = bytearray(min(length, max_length))
            reads.append(_MemberRead(row, member, memoryview(buffer)))
        self._read_members(FRAMES, reads)
        for pixels, read in zip(out, reads, strict=True):
            try:
                pixels[:] = decode_image(bytes(read.out), size)
            except (OSError, ValueError):
                raise self._damaged(FRAMES, row) from None

    def read_packed(self, column: str, rows: Sequence[int], out: UInt8[np.ndarray, "frame row_bytes"]) -> None:
        """Reads these rows' features as stored, straight into `out`, for `codec.decode`."""
        for row in rows:
            if not self._has_features(column, row):
                raise EvoSceneError(
                    f"{self.folder} has no {column} features for {self.index.locate(row)}. They exist at multiples of "
                    f"the stride ({self.settings.stride}) and at an episode's last frame, where a usable chunk needs "
                    "them. Ask for such a frame, or build with --stride 1."
                )
        size = self.packings[column].member_bytes
        reads = []
        for row, packed in zip(rows, out, strict=True):
            reads.append(_MemberRead(row, 0, packed.data[:size]))
        self._read_members(column, reads)

    def open_tar(self, shard: Shard, column: str) -> int:
        """Opens a tar and returns its file descriptor, which the caller closes.

        With a cache, this is what fetches the tar.
        """
        path = shard.path(column)
        if self.cache:
            return self.cache.open(self.folder, path, shard.tars[column])
        try:
            return os.open(self.folder.full(path), os.O_RDONLY)
        except FileNotFoundError:
            raise damaged(self.folder, path, "is missing") from None

    def check_present(self, columns: Sequence[str]) -> None:
        """Fails now, and not hours into a run, if a tar of `frames` or of these columns is missing or cut."""
        for column in columns:
            self._check_teacher_column(column)
        # A published commit has all its files, and listing them from every rank would use up the Hub's patience.
        if isinstance(self.folder, HubFolder):
            return
        for column in (FRAMES, *columns):
            check_tars_present(self.folder, self.manifest, column)

    @cached_property
    def _defaults(self) -> _DefaultColumns:
        states = self.index.signals(self.robot.state)
        actions = self.index.signals(self.robot.action)
        instruction_codes, instructions = self.index.texts(self.settings.instruction)
        return _DefaultColumns(states, actions, instruction_codes, instructions)

    def _instruction(self, row: int) -> str:
        code = self._defaults.instruction_codes[row]
        return phrasings(self._defaults.instructions[code])[0]

    def _read_targets(self, row: int, last_row: int) -> dict[str, Tensor]:
        """Reads a chunk's targets from each teacher that has all of them."""
        rows = target_rows(row, last_row, self.settings.key_frames).tolist()
        targets = {}
        for column in self.columns:
            if all(self._has_features(column, target) for target in rows):
                targets[column] = self.read_features(column, rows)
        return targets

    def _check_teacher_column(self, column: str) -> None:
        if column == FRAMES:
            raise EvoSceneError(f"{FRAMES} holds images, not features. Name a teacher: {', '.join(self.packings)}.")
        known_columns(self.folder, self.manifest, [column])

    def _row(self, name: str, frame: int) -> int:
        episode = self.episode(name)
        if not 0 <= frame < episode.length:
            raise EvoSceneError(f"{name!r} has no frame {frame}. Ask for one from 0 to {episode.length - 1}.")
        return self.index.first_row[name] + int(frame)

    def _has_features(self, column: str, row: int) -> bool:
        return self.index.members(column).length.item(row, 0) == self.packings[column].member_bytes

    def _shard_position(self, read: _MemberRead) -> int:
        return bisect_right(self._shard_bounds, read.row) - 1

    def _read_members(self, column: str, reads: Iterable[_MemberRead]) -> None:
        """Does the reads, and opens a tar once for all of its own: on a shared file system that is a request."""
        for position, group in groupby(reads, self._shard_position):
            shard = self.manifest.shards[position]
            shard_reads = list(group)
            failed = self._read_from_tar(shard, column, shard_reads)
            if failed and self.cache:
                # The copy was whole when it arrived, so it is the local disk that spoiled it.
                self.cache.forget(shard.tars[column])
                failed = self._read_from_tar(shard, column, shard_reads)
            if failed:
                raise self._damaged(column, failed.row)

    def _read_from_tar(self, shard: Shard, column: str, reads: Iterable[_MemberRead]) -> _MemberRead | None:
        """Fills each read's buffer. Returns the first read that is short or does not match its checksum."""
        members = self.index.members(column)
        tar_size = shard.tars[column].size
        descriptor = self.open_tar(shard, column)
        try:
            for read in reads:
                row, member, out = read
                offset = min(members.offset.item(row, member), tar_size)
                if os.preadv(descriptor, [out], offset) != len(out):
                    return read
                if xxhash.xxh3_64_intdigest(out) != members.checksum.item(row, member):
                    return read
        finally:
            os.close(descriptor)
        return None

    def _damaged(self, column: str, row: int) -> EvoSceneError:
        shard = self.manifest.shards[self.index.shard_of(row)]
        return damaged(self.folder, shard.path(column), f"is damaged at {self.index.locate(row)}")


def _path_for_webdataset(root: str) -> str:
    """Returns the folder's path, or a link to it in the cache if WebDataset would misread that path."""
    if not _MISREAD_BY_WEBDATASET.search(root):
        return root
    link_name = xxhash.xxh3_128_hexdigest(os.fsencode(root))
    link = default_cache_folder().absolute() / "links" / link_name
    if _MISREAD_BY_WEBDATASET.search(str(link)):
        raise EvoSceneError(
            f"Stock WebDataset misreads the path {root}. Rename it, or set EVOSCENE_CACHE to a plain one."
        )
    link.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(root)
    return str(link)
