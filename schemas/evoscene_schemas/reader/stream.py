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
from jaxtyping import Float
from torch import Tensor

from evoscene_schemas import codec
from evoscene_schemas.format.chunks import action_chunks, has_loss, target_rows
from evoscene_schemas.format.images import decode_image
from evoscene_schemas.format.manifest import FRAMES, Shard
from evoscene_schemas.format.members import FrameInfo, feature_member, frame_members, image_member
from evoscene_schemas.reader.sample import Sample, channels_first
from evoscene_schemas.reader.store import Store
from evoscene_schemas.storage.checked import damaged

TarRecord = dict[str, Any]


@dataclass(frozen=True)
class _Frame:
    info: FrameInfo
    members: TarRecord  # Of all columns.


def to_samples(store: Store) -> Callable[[Iterable[TarRecord]], Iterator[Sample]]:
    """Makes a stage for `WebDataset(store.urls()).compose(...)` that yields a sample for each usable start.

    The stage must come before any shuffling or decoding of records. It streams each teacher's tar beside the frames
    tar, and holds one horizon of packed frames at a time.
    """
    return partial(_samples, store)


def _samples(store: Store, stream: Iterable[TarRecord]) -> Iterator[Sample]:
    shard_by_number = {shard.number: shard for shard in store.manifest.shards}
    records = iter(stream)
    # Each turn takes one shard's first record, and `_shard_frames` takes the rest of that shard.
    for first_record in records:
        shard_number = int(first_record["__key__"].partition("_")[0])
        shard = shard_by_number[shard_number]
        frames = _shard_frames(store, shard, first_record["__url__"], chain([first_record], records))
        for _, episode_frames in groupby(frames, lambda frame: frame.info["episode"]):
            yield from _episode_samples(store, episode_frames)


def _shard_frames(store: Store, shard: Shard, frames_url: str, records: Iterator[TarRecord]) -> Iterator[_Frame]:
    """Joins each of a shard's `frames` records with the teachers' records, and leaves dropped episodes out."""
    columns = [_checked_records(store, shard, FRAMES, records)]
    for column in store.columns:
        url = frames_url.replace(shard.path(FRAMES), shard.path(column))
        teacher_records = wds.tarfile_to_samples()([{"url": url}])
        columns.append(_checked_records(store, shard, column, iter(teacher_records)))

    for records_of_frame in zip(*columns, strict=True):  # Reads the tars in step.
        members: TarRecord = {}
        for record in records_of_frame:
            members.update(record)
        info = _parse_info(store, shard, members["json"])
        if not store.episode(info["episode"]).dropped:
            yield _Frame(info, members)


def _checked_records(store: Store, shard: Shard, column: str, records: Iterator[TarRecord]) -> Iterator[TarRecord]:
    """Takes exactly one tar's records from the stream, and checks each against the index.

    Stock readers pass on flipped bits, and take a cut tar for a short one.
    """
    names = frame_members(store.settings) if column == FRAMES else [feature_member(column)]
    for position, expected in enumerate(store.index.checksums(column, shard).tolist()):
        record = next(records, {})  # A record that is missing fails the check too.
        checksums = [xxhash.xxh3_64_intdigest(record.get(name, b"")) for name in names]
        if checksums != expected:
            cause = f"is damaged at record {position}, or its records were shuffled or decoded before `to_samples`"
            raise damaged(store.folder, shard.path(column), cause)
        yield record


def _parse_info(store: Store, shard: Shard, member: bytes) -> FrameInfo:
    info: FrameInfo = json.loads(member)
    if shard.written_with:  # Only the index has the columns that are the defaults now.
        state, action, instruction = store.defaults_at(info["episode"], info["frame"])
        info["state"] = state
        info["action"] = action
        info["instruction"] = instruction
    return info


def _episode_samples(store: Store, frames: Iterable[_Frame]) -> Iterator[Sample]:
    for window in _windows(frames, store.settings.horizon + 1):
        start = window[0].info
        if start["usable_start"] and not start["repeat"]:
            yield _make_sample(store, window)


def _windows(frames: Iterable[_Frame], size: int) -> Iterator[Sequence[_Frame]]:
    """Yields each frame together with those that follow it. The last windows are shorter."""
    window: deque[_Frame] = deque()
    for frame in frames:
        window.append(frame)
        if len(window) == size:
            yield window
            window.popleft()
    while window:
        yield window
        window.popleft()


def _make_sample(store: Store, window: Sequence[_Frame]) -> Sample:
    settings = store.settings
    start = window[0]
    last_row = len(window) - 1

    images = []
    for view in store.views:
        images.append(decode_image(start.members[image_member(view)], settings.image_size))

    dimensions = store.robot.dimensions(store.robot.action)
    window_actions = np.array([frame.info["action"] for frame in window], np.float32)
    actions = action_chunks(window_actions, 0, last_row, settings.horizon, dimensions)

    targets = {}
    target_frames = [window[row] for row in target_rows(0, last_row, settings.key_frames)]
    if all(frame.info["has_features"] for frame in target_frames):
        for column in store.columns:
            targets[column] = _decode_features(store, column, target_frames)

    return Sample(
        episode=start.info["episode"],
        frame=start.info["frame"],
        images=channels_first(np.stack(images)),
        state=torch.tensor(start.info["state"]),
        actions=torch.from_numpy(actions),
        has_loss=torch.from_numpy(has_loss(0, last_row, settings.horizon, dimensions)),
        instruction=start.info["instruction"],
        targets=targets,
    )


def _decode_features(store: Store, column: str, frames: Sequence[_Frame]) -> Float[Tensor, "frame view token width"]:
    packing = store.packings[column]
    packed = np.empty((len(frames), packing.row_bytes), np.uint8)
    for row, frame in zip(packed, frames, strict=True):
        member = frame.members[feature_member(column)]
        row[: packing.member_bytes] = np.frombuffer(member, np.uint8)
    return codec.decode(torch.from_numpy(packed), packing)
