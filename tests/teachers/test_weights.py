"""Finding, checking and describing checkpoints."""

import hashlib
import shutil
from pathlib import Path

import pytest
import torch

from evoscene_schemas.errors import EvoSceneError
from evoscene_teachers import describe, load, outline
from testkit.teachers import model_config, seeded_weights, write_checkpoint
from tests.teachers.goldens import IMAGES

TEACHER_OF = {"pi3": "pi3", "lingbot-depth": "lingbot-depth", "moge": "lingbot-depth"}


def refusal(weights, network, path):
    """The message, which must be the same whether the checkpoint is described or loaded."""
    messages = set()
    for action in (describe, load):
        with pytest.raises(EvoSceneError) as caught:
            action(TEACHER_OF[network], weights | {network: path})
        messages.add(str(caught.value))
    (message,) = messages
    assert str(path) in message
    return message


def test_the_card_names_hashes_and_no_path(tiny):
    description = describe("lingbot-depth", {network: path.parent for network, path in tiny.items()})
    card = description.card
    assert (card.name, card.role, card.grid, card.width) == ("lingbot-depth", "depth", (16, 16), 128)
    assert description.weights == {network: str(tiny[network]) for network in ("lingbot-depth", "moge")}
    for network, weights in card.weights.items():
        assert (weights.sha256, weights.hub_id) == (hashlib.sha256(tiny[network].read_bytes()).hexdigest(), None)
    assert "tiny-teachers" not in card.model_dump_json()


def test_sensor_depth_makes_another_card(tiny):
    with_moge, with_sensor = (describe("lingbot-depth", tiny, sensor_depth=flag).card for flag in (False, True))
    assert list(with_sensor.weights) == ["lingbot-depth"]
    assert with_sensor.preprocessing != with_moge.preprocessing
    assert describe("pi3", tiny, sensor_depth=True) == describe("pi3", tiny)


def test_relative_paths_come_back_absolute(tiny, monkeypatch):
    monkeypatch.chdir(tiny["pi3"].parents[1])
    assert describe("pi3", {"pi3": "pi3/model.safetensors"}).weights == {"pi3": str(tiny["pi3"])}


def test_outlines_of_the_official_teachers_download_nothing(offline_cache):
    found = [outline(name) for name in ("pi3", "pi3x", "lingbot-depth", "dinov2")]
    assert [(item.role, item.tokens, item.width, item.licence, item.networks) for item in found] == [
        ("3d", 256, 2048, "CC-BY-NC-4.0", ("pi3",)),
        ("3d", 256, 2048, "CC-BY-NC-4.0", ("pi3x",)),
        ("depth", 256, 1024, "Apache-2.0", ("lingbot-depth", "moge")),
        (None, 256, 384, "Apache-2.0", ("dinov2",)),
    ]


def test_outlines_follow_a_local_checkpoint(tiny):
    found = [outline(name, tiny) for name in ("pi3", "lingbot-depth", "dinov2")]
    assert [(item.grid, item.width) for item in found] == [((16, 16), 256), ((16, 16), 128), ((4, 4), 32)]


def test_weights_that_cannot_be_had(offline_cache):
    with pytest.raises(EvoSceneError, match=r"hf download yyfz233/Pi3 .*--weights pi3=FOLDER"):
        load("pi3")


