"""The `lingbot-depth` teacher: features of an image and its depth map."""

from collections.abc import Mapping
from typing import ClassVar

import torch

from evoscene_teachers.builtin.base import BuiltInTeacher
from evoscene_teachers.networks.lingbot_depth import LingBotDepth, LingBotDepthConfig
from evoscene_teachers.networks.moge import MoGe
from evoscene_teachers.networks.moge_decoder import Decoder
from evoscene_teachers.networks.shift import TrustRegionStep
from evoscene_teachers.networks.transformer import Block
from evoscene_teachers.networks.vit import GRID, SIZE
from evoscene_teachers.speed import Speed
from evoscene_teachers.teacher import Features, Metres, Pixels
from evoscene_teachers.weights.location import HubFile, WeightsLocation

# The features come from the encoder alone, and the released files differ in the heads that they carry.
UNUSED_IN_LINGBOT = r"(?!encoder\.)|encoder\.backbone\.mask_token$"
UNUSED_IN_MOGE = r"normal_head\.|encoder\.backbone\.mask_token$"


class LingBotDepthTeacher(BuiltInTeacher):
    """Gives LingBot-Depth's image tokens, with a depth map from MoGe-2 or from a sensor.

    If it is built without MoGe-2, every call must bring the sensor's depth.
    """

    name = "lingbot-depth"
    official_weights: ClassVar = {
        "lingbot-depth": HubFile("robbyant/lingbot-depth-pretrain-vitl-14-v0.5", "model.pt"),
        "moge": HubFile("Ruicheng/moge-2-vitb-normal", "model.pt"),
    }
    role = "depth"
    input_size = SIZE
    grid = (GRID, GRID)
    width = 1024
    licence = "Apache-2.0"

    def __init__(self, locations: Mapping[str, WeightsLocation], speed: Speed) -> None:
        super().__init__(locations, speed)
        checkpoint = locations[self.name].open()
        with checkpoint.strictly(speed.dtype(torch.bfloat16), UNUSED_IN_LINGBOT) as weights:
            self.network = LingBotDepth(weights)

        self.uses_sensor_depth = "moge" not in locations
        if self.uses_sensor_depth:
            depth_source = "sensor, empty patches hidden"
        else:
            depth_source = "MoGe-2 at 256 tokens, unmasked"
            checkpoint = locations["moge"].open()
            # Upstream runs MoGe-2 in float16: bfloat16 is too coarse for a depth map.
            with checkpoint.strictly(speed.dtype(torch.float16), UNUSED_IN_MOGE) as weights:
                self.moge = MoGe(weights)

        self.width = self.network.config.encoder.dim_out
        self.preprocessing = {
            "features": "projected image tokens",
            "views": "separate",
            "depth": depth_source,
            "depth_scale": self.network.config.remap_depth_in,
        }
        speed.compile(self, Block, Decoder, TrustRegionStep)

    @classmethod
    def needed_networks(cls, sensor_depth: bool) -> list[str]:
        """Leaves MoGe-2 out when a sensor gives the depth."""
        if sensor_depth:
            return [cls.name]
        return [cls.name, "moge"]

    @classmethod
    def checkpoint_sizes(cls, locations: Mapping[str, WeightsLocation]) -> dict[str, object]:
        """Reads the width from the checkpoint, if that is a local file."""
        location = locations[cls.name]
        if location.local_file is None:
            return {}
        config = location.open().config(LingBotDepthConfig)
        return {"width": config.encoder.dim_out}

    def encode(self, images: Pixels) -> Features:
        """Estimates each view's depth with MoGe-2, and encodes the view with that depth."""
        views = images.flatten(0, 1)
        depth = self.moge(views)
        features = self.network(views, depth, hide_holes=False)
        # LingBot-Depth reads NaN as a hole, which would turn an overflow in MoGe-2 into plausible,
        # wrong features.
        failed = depth.isnan().any(dim=(1, 2), keepdim=True)
        return features.masked_fill(failed, torch.nan).unflatten(0, images.shape[:2])

    def encode_with_depth(self, images: Pixels, depth: Metres) -> Features:
        """Encodes each view with the sensor's depth, and ignores the patches where it has none."""
        features = self.network(images.flatten(0, 1), depth.flatten(0, 1), hide_holes=True)
        return features.unflatten(0, images.shape[:2])
