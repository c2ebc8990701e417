"""Whole runs, judged by what the policy then does."""

import numpy as np
import pytest
import torch

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.objective.batch import TERMS
from evoscene_trainer.serving.loading import open_policy, read_run
from testkit.stores import VIEWS, FakeEpisode, card, random_episode, write_store
from testkit.training import KEY_FRAMES, LOSSES, begun, run, zero_priors

GOALS = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]], np.float32)
COLOURS = np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255], [255, 255, 0]], np.uint8)
SAMPLED = {"model.euler_steps": 10, "checkpoint.every": 10_000, "data.held_out": 0}
REMEMBERING = {"optimizer.schedule": "cosine", "batch.lanes": 6, "batch.unroll": 4}


@pytest.mark.integration
def test_a_tiny_model_overfits_and_sampling_returns_the_actions_in_the_robots_units(tmp_path):
    episode = random_episode(8, views=1, state_width=3, action_width=3)
    episode.action[:] = 100 + 50 * episode.action
    write_store(tmp_path / "store", [episode], key_frames=(2, 4))
    lines = run(
        [tmp_path / "store"], tmp_path / "run", 400, SAMPLED | {"optimizer.schedule": "cosine", "batch.lanes": 8}
    )
    for key in set(LOSSES) - {"loss/scene_fm"}:
        # A head starts at its teacher's mean, so all that it gains is what it learns from the scene.
        share = 0.85 if key in ("loss/geo", "loss/rep", "loss/pred") else 0.7
        assert np.mean([line[key] for line in lines[-20:]]) < share * np.mean([line[key] for line in lines[:20]]), key
    # The target of scene_fm grows as the predictor learns. So the expert is held against one that predicts no change.
    trained = {"init.weights": str(tmp_path / "run"), "batch.lanes": 8}
    with begun([tmp_path / "store"], tmp_path / "next", trained) as (trainer, batches), torch.no_grad():
        model, batch = trainer.state.model, next(batches).batch
        learned = model(batch, zero_priors(model, 8)).losses[TERMS.index("scene_fm")].mean()
        for weight in model.policy.expert.scene_out_proj.parameters():
            weight.zero_()
        assert learned < 0.7 * model(batch, zero_priors(model, 8)).losses[TERMS.index("scene_fm")].mean()

    policy = open_policy(tmp_path / "run", "cpu")
    for start in range(4):
        policy.reset()
        for t in (start, start + 4):
            actions = policy.act({"head": episode.images[t, 0]}, episode.state[t], episode.instruction)
            error = np.abs(actions - episode.action[np.minimum(t + np.arange(4), 7)])
            assert (error / np.ptp(episode.action, axis=0)).mean() < 0.05


def memory_episode(goal):
    """Three chunks of two steps. The goal's colour shows in the first, and the robot must go there in the last."""
    images = np.full((6, 1, 28, 28, 3), 128, np.uint8)
    images[:2] = COLOURS[goal]
    action = np.zeros((6, 2), np.float32)
    action[4:] = GOALS[goal]
    return FakeEpisode(images, np.arange(6, dtype=np.float32)[:, None], action, "go back")


def success(policy, forget):
    reached = []
    for goal in list(range(4)) * 25:
        episode = memory_episode(goal)
        for t in (0, 2, 4):
            if forget or t == 0:
                policy.reset()
            actions = policy.act({"head": episode.images[t, 0]}, episode.state[t], episode.instruction)
        reached.append(np.abs(actions - GOALS[goal]).max() < 0.5)
    return np.mean(reached)


@pytest.mark.slow
def test_the_carried_prior_remembers_what_no_camera_shows(tmp_path, seed=0):
    """With four chunks a step, half of the chains are also cut between steps."""
    write_store(tmp_path / "store", [memory_episode(goal) for goal in range(4)], key_frames=(1, 2))
    run([tmp_path / "store"], tmp_path / "run", 1000, SAMPLED | REMEMBERING | {"seed": seed})
    policy = open_policy(tmp_path / "run", "cpu")
    carried, reset = success(policy, forget=False), success(policy, forget=True)
    print(f"seed {seed}: carried {carried:.0%}, reset {reset:.0%}")
    assert carried >= 0.9
    assert reset <= 0.4


@pytest.mark.parametrize(
    ("episode", "options"),
    [
        ({"length": 3, "views": 1, "size": 64, "state_width": 1, "action_width": 1}, {"key_frames": None}),
        ({"length": 1, "size": 9}, {"teachers": [card("mine", grid=(1, 3), width=5)], "codec": "int4"}),
        ({"length": 9, "views": 5, "size": 130}, {"views": tuple("abcde"), "teachers": [card("mine", grid=(5, 7))]}),
        ({"length": 9, "state_width": 120, "action_width": 90}, {"stride": 50, "key_frames": None, "codec": "bf16"}),
        ({"length": 9, "instruction": "把三个碗叠在一起，" * 30}, {"teachers": [card("pi3", "3d")]}),
        ({"length": 9, "instruction": ""}, {"key_frames": (1,)}),
    ],
)
def test_tiny_trains_from_awkward_stores(tmp_path, episode, options):
    recorded = random_episode(**episode)
    write_store(tmp_path / "store", [recorded], **{"key_frames": KEY_FRAMES} | options)
    lines = run([tmp_path / "store"], tmp_path / "run", 2)
    # The mean of a single frame is that frame, which leaves its heads nothing to learn.
    learned = ["loss/act_fm", "loss/scene_fm"] if episode["length"] == 1 else LOSSES
    assert all(any(line[key] is not None for line in lines) for key in LOSSES)
    assert all(any(line[key] for line in lines) for key in learned)
    policy = open_policy(tmp_path / "run", "cpu")
    images = dict(zip(policy.spec.views, recorded.images[0], strict=True))
    actions = policy.act(images, recorded.state[0], recorded.instruction)
    assert actions.shape == (policy.spec.architecture.horizon, recorded.action.shape[1])
    assert np.isfinite(actions).all()


def test_a_policy_returns_one_spacing_and_refuses_what_it_was_not_trained_on(mixed, tmp_path):
    run(mixed, tmp_path / "run", 1, {"model.spacing": 4})
    policy, image, state = open_policy(tmp_path / "run", "cpu"), np.zeros((48, 64, 3), np.uint8), np.zeros(14)
    assert policy.act({"right_wrist": image, "head": image}, state, "go").shape == (4, 14)
    for images, bad_state, message in [
        ({"head": image}, state, "Send those of training"),
        (dict.fromkeys(VIEWS, image / 255), state, "Send uint8 RGB"),
        (dict.fromkeys(VIEWS, image), state[:7], "14 finite numbers"),
        (dict.fromkeys(VIEWS, image), state * np.nan, "14 finite numbers"),
    ]:
        with pytest.raises(EvoSceneError, match=message):
            policy.act(images, bad_state, "go")
    with pytest.raises(EvoSceneError, match="is not a run"):
        read_run(tmp_path / "absent")
