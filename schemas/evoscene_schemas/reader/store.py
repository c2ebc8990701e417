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
from jaxtyping import Float, UInt8
from torch import Tensor

from evoscene_schemas import codec
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.chunks import action_chunks, has_loss, target_rows
from evoscene_schemas.format.images import decode_image
from evoscene_schemas.format.manifest import FRAMES, Episode, Manifest, Shard
from evoscene_schemas.format.members import phrasings
from evoscene_schemas.reader.index import Index
from evoscene_schemas.reader.sample import Sample
from evoscene_schemas.reader.validate import known_columns, read_manifest
from evoscene_schemas.storage.cache import Cache, default_cache_folder
from evoscene_schemas.storage.checked import damaged
from evoscene_schemas.storage.folder import Folder, HubFolder, open_folder

# WebDataset reads a path as an address or a pattern, and has no escape that works in all its modes.
_NOT_LITERAL = re.compile(r"[{}\[\]*?#\\\t\r\n]|::")


class _Read(NamedTuple):
    row: int
    member: int  # Its position in the row's record.
    out: memoryview


def open_store(
    location: str | os.PathLike[str], columns: Sequence[str] | None = None, cache: Cache | None = None
) -> "Store":
    """Opens a finished store: a folder, `s3://BUCKET/PATH` or `hf://datasets/OWNER/NAME[@REVISION]`.

    `columns` limits the teachers that `sample` reads. A remote store always goes through a cache, and a slow folder
    does if one is given.
    """
    folder = open_folder(location)
    return Store(folder, read_manifest(folder), columns, cache or (None if folder.is_local else Cache()))


def _literal_path(root: str) -> str:
    if not _NOT_LITERAL.search(root):
        return root
    link = default_cache_folder().absolute() / "links" / xxhash.xxh3_128_hexdigest(os.fsencode(root))
    if _NOT_LITERAL.search(str(link)):
        raise EvoSceneError(
            f"Stock WebDataset misreads the path {root}. Rename it, or set EVOSCENE_CACHE to a plain one."
        )
    link.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(root)
    return str(link)


