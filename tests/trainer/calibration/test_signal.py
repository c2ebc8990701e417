"""`scene_surprise`, from the export to the client."""

import json
import shutil

import numpy as np
import pytest
import torch

from evoscene_client import Client
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.reader.store import Store
from evoscene_trainer.calibration.calibrate import plan_calibration
from evoscene_trainer.runs.folder import RunFolder
from evoscene_trainer.serving import export_calibration
from evoscene_trainer.serving.loading import open_policy
from testkit.commands import contents, flip_bit
from testkit.hub import fake_hub
from testkit.paths import FIXTURES
from testkit.serving import CAMERAS, as_openpi, observation, policy_command, serving
from testkit.stores import random_episode, write_store
from testkit.training import KEY_FRAMES, run
from tests.trainer.serving.clients import stock_client

FILE = "calibration.safetensors"


def see(policy, episode, frame):
    images = dict(zip(CAMERAS, episode.images[frame], strict=True))
    return policy.infer(images, episode.state[frame], episode.instruction)


def second_surprise(policy):
    return [policy.infer(*observation(seed)).scene_surprise for seed in (0, 1)][1]


def test_fresh_calm_episodes_are_above_a_threshold_as_often_as_it_says(calibrated):
    policy = open_policy(calibrated, "cpu")
    surprises = []
    for seed in range(1000, 1100):
        policy.reset()
        episode = random_episode(16, seed=seed)
        first, *later = [see(policy, episode, frame).scene_surprise for frame in (0, 4, 8, 12)]
        assert first is None
        surprises += later
    assert np.mean(np.greater(surprises, 0.5)) == pytest.approx(0.5, abs=0.15)
    assert np.mean(np.greater(surprises, 0.9)) == pytest.approx(0.1, abs=0.06)
    assert np.mean(np.greater(surprises, 0.99)) < 0.04


def test_a_shifted_prior_is_flagged(calibrated):
    policy = open_policy(calibrated, "cpu")
    episode = random_episode(16, seed=1000)
    see(policy, episode, 0)
    twin = policy.twin()
    twin.prior = policy.prior + 2 * torch.randn(policy.prior.shape, generator=torch.Generator().manual_seed(0))
    assert see(policy, episode, 4).scene_surprise < 0.99 < see(twin, episode, 4).scene_surprise


def test_a_prior_can_be_handed_to_a_twin_and_a_bad_one_is_refused(policy):
    assert policy.prior is None
    policy.act(*observation(0))
    twin = policy.twin()
    twin.prior = policy.prior
    assert torch.equal(twin.infer(*observation(1)).scene, policy.infer(*observation(1)).scene)
    for bad in (policy.prior[0], policy.prior * torch.nan, policy.prior.numpy()):
        with pytest.raises(EvoSceneError, match=r"finite tensor of shape \(1, 4, 64\)"):
            twin.prior = bad
    twin.prior = None
    assert twin.prior is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Of how openpi's client connects.
def test_both_protocols_carry_the_signal(calibrated):
    expected = second_surprise(open_policy(calibrated, "cpu"))
    with serving(calibrated) as port, Client(port=port) as client:
        assert client.metadata["gives_surprise"]
        replies = [client.act(*observation(seed)) for seed in (0, 1)]
        assert [(reply.scene_surprise, reply.scene_mismatch) for reply in replies] == [(None, None), (expected, None)]
        theirs = stock_client(port)
        replies = [theirs.infer(as_openpi(seed) | {"episode_step": 4 * seed}) for seed in (0, 1)]
        assert [reply["scene_surprise"] for reply in replies] == [None, expected]


def test_a_small_store_gives_no_signal_until_the_export_is_repeated_with_more(
    trained, calm_store, calibrated, tmp_path
):
    said = policy_command("export", trained, tmp_path)
    assert "gives no scene_surprise. Calibration needs 100 chunks with a prior from 10 episodes" in said
    assert "no calibration" in (tmp_path / "README.md").read_text()
    assert second_surprise(open_policy(tmp_path, "cpu")) is None
    assert second_surprise(open_policy(trained, "cpu")) is None

    # 40 episodes of 16 frames have 4 chains each, with 3 priors in every chain.
    assert "480 chunks of 40 held-out episodes" in policy_command("export", trained, tmp_path, "--store", calm_store)
    assert "480 chunks of 40 held-out episodes" in (tmp_path / "README.md").read_text()
    assert contents(tmp_path) == contents(calibrated)
    assert "is calibrated" in policy_command("export", trained, tmp_path)
    assert contents(tmp_path) == contents(calibrated)


