"""The store's one reader. Every member is checked against the index as it is read."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
import xxhash
from jaxtyping import Float, UInt8
from torch import Tensor

from evoscene_schemas import codec
from evoscene_schemas.chunks import action_chunks, target_rows
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.folder import Folder
from evoscene_schemas.images import decode_image
from evoscene_schemas.index import Index, damaged
from evoscene_schemas.manifest import FRAMES, Episode, Manifest
from evoscene_schemas.opening import read_manifest
from evoscene_schemas.rows import phrasings
from evoscene_schemas.sample import Sample


def open_store(location: str | os.PathLike[str], columns: Sequence[str] | None = None) -> "Store":
    """Opens a finished store. `columns` limits the teachers that `sample` reads, for a partial download."""
    folder = Folder(location)
    return Store(folder, read_manifest(folder), columns)


class Store:
    """Holds no open file, so it can be shared between threads, forked and pickled."""

    def __init__(self, folder: Folder, manifest: Manifest, columns: Sequence[str] | None = None) -> None:
        self.folder, self.manifest, self.index = folder, manifest, Index(folder, manifest)
        self.settings, self.robot, self.episodes = manifest.settings, manifest.robot, manifest.episodes
        self.views = manifest.settings.views
        self.columns = tuple(manifest.columns if columns is None else map(self._known, columns))
        self.packings = {column: manifest.packing(column) for column in manifest.columns}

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
        images = np.empty((len(self.views), settings.image_size, settings.image_size, 3), np.uint8)
        self.read_images(row, images)
        rows = target_rows(row, last, settings.key_frames)
        chunk = action_chunks(actions, row, last, settings.horizon, self.robot.is_velocity(self.robot.action))
        return Sample(
            episode=episode,
            frame=frame,
            images=torch.from_numpy(images).permute(0, 3, 1, 2).contiguous(),
            state=torch.tensor(state[row]),
            actions=torch.from_numpy(chunk),
            instruction=phrasings(texts[text_codes[row]])[0],
            targets={
                column: self._decoded(column, rows.tolist())
                for column in self.columns
                if all(self._has_features(column, target) for target in rows)
            },
        )

    def features(self, column: str, episode: str, frame: int) -> Float[Tensor, "view token width"]:
        return self._decoded(self._known(column), [self._row(episode, frame)])[0]

    def urls(self, column: str = FRAMES) -> list[str]:
        """A column's tars, in order, for stock WebDataset."""
        return [self.folder.full(shard.path(column)) for shard in self.manifest.shards]

    def read_images(self, row: int, out: UInt8[np.ndarray, "view size size 3"]) -> None:
        lengths = self.index.members(FRAMES).length[row]
        with self._open(FRAMES, row) as tar:
            for view in range(len(self.views)):
                encoded = bytearray(int(lengths[1 + view]))
                self._read_member(tar, FRAMES, row, 1 + view, memoryview(encoded))
                out[view] = decode_image(bytes(encoded))

    def read_packed(self, column: str, row: int, out: UInt8[np.ndarray, " row_bytes"]) -> None:
        """Reads one frame's features as stored, straight into `out`, for `codec.decode`."""
        if not self._has_features(column, row):
            raise EvoSceneError(
                f"{self.folder} has no {column} features for {self.index.locate(row)}. They exist at multiples of "
                f"the stride ({self.settings.stride}) and at an episode's last frame, where a usable chunk needs "
                "them. Ask for such a frame, or build with --stride 1."
            )
        with self._open(column, row) as tar:
            self._read_member(tar, column, row, 0, out.data[: self.packings[column].member_bytes])

    def check_present(self, columns: Sequence[str]) -> None:
        """Fails now, and not hours into a run, if a tar of `frames` or of these columns is missing or cut."""
        for column in (FRAMES, *map(self._known, columns)):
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
        if column not in self.manifest.columns:
            raise EvoSceneError(
                f"{self.folder} has no column {column!r}. It has {', '.join(self.manifest.columns)}; add another "
                "with `evoscene-pipeline build-teachers STORE --out STORE --teacher NAME`."
            )
        return column

    def _row(self, name: str, frame: int) -> int:
        episode = self.episode(name)
        if not 0 <= frame < episode.length:
            raise EvoSceneError(f"{name!r} has no frame {frame}. Ask for one from 0 to {episode.length - 1}.")
        return self.index.first_row[name] + int(frame)

    def _has_features(self, column: str, row: int) -> bool:
        return self.index.members(column).length[row, 0] == self.packings[column].member_bytes

    def _decoded(self, column: str, rows: Sequence[int]) -> Float[Tensor, "frame view token width"]:
        packed = torch.empty((len(rows), self.packings[column].row_bytes), dtype=torch.uint8)
        for row, out in zip(rows, packed.numpy(), strict=True):
            self.read_packed(column, row, out)
        return codec.decode(packed, self.packings[column])

    def _path(self, column: str, row: int) -> str:
        return self.manifest.shards[self.index.shard_of(row)].path(column)

    @contextmanager
    def _open(self, column: str, row: int) -> Iterator[int]:
        try:
            tar = os.open(self.folder.full(self._path(column, row)), os.O_RDONLY)
        except FileNotFoundError:
            raise damaged(self.folder, self._path(column, row), "is missing") from None
        try:
            yield tar
        finally:
            os.close(tar)

    def _read_member(self, tar: int, column: str, row: int, member: int, out: memoryview) -> None:
        members = self.index.members(column)
        count = os.preadv(tar, [out], int(members.offset[row, member]))
        if count != len(out) or xxhash.xxh3_64_intdigest(out) != int(members.checksum[row, member]):
            raise damaged(self.folder, self._path(column, row), f"is damaged at {self.index.locate(row)}")
