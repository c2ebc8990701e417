"""The int8 codec stores one byte for each value, and one scale for each token."""

from jaxtyping import Float
from torch import Tensor

from evoscene_schemas.codec.scaling import as_divisor, standardise, unstandardise_

LARGEST_CODE = 127


def encode(features: Float[Tensor, "*batch view token width"]) -> dict[str, Tensor]:
    """Scales each token so that its largest value is ±127, and rounds to whole numbers."""
    standard, statistics = standardise(features)
    scale = as_divisor(standard.abs().amax(-1, keepdim=True) / LARGEST_CODE)
    codes = standard.div_(scale).round_().clamp_(-LARGEST_CODE, LARGEST_CODE)
    return {**statistics, "scale": scale, "codes": codes}


def decode(stored: dict[str, Tensor], width: int) -> Float[Tensor, "*batch view token width"]:
    """Multiplies the codes by their token's scale, and restores the channels."""
    scale = stored["scale"].float()
    standard = stored["codes"].float().mul_(scale)
    return unstandardise_(standard, stored)
