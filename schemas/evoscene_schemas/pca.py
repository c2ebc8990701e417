"""Token features as colours: their three principal components become red, green and blue."""

from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Float, UInt8
from torch import Tensor

FITTED_TOKENS = 4096


@dataclass(frozen=True)
class Palette:
    """Paint all the pictures that are to be compared with one palette."""

    mean: Float[Tensor, " width"]
    axes: Float[Tensor, "width 3"]
    bounds: Float[Tensor, "2 3"]

    @classmethod
    def fit(cls, features: Float[Tensor, "*any width"]) -> Self:
        tokens = features.detach().reshape(-1, features.shape[-1])
        chosen = torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))[:FITTED_TOKENS]
        tokens = tokens[chosen].float().cpu()
        mean = tokens.mean(0)
        # A few huge tokens would otherwise take all three components.
        centred = torch.nn.functional.normalize(tokens - mean, dim=-1)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            axes = torch.svd_lowrank(centred, q=min(8, *centred.shape), niter=4)[2][:, :3]
        axes = torch.nn.functional.pad(axes, (0, 3 - axes.shape[1]))
        return cls(mean, axes, ((tokens - mean) @ axes).quantile(torch.tensor([0.02, 0.98]), dim=0))

    def paint(
        self, features: Float[Tensor, "*any token width"], grid: tuple[int, int]
    ) -> UInt8[Tensor, "*any rows columns 3"]:
        low, high = self.bounds
        shares = ((features.detach().float().cpu() - self.mean) @ self.axes - low) / (high - low).clamp(min=1e-12)
        return (shares.clamp(0, 1) * 255).round().to(torch.uint8).unflatten(-2, grid)
