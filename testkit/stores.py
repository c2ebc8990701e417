"""Synthetic stores, written by the real writer with no teachers and no Ray.

    truth = write_store(tmp_path / "store", [random_episode(70), random_episode(12, seed=1)], stride=5)

`truth` maps each episode's name to what was written. Features are a fixed function of a frame's pixels
(`stand_in_features`), so they can be learned and recomputed.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F

from evoscene_schemas import codec as codecs
from evoscene_schemas.format.chunks import default_key_frames, teacher_frames
from evoscene_schemas.format.images import encode_image
from evoscene_schemas.format.manifest import (
    FRAMES,
    WORKSPACE,
    Column,
    Episode,
    Manifest,
    Piece,
    Settings,
    Shard,
    Source,
)
from evoscene_schemas.format.members import Rows
from evoscene_schemas.format.robot import Dimension, Robot
from evoscene_schemas.format.teacher import TeacherCard, Weights
from evoscene_schemas.storage.folder import Folder
from evoscene_schemas.writer.commit import commit
from evoscene_schemas.writer.shards import Frame, PackedFeatures, PieceData, write_features, write_frames

VIEWS = ("head", "left_wrist", "right_wrist")


@dataclass
class FakeEpisode:
    images: np.ndarray  # uint8 [frames, views, size, size, 3]
    state: np.ndarray
    action: np.ndarray
    instruction: str = "stack the bowls"  # Join wordings with rows.PHRASING_SEPARATOR.
    usable: np.ndarray | None = None
    signals: dict = field(default_factory=dict)  # Further numeric columns.

    def rows(self):
        usable = np.ones(len(self.state), bool) if self.usable is None else self.usable
        signals = {"observation.state": self.state, "action": self.action, **self.signals}
        return Rows(signals, {"task": [self.instruction] * len(usable)}, usable)


def random_episode(length, *, seed=0, views=3, size=28, state_width=14, action_width=14, **others):
    rng = np.random.default_rng(seed)
    tiles = rng.integers(0, 256, (length, views, 7, 7, 3), np.uint8)
    pixels = np.arange(size) * 7 // size
    walks = [rng.normal(0, 0.1, (length, width)).cumsum(0).astype(np.float32) for width in (state_width, action_width)]
    return FakeEpisode(tiles[:, :, pixels][:, :, :, pixels], *walks, **others)


def card(name, role=None, grid=(4, 4), width=32, weights="0"):
    return TeacherCard(
        name=name,
        role=role,
        input_size=224,
        grid=grid,
        width=width,
        licence="MIT",
        weights={name: Weights(sha256=weights * 64)},
        preprocessing={},
    )


TEACHERS = (card("pi3", "3d", width=48), card("lingbot-depth", "depth"))


def stand_in_features(teacher, images):
    """uint8 [views, size, size, 3] to float32 [views, tokens, width]."""
    colours = F.adaptive_avg_pool2d(torch.tensor(images).permute(0, 3, 1, 2) / 127.5 - 1, teacher.grid)
    generator = torch.Generator().manual_seed(teacher.width)
    mixing, places = (torch.randn(rows, teacher.width, generator=generator) for rows in (3, teacher.tokens))
    return colours.flatten(2).transpose(1, 2) @ mixing + places


def write_store(
    path,
    episodes,
    *,
    teachers=TEACHERS,
    views=None,
    stride=1,
    key_frames=None,
    codec="int8",
    piece_frames=None,
    robot="test-robot",
    kinds=None,
    fps=30,
):
    """One shard per episode, or per `piece_frames` of it. `kinds` maps a dimension's position to its kind."""
    truth = {f"fake/episode{number}": episode for number, episode in enumerate(episodes)}
    _, view_count, size, _, _ = episodes[0].images.shape
    views = views or VIEWS[:view_count]
    signals = {
        key: [Dimension(name=f"{key}[{i}]", kind=(kinds or {}).get(i, "position")) for i in range(values.shape[1])]
        for key, values in episodes[0].rows().signals.items()
    }
    pieces = [
        Piece(episode=name, start=start, stop=min(start + (piece_frames or 10**9), len(episode.state)))
        for name, episode in truth.items()
        for start in range(0, len(episode.state), piece_frames or 10**9)
    ]
    key_frames = key_frames or default_key_frames(stride)
    plan = Manifest(
        settings=Settings(
            views=views, image_size=size, resize="stretch", stride=stride, key_frames=key_frames, instruction="task"
        ),
        robot=Robot(name=robot, signals=signals, state=["observation.state"], action=["action"]),
        texts=["task"],
        columns={teacher.name: Column(teacher=teacher, codec=codec) for teacher in teachers},
        sources=[Source(name="fake", format="synthetic", cameras={view: view for view in views})],
        episodes=[
            Episode(name=name, source="fake", number=number, length=len(episode.state), fps=fps, fingerprint=name)
            for number, (name, episode) in enumerate(truth.items())
        ],
        shards=[Shard(number=number, pieces=[piece]) for number, piece in enumerate(pieces)],
    )
    folder = Folder(path)
    shards = [_write_shard(folder, plan, shard, truth[shard.pieces[0].episode]) for shard in plan.shards]
    commit(folder, plan.replace(shards=shards))
    folder.remove_tree(WORKSPACE)
    return truth


def _write_shard(folder, plan, shard, episode):
    rows, held = episode.rows(), plan.frames_of(shard.pieces[0])
    frames = [Frame([encode_image(image) for image in episode.images[t]]) for t in held]
    shard = shard.replace(tars={FRAMES: write_frames(folder, plan, shard, [PieceData(rows, frames, "synthetic")])})
    needed = teacher_frames(rows.usable, plan.settings.stride, plan.settings.horizon)
    for column in plan.columns:
        features = (_features(plan, column, episode.images[t]) if needed[t] else None for t in held)
        shard = shard.replace(tars={**shard.tars, column: write_features(folder, plan, shard, column, features)})
    return shard


def _features(plan, column, images):
    features, packing = stand_in_features(plan.columns[column].teacher, images), plan.packing(column)
    packed = codecs.encode(features, packing)
    return PackedFeatures(packed.numpy(), *codecs.squared_error(features, codecs.decode(packed, packing)).tolist())
