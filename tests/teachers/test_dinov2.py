import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from evoscene_schemas.errors import EvoSceneError
from evoscene_teachers import describe, load
from testkit.teachers import write_dinov2
from tests.teachers.goldens import EXACT, IMAGES, relative_error


def stock_patch_tokens(where, registers=0):
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    with torch.no_grad():
        return AutoModel.from_pretrained(where)((IMAGES[0] / 255 - mean) / std).last_hidden_state[:, 1 + registers :]


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("registers", [0, 4])
def test_features_are_the_patch_tokens_of_transformers(tmp_path, registers):
    folder = write_dinov2(tmp_path, registers=registers)
    teacher = load("dinov2", describe("dinov2", {"dinov2": folder}).weights)
    assert relative_error(teacher(IMAGES)[0], stock_patch_tokens(folder, registers)) < EXACT


@pytest.mark.slow
def test_the_released_default():
    description = describe("dinov2")
    assert description.card.weights["dinov2"].hub_id == "facebook/dinov2-small"
    features = load("dinov2", description.weights)(IMAGES)[0]
    assert relative_error(features, stock_patch_tokens("facebook/dinov2-small")) < EXACT


def test_a_setting_that_no_tensor_shows_changes_the_card(tmp_path):
    weights = {"dinov2": write_dinov2(tmp_path)}
    before = describe("dinov2", weights).card
    edit_config(tmp_path, num_attention_heads=4)
    assert describe("dinov2", weights).card != before


def test_a_missing_tensor_is_not_filled_at_random(tmp_path):
    path = write_dinov2(tmp_path) / "model.safetensors"
    save_file({key: value.clone() for key, value in load_file(path).items() if key != "layernorm.bias"}, path)
    with pytest.raises(EvoSceneError, match=r"missing: layernorm\.bias"):
        describe("dinov2", {"dinov2": tmp_path})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mlp_ratio": 2}, "another shape"),
        ({"qkv_bias": False}, "not in config.json"),
        ({"num_hidden_layers": 1}, "config.json is not valid"),
        ({"model_type": "vit"}, "holds a vit model"),
        ({"patch_size": None}, "no readable config.json"),
    ],
)
def test_a_config_that_does_not_fit(tmp_path, changes, message):
    edit_config(write_dinov2(tmp_path), **changes)
    with pytest.raises(EvoSceneError, match=message):
        load("dinov2", {"dinov2": tmp_path})
