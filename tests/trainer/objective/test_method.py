"""Tests that a plausible but wrong method would fail."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from evoscene_schemas import open_store
from evoscene_trainer.objective.batch import TERMS
from evoscene_trainer.policy.expert import Flow
from evoscene_trainer.policy.masks import Presence, prefix_visibility, suffix_visibility
from testkit.stores import random_episode, write_store
from testkit.training import FORMS, KEY_FRAMES, PAPER, begun, run, wake

SETTINGS = {"batch.lanes": 2, "batch.unroll": 2, "heads.predictor_layers": 3}


@pytest.fixture(params=FORMS)
def setting(tmp_path, request):
    """A model, and two lanes of two chunks that follow one another. A view has four image tokens and four slots."""
    write_store(tmp_path / "store", [random_episode(24, size=56)], key_frames=KEY_FRAMES)
    with begun([tmp_path / "store"], tmp_path / "run", SETTINGS | FORMS[request.param]) as (trainer, batches):
        batch = next(batches).batch
        assert batch.is_chain_start.tolist() == [True, True, False, False]
        torch.manual_seed(0)
        yield wake(trainer.state.model), batch


def record(module, calls):
    module.register_forward_hook(lambda _, inputs, output: calls.append((inputs, output)))
    return calls


def trained_weights(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def reached(model, loss):
    """The names of the weights that `loss` has a gradient for."""
    names, weights = zip(*trained_weights(model).items(), strict=True)
    gradients = torch.autograd.grad(loss, weights, retain_graph=True, allow_unused=True)
    return {name for name, gradient in zip(names, gradients, strict=True) if gradient is not None and gradient.any()}


def term(outcome, name):
    return outcome.losses[TERMS.index(name)]


@torch.no_grad()
def test_the_prior_changes_the_actions_and_no_image_or_language_output(setting):
    model, batch = setting
    batch = batch._replace(is_chain_start=torch.zeros(4, dtype=torch.bool))
    outputs = record(model.policy.norm, [])
    (first, _), (second, _) = model.replay(batch, torch.randn(2, 4, 64)), model.replay(batch, torch.randn(2, 4, 64))
    (prefix, scene, _, other_prefix, other_scene, _) = (output for _, output in outputs)
    assert torch.equal(prefix, other_prefix)
    assert (scene - other_scene).abs().mean() > 0.1
    assert (first - second).abs().flatten(1).amax(dim=1).min() > 1e-4


@torch.no_grad()
def test_each_part_of_the_prefix_sees_only_its_own(setting):
    model, batch = setting
    policy = model.policy
    images, slots, prompt = slice(0, 12), slice(12, 24), slice(24, None)
    before = policy.observe(batch.images, batch.input_ids, batch.present)
    policy.slots.bank.normal_()
    after = policy.observe(batch.images, batch.input_ids, batch.present)
    assert torch.equal(before.hidden[:, images], after.hidden[:, images])
    assert torch.equal(before.hidden[:, prompt], after.hidden[:, prompt])
    assert not torch.equal(before.hidden[:, slots], after.hidden[:, slots])

    mask = prefix_visibility(model.arch, batch.present).mask[0]
    assert mask[16].nonzero().flatten().tolist() == [4, 5, 6, 7, 16, 17, 18, 19]
    scene, _ = policy.correct(after, torch.zeros(4, 4, 64), batch.is_chain_start)
    for keys, values in after.cache.layers():
        for part in (images, prompt):
            keys[:, :, part], values[:, :, part] = 1, 1
    assert torch.equal(policy.correct(after, torch.zeros(4, 4, 64), batch.is_chain_start)[0], scene)


def test_new_tokens_move_no_pretrained_position(setting):
    model, _ = setting
    present = Presence(torch.tensor([[True, False, True]]), torch.tensor([[True, True, False]]))
    prefix, suffix = (f(model.arch, present).positions[0].tolist() for f in (prefix_visibility, suffix_visibility))
    assert prefix[:4] + prefix[8:12] + prefix[24:26] + suffix[:1] + suffix[-6:] == list(range(17))


@torch.no_grad()
def test_what_a_missing_view_and_prompt_padding_hold_does_not_matter(setting):
    model, batch = setting
    views = torch.tensor([True, False, True]).expand(4, 3)
    targets = [group._replace(views=torch.tensor([0, 2, 2])) for group in batch.targets]
    batch = batch._replace(present=batch.present._replace(views=views), targets=targets)
    images = batch.images.clone()
    images[:, 1] = 255 - images[:, 1]
    longer = [torch.nn.functional.pad(tensor, (0, 16)) for tensor in (batch.input_ids, batch.present.token_mask)]
    other = batch._replace(images=images, input_ids=longer[0], present=Presence(views, longer[1]))
    assert_close(model(batch, torch.zeros(2, 4, 64)).losses, model(other, torch.zeros(2, 4, 64)).losses)


@torch.no_grad()
@pytest.mark.parametrize("changed", range(6))
def test_a_future_latent_sees_the_actions_before_its_key_frame_and_no_later_one(setting, changed):
    model, batch = setting
    futures = record(model.predictor, [])
    actions = batch.actions.clone()
    actions[:2, changed] += 1
    model(batch, torch.zeros(2, 4, 64))
    model(batch._replace(actions=actions), torch.zeros(2, 4, 64))
    same = [torch.equal(futures[0][1][:, i], futures[2][1][:, i]) for i in range(3)]
    assert same == [changed >= frame for frame in KEY_FRAMES]


def test_rep_and_pred_share_one_decoder(setting):
    model, batch = setting
    outcome = model(batch, torch.zeros(2, 4, 64))
    rep, pred = (reached(model, term(outcome, name)[:2].sum()) for name in ("rep", "pred"))
    decoder = {name for name in trained_weights(model) if name.startswith("decoder.")}
    assert {name for name in rep if not name.startswith("policy.")} == decoder
    assert {name for name in pred if not name.startswith(("policy.", "predictor."))} == decoder


def test_scene_fm_sends_no_gradient_through_its_target(setting):
    model, batch = setting
    trained = reached(model, term(model(batch, torch.zeros(2, 4, 64)), "scene_fm")[:2].sum())
    assert "policy.expert.scene_out_proj.weight" in trained
    assert not any(name.startswith("predictor.") for name in trained)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("spacing", [4, 6])
def test_the_prior_has_the_experts_value_and_the_predictors_gradient(store, tmp_path, monkeypatch, spacing, form):
    with begun([store], tmp_path / "run", SETTINGS | FORMS[form] | {"model.spacing": spacing}) as (trainer, batches):
        model, batch = wake(trainer.state.model), next(batches).batch
        denoised, futures, priors = record(model.policy.expert, []), record(model.predictor, []), []
        correct = model.policy.correct
        monkeypatch.setattr(model.policy, "correct", lambda *inputs: (priors.append(inputs[1]), correct(*inputs))[1])
        outcome = model(batch, torch.zeros(2, 4, 64))
    key = KEY_FRAMES.index(spacing)
    assert torch.equal(priors[1], denoised[0][1].scene[:, key])
    assert torch.equal(outcome.carried, denoised[1][1].scene[2:, key])
    assert not outcome.carried.requires_grad
    at_prior, at_future = torch.autograd.grad(term(outcome, "act_fm")[2:].sum(), [priors[1], futures[0][1]])
    assert at_prior.any()
    assert torch.equal(at_future[:, key], at_prior)
    assert at_future.count_nonzero() == at_prior.count_nonzero()
    assert not denoised[0][1].scene.requires_grad
    # The pass that the losses come from gives the first chunks what the prior was made of.
    torch.testing.assert_close(denoised[1][1].scene[:2], denoised[0][1].scene)


def test_a_lane_keeps_its_prior_between_steps_and_drops_it_at_a_chains_start(store, tmp_path):
    with begun([store], tmp_path / "run", SETTINGS) as (trainer, batches):
        outcomes = record(trainer.state.model, [])
        for _ in range(3):
            trainer.state.step(batches, rate=0)
        model, ((batch, _), _) = trainer.state.model, outcomes[0]
    assert all(torch.equal(outcomes[i + 1][0][1], outcomes[i][1].carried) for i in (0, 1))
    with torch.no_grad():
        for is_chain_start in (True, False):
            flagged = batch._replace(is_chain_start=torch.full((4,), is_chain_start))
            assert torch.equal(*(model(flagged, torch.randn(2, 4, 64)).losses for _ in range(2))) == is_chain_start


@torch.no_grad()
def test_geo_hides_the_view_that_it_predicts(setting):
    model, _ = setting
    images, scene = torch.randn(1, 3, 4, 64), torch.randn(1, 4, 64)

    def predict(images, scene):
        return model.depth_head(model.policy.slots.bank, images, torch.ones(1, 3).bool(), scene, torch.arange(3))[0]

    changed = images.clone()
    changed[:, 1].normal_()
    same = [torch.equal(a, b) for a, b in zip(predict(images, scene), predict(changed, scene), strict=True)]
    assert same == [False, True, False]
    assert not torch.equal(predict(images, scene), predict(images, -scene))


@torch.no_grad()
@pytest.mark.parametrize("setting", ["paper"], indirect=True)
def test_sampling_follows_the_straight_path_when_the_expert_is_exact(setting, monkeypatch):
    model, batch = setting
    clean, seen = Flow(batch.actions * (torch.arange(14) < 10), torch.randn(4, 3, 4, 64)), []

    def exact(context, state, noisy, time):
        seen.append((noisy, time[0].item()))
        return Flow(torch.where(torch.arange(14) < 10, batch.noise.actions - clean.actions, 99), clean.scene)

    monkeypatch.setattr(model.policy.expert, "forward", exact)
    prefix = model.policy.observe(batch.images, batch.input_ids, batch.present)
    _, context = model.policy.correct(prefix, torch.zeros(4, 4, 64), batch.is_chain_start)
    assert_close(model.policy.sample(context, batch.state, batch.noise, action_mask=torch.arange(14) < 10), clean)
    assert [time for _, time in seen] == [1, 0.5]
    assert_close(seen[1][0], Flow(*((a + b) / 2 for a, b in zip(batch.noise, clean, strict=True))))


def test_each_logged_loss_of_the_paper_matches_its_definition(mixed, tmp_path):
    """Worked out in NumPy from the networks' outputs and the stores' own samples."""
    settings = PAPER | {"batch.lanes": 6, "batch.unroll": 2, "data.weights": "1,1", "seed": 2}
    # New heads give the mean, whatever the scene. So both runs start from some that have been trained.
    run(mixed, tmp_path / "start", 3, settings | {"optimizer.warmup": 0})
    settings["init.weights"] = str(tmp_path / "start")
    weights = {"act_fm": 1, "geo": 0.04, "rep": 0.1, "pred": 0.1, "scene_fm": 0.01}
    logged = run(mixed, tmp_path / "logged", 1, settings)[0]
    with begun(mixed, tmp_path / "run", settings) as (trainer, batches), torch.no_grad():
        model, (step, _, batch) = trainer.state.model, next(batches)
        denoised, predicted, normed = (record(m, []) for m in (model.policy.expert, model.predictor, model.policy.norm))
        model(batch, torch.zeros(6, 4, 64))
        scenes, futures = torch.cat([i[1] for i, _ in predicted]), torch.cat([output for _, output in predicted])
        (_, _, noisy, _), outputs = denoised[-1]
        found = {name: [] for name in weights}
        for chunk, (source, row) in enumerate(zip(step.indices.source.flat, step.indices.row.flat, strict=True)):
            store, tau = open_store(list(mixed)[source]), batch.time[chunk].item()
            actions, noise = batch.actions[chunk].numpy(), batch.noise.actions[chunk].numpy()
            latent, scene_noise = futures[chunk].numpy(), batch.noise.scene[chunk].numpy()
            np.testing.assert_allclose(noisy.actions[chunk], tau * noise + (1 - tau) * actions, atol=1e-5)
            np.testing.assert_allclose(noisy.scene[chunk], tau * scene_noise + (1 - tau) * latent, atol=1e-5)
            np.testing.assert_allclose([latent.mean(-1), latent.std(-1) - 1], 0, atol=1e-4)
            found["act_fm"].append((outputs.actions[chunk].numpy() - (noise - actions)) ** 2)
            velocity = (noisy.scene[chunk] - outputs.scene[chunk]).numpy() / tau
            found["scene_fm"].append((velocity - (scene_noise - latent)) ** 2 * min(1, tau / 0.1) ** 2)
            episode = next(e for e in store.episodes if row < store.index.rows_of(e).stop)
            if targets := store.sample(episode.name, row - store.index.first_row[episode.name]).targets:
                views = torch.tensor([0, 1, 2] if source == 0 else [0, 2])
                decoded = model.decoder(torch.cat([scenes[chunk, None], futures[chunk]]), views).numpy()
                distance = np.abs(decoded - targets["pi3"].numpy()) / model.decoder.target_deviation.numpy()
                found["rep"].extend(distance[0])
                found["pred"].extend(distance[1:].reshape(-1, 16, 48))
                seen = normed[0][1][chunk, None, :3, None], batch.present.views[chunk, None], scenes[chunk, None]
                depth = model.depth_head(model.policy.slots.bank, *seen, views)[0]
                gap = np.abs((depth - targets["lingbot-depth"][0]).numpy())
                gap /= model.depth_head.target_deviation.numpy()
                found["geo"].extend(np.where(gap < 1, gap**2 / 2, gap - 0.5))
    assert set(step.indices.source[step.has_targets]) == {0, 1}
    assert not step.has_targets.all()
    assert batch.time.min() < 0.1
    expected = {name: np.mean(values) for name, values in found.items()}
    assert {name: logged[f"loss/{name}"] for name in weights} == pytest.approx(expected, rel=1e-4)
    assert logged["loss"] == pytest.approx(sum(weights[name] * expected[name] for name in weights), rel=1e-4)
    assert logged["loss/outlook"] is None
