"""With the slots off, the model is LingBot-VLA: the vectors were made by its authors' code."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from evoscene_schemas.format.images import resize_image
from evoscene_schemas.format.robot import Dimension
from evoscene_trainer.data.statistics import fit
from evoscene_trainer.objective.batch import Batch
from evoscene_trainer.policy.expert import Flow
from evoscene_trainer.policy.masks import Presence, prefix_visibility, suffix_visibility
from evoscene_trainer.policy.normalisation import Vector, places
from evoscene_trainer.training.model import named_weights
from evoscene_trainer.weights.pretrained import our_name
from testkit.stores import random_episode, write_store
from testkit.training import GOLDEN, PAPER, begun, official_shapes, seeded_checkpoint

INPUTS, OUTPUTS, STAGES, PREPROCESS = (
    load_file(GOLDEN / f"{name}.safetensors") for name in ("tiny.inputs", "tiny.outputs", "tiny.stages", "preprocess")
)
NO_PRIOR = torch.zeros(2, 0, 64)
BATCH = Batch(
    images=INPUTS["image_tiles"].repeat_interleave(4, 2).repeat_interleave(4, 3).movedim(-1, 2),
    input_ids=INPUTS["lang_tokens"],
    present=Presence(INPUTS["img_masks"], INPUTS["lang_masks"]),
    state=INPUTS["state"],
    actions=INPUTS["actions"],
    action_mask=torch.arange(75) < 14,
    is_chain_start=torch.ones(2, dtype=torch.bool),
    weight=torch.ones(2),
    time=INPUTS["time"],
    noise=Flow(INPUTS["noise"], torch.zeros(2, 3, 0, 64)),
    targets=[],
)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """The model that a real run starts with, from a sharded checkpoint in the official layout."""
    root = tmp_path_factory.mktemp("golden")
    write_store(root / "store", [random_episode(2, size=224)], teachers=())
    official = seeded_checkpoint(root / "weights", shards=3) | PAPER | {"model.slots": 0, "model.euler_steps": 10}

    def load(error="squared"):
        with begun([root / "store"], root / "run", official | {"loss.action_error": error}) as (trainer, _):
            return trainer.state.model

    return load


def close(ours, theirs, tolerance):
    assert_close(ours, theirs, atol=tolerance, rtol=0)


def test_masks_and_positions(load):
    arch = load().arch
    prefix, suffix = prefix_visibility(arch, BATCH.present), suffix_visibility(arch, BATCH.present)
    valid = BATCH.present.of_prefix(arch)
    assert torch.equal(prefix.mask[valid], STAGES["attention_mask"][:, :216, :216][valid])
    assert torch.equal(suffix.mask, STAGES["attention_mask"][:, 216:])
    assert torch.equal(torch.cat([prefix.positions, suffix.positions], dim=1), STAGES["position_ids"])


@torch.no_grad()
def test_stages_velocity_and_sampled_actions(load):
    policy, views = load().policy, BATCH.present.views
    close(policy.vision(BATCH.images[views]), STAGES["image_tokens"][views], 5e-5)
    conditioning = policy.expert.condition_on(BATCH.time)
    close(conditioning.embedding[:, 0], STAGES["time_embedding"], 1e-3)
    prefix = policy.observe(BATCH.images, BATCH.input_ids, BATCH.present)
    close(prefix.hidden * BATCH.present.of_prefix(policy.arch)[..., None], STAGES["prefix_hidden"], 5e-5)
    _, context = policy.correct(prefix, NO_PRIOR, BATCH.is_chain_start)
    time = BATCH.time[:, None, None]
    noisy = Flow(time * BATCH.noise.actions + (1 - time) * BATCH.actions, BATCH.noise.scene)
    close(policy.expert(context, BATCH.state, noisy, conditioning).actions, OUTPUTS["velocity"], 1e-3)
    sampled = policy.sample(context, BATCH.state, BATCH.noise, action_mask=torch.ones(75, dtype=torch.bool))
    close(sampled.actions, OUTPUTS["sampled_actions"], 1e-3)


def test_losses_and_gradient_norms(load):
    close(load()(BATCH, NO_PRIOR).losses[0].mean(), OUTPUTS["loss_mse"], 1e-4)
    model = load("l1")
    grouped = model(BATCH._replace(action_mask=INPUTS["joint_mask"][0]), NO_PRIOR)
    close(grouped.losses[0].mean(), OUTPUTS["loss_l1_joint_mask"], 1e-4)
    loss = model(BATCH, NO_PRIOR).losses[0].mean()
    close(loss, OUTPUTS["loss_l1"], 1e-4)
    loss.backward()
    weights = named_weights(model)
    gradients = [weights[our_name(key)].grad for key in sorted(official_shapes("tiny"))]
    norms = torch.tensor([0.0 if gradient is None else gradient.norm() for gradient in gradients])
    assert_close(norms, OUTPUTS["grad_norms"], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("layout", ["flat", "grouped"])
def test_normalisation_and_state_layouts(layout):
    dimensions = [Dimension(name=str(i), kind="gripper" if i in (6, 13) else "position") for i in range(14)]

    def vector(name):
        bounds = zip(PREPROCESS[f"{name}_q01"].tolist(), PREPROCESS[f"{name}_q99"].tolist(), strict=True)
        centre, spread = zip(*(fit(np.repeat(pair, 50), pair, "bounds_99") for pair in bounds), strict=True)
        where = places(dimensions, layout)
        return Vector(signals=[name], dimensions=dimensions, centre=centre, spread=spread, places=where)

    state = vector("state").pack(PREPROCESS["raw_state"].numpy(), 75)
    actions = vector("action").unpack(PREPROCESS["model_actions"].numpy())
    close(torch.tensor(state), PREPROCESS[f"state_{layout}"], 1e-5)
    close(torch.tensor(actions), PREPROCESS[f"robot_actions_{layout}"], 1e-5)


def test_pixels_of_a_camera_frame(load):
    tower = load().policy.vision
    image = torch.tensor(resize_image(PREPROCESS["frame"].numpy(), 224, "stretch")).movedim(-1, 0)
    patches = tower._patches(((image - tower.pixel_statistics[0]) / tower.pixel_statistics[1])[None])
    # From window order to Qwen's row order, with its two equal frames.
    rows = patches.view(2, 2, 4, 4, 4, 3, 1, 196).transpose(1, 2).expand(2, 4, 2, 4, 4, 3, 2, 196).reshape(256, 1176)
    close(rows[::5, ::11], PREPROCESS["pixel_values"], 1e-5)
