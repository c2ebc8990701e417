"""Measures how surprising an observation is, given the prior that the policy carried to it.

A regression says which scene and which observation slots usually follow a prior. The *innovation* is
the squared Mahalanobis length of what it misses. Some moments are harder to foresee than others, so
a chunk's *score* is its innovation divided by the usual one after such a prior. The *surprise* is the
share of calm chunks that have a lower score, so it has the same scale for every policy.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from evoscene_trainer.policy.architecture import Architecture
from evoscene_trainer.policy.inference import Inputs, Outputs
from evoscene_trainer.policy.masks import observation_slots

ALARM = 0.99  # The threshold for which reports count alarms. A calm chunk passes it once in 100 times.


class Projection(NamedTuple):
    """Shortens some slots: each output is the sum of some of their numbers, with random signs.

    This is a count sketch. It keeps distances about as a Gaussian matrix would, in far less space.
    It has seen no data, so it treats the chunks of the calibration as it treats any later ones.
    """

    places: Int[Tensor, "feature term"]  # In the flattened slots, after padding with zeros.
    signs: Float[Tensor, "feature term"]

    @classmethod
    def draw(cls, size: int, most_features: int, generator: torch.Generator) -> "Projection":
        """Draws a projection for `size` numbers. It loses nothing if they are at most `most_features`."""
        terms = math.ceil(size / most_features)
        features = math.ceil(size / terms)
        places = torch.randperm(features * terms, generator=generator).view(features, terms)
        signs = 2.0 * torch.randint(2, places.shape, generator=generator) - 1
        return cls(places, signs)

    def __call__(self, slots: Float[Tensor, "batch ..."]) -> Float[Tensor, "batch feature"]:
        """Returns the features on the CPU."""
        numbers = slots.flatten(1).float().cpu()
        padded = F.pad(numbers, (0, self.places.numel() - numbers.shape[1]))
        return (padded[:, self.places] * self.signs).sum(dim=-1)


class Features(NamedTuple):
    """Takes from a batch of chunks what the policy expected, and what it then observed."""

    of_scene: Projection  # The prior shares it, so that a part of the scene that stays is easy to predict.
    of_slots: Projection

    def __call__(
        self, arch: Architecture, inputs: Inputs, outputs: Outputs
    ) -> tuple[Float[Tensor, "batch feature"], Float[Tensor, "batch observed"]]:
        """Returns the features of the prior, and those of the corrected scene and the observation slots."""
        # These slots never see the prior, so they show a change even if the policy clings to its memory.
        slots = outputs.hidden[:, observation_slots(arch)].unflatten(1, (arch.views, arch.slots))
        slots = torch.where(inputs.present.views[:, :, None, None], slots, 0)
        observed = torch.cat([self.of_scene(outputs.scene), self.of_slots(slots)], dim=1)
        return self.of_scene(inputs.carried), observed


class Linear(NamedTuple):
    """A fitted regression."""

    weight: Float[Tensor, "input target"]
    bias: Float[Tensor, " target"]

    def __call__(self, inputs: Float[Tensor, "batch input"]) -> Float[Tensor, "batch target"]:
        return inputs @ self.weight + self.bias


class Innovation(NamedTuple):
    """Measures how far an observation is from the one that usually follows its prior."""

    expected: Linear
    whitening: Float[Tensor, "observed observed"]  # Shrinks the directions in which calm errors are large.

    def __call__(
        self, priors: Float[Tensor, "batch feature"], observed: Float[Tensor, "batch observed"]
    ) -> Float[Tensor, " batch"]:
        errors = observed - self.expected(priors)
        return (errors @ self.whitening).square().sum(dim=-1)


class UsualSize(NamedTuple):
    """Predicts the innovation of a calm chunk from its prior."""

    logarithm: Linear
    bounds: Float[Tensor, "2"]  # Of the logarithm. A strange prior must not excuse any innovation.

    def __call__(self, priors: Float[Tensor, "batch feature"]) -> Float[Tensor, " batch"]:
        lowest, highest = self.bounds
        return self.logarithm(priors)[:, 0].clamp(lowest, highest).exp()


class Calibration(NamedTuple):
    """All that turns a chunk into a surprise."""

    features: Features
    innovation: Innovation
    usual_size: UsualSize
    # The sorted scores of calm chunks:
    calm_first: Float[Tensor, " first"]  # For the first prior after a reset.
    calm_later: Float[Tensor, " later"]

    def surprise(
        self, prior: Float[Tensor, "1 feature"], observed: Float[Tensor, "1 observed"], is_first_prior: bool
    ) -> float:
        """Returns the surprise of one chunk's features, from 0 to 1."""
        score = self.innovation(prior, observed) / self.usual_size(prior)
        calm = self.calm_first if is_first_prior else self.calm_later
        return share_below(score.item(), calm.numpy())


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
