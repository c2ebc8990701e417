"""Shows token features as colours: their three principal components become red, green and blue."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from torch import Tensor

FITTED_TOKENS = 4096


@dataclass(frozen=True)
class Palette:
    """Maps features to colours. Pictures can be compared only if one palette painted them all."""

    mean: Float[Tensor, " width"]
    axes: Float[Tensor, "width 3"]
    bounds: Float[Tensor, "2 3"]  # The values that become 0 and 255, on each axis.

    @classmethod
    def fit(cls, features: Float[Tensor, "*any width"]) -> Self:
        """Finds the principal components of a sample of the tokens. The same features give the same palette."""
        tokens = features.detach().reshape(-1, features.shape[-1])
        generator = torch.Generator().manual_seed(0)
        chosen = torch.randperm(len(tokens), generator=generator)[:FITTED_TOKENS]
        tokens = tokens[chosen].float().cpu()
        mean = tokens.mean(0)
        centred = tokens - mean
        # A few huge tokens would take all three components, if they kept their lengths.
        axes = _principal_axes(F.normalize(centred, dim=-1))
        bounds = (centred @ axes).quantile(torch.tensor([0.02, 0.98]), dim=0)
        return cls(mean, axes, bounds)

    def paint(
        self, features: Float[Tensor, "*any token width"], grid: tuple[int, int]
    ) -> UInt8[Tensor, "*any rows columns 3"]:
        """Draws each token as one pixel of an RGB image with `grid` rows and columns."""
        low, high = self.bounds
        components = (features.detach().float().cpu() - self.mean) @ self.axes
        brightness = (components - low) / (high - low).clamp(min=1e-12)
        pixels = (brightness.clamp(0, 1) * 255).round().to(torch.uint8)
        return pixels.unflatten(-2, grid)


def _principal_axes(tokens: Float[Tensor, "token width"]) -> Float[Tensor, "width 3"]:
    # The SVD draws random numbers, which must not disturb those of training.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        _, _, directions = torch.svd_lowrank(tokens, q=min(8, *tokens.shape), niter=4)
    axes = directions[:, :3]
    missing_axes = 3 - axes.shape[1]
    return F.pad(axes, (0, missing_axes))
