"""The settings that let a small model learn from nothing, and the picture of what it predicts."""

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.config.overrides import override, preset
from evoscene_trainer.config.schema import OptimizerConfig
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.monitoring.preview import GAP, HEADING, TILE, draw_preview
from evoscene_trainer.objective.objective import FeaturePreview
from evoscene_trainer.runs.folder import RunFolder
from evoscene_trainer.serving.loading import open_policy
from evoscene_trainer.train import train
from evoscene_trainer.training import muon
from evoscene_trainer.training.optimizer import ShardedOptimizer
from testkit.serving import observation
from testkit.training import CPU, OURS, begun, losses, run, zero_priors

SMALL = OURS | {"optimizer.muon": True, "model.action_head": "clean", "model.spacing": "first"}


@pytest.mark.parametrize("shape", [(32, 64), (96, 32)])
def test_muon_moves_as_torchs_does(shape):
    torch.manual_seed(0)
    start = torch.randn(shape)
    ours, theirs = (torch.nn.Parameter(start.clone()) for _ in range(2))
    bias = torch.nn.Parameter(torch.zeros(1))
    optimizer = ShardedOptimizer(
        {"a.weight": ours, "a.bias": bias}, OptimizerConfig(muon=True, weight_decay=0.1, clip=1e9), CPU, 0
    )
    reference = torch.optim.Muon([theirs], lr=0.01, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        ours.grad, bias.grad = torch.randn(shape), torch.ones(1)
        theirs.grad = ours.grad.clone()
        optimizer.step(0.01, torch.tensor(True))
        reference.step()
    assert (ours - theirs).norm() < 0.05 * (theirs - start).norm()  # Torch's works in bf16.
    assert bias.item() == pytest.approx(-0.03, abs=1e-3)


@pytest.mark.parametrize("with_patches", [True, False])
def test_muon_takes_the_embedding_of_patches_as_one_matrix(with_patches):
    torch.manual_seed(0)
    ours, theirs = torch.nn.Parameter(torch.zeros(32, 3, 2, 4, 4)), torch.nn.Parameter(torch.zeros(32, 96))
    bias = torch.nn.Parameter(torch.zeros(1))
    theirs.grad, bias.grad = torch.randn(32, 96), torch.ones(1)
    ours.grad = theirs.grad.reshape_as(ours).clone()
    weights, settings = {"vision.patch_weight": ours, "a.bias": bias}, OptimizerConfig(muon=True, clip=1e9)
    ShardedOptimizer(weights, settings, CPU, 0, with_patches).step(0.01, torch.tensor(True))
    if with_patches:
        torch.optim.Muon([theirs], lr=0.01, momentum=0.9, adjust_lr_fn="match_rms_adamw").step()
    else:
        torch.optim.AdamW([theirs], lr=0.01).step()
    assert (ours.flatten(1) - theirs).norm() < 0.05 * theirs.norm()


def test_muon_leaves_all_as_it_was_after_a_step_that_is_not_finite_and_needs_one_rank():
    weight, mean = torch.ones(32, 32), torch.ones(32, 32)
    muon.step([weight], [mean], torch.full((1, 32, 32), torch.nan), 0.1, OptimizerConfig(), torch.tensor(False))
    assert (weight == 1).all() and (mean == 1).all()
    with pytest.raises(EvoSceneError, match="one device"):
        ShardedOptimizer({}, OptimizerConfig(muon=True), DistContext(CPU.device, world_size=2), 0)


def test_a_clean_head_is_trained_on_the_actions_at_shifted_times(store, tmp_path):
    with begun([store], tmp_path / "run", SMALL) as (trainer, batches):
        model, batch, outputs, times = trainer.state.model, next(batches).batch, [], []
        expert = model.policy.expert
        expert.action_out_proj.register_forward_hook(lambda _, given, out: outputs.append(out))
        expert.register_forward_pre_hook(lambda _, given: times.append(given[3].time))
        errors = model(batch, zero_priors(model, 4)).losses
    # The last pass takes all chunks. Those before it only give the priors their values.
    torch.testing.assert_close((1 - batch.time) / batch.time, 3 * (1 - times[-1]) / times[-1])
    torch.testing.assert_close(errors[0], (outputs[-1] - batch.actions).abs().mean(dim=(1, 2)))
    assert model.policy.slots.bank.std().item() == pytest.approx(0.2, rel=0.1)


def test_the_first_spacing_is_the_stores_first_key_frame(store, tmp_path):
    with begun([store], tmp_path / "run", SMALL) as (trainer, _):
        arch = trainer.state.model.arch
    assert (arch.spacing, arch.horizon) == (2, 6)


def test_the_small_preset_trains_with_no_other_setting(store, tmp_path):
    train([str(store)], tmp_path, override(preset("small"), {"steps": 2, "validation.batches": 1}))
    assert np.isfinite(open_policy(tmp_path, "cpu").act(*observation(0))).all()


def test_these_settings_resume_exactly(store, tmp_path):
    run([store], tmp_path / "stopped", 2, SMALL)
    assert losses(run([store], tmp_path / "stopped", 4, SMALL)) == losses(run([store], tmp_path / "whole", 4, SMALL))


def test_a_run_draws_predicted_beside_true_features(store, tmp_path):
    run([store], tmp_path, 3, {"validation.every": 2})
    pictures = sorted((tmp_path / "pictures").iterdir())
    assert [path.name for path in pictures] == ["step-000002.png", "step-000003.png"]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Images("future_features")
    assert [event.step for event in events] == [2, 3]

    def tiles(picture):
        body = np.asarray(picture)[HEADING:]
        return [body[:, left : left + TILE] for left in range(0, body.shape[1], TILE + GAP)]

    before, after = (tiles(Image.open(path)) for path in pictures)
    # The camera, then true and predicted for now and three key frames. Only the predictions change with training.
    assert [np.array_equal(a, b) for a, b in zip(before, after, strict=True)] == [True] + [True, False] * 4
    true = torch.randn(4, 3, 16, 48)
    perfect = tiles(draw_preview(FeaturePreview(true, true, torch.zeros(3, 3, 28, 28)), RunFolder(tmp_path).read()))
    assert np.array_equal(perfect[1::2], perfect[2::2])
