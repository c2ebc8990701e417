"""The statistics, on made-up priors and scenes whose truth is known."""

import numpy as np
import pytest
import torch

from evoscene_schemas.utils.intervals import auroc
from evoscene_trainer.calibration.fitting import fit_calibration
from evoscene_trainer.calibration.regression import Sums, fit_ridge, whitening_matrix
from evoscene_trainer.calibration.replaying import Replayed
from evoscene_trainer.policy.surprise import Features, Innovation, Linear, Projection, UsualSize, share_below

CHUNKS = 8  # In each episode.


class World:
    """A scene is a linear function of its prior, plus noise. A part of the noise lasts for the whole episode."""

    def __init__(self, size, rank=8):
        self.generator = torch.Generator().manual_seed(0)
        self.to_prior = self.normal(rank, size)
        self.to_scene = self.normal(rank, size)
        self.projection = Projection.draw(size, 64, self.generator)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def chunks(self, episodes, noise=0.1, first_noise=0.1, unevenness=0):
        rank, size = self.to_prior.shape
        latent = self.normal(episodes * CHUNKS, rank)
        lasting = self.normal(episodes, size).repeat_interleave(CHUNKS, dim=0)
        scale = torch.tensor([first_noise, *[noise] * (CHUNKS - 1)]).repeat(episodes)[:, None]
        errors = scale * (lasting + self.normal(episodes * CHUNKS, size))
        errors *= (unevenness * latent[:, :1]).exp()
        return self.projection(latent @ self.to_prior), self.projection(latent @ self.to_scene + errors)

    def calibration(self, priors, scenes, held_out_from=10**9):
        rows = torch.arange(len(priors))
        replayed = Replayed(priors, scenes, rows // CHUNKS, rows // CHUNKS >= held_out_from, rows % CHUNKS == 0)
        return fit_calibration(replayed, Features(self.projection, self.projection))


def surprises(calibration, priors, scenes):
    values = []
    for row in range(len(priors)):
        values.append(calibration.surprise(priors[row, None], scenes[row, None], row % CHUNKS == 0))
    return np.array(values)


def test_shares_by_hand():
    calm = np.array([1.0, 2, 4])
    assert [share_below(value, calm) for value in (0, 0.5, 1, 3, 4, 8)] == [0, 0.125, 0.25, 0.625, 0.75, 0.875]
    assert share_below(1e9, calm) < share_below(1e10, calm) < 1


def test_an_innovation_and_its_usual_size_by_hand():
    innovation = Innovation(Linear(2 * torch.eye(2), torch.tensor([1.0, 0])), torch.diag(torch.tensor([1, 0.5])))
    assert innovation(torch.tensor([[1.0, 1]]), torch.tensor([[6.0, 10]])).tolist() == [3**2 + 4**2]
    usual_size = UsualSize(Linear(torch.ones(1, 1), torch.zeros(1)), torch.tensor([0.0, 2]))
    assert usual_size(torch.tensor([[-9.0], [1], [9]])).tolist() == pytest.approx(np.exp([0, 1, 2]))


def test_a_regression_from_sums_is_numpys():
    inputs, targets = World(64).normal(60, 7).split([3, 4], dim=1)
    fitted, of_errors = fit_ridge(Sums.of(inputs, targets).without(Sums.of(inputs[:10], targets[:10])), ridge=0)
    with_ones = np.c_[inputs[10:], np.ones(50)]
    expected = with_ones @ np.linalg.lstsq(with_ones, targets[10:].numpy())[0]
    assert fitted(inputs[10:]).numpy() == pytest.approx(expected, abs=1e-5)
    whitened = (targets[10:].numpy() - expected) @ whitening_matrix(of_errors, shrinkage=0).numpy()
    assert np.cov(whitened.T, bias=True) == pytest.approx(np.eye(4), abs=1e-5)


@pytest.mark.parametrize("size", [7, 1000, 32768])
def test_a_projection_keeps_lengths(size):
    generator = torch.Generator().manual_seed(0)
    scenes = 1 + torch.randn(20, 1, size, generator=generator)
    features = Projection.draw(size, 512, generator)(scenes)
    assert features.shape[1] <= 512
    assert features.norm(dim=1) == pytest.approx(scenes.flatten(1).norm(dim=1), rel=1e-6 if size == 7 else 0.12)


@pytest.mark.parametrize("size", [64, 2048])
def test_new_episodes_raise_the_promised_share_of_false_alarms_and_a_wrong_prior_stands_out(size):
    world = World(size)
    calibration = world.calibration(*world.chunks(400))
    priors, scenes = world.chunks(400)
    calm = surprises(calibration, priors, scenes)
    assert np.mean(calm > 0.5) == pytest.approx(0.5, abs=0.08)
    assert np.mean(calm > 0.9) == pytest.approx(0.1, abs=0.04)
    assert 0.002 < np.mean(calm > 0.99) < 0.025
    wrong = surprises(calibration, priors.roll(CHUNKS, 0), scenes)
    assert auroc(calm[:500], wrong[:500]).value > 0.99
    assert len(set(wrong)) > 0.99 * len(wrong)


def test_few_episodes_are_not_learned_by_heart():
    """Scored by a regression that had seen their episodes, calm chunks would put every new one above 0.99."""
    world = World(64)
    calibration = world.calibration(*world.chunks(20))
    assert np.mean(surprises(calibration, *world.chunks(100)) > 0.99) < 0.05


def test_the_first_prior_has_a_scale_of_its_own():
    world = World(64)
    calibration = world.calibration(*world.chunks(300, first_noise=0.2))
    calm = surprises(calibration, *world.chunks(300, first_noise=0.2)).reshape(-1, CHUNKS)
    assert np.mean(calm[:, 0] > 0.9) == pytest.approx(0.1, abs=0.07)
    assert np.mean(calm[:, 1:] > 0.9) == pytest.approx(0.1, abs=0.05)


def test_a_moment_that_is_hard_to_foresee_raises_no_more_alarms_than_an_easy_one():
    world = World(64)
    calibration = world.calibration(*world.chunks(300, unevenness=0.5))
    priors, scenes = world.chunks(300, unevenness=0.5)
    is_hard = (priors @ torch.linalg.pinv(world.projection(world.to_prior)))[:, 0].numpy() > 0
    is_alarm = surprises(calibration, priors, scenes) > 0.9
    assert [is_alarm[is_hard].mean(), is_alarm[~is_hard].mean()] == pytest.approx([0.1, 0.1], abs=0.06)


def test_held_out_episodes_set_the_scale_for_a_policy_that_knows_the_others_by_heart():
    world = World(64)
    known, new = world.chunks(300, 0.05, 0.05), world.chunks(60)
    calibration = world.calibration(*map(torch.cat, zip(known, new, strict=True)), held_out_from=300)
    assert np.mean(surprises(calibration, *world.chunks(200)) > 0.9) == pytest.approx(0.1, abs=0.07)


def test_scenes_that_never_change_give_a_finite_signal():
    world = World(64)
    same = torch.ones(160, 64)
    calibration = world.calibration(same, same)
    assert 0 <= calibration.surprise(same[:1], same[:1], False) < 0.99
    assert calibration.surprise(same[:1], 2 * same[:1], False) > 0.99
