"""The store's one reader. Every member is checked against the index as it is read."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
import xxhash
from jaxtyping import Float, UInt8
from torch import Tensor

from evoscene_schemas import codec
from evoscene_schemas.cache import Cache
from evoscene_schemas.chunks import action_chunks, target_rows
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.folder import Folder, HubFolder, open_folder
from evoscene_schemas.images import decode_image
from evoscene_schemas.index import Index, damaged
from evoscene_schemas.manifest import FRAMES, Episode, Manifest, Shard
from evoscene_schemas.opening import known_columns, read_manifest
from evoscene_schemas.rows import phrasings
from evoscene_schemas.sample import Sample


def open_store(
    location: str | os.PathLike[str], columns: Sequence[str] | None = None, cache: Cache | None = None
) -> "Store":
    """Opens a finished store: a folder, `s3://BUCKET/PATH` or `hf://datasets/OWNER/NAME[@REVISION]`.

    `columns` limits the teachers that `sample` reads. A remote store always goes through a cache, and a slow folder
    does if one is given.
    """
    folder = open_folder(location)
    return Store(folder, read_manifest(folder), columns, cache or (None if folder.is_local else Cache()))


class Store:
    """Holds no open file, so it can be shared between threads, forked and pickled."""

    def __init__(self, folder: Folder, manifest: Manifest, columns: Sequence[str] | None, cache: Cache | None) -> None:
        self.cache = cache
        self.folder, self.manifest, self.index = folder, manifest, Index(folder, manifest)
        self.settings, self.robot, self.episodes = manifest.settings, manifest.robot, manifest.episodes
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
        settings, (state, actions, text_codes, texts) = self.settings, self._defaults
        rows = target_rows(row, last, settings.key_frames)
        chunk = action_chunks(actions, row, last, settings.horizon, self.robot.is_velocity(self.robot.action))
        return Sample(
            episode=episode,
            frame=frame,
            images=torch.from_numpy(self.images([row])[0]).permute(0, 3, 1, 2).contiguous(),
            state=torch.tensor(state[row]),
            actions=torch.from_numpy(chunk),
            instruction=phrasings(texts[text_codes[row]])[0],
            targets={
                column: self.read_features(column, rows.tolist())
                for column in self.columns
                if all(self._has_features(column, target) for target in rows)
            },
        )

    def features(self, column: str, episode: str, frame: int) -> Float[Tensor, "view token width"]:
        return self.read_features(self._known(column), [self._row(episode, frame)])[0]

    def urls(self, column: str = FRAMES) -> list[str]:
        """A column's tars, in order, for stock WebDataset."""
        if not self.folder.is_local:
            raise EvoSceneError(f"Stock WebDataset cannot open {self.folder}. Download the store, and open the copy.")
        return [self.folder.full(shard.path(column)) for shard in self.manifest.shards]

    def images(self, rows: Sequence[int]) -> UInt8[np.ndarray, "frame view size size 3"]:
        images = np.empty((len(rows), len(self.views), self.settings.image_size, self.settings.image_size, 3), np.uint8)
        for row, out in zip(rows, images, strict=True):
            self.read_images(row, out)
        return images

    def read_features(self, column: str, rows: Sequence[int]) -> Float[Tensor, "frame view token width"]:
        packed = torch.empty((len(rows), self.packings[column].row_bytes), dtype=torch.uint8)
        for row, out in zip(rows, packed.numpy(), strict=True):
            self.read_packed(column, row, out)
        return codec.decode(packed, self.packings[column])

    def read_images(self, row: int, out: UInt8[np.ndarray, "view size size 3"]) -> None:
        # No honest image is larger than its pixels and a little more, whatever the index claims.
        lengths = np.minimum(self.index.members(FRAMES).length[row, 1:], 2 * out[0].nbytes + 4096)
        encoded = [bytearray(length) for length in lengths.tolist()]
        self._read(FRAMES, row, {1 + view: memoryview(image) for view, image in enumerate(encoded)})
        try:
            for view, image in enumerate(encoded):
                out[view] = decode_image(bytes(image), self.settings.image_size)
        except (OSError, ValueError):
            raise self._damaged(FRAMES, row) from None

    def read_packed(self, column: str, row: int, out: UInt8[np.ndarray, " row_bytes"]) -> None:
        """Reads one frame's features as stored, straight into `out`, for `codec.decode`."""
        if not self._has_features(column, row):
            raise EvoSceneError(
                f"{self.folder} has no {column} features for {self.index.locate(row)}. They exist at multiples of "
                f"the stride ({self.settings.stride}) and at an episode's last frame, where a usable chunk needs "
                "them. Ask for such a frame, or build with --stride 1."
            )
        self._read(column, row, {0: out.data[: self.packings[column].member_bytes]})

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
        return self.index.members(column).length[row, 0] == self.packings[column].member_bytes

    def _read(self, column: str, row: int, buffers: Mapping[int, memoryview]) -> None:
        """Fills each buffer with the member at that position of the row's record."""
        shard = self.manifest.shards[self.index.shard_of(row)]
        if self._fill(shard, column, row, buffers):
            return
        if self.cache:  # The copy was whole when it arrived, so it is the local disk that spoiled it.
            self.cache.forget(shard.tars[column])
            if self._fill(shard, column, row, buffers):
                return
        raise self._damaged(column, row)

    def _fill(self, shard: Shard, column: str, row: int, buffers: Mapping[int, memoryview]) -> bool:
        members, entry, tar = self.index.members(column), shard.tars[column], self.open_tar(shard, column)
        try:
            return all(
                os.preadv(tar, [out], min(int(members.offset[row, member]), entry.size)) == len(out)
                and xxhash.xxh3_64_intdigest(out) == int(members.checksum[row, member])
                for member, out in buffers.items()
            )
        finally:
            os.close(tar)

    def _damaged(self, column: str, row: int) -> EvoSceneError:
        path = self.manifest.shards[self.index.shard_of(row)].path(column)
        return damaged(self.folder, path, f"is damaged at {self.index.locate(row)}")
