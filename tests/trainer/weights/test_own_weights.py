"""A new run from a run, a checkpoint or an exported policy."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.runs.folder import RunFolder
from evoscene_trainer.serving.export import export_run
from evoscene_trainer.serving.loading import open_policy
from testkit.paths import FIXTURES
from testkit.stores import random_episode, stand_in_features, write_store
from testkit.training import KEY_FRAMES, OURS, PAPER, metrics, run, saved_tensors, seeded_checkpoint
from tests.trainer.processes import launch

SIZES = {"backbone.width": 32, "model.slots": 2, "data.layout": "grouped", "data.normalisation": "meanstd"}
STILL = {"optimizer.learning_rate": 1e-30}  # So that step 1's checkpoint holds the starting weights.


@pytest.fixture(scope="module")
def source(store, tmp_path_factory):
    root = tmp_path_factory.mktemp("source")
    run([store], root / "run", 12, SIZES | {"checkpoint.every": 6})
    export_run(root / "run", root / "policy")
    return root


def spec_of(out):
    return RunFolder(out).read().policy


@pytest.mark.parametrize("origin", ["run", "policy"])
def test_the_first_batch_has_the_losses_of_the_source(store, source, tmp_path, origin):
    """Validation reads the same batch, with the same noise, in every run."""
    (line,) = run([store], tmp_path / "new", 1, STILL | {"init.weights": str(source / origin)})
    expected = {key: value for key, value in metrics(source / "run")[-1].items() if key.startswith("val/")}
    assert "val/loss/act_fm" in expected
    assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-6)


def test_an_export_without_its_training_heads_serves_and_starts_a_run(store, source, tmp_path, capsys):
    policy = shutil.copytree(source / "policy", tmp_path / "policy")
    (policy / "training-heads.safetensors").write_bytes(b"damaged")
    with pytest.raises(EvoSceneError, match=r"training-heads\.safetensors is missing or damaged"):
        run([store], tmp_path / "new", 1, {"init.weights": str(policy)})
    (policy / "training-heads.safetensors").unlink()
    assert open_policy(policy, "cpu").spec == spec_of(source / "run")
    run([store], tmp_path / "new", 1, {"init.weights": str(policy)})
    assert "Newly initialised: predictor.*" in capsys.readouterr().out


@pytest.mark.parametrize(("origin", "step"), [("run", 12), ("policy", 12), ("run/checkpoints/step-000006", 6)])
def test_weights_sizes_and_statistics_are_taken(store, source, tmp_path, origin, step):
    own = shutil.copytree(source, tmp_path / "source")
    settings = STILL | {"init.weights": str(own / origin)}
    run([store], tmp_path / "new", 1, settings)
    assert spec_of(tmp_path / "new") == spec_of(source / "run")
    ours, theirs = saved_tensors(tmp_path / "new", 1), saved_tensors(source / "run", step)
    names = [name for name in theirs if name.startswith("policy.")]
    assert names and all(torch.allclose(ours[name], theirs[name], atol=1e-20) for name in names)
    shutil.rmtree(own)
    assert len(run([store], tmp_path / "new", 2, settings)) == 2


@pytest.mark.integration
def test_two_ranks_start_as_one_does_and_leave_weights_for_one(store, source, tmp_path):
    settings = {"init.weights": str(source / "run")}
    launch([store], tmp_path / "two", 2, settings, ranks=2)
    expected = run([store], tmp_path / "one", 2, settings)
    assert metrics(tmp_path / "two")[0]["loss"] == pytest.approx(expected[0]["loss"], rel=1e-5)
    (line,) = run([store], tmp_path / "next", 1, STILL | {"init.weights": str(tmp_path / "two")})
    assert line["val/loss"] == pytest.approx(metrics(tmp_path / "two")[-1]["val/loss"], rel=1e-5)


@pytest.mark.parametrize("rank", [0, 2, 4])
def test_lora_goes_on_top_and_is_kept_or_merged(store, source, tmp_path, rank):
    adapted = run([store], tmp_path / "lora", 8, {"init.weights": str(source / "policy"), "lora.rank": 4})
    (line,) = run([store], tmp_path / "new", 1, STILL | {"init.weights": str(tmp_path / "lora"), "lora.rank": rank})
    assert line["val/loss"] == pytest.approx(adapted[-1]["val/loss"], rel=1e-5)
    name = "policy.layers.0.mlp.up_proj.weight"
    assert torch.equal(saved_tensors(tmp_path / "new", 1)[name], saved_tensors(source / "run", 12)[name]) == (rank == 4)


def test_more_data_keep_the_statistics_as_far_as_they_fit(source, tmp_path, capsys):
    episodes = [random_episode(20 + 3 * seed, seed=seed) for seed in (1, 2)]
    episodes[0].action[3, 2] = 4
    write_store(tmp_path / "more", episodes, key_frames=KEY_FRAMES)
    run([tmp_path / "more"], tmp_path / "kept", 1, {"init.weights": str(source / "policy")})
    before, now = spec_of(source / "run"), spec_of(tmp_path / "kept")
    assert (now.state, now.action.centre) == (before.state, before.action.centre)
    assert np.flatnonzero(np.subtract(now.action.spread, before.action.spread)).tolist() == [2]
    assert now.action.spread[2] == pytest.approx((4 - before.action.centre[2]) / 5)
    assert f"does not suit these data: action {now.action.dimensions[2].name}." in capsys.readouterr().out
    run([tmp_path / "more"], tmp_path / "new", 1, {"init.weights": str(source / "policy"), "init.statistics": "new"})
    states = np.concatenate([episode.state for episode in episodes])
    assert spec_of(tmp_path / "new").state.centre == pytest.approx(states.mean(axis=0), abs=1e-5)


@pytest.mark.parametrize(("origin", "scale"), [("run", 1), ("policy", 1), ("policy", 20), ("policy", 0.05)])
def test_trained_heads_keep_their_statistics_unless_the_teacher_is_unlike_theirs(
    source, tmp_path, capsys, monkeypatch, origin, scale
):
    monkeypatch.setattr("testkit.stores.stand_in_features", lambda *given: scale * stand_in_features(*given))
    write_store(tmp_path / "more", [random_episode(20, seed=9)], key_frames=KEY_FRAMES)
    run([tmp_path / "more"], tmp_path / "new", 1, {"init.weights": str(source / origin)})
    ours, theirs = saved_tensors(tmp_path / "new", 1), saved_tensors(source / "run", 12)
    for head in ("decoder", "depth_head"):
        assert torch.equal(ours[f"{head}.target_mean"], theirs[f"{head}.target_mean"]) == (scale == 1)
        assert ours[f"{head}.target_deviation"] == pytest.approx(scale * theirs[f"{head}.target_deviation"], rel=0.2)
    assert ("statistics do not suit these data" in capsys.readouterr().out) == (scale != 1)


def test_the_form_of_the_weights_is_kept_and_a_typed_change_is_named(store, tmp_path, capsys):
    run([store], tmp_path / "paper", 1, PAPER)
    run([store], tmp_path / "kept", 1, {"init.weights": str(tmp_path / "paper")})
    paper = spec_of(tmp_path / "paper")
    # The new run's loss brings an outlook, which the expert at first ignores.
    assert spec_of(tmp_path / "kept") == paper.replace(architecture=paper.architecture.replace(has_outlook=True))
    run([store], tmp_path / "changed", 1, OURS | {"init.weights": str(tmp_path / "paper")})
    changes = "time_shift from 1.0 to 3.0; future_scenes from denoised to queried; memory_width from 0 to 16."
    assert changes in capsys.readouterr().out


def test_another_robot_starts_afresh_what_no_longer_fits(source, tmp_path, capsys):
    episode = random_episode(20, seed=7, views=2, signals={"effort": np.random.default_rng(0).random((20, 30))})
    write_store(tmp_path / "other", [episode], key_frames=KEY_FRAMES, views=("head", "right_wrist"))
    run([tmp_path / "other"], tmp_path / "new", 1, {"init.weights": str(source / "run"), "data.state": "effort"})
    said = capsys.readouterr().out
    assert "view_offset" in said.partition("Newly initialised:")[2].splitlines()[0]
    assert "views from ('head', 'left_wrist', 'right_wrist') to ('head', 'right_wrist')" in said
    assert spec_of(tmp_path / "new").state.centre == pytest.approx(episode.signals["effort"].mean(axis=0), abs=1e-5)


def test_a_baseline_and_the_full_method_start_from_each_other(store, source, tmp_path):
    run([store], tmp_path / "base", 1, {"init.weights": str(source / "run"), "model.slots": 0})
    run([store], tmp_path / "full", 1, {"init.weights": str(tmp_path / "base")})
    assert [spec_of(tmp_path / name).architecture.slots for name in ("base", "full")] == [0, 4]
    assert spec_of(tmp_path / "full").architecture.future_scenes == spec_of(source / "run").architecture.future_scenes


@pytest.mark.parametrize(
    ("typed", "message"),
    [({"backbone.width": 64}, "has backbone.width=32"), ({"model.action_head": "clean"}, "action_head=velocity")],
)
def test_a_typed_setting_that_the_weights_contradict_is_refused(store, source, tmp_path, typed, message):
    with pytest.raises(EvoSceneError, match=message):
        run([store], tmp_path / "new", 1, {"init.weights": str(source / "policy")} | typed)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("origin", ["run-v1", "policy-v1"])
def test_format_1_is_a_start_too(store, tmp_path, origin):
    fixtures = FIXTURES
    run([store], tmp_path / "new", 1, STILL | {"init.weights": str(fixtures / origin)})
    name = "layers.0.mlp.up_proj.weight"
    expected = load_file(fixtures / "policy-v1/model.safetensors")[name]
    assert torch.equal(saved_tensors(tmp_path / "new", 1)[f"policy.{name}"], expected)


def test_a_fine_tune_of_lingbot_vla_keeps_its_statistics(store, tmp_path):
    weights = tmp_path / "output/checkpoints/global_step_9/hf_ckpt"
    weights.parent.mkdir(parents=True)
    settings = seeded_checkpoint(weights)
    (tmp_path / "output/lingbotvla_cli.yaml").write_text("data:\n  norm_stats_file: assets/stats.json\n")
    with pytest.raises(EvoSceneError, match=r"trained with assets/stats\.json, which is not here.*init\.statistics"):
        run([store], tmp_path / "new", 1, settings)

    parts = {"arm": {"q01": list(range(-12, 0)), "q99": [20] * 12}, "effector": {"q01": [-3, -5], "q99": [7, 7]}}
    table = {f"{key}.{part}.position": parts[part] for key in ("action", "observation.state") for part in parts}
    (tmp_path / "assets").mkdir()
    (tmp_path / "assets/stats.json").write_text(json.dumps({"norm_stats": table, "count": 1}))
    with pytest.raises(EvoSceneError, match="have 2 grippers, and the stores 0"):
        run([store], tmp_path / "new", 1, settings)
    write_store(tmp_path / "store", [random_episode(20)], key_frames=KEY_FRAMES, kinds={6: "gripper", 13: "gripper"})
    run([tmp_path / "store"], tmp_path / "new", 1, settings)
    action = spec_of(tmp_path / "new").action
    lowest = [-12, -11, -10, -9, -8, -7, -3, -6, -5, -4, -3, -2, -1, -5]
    assert np.subtract(action.centre, action.spread) == pytest.approx(lowest)

    small = {key: {"q01": [0] * 7, "q99": [1] * 7} for key in ("state", "actions")}
    (tmp_path / "small.json").write_text(json.dumps({"norm_stats": small}))
    with pytest.raises(EvoSceneError, match="a robot with other dimensions"):
        run([store], tmp_path / "other", 1, settings | {"init.statistics": str(tmp_path / "small.json")})
