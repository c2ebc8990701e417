"""The `pi3` teacher: 3D features that look across all views of a frame."""

from collections.abc import Mapping
from typing import ClassVar

import torch

from evoscene_teachers.builtin.base import BuiltInTeacher
from evoscene_teachers.networks.pi3 import Pi3
from evoscene_teachers.networks.transformer import Block
from evoscene_teachers.networks.vit import GRID, SIZE, width_and_depth
from evoscene_teachers.speed import Speed
from evoscene_teachers.teacher import Features, Pixels
from evoscene_teachers.weights.location import HubFile, WeightsLocation


class Pi3Teacher(BuiltInTeacher):
    """Gives the outputs of Pi3's last two decoder blocks, side by side."""

    name = "pi3"
    official_weights: ClassVar = {"pi3": HubFile("yyfz233/Pi3", "model.safetensors")}
    role = "3d"
    input_size = SIZE
    grid = (GRID, GRID)
    width = 2048
    licence = "CC-BY-NC-4.0"
    unused_tensors = r"(point|conf|camera)_(decoder|head)\."

    def __init__(self, locations: Mapping[str, WeightsLocation], speed: Speed) -> None:
        super().__init__(locations, speed)
        checkpoint = locations[self.name].open()
        with checkpoint.strictly(speed.dtype(torch.bfloat16), self.unused_tensors) as weights:
            self.network = Pi3(weights)
        self.width = 2 * self.network.width
        self.preprocessing = {
            "features": "last two decoder blocks, joined, not normed",
            "views": "joint",
        }
        speed.compile(self, Block)

    @classmethod
    def checkpoint_sizes(cls, locations: Mapping[str, WeightsLocation]) -> dict[str, object]:
        """Reads the width from the checkpoint, if that is a local file."""
        location = locations[cls.name]
        if location.local_file is None:
            return {}
        encoder_width, _ = width_and_depth(location.open() / "encoder")
        return {"width": 2 * encoder_width}

    def encode(self, images: Pixels) -> Features:
        """Encodes the views of each frame together."""
        return self.network(images)
