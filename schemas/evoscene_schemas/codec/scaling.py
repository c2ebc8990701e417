"""The scaling that the integer codecs share.

Transformer features have a few channels hundreds of times larger than the rest, which would use up all the levels.
So the integer codecs first remove each channel's mean and spread over a view's tokens, and only then take a scale.
"""

from jaxtyping import Float
from torch import Tensor


def standardise(
    features: Float[Tensor, "*batch view token width"],
) -> tuple[Float[Tensor, "*batch view token width"], dict[str, Tensor]]:
    """Removes each channel's mean and spread. Returns the result, and those two statistics to store."""
    mean = features.mean(-2, keepdim=True)
    centred = features - mean
    spread = as_divisor(centred.abs().mean(-2, keepdim=True))
    return centred.div_(spread), {"mean": mean, "spread": spread}


def unstandardise_(
    standard: Float[Tensor, "*batch view token width"], stored: dict[str, Tensor]
) -> Float[Tensor, "*batch view token width"]:
    """Gives each channel its stored spread and mean back, in place."""
    return standard.mul_(stored["spread"].float()).add_(stored["mean"])


def as_divisor(value: Tensor) -> Tensor:
    """Keeps a value above zero, and rounds it as it will be stored.

    So decoding multiplies by exactly what encoding divided by.
    """
    return value.clamp(min=1e-18).bfloat16().float()
