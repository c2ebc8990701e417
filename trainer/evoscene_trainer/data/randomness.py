"""The flow's time, and the one augmentation."""

import numpy as np
import torch
from jaxtyping import Float, Shaped
from torch import Tensor


def draw_times(generator: np.random.Generator, count: int, pure_noise: float = 0) -> Float[np.ndarray, " count"]:
    """LingBot-VLA's distribution, with mean 0.559. It is near Beta(1.5, 1), but not the same.

    A `pure_noise` share is exactly 1. At any other time the noisy scene gives the true actions away, since the Scene
    Predictor made it from them, and the expert can do without its context.
    """
    u, v, choice = 1 - generator.random((3, count))
    return np.where(choice <= pure_noise, 1, 0.001 + 0.999 * u ** (2 / 3) / (u ** (2 / 3) + v))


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
