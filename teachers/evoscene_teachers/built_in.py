"""The geometry teachers: which weights each one reads, and how its networks are chained."""

from collections.abc import Mapping

import torch

from evoscene_teachers.checkpoint import Checkpoint
from evoscene_teachers.networks.lingbot_depth import LingBotDepth, LingBotDepthConfig
from evoscene_teachers.networks.moge import MoGe
from evoscene_teachers.networks.moge_decoder import Decoder
from evoscene_teachers.networks.pi3 import Pi3
from evoscene_teachers.networks.shift import TrustRegionStep
from evoscene_teachers.networks.transformer import Block
from evoscene_teachers.networks.vit import GRID, SIZE, measure
from evoscene_teachers.sources import WeightsLocation
from evoscene_teachers.speed import Speed
from evoscene_teachers.teacher import Features, Metres, Pixels, Teacher


class BuiltIn(Teacher):
    """A teacher of ours. The class declares the official checkpoint's sizes, and an instance those of its own."""

    networks: tuple[str, ...]  # The one with the teacher's name decides the sizes.
    input_size = SIZE
    grid = (GRID, GRID)
    thread_safe = True

    def __init__(self, sources: Mapping[str, WeightsLocation], speed: Speed) -> None:
        super().__init__()

    @classmethod
    def sizes(cls, source: WeightsLocation) -> dict[str, object]:
        """The declarations that depend on the checkpoint, found without downloading weights."""
        raise NotImplementedError


class Pi3Teacher(BuiltIn):
    name = "pi3"
    networks = ("pi3",)
    role = "3d"
    width = 2048
    licence = "CC-BY-NC-4.0"
    unused = r"(point|conf|camera)_(decoder|head)\."

    def __init__(self, sources: Mapping[str, WeightsLocation], speed: Speed) -> None:
        super().__init__(sources, speed)
        with _open(sources[self.name]).strictly(speed.dtype(torch.bfloat16), self.unused) as weights:
            self.network = Pi3(weights)
        self.width = 2 * self.network.width
        self.preprocessing = {"features": "last two decoder blocks, joined, not normed", "views": "joint"}
        speed.compile(self, Block)

    @classmethod
    def sizes(cls, source: WeightsLocation) -> dict[str, object]:
        return {"width": 2 * measure(_open(source) / "encoder")[0]} if source.local else {}

    def encode(self, images: Pixels) -> Features:
        return self.network(images)


class Pi3XTeacher(Pi3Teacher):
    """On images alone, Pi3X runs Pi3's trunk with other weights."""

    name = "pi3x"
    networks = ("pi3x",)
    unused = rf"{Pi3Teacher.unused}|(depth_encoder|ray_embed|pose_inject_blk)\.|depth_emb$|metric_"


class LingBotDepthTeacher(BuiltIn):
    """Reads MoGe-2's depth, or a sensor's. Without a source for MoGe-2, every call must bring the sensor's."""

    name = "lingbot-depth"
    networks = ("lingbot-depth", "moge")
    role = "depth"
    width = 1024
    licence = "Apache-2.0"
    # The features come from the encoder alone, and the released files differ in the heads that they carry.
    unused = r"(?!encoder\.)|encoder\.backbone\.mask_token$"
    unused_in_moge = r"normal_head\.|encoder\.backbone\.mask_token$"

    def __init__(self, sources: Mapping[str, WeightsLocation], speed: Speed) -> None:
        super().__init__(sources, speed)
        with _open(sources[self.name]).strictly(speed.dtype(torch.bfloat16), self.unused) as weights:
            self.network = LingBotDepth(weights)
        self.uses_sensor_depth = "moge" not in sources
        if not self.uses_sensor_depth:
            # Upstream runs MoGe-2 in float16: bfloat16 is too coarse for a depth map.
            with _open(sources["moge"]).strictly(speed.dtype(torch.float16), self.unused_in_moge) as weights:
                self.moge = MoGe(weights)
        self.width = self.network.config.encoder.dim_out
        self.preprocessing = {
            "features": "projected image tokens",
            "views": "separate",
            "depth": "sensor, empty patches hidden" if self.uses_sensor_depth else "MoGe-2 at 256 tokens, unmasked",
            "depth_scale": self.network.config.remap_depth_in,
        }
        speed.compile(self, Block, Decoder, TrustRegionStep)

    @classmethod
    def sizes(cls, source: WeightsLocation) -> dict[str, object]:
        return {"width": _open(source).config(LingBotDepthConfig).encoder.dim_out} if source.local else {}

    def encode(self, images: Pixels) -> Features:
        views = images.flatten(0, 1)
        depth = self.moge(views)
        features = self.network(views, depth, hide_holes=False)
        # LingBot-Depth reads NaN as a hole, which would turn an overflow in MoGe-2 into plausible, wrong features.
        failed = depth.isnan().any(dim=(1, 2), keepdim=True)
        return features.masked_fill(failed, torch.nan).unflatten(0, images.shape[:2])

    def encode_with_depth(self, images: Pixels, depth: Metres) -> Features:
        features = self.network(images.flatten(0, 1), depth.flatten(0, 1), hide_holes=True)
        return features.unflatten(0, images.shape[:2])


def _open(source: WeightsLocation) -> Checkpoint:
    return Checkpoint.open(source.network, source.fetch())
