"""How a micro-batch is fitted to a card, and that no choice changes what is learned."""

import pytest
import torch

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.training.memory import StepMemory, choose
from evoscene_trainer.training.model import build, named_weights
from testkit.full_size import full_size_record
from testkit.training import CPU, begun, seeded_checkpoint, tiny, wake


def chosen(preset, gpus, gigabytes, settings=None):
    return choose(StepMemory(full_size_record(preset, settings), 48, gpus), gigabytes * 1e9)


@pytest.mark.parametrize(
    ("preset", "gpus", "gigabytes", "plan"),
    [
        # What PyTorch's allocator reserves for the next better plan is in the comment.
        ("paper", 8, 145, (8, False)),
        ("paper", 8, 80, (8, "vision")),  # 92 GB.
        ("large", 8, 80, (8, "vision")),
        ("paper", 8, 45, (8, "batched")),  # 62 GB.
        ("lora", 1, 47, (8, "batched")),  # 52 GB.
        ("lora", 1, 23.48, (4, "batched")),  # 26.5 GB.
        ("paper", 1, 24, (1, True)),  # Nothing fits.
    ],
)
def test_the_fewest_passes_come_first_and_then_the_least_recomputation(preset, gpus, gigabytes, plan):
    assert chosen(preset, gpus, gigabytes) == plan


def test_what_the_user_set_is_kept_and_the_other_is_fitted_to_it():
    assert chosen("paper", 8, 80, {"batch.micro_lanes": 2}) == (2, False)
    assert chosen("paper", 8, 80, {"runtime.recompute": "false"}) == (4, False)


def test_a_mistyped_recompute_lists_every_kind_of_value():
    with pytest.raises(EvoSceneError, match=r"boolean.*'vision' or 'batched'"):
        tiny({"runtime.recompute": "vlm"})


def gradients(model, batch, precision):
    with torch.autocast("cpu", torch.bfloat16, precision == "bf16"):
        errors = model(batch, torch.ones(4, 4, model.arch.backbone.width)).losses
    errors.sum().backward()
    return {name: weight.grad for name, weight in named_weights(model).items() if weight.grad is not None}


@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize(
    ("recompute", "precision", "limit"),
    [("vision", "fp32", 1e-4), ("batched", "fp32", 1e-4), (True, "fp32", 1e-4), (False, "bf16", 0.2)],
)
def test_every_gradient_is_that_of_the_plain_model(store, tmp_path, rank, recompute, precision, limit, compile=False):
    """The plain model is in fp32, keeps all activations, and has peft's own adapters."""
    settings = seeded_checkpoint(tmp_path / "start") | {"lora.rank": rank, "runtime.recompute": recompute}
    settings["loss.action_error"] = "squared"  # Rounding flips the sign of an absolute error near zero.
    with begun([store], tmp_path / "run", settings | {"runtime.compile": compile}) as (trainer, batches):
        model, plain, batch = wake(trainer.state.model), build(trainer.record, CPU), next(batches).batch
        torch.manual_seed(0)
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.01)
        plain.load_state_dict(model.state_dict())
        found, expected = gradients(model, batch, precision), gradients(plain, batch, "fp32")
    assert found.keys() == expected.keys()
    floor = 1e-3 * max(gradient.norm() for gradient in expected.values())
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= limit * max(gradient.norm(), floor), name


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 3])
def test_compiled_gradients_are_those_of_the_plain_model(store, tmp_path, rank):
    test_every_gradient_is_that_of_the_plain_model(store, tmp_path, rank, "batched", "fp32", 1e-3, compile=True)
