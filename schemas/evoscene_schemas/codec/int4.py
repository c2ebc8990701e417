"""The int4 codec stores two values in each byte, and one scale for each group of 64 channels of a token.

Level n, from 0 to 15, stands for n - 7.5 times the scale, so all 16 levels are used. The low halves of a group's
bytes hold its first 32 channels, and the high halves hold the rest.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from evoscene_schemas.codec.scaling import as_divisor, standardise, unstandardise_
from evoscene_schemas.format.packing import GROUP_CHANNELS


def encode(features: Float[Tensor, "*batch view token width"]) -> dict[str, Tensor]:
    """Scales each group so that its largest value is ±8, and packs two levels into each byte."""
    standard, statistics = standardise(features)
    padding = -features.shape[-1] % GROUP_CHANNELS
    groups = F.pad(standard, (0, padding)).unflatten(-1, (-1, GROUP_CHANNELS))
    scale = as_divisor(groups.abs().amax(-1, keepdim=True) / 8)
    levels = groups.div_(scale).floor_().clamp_(-8, 7).add_(8)
    low, high = levels.chunk(2, -1)
    return {**statistics, "scale": scale, "codes": low + 16 * high}


def decode(stored: dict[str, Tensor], width: int) -> Float[Tensor, "*batch view token width"]:
    """Unpacks the levels, multiplies them by their group's scale, and restores the channels."""
    codes = stored["codes"]
    scale = stored["scale"].float()
    levels = torch.cat([codes & 15, codes >> 4], -1).float()
    groups = levels.sub_(7.5).mul_(scale)
    standard = groups.flatten(-2)[..., :width]  # Drops the padding of the last group.
    return unstandardise_(standard, stored)
