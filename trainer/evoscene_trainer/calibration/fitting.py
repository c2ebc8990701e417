"""Fits a calibration to replayed chunks. Each calm score comes from regressions that did not see its episode."""

from collections.abc import Iterator

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from evoscene_trainer.calibration.regression import Sums, fit_ridge, whitening_matrix
from evoscene_trainer.calibration.replaying import Replayed
from evoscene_trainer.policy.surprise import Calibration, Features, Innovation, UsualSize

# A fold's regression has less data than the final one, and so has larger errors. Many folds keep that small.
MOST_FOLDS = 32
# These three are shares of a mean variance. They were chosen on Meta-World's push and the memory task.
RIDGE = 0.003
SIZE_RIDGE = 0.1
SHRINKAGE = 3.0  # With less, directions of almost no variance drown a disturbance in their noise.
SMALLEST_INNOVATION = 1e-10  # So that it has a logarithm.
# Held-out episodes set the scale alone only if they can show a rate of 1%. The chunks of one episode are much alike.
FEWEST_HELD_OUT_EPISODES = 30
FEWEST_HELD_OUT_CHUNKS = 400
FEWEST_CHUNKS = 100  # In any scale.


def fit_calibration(replayed: Replayed, features: Features) -> Calibration:
    """Fits on all chunks. The calm scores are those of the held-out ones, if there are enough."""
    priors = replayed.priors
    innovations = torch.empty(len(priors))
    for is_scored, others in _folds(priors, replayed.observed, replayed.episode):
        innovations[is_scored] = _fit_innovation(others)(priors[is_scored], replayed.observed[is_scored])

    logarithms = innovations.clamp(min=SMALLEST_INNOVATION).log()[:, None]
    scores = torch.empty(len(priors))
    for is_scored, others in _folds(priors, logarithms, replayed.episode):
        usual_size = _fit_usual_size(others, priors[~is_scored])
        scores[is_scored] = innovations[is_scored] / usual_size(priors[is_scored])

    # The first prior has only one observation behind it, so its scores may have a spread of their own.
    is_calm = calm_chunks(replayed)
    is_first = is_calm & replayed.is_first_prior
    is_later = is_calm & ~replayed.is_first_prior
    if is_first.sum() < FEWEST_CHUNKS or is_later.sum() < FEWEST_CHUNKS:
        is_first = is_calm
        is_later = is_calm
    return Calibration(
        features=features,
        innovation=_fit_innovation(Sums.of(priors, replayed.observed)),
        usual_size=_fit_usual_size(Sums.of(priors, logarithms), priors),
        calm_first=scores[is_first].sort().values,
        calm_later=scores[is_later].sort().values,
    )


def calm_chunks(replayed: Replayed) -> Bool[Tensor, " chunk"]:
    """Marks the chunks that set the scale. Held-out ones are best, since a policy may know the others by heart."""
    episodes = replayed.episode[replayed.is_held_out]
    if len(episodes) >= FEWEST_HELD_OUT_CHUNKS and len(episodes.unique()) >= FEWEST_HELD_OUT_EPISODES:
        return replayed.is_held_out
    return torch.ones_like(replayed.is_held_out)


def _folds(
    inputs: Float[Tensor, "chunk input"], targets: Float[Tensor, "chunk target"], episode: Int[Tensor, " chunk"]
) -> Iterator[tuple[Bool[Tensor, " chunk"], Sums]]:
    """Yields, for each fold of episodes, which chunks are in it and the sums of all other chunks."""
    everything = Sums.of(inputs, targets)
    folds = episode % MOST_FOLDS
    for fold in folds.unique():
        is_in_fold = folds == fold
        yield is_in_fold, everything.without(Sums.of(inputs[is_in_fold], targets[is_in_fold]))


def _fit_innovation(sums: Sums) -> Innovation:
    expected, of_errors = fit_ridge(sums, RIDGE)
    return Innovation(expected, whitening_matrix(of_errors, SHRINKAGE))


def _fit_usual_size(sums: Sums, priors: Float[Tensor, "chunk feature"]) -> UsualSize:
    logarithm, _ = fit_ridge(sums, SIZE_RIDGE)
    fitted = logarithm(priors)
    return UsualSize(logarithm, torch.stack([fitted.min(), fitted.max()]))
