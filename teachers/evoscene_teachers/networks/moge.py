"""MoGe-2, which estimates depth in metres from one image."""

from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float
from pydantic import BaseModel, Field, PositiveInt
from torch import Tensor, nn

from evoscene_teachers.networks.moge_decoder import Decoder, StackConfig, view_plane
from evoscene_teachers.networks.shift import ShiftSolver
from evoscene_teachers.networks.transformer import Linear
from evoscene_teachers.networks.vit import SIZE, EncoderConfig, Images, TappedEncoder
from evoscene_teachers.weights.checkpoint import Checkpoint

SOLVE_SIDE = 64  # The shift is solved for on a grid of this many samples a side.


class ScaleConfig(BaseModel):
    """The layer widths of the MLP that predicts the metric scale."""

    dims: list[PositiveInt] = Field(min_length=2)


class MoGeConfig(BaseModel):
    """The parts of MoGe-2's `model_config` that decide the depth."""

    encoder: EncoderConfig
    neck: StackConfig
    points_head: StackConfig
    # The mask picks the samples of the solve, so it is needed although the depth is not masked.
    mask_head: StackConfig
    scale_head: ScaleConfig
    remap_output: Literal["exp"]


class MoGe(nn.Module):
    """Predicts a 3D point for each pixel, and turns the points into a depth map."""

    def __init__(self, weights: Checkpoint) -> None:
        super().__init__()
        config = weights.config(MoGeConfig)
        self.encoder = TappedEncoder(weights / "encoder", config.encoder)
        self.decoder = Decoder(weights, config.encoder.dim_out, config.neck, config.points_head, config.mask_head)
        hidden_widths = config.scale_head.dims[1:-1]
        self.log_scale = _read_mlp(weights / "scale_head", [self.encoder.width, *hidden_widths, 1])
        self.solve = ShiftSolver()
        self.uv = nn.Buffer(_subsample(view_plane(SIZE)[None])[0])

    def forward(self, images: Images) -> Float[Tensor, "image 224 224"]:
        """Returns the depth in metres at every pixel, whether MoGe-2 trusts it or not."""
        points, mask_logits, scale = self.geometry(images)
        sampled_points = _subsample(points)
        is_trusted = _subsample(mask_logits)[:, 0] > 0
        shift = self.solve(sampled_points, self.uv, is_trusted)
        depth = points[:, 2] + shift[:, None, None]
        return depth * scale[:, :, None]

    def geometry(
        self, images: Images
    ) -> tuple[Float[Tensor, "image 3 224 224"], Float[Tensor, "image 1 224 224"], Float[Tensor, "image 1"]]:
        """Returns the points, the mask's logits and the metric scale.

        The points are right only up to a shift in z and that scale.
        """
        features, class_token = self.encoder(images)
        maps = F.interpolate(self.decoder(features), SIZE, mode="bilinear")
        rays, log_z, mask_logits = maps.split([2, 1, 1], dim=1)
        z = log_z.exp()
        points = torch.cat([rays * z, z], dim=1)
        scale = self.log_scale(class_token).float().exp()
        return points, mask_logits, scale


def _read_mlp(weights: Checkpoint, widths: list[int]) -> nn.Sequential:
    """Builds linear layers with a ReLU between them. The checkpoint's numbering counts the ReLUs too."""
    mlp = nn.Sequential()
    for index, (inputs, outputs) in enumerate(pairwise(widths)):
        if index > 0:
            mlp.append(nn.ReLU())
        mlp.append(Linear(weights / (2 * index), outputs, inputs))
    return mlp


def _subsample(maps: Float[Tensor, "image channel 224 224"]) -> Float[Tensor, "image channel sample"]:
    return F.interpolate(maps, SOLVE_SIDE, mode="nearest").flatten(2)