def test_the_runs_own_store_is_used_and_the_export_survives_its_loss(calm_store, root, truth, tmp_path, monkeypatch):
    store = shutil.copytree(calm_store, tmp_path / "store")
    run([store], tmp_path / "run", 1, {"model.spacing": 4, "runtime.precision": "bf16"})
    read_images, rows = Store.read_images, []
    monkeypatch.setattr(Store, "read_images", lambda s, row, out: (rows.append(row), read_images(s, row, out)))
    said = policy_command("export", tmp_path / "run", tmp_path / "policy", "--calibration-chunks", 200)
    assert "150 chunks of 40 episodes of the training data" in said
    assert len(set(rows)) == len(rows) == 200
    assert str(tmp_path) not in (tmp_path / "policy/config.json").read_text()

    shutil.rmtree(store)
    assert "Say where it is with --store" in policy_command("export", tmp_path / "run", tmp_path / "bare")
    assert second_surprise(open_policy(tmp_path / "bare", "cpu")) is None
    shutil.copytree(root / "store", store)
    assert "none of the run's training episodes" in policy_command("export", tmp_path / "run", tmp_path / "bare")


def test_a_calibration_can_be_skipped_and_a_large_one_is_not_begun_on_a_cpu(trained, calm_store, tmp_path, monkeypatch):
    export = ("export", trained, tmp_path / "policy", "--store", calm_store)
    assert "cannot be used" in policy_command(*export, "--device", "gpu", fails=True)
    assert "--calibration-chunks is 0" in policy_command(*export, "--calibration-chunks", 0)
    monkeypatch.setattr(export_calibration, "MOST_WEIGHTS_ON_CPU", 1000)
    monkeypatch.setattr(export_calibration, "choose_device", lambda name: torch.device("cpu"))
    assert "or pass --device cpu" in policy_command(*export)
    assert "is calibrated" in policy_command(*export, "--device", "cpu")


def test_long_episodes_are_cut_and_no_chain_crosses_an_unusable_frame(trained, tmp_path):
    usable = np.arange(200) != 150
    write_store(
        tmp_path, [random_episode(200, seed=i, usable=usable) for i in range(10)], teachers=(), key_frames=KEY_FRAMES
    )
    chains = plan_calibration(RunFolder(trained).read(), [str(tmp_path)], 1000)
    frames = [[start.frame for start in chain.starts] for chain in chains]
    assert 1000 - 32 < sum(map(len, frames)) <= 1000
    assert max(map(len, frames)) == 32
    assert all(set(np.diff(chain)) == {4} and not chain[0] <= 150 <= chain[-1] for chain in frames)


def test_a_damaged_calibration_is_named_and_exporting_again_mends_it(calibrated, trained, calm_store, tmp_path):
    copy = shutil.copytree(calibrated, tmp_path / "copy")
    flip_bit(copy / FILE, -1)
    with pytest.raises(EvoSceneError, match=f"{FILE} is missing or damaged"):
        open_policy(copy)
    assert "--store" in policy_command("export", trained, copy, fails=True)
    policy_command("export", trained, copy, "--store", calm_store)
    assert contents(copy) == contents(calibrated)


def test_the_calibration_travels_through_the_hub(calibrated, trained, tmp_path):
    with fake_hub(tmp_path):
        policy_command("export", trained, calibrated, "--push", "me/policy")
        assert second_surprise(open_policy("me/policy", "cpu")) == second_surprise(open_policy(calibrated, "cpu"))


def test_a_run_of_format_1_keeps_its_signal_when_it_is_exported(tmp_path):
    policy_command("export", FIXTURES / "run-v1", tmp_path)
    policy = open_policy(tmp_path, "cpu").twin()
    for seed in (0, 1):
        images, state, text = observation(seed)
        chunk = policy.infer({view: images[view] for view in ("head", "left_wrist")}, state, text)
    assert chunk.scene_mismatch == pytest.approx(0.52654, abs=1e-4)
    assert chunk.scene_surprise is None


def test_evaluate_counts_the_alarms(calibrated, tmp_path):
    episodes = [random_episode(16, seed=seed) for seed in range(2000, 2010)]
    write_store(tmp_path / "store", episodes, teachers=(), key_frames=KEY_FRAMES)
    said = policy_command("evaluate", calibrated, tmp_path / "store", "--out", tmp_path / "out", "--device", "cpu")
    report = json.loads((tmp_path / "out/report.json").read_text())

    policy, surprises = open_policy(calibrated, "cpu"), []
    for episode in episodes:
        policy.reset()
        surprises.append([see(policy, episode, frame).scene_surprise for frame in (0, 4, 8, 12)][1:])
    shares = {"0.9": np.mean(np.greater(surprises, 0.9)), "0.99": np.mean(np.greater(surprises, 0.99))}
    assert report["scene_surprise"] == {"chunks": 30, "mean": pytest.approx(np.mean(surprises)), "share_above": shares}
    assert report["by_place_in_chain"]["surprise"] == pytest.approx([None, *np.mean(surprises, axis=0)])
    assert report["scene_mismatch"] is None
    assert "above 0.99 (1% expected)" in said


def test_evaluate_reports_the_signal_of_format_1(tmp_path):
    arguments = (FIXTURES / "policy-v1", FIXTURES / "store-v1", "--trained-too", "--out", tmp_path, "--device", "cpu")
    assert "scene_mismatch: mean" in policy_command("evaluate", *arguments)
    report = json.loads((tmp_path / "report.json").read_text())
    assert set(report["scene_mismatch"]) == {"mean", "p50", "p95", "p99", "against_other_scenes"}
    assert 0 < report["by_place_in_chain"]["mismatch"][1] < 2
