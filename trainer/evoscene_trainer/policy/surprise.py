"""Measures how surprising an observation is, given the prior that the policy carried to it.

A linear regression says which scene usually follows a prior. The *innovation* is the squared
Mahalanobis length of what that regression misses. The *surprise* is the share of calm chunks that
have a smaller innovation, so it has the same scale for every policy.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from evoscene_trainer.policy.expert import Scene

ALARM = 0.99  # The threshold for which reports count alarms. A calm chunk passes it once in 100 times.


class Projection(NamedTuple):
    """Shortens a scene: each output is the sum of some of its numbers, with random signs.

    This is a count sketch. It keeps distances about as a Gaussian matrix would, in far less space.
    It has seen no data, so it treats the chunks of the calibration as it treats any later ones.
    """

    places: Int[Tensor, "feature term"]  # In the flattened scene, after padding with zeros.
    signs: Float[Tensor, "feature term"]

    @classmethod
    def draw(cls, size: int, most_features: int, generator: torch.Generator) -> "Projection":
        """Draws a projection for `size` numbers. It loses nothing if they are at most `most_features`."""
        terms = math.ceil(size / most_features)
        features = math.ceil(size / terms)
        places = torch.randperm(features * terms, generator=generator).view(features, terms)
        signs = 2.0 * torch.randint(2, places.shape, generator=generator) - 1
        return cls(places, signs)

    def __call__(self, scene: Scene) -> Float[Tensor, "batch feature"]:
        """Returns the features on the CPU."""
        numbers = scene.flatten(1).float().cpu()
        padded = F.pad(numbers, (0, self.places.numel() - numbers.shape[1]))
        return (padded[:, self.places] * self.signs).sum(dim=-1)


class Regression(NamedTuple):
    """Predicts a scene's features from the prior's, and knows the usual size of its own errors."""

    weight: Float[Tensor, "feature feature"]
    bias: Float[Tensor, " feature"]
    whitening: Float[Tensor, "feature feature"]  # Gives the errors about unit variance in every direction.

    def innovation(
        self, priors: Float[Tensor, "batch feature"], scenes: Float[Tensor, "batch feature"]
    ) -> Float[Tensor, " batch"]:
        """Returns the squared Mahalanobis length of each scene's error."""
        errors = scenes - priors @ self.weight - self.bias
        return (errors @ self.whitening).square().sum(dim=-1)


class Calibration(NamedTuple):
    """All that turns a prior and its corrected scene into a surprise."""

    projection: Projection
    regression: Regression
    # The sorted innovations of calm chunks, each from a regression that never saw its episode.
    calm_first: Float[Tensor, " first"]  # For the first prior after a reset.
    calm_later: Float[Tensor, " later"]

    def surprise(self, prior: Scene, scene: Scene, is_first_prior: bool) -> float:
        """Returns the surprise of one chunk, from 0 to 1."""
        innovation = self.regression.innovation(self.projection(prior), self.projection(scene))
        calm = self.calm_first if is_first_prior else self.calm_later
        return share_below(innovation.item(), calm.numpy())


def share_below(value: float, calm: Float[np.ndarray, " chunk"]) -> float:
    """Estimates the chance that a calm value is below `value`, from a sorted sample with no negative value.

    The result keeps rising beyond the sample, so that strong disturbances keep their order.
    """
    # A new value is equally likely to fall into each of the gaps that the sample leaves.
    gap = 1 / (len(calm) + 1)
    largest = float(calm[-1])
    if value > largest:
        return 1 - gap * largest / value  # An exponential tail would soon round to 1.
    if value == 0:
        return 0.0
    count_below = int(np.searchsorted(calm, value))
    lower = float(calm[count_below - 1]) if count_below else 0.0
    upper = float(calm[count_below])
    return gap * (count_below + (value - lower) / (upper - lower))
