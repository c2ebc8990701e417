"""The fp32 codec keeps each value exactly, in four bytes."""

import torch
from jaxtyping import Float
from torch import Tensor


def encode(features: Float[Tensor, "*batch view token width"]) -> dict[str, Tensor]:
    """Returns the features as they are."""
    return {"features": features}


def decode(stored: dict[str, Tensor], width: int) -> Float[Tensor, "*batch view token width"]:
    """Copies the features, because the caller may reuse the bytes that they lie in."""
    return stored["features"].to(torch.float32, copy=True)
