"""Our networks against the authors' own code, in float32."""

import shutil

import pytest
import torch

from evoscene_teachers import load
from testkit.teachers import model_config, seeded_weights, write_checkpoint, write_checkpoints
from tests.teachers.goldens import DEPTH, EXACT, IMAGES, THROUGH_THE_SOLVE, WITH_MIRROR, golden_error, relative_error


@pytest.fixture(scope="module", params=["tiny", pytest.param("full", marks=pytest.mark.slow)])
def size(request):
    return request.param


@pytest.fixture(scope="module")
def weights(size, tmp_path_factory):
    folder = tmp_path_factory.mktemp(size)
    yield write_checkpoints(folder, size)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def lingbot(weights):
    return load("lingbot-depth", weights)


def test_pi3(size, weights):
    features = load("pi3", weights)(WITH_MIRROR if size == "tiny" else IMAGES)
    assert golden_error(features, "pi3", "features", size) < EXACT


def test_moge_before_the_solve(size, lingbot):
    points, mask_logits, scale = lingbot.moge.geometry(IMAGES[0] / 255)
    assert golden_error(points.permute(0, 2, 3, 1), "moge", "points", size) < EXACT
    assert golden_error(mask_logits[:, 0].sigmoid(), "moge", "mask_prob", size) < EXACT
    assert golden_error(scale[:, 0], "moge", "metric_scale", size) < EXACT


def test_moge_depth(size, lingbot):
    assert golden_error(lingbot.moge(IMAGES[0] / 255), "moge", "depth", size) < THROUGH_THE_SOLVE


def test_lingbot_depth_on_a_given_map(size, lingbot):
    features = lingbot.network(IMAGES[0] / 255, DEPTH[0], hide_holes=False)
    assert golden_error(features, "lingbot-depth", "features", size) < EXACT


def test_lingbot_depth_fed_by_moge(size, lingbot):
    assert golden_error(lingbot(IMAGES)[0], "lingbot-depth", "features_chained", size) < THROUGH_THE_SOLVE


def test_lingbot_depth_fed_by_a_sensor(size, lingbot):
    assert golden_error(lingbot(IMAGES, depth=DEPTH)[0], "lingbot-depth", "features_masked", size) < EXACT


def test_pi3_with_two_views(tiny):
    assert golden_error(load("pi3", tiny)(IMAGES[:, :2]), "pi3", "features_two_views") < EXACT


def test_pi3x_is_the_same_trunk_beside_other_branches(tmp_path):
    branches = ["depth_encoder.cls_token", "depth_emb", "ray_embed.proj.bias", "pose_inject_blk.0.norm1.bias"]
    branches += ["metric_token", "metric_decoder.linear_out.bias", "metric_head.bias", "conf_head.output_block.0.bias"]
    path = write_checkpoint(tmp_path, "pi3", tensors=seeded_weights("pi3") | {key: torch.ones(1) for key in branches})
    assert golden_error(load("pi3x", {"pi3x": path})(WITH_MIRROR), "pi3", "features") < EXACT


def test_linear_depth_and_the_other_name_of_the_depth_embedding(tmp_path):
    tensors = {
        key.replace("depth_patch_embed", "depth_mask_patch_embed"): value
        for key, value in seeded_weights("lingbot-depth").items()
    }
    config = model_config("lingbot-depth") | {"remap_depth_in": "linear"}
    path = write_checkpoint(tmp_path, "lingbot-depth", tensors=tensors, config=config)
    network = load("lingbot-depth", {"lingbot-depth": path}, sensor_depth=True).network
    features = network(IMAGES[0] / 255, DEPTH[0], hide_holes=False)
    assert golden_error(features, "lingbot-depth", "features_linear") < EXACT


def test_a_list_of_taps_names_blocks_and_sums_them(tmp_path):
    """The golden's one projection, moved to the second of two taps with the first silenced, gives the golden."""
    tensors = seeded_weights("lingbot-depth")
    for kind in ("weight", "bias"):
        first = f"encoder.output_projections.0.{kind}"
        tensors[f"encoder.output_projections.1.{kind}"], tensors[first] = tensors[first], tensors[first] * 0
    config = model_config("lingbot-depth")
    config["encoder"]["intermediate_layers"] = [1, 3]
    path = write_checkpoint(tmp_path, "lingbot-depth", tensors=tensors, config=config)
    features = load("lingbot-depth", {"lingbot-depth": path}, sensor_depth=True)(IMAGES, depth=DEPTH)
    assert golden_error(features[0], "lingbot-depth", "features_masked") < EXACT


def test_layer_norms_have_upstreams_epsilons(tiny):
    """The goldens are too coarse to show them."""
    epsilons = {
        (name.rpartition(".")[2] in ("query_norm", "key_norm"), module.eps)
        for teacher in ("pi3", "lingbot-depth")
        for name, module in load(teacher, tiny, "meta").named_modules()
        if hasattr(module, "eps")
    }
    assert epsilons == {(True, 1e-5), (False, 1e-6)}


@pytest.mark.parametrize("name", ["pi3", "lingbot-depth", "dinov2"])
def test_a_frame_does_not_depend_on_its_batch(tiny, name):
    teacher = load(name, tiny)
    one_view = WITH_MIRROR[:, :1]
    assert relative_error(teacher(one_view)[1:], teacher(one_view[1:])) < EXACT
