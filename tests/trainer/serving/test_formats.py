"""A run and a policy in format version 1, and the values that the code which wrote them gave. Never write them anew."""

import shutil

import pytest
from typer.testing import CliRunner

from evoscene_trainer.cli import app
from evoscene_trainer.serving.loading import open_policy
from testkit.paths import FIXTURES
from testkit.serving import observation
from testkit.training import metrics


@pytest.mark.parametrize("name", ["policy-v1", "run-v1"])
def test_it_acts_as_it_did(name):
    policy = open_policy(FIXTURES / name, "cpu")
    for seed, expected in enumerate([[0.06318, -0.05949, -0.22214], [-0.06708, -0.13126, -0.17945]]):
        images, state, text = observation(seed)
        chunk = policy.infer({view: images[view] for view in ("head", "left_wrist")}, state, text)
        assert chunk.actions[-1, :3] == pytest.approx(expected, abs=1e-4)
    assert chunk.scene_mismatch == pytest.approx(0.52654, abs=1e-4)


def test_the_run_continues_as_it_would_have(tmp_path):
    run = shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")
    result = CliRunner().invoke(app, [str(FIXTURES / "store-v1"), "--out", str(run), "--steps", "4"])
    assert result.exit_code == 0, result.output
    assert [line["loss"] for line in metrics(run)] == pytest.approx([2.26661, 2.46269, 2.04887, 2.13281], abs=1e-4)
