"""Turns a stock WebDataset stream of the `frames` column into full samples, for other people's trainers."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch
import webdataset as wds
import xxhash

from evoscene_schemas import codec
from evoscene_schemas.format.chunks import action_chunks, has_loss, target_rows
from evoscene_schemas.format.images import decode_image
from evoscene_schemas.format.manifest import FRAMES, Shard
from evoscene_schemas.format.members import FrameInfo, feature_member, frame_members, image_member
from evoscene_schemas.reader.sample import Sample
from evoscene_schemas.reader.store import Store
from evoscene_schemas.storage.checked import damaged

TarRecord = dict[str, Any]


@dataclass(frozen=True)
class _Frame:
    info: FrameInfo
    members: TarRecord  # Of all columns.


def to_samples(store: Store) -> Callable[[Iterable[TarRecord]], Iterator[Sample]]:
    """A stage for `WebDataset(store.urls()).compose(...)`, to come before any shuffling or decoding of records.

    It streams each teacher's tar beside the frames tar, holds one horizon of packed frames at a time, and yields
    a sample for each usable start.
    """
    return partial(_samples, store)


def _samples(store: Store, stream: Iterable[TarRecord]) -> Iterator[Sample]:
    shards, records = {shard.number: shard for shard in store.manifest.shards}, iter(stream)
    for first in records:  # Each turn consumes one shard.
        shard = shards[int(first["__key__"].partition("_")[0])]
        columns = [_checked(store, shard, FRAMES, chain([first], records))]
        for column in store.columns:
            url = first["__url__"].replace(shard.path(FRAMES), shard.path(column))
            columns.append(_checked(store, shard, column, iter(wds.tarfile_to_samples()([{"url": url}]))))
        joined = ({name: data for part in parts for name, data in part.items()} for parts in zip(*columns, strict=True))
        frames = (_Frame(_info(store, shard, members["json"]), members) for members in joined)
        kept = (frame for frame in frames if not store.episode(frame.info["episode"]).dropped)
        for _, episode in groupby(kept, lambda frame: frame.info["episode"]):
            for window in _windows(episode, store.settings.horizon + 1):
                if window[0].info["usable_start"] and not window[0].info["repeat"]:
                    yield _sample(store, window)


def _info(store: Store, shard: Shard, member: bytes) -> FrameInfo:
    info: FrameInfo = json.loads(member)
    if shard.written_with:  # Only the index has the columns that are the defaults now.
        info["state"], info["action"], info["instruction"] = store.defaults_at(info["episode"], info["frame"])
    return info


def _checked(store: Store, shard: Shard, column: str, records: Iterator[TarRecord]) -> Iterator[TarRecord]:
    """Stock readers pass on flipped bits, and take a cut tar for a short one."""
    names = frame_members(store.settings) if column == FRAMES else [feature_member(column)]
    for position, expected in enumerate(store.index.checksums(column, shard).tolist()):
        record = next(records, {})
        if [xxhash.xxh3_64_intdigest(record.get(name, b"")) for name in names] != expected:
            cause = f"is damaged at record {position}, or its records were shuffled or decoded before `to_samples`"
            raise damaged(store.folder, shard.path(column), cause)
        yield record


def _windows(frames: Iterable[_Frame], size: int) -> Iterator[Sequence[_Frame]]:
    """Each frame with those that follow it; the last windows are shorter."""
    window: deque[_Frame] = deque()
    for frame in frames:
        window.append(frame)
        if len(window) == size:
            yield window
            window.popleft()
    while window:
        yield window
        window.popleft()


def _sample(store: Store, window: Sequence[_Frame]) -> Sample:
    settings, now, last = store.settings, window[0], len(window) - 1
    images = np.stack([decode_image(now.members[image_member(view)], settings.image_size) for view in store.views])
    actions = np.array([frame.info["action"] for frame in window], np.float32)
    dimensions = store.robot.dimensions(store.robot.action)
    key_frames = [window[row] for row in target_rows(0, last, settings.key_frames)]
    has_targets = all(frame.info["has_features"] for frame in key_frames)
    return Sample(
        episode=now.info["episode"],
        frame=now.info["frame"],
        images=torch.from_numpy(images).permute(0, 3, 1, 2).contiguous(),
        state=torch.tensor(now.info["state"]),
        actions=torch.from_numpy(action_chunks(actions, 0, last, settings.horizon, dimensions)),
        has_loss=torch.from_numpy(has_loss(0, last, settings.horizon, dimensions)),
        instruction=now.info["instruction"],
        targets={column: _decoded(store, column, key_frames) for column in store.columns if has_targets},
    )


def _decoded(store: Store, column: str, frames: Sequence[_Frame]) -> torch.Tensor:
    packing = store.packings[column]
    packed = np.empty((len(frames), packing.row_bytes), np.uint8)
    for row, frame in zip(packed, frames, strict=True):
        row[: packing.member_bytes] = np.frombuffer(frame.members[feature_member(column)], np.uint8)
    return codec.decode(torch.from_numpy(packed), packing)
