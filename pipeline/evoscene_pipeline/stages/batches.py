"""Reads a shard's `frames` tar back, as batches of images for a teacher."""

import json
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from jaxtyping import Float, UInt8
from torch import Tensor

from evoscene_schemas.format.images import decode_depth, decode_image
from evoscene_schemas.format.manifest import FRAMES, Settings, Shard
from evoscene_schemas.format.members import FrameInfo, depth_member, image_member
from evoscene_schemas.reader.tars import read_records
from evoscene_schemas.storage.checked import damaged
from evoscene_schemas.storage.folder import Folder


@dataclass(frozen=True)
class EncodedBatch:
    """Consecutive frames, as the tar holds them."""

    infos: list[FrameInfo] = field(default_factory=list)  # Of every frame.
    records: list[dict[str, bytes]] = field(default_factory=list)  # Only of the frames that get features.


@dataclass(frozen=True)
class ImageBatch:
    """Consecutive frames. The tensors hold only the frames that get features."""

    infos: list[FrameInfo]
    images: UInt8[Tensor, "frame view size size 3"]
    depth: Float[Tensor, "frame view size size"] | None


@dataclass(frozen=True)
class BatchReader:
    """Reads one shard's frames. Reading and decoding are separate steps, so that they can run in separate threads."""

    folder: Folder
    shard: Shard
    settings: Settings
    with_depth: bool
    pin_memory: bool  # A GPU can copy pinned memory while it computes.

    def read(self, batch_size: Callable[[], int]) -> Iterator[EncodedBatch]:
        """Splits the tar into batches. `batch_size` is asked again and again, because it can shrink meanwhile."""
        batch = EncodedBatch()
        for record in read_records(self.folder, self.shard, FRAMES):
            with self._reporting_damage():
                info = json.loads(record["json"])
                batch.infos.append(info)
                if info["has_features"]:
                    batch.records.append(record)
            if len(batch.records) >= batch_size():
                yield batch
                batch = EncodedBatch()
        yield batch

    def decode(self, batch: EncodedBatch) -> ImageBatch:
        """Decodes the batch's images, and its depth maps if the teacher needs them."""
        views = self.settings.views
        size = self.settings.image_size
        shape = (len(batch.records), len(views), size, size)
        images = torch.empty((*shape, 3), dtype=torch.uint8, pin_memory=self.pin_memory)
        depth = torch.empty(shape, pin_memory=self.pin_memory) if self.with_depth else None
        with self._reporting_damage():
            for frame, record in enumerate(batch.records):
                for position, view in enumerate(views):
                    images.numpy()[frame, position] = decode_image(record[image_member(view)], size)
                    if depth is not None:
                        depth.numpy()[frame, position] = decode_depth(record[depth_member(view)], size)
        return ImageBatch(batch.infos, images, depth)

    @contextmanager
    def _reporting_damage(self) -> Generator[None]:
        """Blames the tar for a decoder's error. Damage can trip a decoder before the checksum at the tar's end."""
        try:
            yield
        except (OSError, ValueError, KeyError):
            raise damaged(self.folder, self.shard.path(FRAMES), "is damaged") from None