class Store:
    """Holds no open file, so it can be shared between threads, forked and pickled."""

    def __init__(self, folder: Folder, manifest: Manifest, columns: Sequence[str] | None, cache: Cache | None) -> None:
        self.cache = cache
        self.folder, self.manifest, self.index = folder, manifest, Index(folder, manifest)
        self.settings, self.robot, self.episodes = manifest.settings, manifest.robot, manifest.kept_episodes
        self._shard_bounds: list[int] = self.index.shard_bounds.tolist()  # For one row, NumPy is the slower search.
        self.views = manifest.settings.views
        self.packings = {column: manifest.packing(column) for column in manifest.columns}
        self.columns = tuple(manifest.columns if columns is None else map(self._known, columns))

    def episode(self, name: str) -> Episode:
        if name not in self.manifest.episode_by_name:
            raise EvoSceneError(
                f"{self.folder} has no episode {name!r}. Take a name from store.episodes, such as "
                f"{self.episodes[0].name!r}."
            )
        return self.manifest.episode_by_name[name]

    def sample(self, episode: str, frame: int) -> Sample:
        """The chunk that starts at `frame`, under the store's default state, action, instruction and key frames."""
        row, last = self._row(episode, frame), self.index.rows_of(self.episode(episode)).stop - 1
        state, actions, _, _ = self._defaults
        rows, horizon = target_rows(row, last, self.settings.key_frames), self.settings.horizon
        dimensions = self.robot.dimensions(self.robot.action)
        return Sample(
            episode=episode,
            frame=frame,
            images=torch.from_numpy(self.images([row])[0]).permute(0, 3, 1, 2).contiguous(),
            state=torch.tensor(state[row]),
            actions=torch.from_numpy(action_chunks(actions, row, last, horizon, dimensions)),
            has_loss=torch.from_numpy(has_loss(row, last, horizon, dimensions)),
            instruction=self._instruction(row),
            targets={
                column: self.read_features(column, rows.tolist())
                for column in self.columns
                if all(self._has_features(column, target) for target in rows)
            },
        )

    def defaults_at(self, episode: str, frame: int) -> tuple[list[float], list[float], str]:
        """One frame's default state, action and instruction."""
        row, (state, actions, _, _) = self._row(episode, frame), self._defaults
        return state[row].tolist(), actions[row].tolist(), self._instruction(row)

    def features(self, column: str, episode: str, frame: int) -> Float[Tensor, "view token width"]:
        return self.read_features(self._known(column), [self._row(episode, frame)])[0]

    def urls(self, column: str = FRAMES) -> list[str]:
        """A column's tars, in order, for stock WebDataset. A path that it would misread is given through a link."""
        if not self.folder.is_local:
            raise EvoSceneError(f"Stock WebDataset cannot open {self.folder}. Download the store, and open the copy.")
        root = _literal_path(self.folder.root)
        return [f"{root}/{shard.path(column)}" for shard in self.manifest.shards]

    def images(self, rows: Sequence[int]) -> UInt8[np.ndarray, "frame view size size 3"]:
        images = np.empty((len(rows), len(self.views), self.settings.image_size, self.settings.image_size, 3), np.uint8)
        for row, out in zip(rows, images, strict=True):
            self.read_images(row, out)
        return images

    def read_features(self, column: str, rows: Sequence[int]) -> Float[Tensor, "frame view token width"]:
        packed = torch.empty((len(rows), self.packings[column].row_bytes), dtype=torch.uint8)
        self.read_packed(column, rows, packed.numpy())
        return codec.decode(packed, self.packings[column])

    def read_images(self, row: int, out: Iterable[UInt8[np.ndarray, "size size 3"]]) -> None:
        """Fills one array for each view."""
        size = self.settings.image_size
        # No honest image is larger than its pixels and a little more, whatever the index claims.
        lengths = self.index.members(FRAMES).length[row, 1:].tolist()
        encoded = [memoryview(bytearray(min(length, 6 * size**2 + 4096))) for length in lengths]
        self._read(FRAMES, [_Read(row, 1 + view, image) for view, image in enumerate(encoded)])
        for pixels, image in zip(out, encoded, strict=True):
            try:
                pixels[:] = decode_image(bytes(image), size)
            except (OSError, ValueError):
                raise self._damaged(FRAMES, row) from None

    def read_packed(self, column: str, rows: Sequence[int], out: UInt8[np.ndarray, "frame row_bytes"]) -> None:
        """Reads these frames' features as stored, straight into `out`, for `codec.decode`."""
        for row in rows:
            if not self._has_features(column, row):
                raise EvoSceneError(
                    f"{self.folder} has no {column} features for {self.index.locate(row)}. They exist at multiples of "
                    f"the stride ({self.settings.stride}) and at an episode's last frame, where a usable chunk needs "
                    "them. Ask for such a frame, or build with --stride 1."
                )
        size = self.packings[column].member_bytes
        self._read(column, [_Read(row, 0, frame.data[:size]) for row, frame in zip(rows, out, strict=True)])

    def open_tar(self, shard: Shard, column: str) -> int:
        """A file descriptor, which the caller closes. With a cache, this is what fetches the tar."""
        path = shard.path(column)
        if self.cache:
            return self.cache.open(self.folder, path, shard.tars[column])
        try:
            return os.open(self.folder.full(path), os.O_RDONLY)
        except FileNotFoundError:
            raise damaged(self.folder, path, "is missing") from None

    def check_present(self, columns: Sequence[str]) -> None:
        """Fails now, and not hours into a run, if a tar of `frames` or of these columns is missing or cut."""
        known = (FRAMES, *map(self._known, columns))
        # A published commit has all its files, and listing them from every rank would use up the Hub's patience.
        for column in () if isinstance(self.folder, HubFolder) else known:
            found = self.folder.list(column)
            for shard in self.manifest.shards:
                path, size = shard.path(column), shard.tars[column].size
                if path not in found:
                    raise damaged(self.folder, path, "is missing")
                if found[path].size != size:
                    raise damaged(self.folder, path, f"has {found[path].size} bytes and should have {size}")

    @cached_property
    def _defaults(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[str]]:
        state, action = self.index.signals(self.robot.state), self.index.signals(self.robot.action)
        return state, action, *self.index.texts(self.settings.instruction)

    def _instruction(self, row: int) -> str:
        _, _, codes, texts = self._defaults
        return phrasings(texts[codes[row]])[0]

    def _known(self, column: str) -> str:
        if column == FRAMES:
            raise EvoSceneError(f"{FRAMES} holds images, not features. Name a teacher: {', '.join(self.packings)}.")
        return known_columns(self.folder, self.manifest, [column])[0]

    def _row(self, name: str, frame: int) -> int:
        episode = self.episode(name)
        if not 0 <= frame < episode.length:
            raise EvoSceneError(f"{name!r} has no frame {frame}. Ask for one from 0 to {episode.length - 1}.")
        return self.index.first_row[name] + int(frame)

    def _has_features(self, column: str, row: int) -> bool:
        return self.index.members(column).length.item(row, 0) == self.packings[column].member_bytes

    def _read(self, column: str, reads: Iterable[_Read]) -> None:
        """Opens a tar once for all its reads, since on a shared file system each opening is a request."""
        for position, group in groupby(reads, lambda read: bisect_right(self._shard_bounds, read.row) - 1):
            shard, own = self.manifest.shards[position], list(group)
            spoiled = self._fill(shard, column, own)
            if spoiled and self.cache:  # The copy was whole when it arrived, so it is the local disk that spoiled it.
                self.cache.forget(shard.tars[column])
                spoiled = self._fill(shard, column, own)
            if spoiled:
                raise self._damaged(column, spoiled.row)

    def _fill(self, shard: Shard, column: str, reads: Iterable[_Read]) -> _Read | None:
        """Gives the first read that is short or does not match its checksum."""
        members, size, tar = self.index.members(column), shard.tars[column].size, self.open_tar(shard, column)
        try:
            for read in reads:
                row, member, out = read
                count = os.preadv(tar, [out], min(members.offset.item(row, member), size))
                if count != len(out) or xxhash.xxh3_64_intdigest(out) != members.checksum.item(row, member):
                    return read
        finally:
            os.close(tar)
        return None

    def _damaged(self, column: str, row: int) -> EvoSceneError:
        path = self.manifest.shards[self.index.shard_of(row)].path(column)
        return damaged(self.folder, path, f"is damaged at {self.index.locate(row)}")
