"""The one augmentation of the images."""

import torch
from jaxtyping import Float, Shaped
from torch import Tensor


def jitter_colours(
    images: Shaped[Tensor, "*batch 3 y x"], factors: Float[Tensor, "*batch 3"]
) -> Float[Tensor, "*batch 3 y x"]:
    """Scales brightness, saturation and contrast. No pixel moves, so the teachers' targets still line up."""
    brightness, saturation, contrast = factors[..., None, None, None].unbind(-4)
    images = images * brightness
    red, green, blue = images.split(1, dim=-3)
    grey = 0.299 * red + 0.587 * green + 0.114 * blue
    images = torch.lerp(grey, images, saturation)
    return torch.lerp(grey.mean(dim=(-2, -1), keepdim=True), images, contrast).clamp(0, 255)
