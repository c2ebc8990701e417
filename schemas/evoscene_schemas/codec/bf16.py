"""The bf16 codec rounds each value to two bytes."""

import torch
from jaxtyping import Float
from torch import Tensor


def encode(features: Float[Tensor, "*batch view token width"]) -> dict[str, Tensor]:
    """Returns the features as they are. The cast to their stored type rounds them."""
    return {"features": features}


def decode(stored: dict[str, Tensor], width: int) -> Float[Tensor, "*batch view token width"]:
    """Widens the features to float32."""
    return stored["features"].to(torch.float32)