def test_a_cached_download_works_offline(tiny, offline_cache):
    repository, commit = offline_cache / "models--yyfz233--Pi3", "0" * 40
    shutil.copytree(tiny["pi3"].parent, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    description = describe("pi3")
    assert description.card.weights["pi3"].hub_id == "yyfz233/Pi3"
    assert load("pi3", description.weights).width == 256


@pytest.mark.parametrize("where", ["/no/pi3", "./a/pi3", "pi3", "a/b/c", "a/model.pt", "saved/pi3", Path("a/pi3")])
@pytest.mark.parametrize("action", [outline, describe])
def test_a_mistyped_path_is_not_sent_to_the_hub(working_folder, offline_cache, where, action):
    (working_folder / "saved").mkdir()
    with pytest.raises(EvoSceneError, match="no such file or folder"):
        action("pi3", {"pi3": where})


def test_a_folder_without_the_file(tmp_path):
    with pytest.raises(EvoSceneError, match=r"holds no model\.safetensors"):
        load("pi3", {"pi3": tmp_path})


def test_an_unknown_teacher():
    with pytest.raises(EvoSceneError, match="Choose from pi3, pi3x, lingbot-depth, dinov2"):
        outline("moge")


@pytest.mark.parametrize(
    ("network", "key"),
    [
        ("pi3", "decoder.3.attn.k_norm.bias"),
        ("pi3", "encoder.register_tokens"),
        ("lingbot-depth", "encoder.backbone.depth_patch_embed.proj.weight"),
        ("moge", "mask_head.input_blocks.4.bias"),
    ],
)
def test_a_missing_or_misshapen_tensor(tiny, tmp_path, network, key):
    tensors = seeded_weights(network)
    tensors[key] = tensors[key][None]
    assert f"{key} is torch.float32" in refusal(tiny, network, write_checkpoint(tmp_path, network, tensors=tensors))
    del tensors[key]
    assert f"{key} is missing" in refusal(tiny, network, write_checkpoint(tmp_path, network, tensors=tensors))


def test_a_released_size_without_its_last_blocks(tiny, tmp_path):
    def widened(shape):
        return [{128: 1024, 384: 3072, 512: 4096}.get(size, size) for size in shape]

    tensors = {key: torch.ones(()).expand(widened(value.shape)) for key, value in seeded_weights("pi3").items()}
    torch.save(tensors, tmp_path / "short.pt")
    assert "encoder.blocks.2.norm1.weight is missing" in refusal(tiny, "pi3", tmp_path / "short.pt")


@pytest.mark.parametrize(
    ("network", "key"),
    [
        ("pi3", "encoder.blocks.0.attn.q_norm.weight"),
        ("lingbot-depth", "encoder.backbone.register_tokens"),
        ("moge", "neck.res_blocks.1.0.layers.0.weight"),
    ],
)
def test_a_tensor_of_another_architecture(tiny, tmp_path, network, key):
    path = write_checkpoint(tmp_path, network, tensors=seeded_weights(network) | {key: torch.ones(1)})
    assert f"does not have: {key}" in refusal(tiny, network, path)


@pytest.mark.parametrize(
    ("network", "part", "option", "value"),
    [
        ("moge", None, "remap_output", "sinh"),
        ("moge", "neck", "activation", "silu"),
        ("moge", "points_head", "res_block_in_norm", "instance_norm"),
        ("moge", "mask_head", "resamplers", ["conv_transpose"] * 3 + ["nearest"]),
        ("moge", "encoder", "intermediate_layers", [1, 4]),
        ("lingbot-depth", None, "remap_depth_in", "inverse"),
        ("lingbot-depth", "encoder", "img_depth_fuse_mode", "add"),
        ("lingbot-depth", "encoder", "img_mask_ratio", 0.5),
    ],
)
def test_an_option_that_changes_the_result_but_no_tensor(tiny, tmp_path, network, part, option, value):
    config = model_config(network)
    (config[part] if part else config)[option] = value
    assert option in refusal(tiny, network, write_checkpoint(tmp_path, network, config=config))


@pytest.mark.parametrize(("network", "other"), [("pi3", "moge"), ("moge", "lingbot-depth"), ("lingbot-depth", "pi3")])
def test_another_networks_checkpoint(tiny, network, other):
    assert f"cannot be used as the {network} weights" in refusal(tiny, network, tiny[other])


@pytest.mark.parametrize("network", ["pi3", "moge"])
@pytest.mark.parametrize("length", [0, 100_000])
def test_a_cut_file(tiny, tmp_path, network, length):
    (tmp_path / "cut").write_bytes(tiny[network].read_bytes()[:length])
    assert "cut short" in refusal(tiny, network, tmp_path / "cut")


def test_a_pickle_with_objects_is_not_unpickled(tiny, tmp_path):
    path = write_checkpoint(tmp_path, "moge", config=model_config("moge") | {"note": torch.nn.ReLU()})
    assert "objects other than tensors" in refusal(tiny, "moge", path)


def test_a_loaded_teacher_no_longer_reads_its_file(tiny, tmp_path):
    path = Path(shutil.copy(tiny["pi3"], tmp_path))
    teacher = load("pi3", {"pi3": path})
    before = teacher(IMAGES[:, :1])
    path.write_bytes(bytes(path.stat().st_size))
    assert torch.equal(teacher(IMAGES[:, :1]), before)
