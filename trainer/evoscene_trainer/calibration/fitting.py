"""Fits the regression from priors to scenes, and finds the innovations of calm chunks."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from evoscene_trainer.calibration.replaying import Replayed
from evoscene_trainer.policy.surprise import Calibration, Projection, Regression

# A fold's regression has less data than the final one, and so has larger errors. Many folds keep that small.
MOST_FOLDS = 64
RIDGE = 0.01  # As a share of the priors' mean variance.
SHRINKAGE = 0.1  # This share of the errors' mean variance is added in every direction.
SMALLEST_VARIANCE = 1e-10  # Keeps the matrices invertible if every scene is the same.
# Fewer than these say too little about a false-alarm rate of 1%.
FEWEST_EPISODES = 10
FEWEST_CHUNKS = 100

Square = Float[Tensor, "feature feature"]


class _Sums(NamedTuple):
    """All that a regression needs to know of some chunks. A pair is a prior's features, and then its scene's."""

    chunks: int
    total: Float[Tensor, " pair"]
    products: Float[Tensor, "pair pair"]

    @classmethod
    def of(cls, pairs: Float[Tensor, "chunk pair"]) -> "_Sums":
        return cls(len(pairs), pairs.sum(dim=0), pairs.T @ pairs)

    def without(self, part: "_Sums") -> "_Sums":
        return _Sums(self.chunks - part.chunks, self.total - part.total, self.products - part.products)


def fit_calibration(replayed: Replayed, projection: Projection) -> Calibration:
    """Fits on all chunks. The calm innovations are those of the held-out ones, if there are enough."""
    pairs = torch.cat([replayed.priors, replayed.scenes], dim=1).double()
    innovations = _cross_fitted_innovations(replayed, pairs)
    is_calm = calm_chunks(replayed)
    # The first prior has only one observation behind it, so its errors have a size of their own.
    is_first = is_calm & replayed.is_first_prior
    is_later = is_calm & ~replayed.is_first_prior
    if is_first.sum() < FEWEST_CHUNKS or is_later.sum() < FEWEST_CHUNKS:
        is_first = is_calm
        is_later = is_calm
    return Calibration(
        projection=projection,
        regression=_fit_regression(_Sums.of(pairs)),
        calm_first=innovations[is_first].sort().values,
        calm_later=innovations[is_later].sort().values,
    )


def calm_chunks(replayed: Replayed) -> Bool[Tensor, " chunk"]:
    """Marks the chunks that set the scale. Held-out ones are best, since a policy may know the others by heart."""
    held_out_episodes = replayed.episode[replayed.is_held_out]
    if len(held_out_episodes) >= FEWEST_CHUNKS and len(held_out_episodes.unique()) >= FEWEST_EPISODES:
        return replayed.is_held_out
    return torch.ones_like(replayed.is_held_out)


def _cross_fitted_innovations(replayed: Replayed, pairs: Float[Tensor, "chunk pair"]) -> Float[Tensor, " chunk"]:
    """Scores each chunk with a regression that was fitted without that chunk's episode."""
    everything = _Sums.of(pairs)
    folds = replayed.episode % MOST_FOLDS
    innovations = torch.empty(len(pairs))
    for fold in folds.unique():
        is_scored = folds == fold
        regression = _fit_regression(everything.without(_Sums.of(pairs[is_scored])))
        innovations[is_scored] = regression.innovation(replayed.priors[is_scored], replayed.scenes[is_scored])
    return innovations


def _fit_regression(sums: _Sums) -> Regression:
    """Fits a ridge regression, and the covariance of its errors."""
    mean = sums.total / sums.chunks
    covariance = sums.products / sums.chunks - mean.outer(mean)
    prior_mean, scene_mean = mean.chunk(2)
    prior_rows, scene_rows = covariance.chunk(2)
    of_priors, between = prior_rows.chunk(2, dim=1)
    _, of_scenes = scene_rows.chunk(2, dim=1)

    weight = torch.linalg.solve(_regularised(of_priors, RIDGE), between)
    bias = scene_mean - prior_mean @ weight
    explained = weight.T @ between
    of_errors = of_scenes - explained - explained.T + weight.T @ of_priors @ weight
    root = torch.linalg.cholesky(_regularised(of_errors, SHRINKAGE))
    whitening = torch.linalg.inv(root).T
    return Regression(weight.float(), bias.float(), whitening.float())


def _regularised(covariance: Square, share: float) -> Square:
    """Adds a share of the mean variance to the diagonal."""
    added = share * covariance.diagonal().mean() + SMALLEST_VARIANCE
    return covariance + added * torch.eye(len(covariance), dtype=covariance.dtype)
