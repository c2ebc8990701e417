"""The parts of the recipe, where it departs from the paper."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from evoscene_trainer.config.overrides import override
from evoscene_trainer.data import steps
from evoscene_trainer.data.collate import Collator
from evoscene_trainer.objective.batch import TERMS
from evoscene_trainer.policy.expert import Flow
from testkit.stores import TEACHERS, random_episode, stand_in_features, write_store
from testkit.training import CPU, KEY_FRAMES, OURS, PAPER, begun, run, seeded_checkpoint, wake, zero_priors
from tests.trainer.objective.test_method import record, term

SETTINGS = OURS | {"batch.lanes": 2, "batch.unroll": 2, "model.euler_steps": 4}
MEMORY = slice(48, 64)  # The last quarter of the channels.
PRESENT = slice(0, 48)
GOING_ON = torch.zeros(4, dtype=torch.bool)


@pytest.fixture
def setting(store, tmp_path):
    """A model with no matrix of zeros, and two lanes of two chunks that follow one another."""
    with begun([store], tmp_path / "run", SETTINGS) as (trainer, batches):
        batch = next(batches).batch
        assert batch.is_chain_start.tolist() == [True, True, False, False]
        torch.manual_seed(0)
        yield wake(trainer.state.model), batch


def corrected(model, batch, prior, is_chain_start=GOING_ON):
    prefix = model.policy.observe(batch.images, batch.input_ids, batch.present)
    return model.policy.correct(prefix, prior, is_chain_start)


@torch.no_grad()
def test_scene_tokens_read_the_actions_and_no_action_reads_them(setting):
    model, batch = setting
    policy = model.policy
    scene, context = corrected(model, batch, torch.randn(4, 4, 64))
    bare = policy.context(context.cache, context.present, scene, with_scene=False)
    conditioning = policy.expert.condition_on(batch.time)
    with_tokens = policy.expert(context, batch.state, batch.noise, conditioning)
    assert_close(policy.expert(bare, batch.state, batch.noise, conditioning).actions, with_tokens.actions)
    other = policy.expert(context, batch.state, batch.noise._replace(actions=batch.actions), conditioning)
    assert (other.scene - with_tokens.scene).abs().flatten(1).amax(dim=1).min() > 1e-4


@torch.no_grad()
def test_only_the_last_euler_step_has_scene_tokens(setting):
    model, batch = setting
    _, context = corrected(model, batch, torch.randn(4, 4, 64))
    calls = record(model.policy.expert.layers[0], [])
    clean = model.policy.sample(context, batch.state, batch.noise, batch.action_mask)
    assert [inputs[0].shape[1] for inputs, _ in calls] == [1 + 6, 1 + 6, 1 + 6, 1 + 3 * 4 + 6]
    assert clean.scene.shape == (4, 3, 4, 64)


@torch.no_grad()
@pytest.mark.parametrize("form", [PAPER, OURS], ids=["paper", "ours"])
def test_a_new_expert_predicts_that_the_scene_stays(store, tmp_path, form):
    with begun([store], tmp_path / "run", SETTINGS | form) as (trainer, batches):
        model, batch = trainer.state.model, next(batches).batch
        scene, context = corrected(model, batch, torch.randn(4, 4, 64))
        clean = model.policy.sample(context, batch.state, batch.noise, batch.action_mask)
    assert_close(clean.scene, scene[:, None].expand(-1, 3, -1, -1))


@torch.no_grad()
@pytest.mark.parametrize("scenes", ["queried", "denoised"])
def test_shifted_euler_steps_stay_on_the_path_of_an_exact_expert(store, tmp_path, monkeypatch, scenes):
    with begun([store], tmp_path / "run", SETTINGS | {"model.future_scenes": scenes}) as (trainer, batches):
        model, batch = trainer.state.model, next(batches).batch
    real = torch.arange(14) < 10
    clean, seen = Flow(batch.actions * real, torch.randn(4, 3, 4, 64)), []

    def exact(context, state, noisy, conditioning):
        seen.append((conditioning.time.item(), noisy))
        return Flow(torch.where(real, batch.noise.actions - clean.actions, 99), clean.scene)

    monkeypatch.setattr(model.policy.expert, "forward", exact)
    _, context = corrected(model, batch, zero_priors(model, 4))
    assert_close(model.policy.sample(context, batch.state, batch.noise, real), clean)
    # Noise stands to signal as 3 to 1, 1 to 1 and 1 to 3 without the shift, which triples that.
    assert [time for time, _ in seen] == pytest.approx([1, 9 / 10, 3 / 4, 1 / 2])
    for time, noisy in seen:
        assert_close(noisy.actions, time * batch.noise.actions + (1 - time) * clean.actions)
        if scenes == "denoised":
            assert_close(noisy.scene, time * batch.noise.scene + (1 - time) * clean.scene)


@torch.no_grad()
@pytest.mark.parametrize(("head", "shares"), [("clean", True), ("velocity", False)])
def test_only_a_clean_heads_tokens_start_with_the_whole_chunk(store, tmp_path, head, shares):
    with begun([store], tmp_path / "run", SETTINGS | {"model.action_head": head}) as (trainer, batches):
        model, batch = trainer.state.model, next(batches).batch
    expert, actions = model.policy.expert, batch.noise.actions.clone()
    actions[:, -1] += 1
    before, after = (
        expert.embed(batch.state, noisy, expert.condition_on(batch.time), zero_priors(model, 4), with_scene=False)
        for noisy in (batch.noise, batch.noise._replace(actions=actions))
    )
    assert (before != after).any(dim=2).all(dim=0).tolist() == [shares] * 6 + [True]


@torch.no_grad()
def test_the_memory_outlasts_chunks_behind_a_closed_gate(setting):
    model, batch = setting
    model.policy.slots.gate.opening.bias.fill_(-100)
    batch, prior = batch._replace(is_chain_start=GOING_ON), torch.randn(2, 4, 64)
    for carried in (model(batch, prior).carried, model.replay(batch, prior)[1]):
        assert_close(carried[..., MEMORY], prior[..., MEMORY])
        assert (carried - prior)[..., PRESENT].abs().mean() > 0.5


@torch.no_grad()
def test_an_open_gate_and_a_chains_start_overwrite_the_memory(setting):
    model, batch = setting
    outputs, prior = record(model.policy.norm, []), torch.randn(4, 4, 64)
    for bias, is_chain_start in [(100, GOING_ON), (-100, ~GOING_ON)]:
        model.policy.slots.gate.opening.bias.fill_(bias)
        scene, _ = corrected(model, batch, prior, is_chain_start)
        assert_close(scene, torch.nn.functional.layer_norm(outputs[-1][1], (64,)))


@torch.no_grad()
def test_the_outlook_and_the_queried_scenes_loss_match_their_definitions(setting):
    model, batch = setting
    modules = model.policy.expert.outlook.mlp, model.predictor, model.policy.expert
    outlooks, predictions, expert_passes = (record(module, []) for module in modules)
    outcome = model(batch, torch.randn(2, 4, 64))
    futures = np.concatenate([output for _, output in predictions])
    squares = (expert_passes[-1][1].scene.numpy() - futures) ** 2
    assert term(outcome, "scene_fm").numpy() == pytest.approx(squares.mean(axis=(1, 2, 3)), rel=1e-5)

    errors = np.abs(outlooks[-1][1].numpy().reshape(4, 3, 14) - batch.later_states.numpy()).mean(axis=(1, 2))
    assert term(outcome, "outlook").numpy() == pytest.approx(errors, rel=1e-5)


def test_later_states_lie_chunks_ahead_or_at_the_episodes_end(tmp_path):
    episodes = [random_episode(40, seed=seed, views=1) for seed in (0, 1)]
    write_store(tmp_path / "store", episodes, key_frames=KEY_FRAMES)
    settings = OURS | {"model.spacing": 2, "data.held_out": 0, "data.layout": "arms", "batch.unroll": 20}
    with begun([tmp_path / "store"], tmp_path / "run", settings) as (trainer, batches):
        step, _, batch = next(batches)
    state = trainer.record.policy.state
    assert {0, 39, 40, 79} <= set(step.indices.row.flat)
    for row, packed in zip(step.indices.row.flat, batch.later_states.numpy(), strict=True):
        episode, frame = divmod(row, 40)
        expected = episodes[episode].state[[min(frame + ahead, 39) for ahead in (8, 16, 32)]]
        assert packed * state.spread + state.centre == pytest.approx(expected, abs=1e-5)


def test_a_share_of_chains_start_on_a_wrong_prior_but_none_early_on(store, tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "STEPS_BEFORE_WRONG_PRIORS", 3)
    with begun([store], tmp_path / "run", OURS | {"batch.lanes": 64, "data.wrong_priors": 0.3}) as (trainer, _):
        planned = list(islice(trainer.steps(), 40))
    is_wrong = np.array([step.has_wrong_prior for step in planned])
    is_start = np.array([step.indices.is_chain_start for step in planned])
    assert not is_wrong[:3].any() and not is_wrong[~is_start].any()
    assert is_wrong[3:][is_start[3:]].mean() == pytest.approx(0.3, abs=0.05)


def test_a_wrong_prior_is_read_and_teaches_the_chain_before_it_nothing(setting):
    model, batch = setting
    starts = torch.ones(4, dtype=torch.bool)
    is_wrong = torch.tensor([False, False, True, False])
    futures, prior = record(model.predictor, []), zero_priors(model, 2)
    wrong = model(batch._replace(is_chain_start=starts, has_wrong_prior=is_wrong), prior)
    (gradient,) = torch.autograd.grad(wrong.losses[:, 2:].sum(), futures[0][1], materialize_grads=True)
    assert not gradient.any()
    going_on, fresh = (model(batch._replace(is_chain_start=flags), prior) for flags in (starts & ~is_wrong, starts))
    assert torch.equal(term(wrong, "act_fm"), term(going_on, "act_fm"))
    assert (term(wrong, "act_fm") != term(fresh, "act_fm")).tolist() == is_wrong.tolist()


@torch.no_grad()
def test_a_new_head_gives_the_stores_mean(tmp_path):
    episode = random_episode(30)
    write_store(tmp_path / "store", [episode], key_frames=KEY_FRAMES, codec="fp32")
    with begun([tmp_path / "store"], tmp_path / "run") as (trainer, _):
        model = trainer.state.model
    scene, views, images = torch.randn(1, 4, 64), torch.arange(3), torch.randn(1, 3, 1, 64)
    depth = model.depth_head(model.policy.slots.bank, images, torch.ones(1, 3, dtype=torch.bool), scene, views)
    for teacher, predicted in zip(TEACHERS, (model.decoder(scene, views), depth), strict=True):
        features = np.array([stand_in_features(teacher, frame).numpy() for frame in episode.images])
        assert predicted[0].numpy() == pytest.approx(features.mean(axis=0), abs=1e-5)
        deviation = np.sqrt(features.var(axis=0).mean(axis=(0, 1)))
        assert model.heads()[teacher.role].target_deviation.numpy() == pytest.approx(deviation, rel=1e-4)


def test_no_loss_changes_when_a_teacher_is_rescaled_and_moved(tmp_path, monkeypatch):
    def trained(name):
        write_store(tmp_path / name, [random_episode(20)], key_frames=KEY_FRAMES, codec="fp32")
        lines = run([tmp_path / name], tmp_path / f"{name}-run", 3, OURS | {"optimizer.warmup": 0})
        return [line[f"loss/{name}"] for line in lines for name in TERMS]

    plain = trained("plain")
    monkeypatch.setattr("testkit.stores.stand_in_features", lambda *given: 300 * stand_in_features(*given) + 1000)
    assert trained("scaled") == pytest.approx(plain, rel=1e-3)


@pytest.mark.parametrize("rank", [0, 2])
def test_the_statistics_are_never_trained_or_rounded(store, tmp_path, rank):
    settings = seeded_checkpoint(tmp_path / "weights") | {"lora.rank": rank, "runtime.precision": "bf16"}
    with begun([store], tmp_path / "run", settings | {"optimizer.weight_decay": 0.1}) as (trainer, batches):
        head = trainer.state.model.decoder
        before = head.target_mean.clone(), head.target_deviation.clone()
        trainer.state.step(batches, 0.01)
    assert head.target_mean.dtype == torch.float32
    assert_close((head.target_mean.data, head.target_deviation.data), before, rtol=0, atol=0)


@pytest.mark.parametrize(("compile", "members"), [(False, 3), (True, 4)])
def test_groups_of_targets_are_padded_only_for_the_compiler(store, tmp_path, compile, members):
    with begun([store], tmp_path / "run", SETTINGS) as (trainer, _):
        config = override(trainer.config, {"runtime.compile": compile})
        collator = Collator(trainer.corpus, trainer.record.policy, config, CPU.device, width=2, filler_lane=0)
        step = replace(next(trainer.steps()), has_targets=np.array([[True, False], [True, True]]))
    (group,) = collator.collate(step, range(2), collator.allocate(), is_first=True).batch.targets
    assert (group.chunks[:3].tolist(), group.weight.tolist()) == ([0, 2, 3], [1, 1, 1, 0][:members])
