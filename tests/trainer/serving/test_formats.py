"""A run and a policy in format version 1, and the values that the code which wrote them gave. Never write them anew."""

import shutil

import pytest
from typer.testing import CliRunner

from evoscene_trainer.cli import app
from evoscene_trainer.config.overrides import override
from evoscene_trainer.config.schema import LossConfig
from evoscene_trainer.runs.files import write_checked_json
from evoscene_trainer.runs.folder import RunFolder
from evoscene_trainer.serving.loading import open_policy
from testkit.paths import FIXTURES
from testkit.serving import observation
from testkit.training import as_arguments, metrics

# What the fixtures were trained with, beside their sizes.
TYPED = {"data.teacher_3d": "toy", "data.teacher_depth": "other", "model.spacing": 2, "optimizer.warmup": 0}


@pytest.mark.parametrize("name", ["policy-v1", "run-v1"])
def test_it_acts_as_it_did(name):
    policy = open_policy(FIXTURES / name, "cpu")
    for seed, expected in enumerate([[0.06318, -0.05949, -0.22214], [-0.06708, -0.13126, -0.17945]]):
        images, state, text = observation(seed)
        chunk = policy.infer({view: images[view] for view in ("head", "left_wrist")}, state, text)
        assert chunk.actions[-1, :3] == pytest.approx(expected, abs=1e-4)
    assert chunk.scene_mismatch == pytest.approx(0.52654, abs=1e-4)


def train(run, steps, *options):
    """Returns the losses."""
    result = CliRunner().invoke(app, [str(FIXTURES / "store-v1"), "--out", str(run), "--steps", str(steps), *options])
    assert result.exit_code == 0, result.output
    return [line["loss"] for line in metrics(run)]


def as_tiny(settings=None):
    return ["--preset", "tiny", *as_arguments(TYPED | (settings or {}))]


@pytest.mark.parametrize("options", [[], as_tiny()], ids=["bare", "same command"])
def test_the_run_continues_as_it_would_have(tmp_path, options):
    run = shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")
    assert train(run, 4, *options) == pytest.approx([2.26661, 2.46269, 2.04887, 2.13281], abs=1e-4)


def test_a_run_with_retired_settings_continues_with_them(tmp_path):
    retired = {"loss.pure_noise": 0.3, "loss.times": "euler", "init.embedding_scale": 0.2}
    folder = RunFolder(shutil.copytree(FIXTURES / "run-v1", tmp_path / "run"))
    record = folder.read()
    write_checked_json(folder.path / "run.json", record.replace(config=override(record.config, retired)))
    assert train(folder.path, 4, *as_tiny(retired))[2:] == pytest.approx([2.05248, 2.17796], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "expected"), [("run-v1", [2.13647, 2.31390, 2.05983]), ("policy-v1", [2.14270, 2.32100, 2.07888])]
)
def test_a_run_that_starts_from_it_learns_as_it_did_before_the_recipe(tmp_path, name, expected):
    options = as_tiny({"init.weights": FIXTURES / name, "optimizer.muon": True})
    train(tmp_path / "run", 2, *options)
    assert train(tmp_path / "run", 3, *options) == pytest.approx(expected, abs=1e-4)


def test_a_part_of_the_recipe_can_be_typed_for_it(tmp_path):
    train(tmp_path / "run", 1, *as_tiny({"init.weights": FIXTURES / "policy-v1", "loss.outlook": 0.5}))
    config = RunFolder(tmp_path / "run").read().config
    assert config.loss == LossConfig(outlook=0.5)
