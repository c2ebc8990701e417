"""Fits ridge regressions from sums, so that leaving some chunks out costs little."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from evoscene_trainer.policy.surprise import Linear

SMALLEST_VARIANCE = 1e-10  # Keeps a matrix invertible if every chunk is the same.

Covariance = Float[Tensor, "feature feature"]


class Sums(NamedTuple):
    """All that a regression needs to know of some chunks. A row is a chunk's inputs, and then its targets."""

    inputs: int  # How many a row has.
    chunks: int
    total: Float[Tensor, " row"]
    products: Float[Tensor, "row row"]

    @classmethod
    def of(cls, inputs: Float[Tensor, "chunk input"], targets: Float[Tensor, "chunk target"]) -> "Sums":
        """Adds up these chunks, in float64."""
        rows = torch.cat([inputs, targets], dim=1).double()
        return cls(inputs.shape[1], len(rows), rows.sum(dim=0), rows.T @ rows)

    def without(self, part: "Sums") -> "Sums":
        """Takes some of the chunks out again."""
        return Sums(self.inputs, self.chunks - part.chunks, self.total - part.total, self.products - part.products)


def fit_ridge(sums: Sums, ridge: float) -> tuple[Linear, Covariance]:
    """Returns the regression, and the covariance of its errors. `ridge` is a share of the inputs' mean variance."""
    mean = sums.total / sums.chunks
    covariance = sums.products / sums.chunks - mean.outer(mean)
    inputs = slice(sums.inputs)
    targets = slice(sums.inputs, None)
    of_inputs = covariance[inputs, inputs]
    between = covariance[inputs, targets]

    weight = torch.linalg.solve(_regularised(of_inputs, ridge), between)
    bias = mean[targets] - mean[inputs] @ weight
    explained = weight.T @ between
    of_errors = covariance[targets, targets] - explained - explained.T + weight.T @ of_inputs @ weight
    return Linear(weight.float(), bias.float()), of_errors


def whitening_matrix(covariance: Covariance, shrinkage: float) -> Float[Tensor, "feature feature"]:
    """Returns what turns Mahalanobis lengths into plain ones. `shrinkage` is a share of the mean variance."""
    root = torch.linalg.cholesky(_regularised(covariance, shrinkage))
    identity = torch.eye(len(root), dtype=root.dtype)
    return torch.linalg.solve_triangular(root, identity, upper=False).T.float()


def _regularised(covariance: Covariance, share: float) -> Covariance:
    added = share * covariance.diagonal().mean() + SMALLEST_VARIANCE
    return covariance + added * torch.eye(len(covariance), dtype=covariance.dtype)
