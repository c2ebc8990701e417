"""MoGe-2: metric depth from one image."""

from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float
from pydantic import BaseModel, Field, PositiveInt
from torch import Tensor, nn

from evoscene_teachers.checkpoint import Checkpoint
from evoscene_teachers.networks.moge_decoder import Decoder, StackConfig, view_plane
from evoscene_teachers.networks.shift import ShiftSolver
from evoscene_teachers.networks.transformer import Linear
from evoscene_teachers.networks.vit import SIZE, EncoderConfig, Images, TappedEncoder

SOLVE_SIDE = 64


class ScaleConfig(BaseModel):
    dims: list[PositiveInt] = Field(min_length=2)


class MoGeConfig(BaseModel):
    encoder: EncoderConfig
    neck: StackConfig
    points_head: StackConfig
    mask_head: StackConfig  # It picks the samples of the solve, so it is needed although the depth is not masked.
    scale_head: ScaleConfig
    remap_output: Literal["exp"]


class MoGe(nn.Module):
    def __init__(self, weights: Checkpoint) -> None:
        super().__init__()
        config = weights.config(MoGeConfig)
        self.encoder = TappedEncoder(weights / "encoder", config.encoder)
        self.decoder = Decoder(weights, config.encoder.dim_out, config.neck, config.points_head, config.mask_head)
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise([self.encoder.width, *config.scale_head.dims[1:-1], 1]):
            layers += [Linear(weights / "scale_head" / len(layers), outputs, inputs), nn.ReLU()]
        self.log_scale = nn.Sequential(*layers[:-1])
        self.solve = ShiftSolver()
        self.uv = nn.Buffer(_samples(view_plane(SIZE)[None])[0])

    def forward(self, images: Images) -> Float[Tensor, "image 224 224"]:
        """Metres at every pixel, whether MoGe-2 trusts it or not."""
        points, mask_logits, scale = self.geometry(images)
        shift = self.solve(_samples(points), self.uv, _samples(mask_logits)[:, 0] > 0)
        return (points[:, 2] + shift[:, None, None]) * scale[:, :, None]

    def geometry(
        self, images: Images
    ) -> tuple[Float[Tensor, "image 3 224 224"], Float[Tensor, "image 1 224 224"], Float[Tensor, "image 1"]]:
        """Points that are right up to a shift in z and a scale, the mask's logits, and that scale."""
        features, class_token = self.encoder(images)
        maps = F.interpolate(self.decoder(features), SIZE, mode="bilinear")
        rays, log_z, mask_logits = maps.split([2, 1, 1], dim=1)
        z = log_z.exp()
        return torch.cat([rays * z, z], dim=1), mask_logits, self.log_scale(class_token).float().exp()


def _samples(maps: Float[Tensor, "image channel 224 224"]) -> Float[Tensor, "image channel sample"]:
    return F.interpolate(maps, SOLVE_SIDE, mode="nearest").flatten(2)
