import json
import math
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.testing import assert_close

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.policy.architecture import Backbone
from evoscene_trainer.policy.prompt import byte_tokenizer, encode_prompts, parse_tokenizer
from evoscene_trainer.training.model import load_trained, named_weights
from evoscene_trainer.weights.pretrained import backbone_of, match
from testkit.full_size import full_size
from testkit.seeded import seeded_state_dict
from testkit.stores import card, random_episode, write_store
from testkit.training import (
    KEY_FRAMES,
    TINY_HEADS,
    as_arguments,
    begun,
    official_shapes,
    run,
    saved_tensors,
    seeded_checkpoint,
    write_checkpoint,
)

NEW = ("policy.slots.", "policy.expert.scene_", "predictor.", "decoder.", "depth_head.", "policy.expert.outlook.")
RAW_OUTPUT = ("projector.proj_out.", "projector.norm_out.")  # Of the depth head: 2,100,224 values, in raw units.
QUERY = "model.qwenvl_with_expert.qwenvl.model.layers.1.self_attn.q_proj.weight"


@pytest.mark.parametrize(
    ("name", "preset", "loaded", "values"),
    [
        ("lingbot-vla-4b", "paper", 1555, 4_197_425_739),
        ("lingbot-vla-4b-depth", "paper", 1574 - 4, 4_217_368_139 - 2_100_224),
        ("lingbot-vla-4b-depth", "large", 1574 - 4, 4_217_368_139 - 2_100_224),
        ("lingbot-vla-4b-depth", "lingbot-vla", 1555, 4_197_425_739),
    ],
)
def test_the_full_size_model_accounts_for_every_released_tensor(name, preset, loaded, values):
    theirs = official_shapes(name)
    model, config = full_size(preset)
    assert backbone_of(theirs, config, name) == Backbone(prompt_gap=8 if "depth" in name else 0)
    ours = {key: list(weight.shape) for key, weight in named_weights(model).items()}
    found = match(theirs, ours, name)
    assert (len(found.loaded), sum(math.prod(theirs[key]) for key in found.loaded.values())) == (loaded, values)
    unused = RAW_OUTPUT if config.model.slots else ("depth_align_head",)
    assert found.skipped == [key for key in sorted(theirs) if any(part in key for part in unused)]
    assert all(key.startswith(NEW) for key in found.new)
    for ours_key, key in found.loaded.items():
        assert ours[ours_key] == [3424 if size == 3420 else size for size in theirs[key]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(QUERY), "lacks policy.layers.1.self_attn.q_proj.weight"),
        (lambda tensors: tensors.pop("model.action_out_proj.bias"), "lacks policy.expert.action_out_proj.bias"),
        (lambda tensors: tensors.update({"model.router.weight": torch.ones(2)}), "unknown tensors model.router.weight"),
        (lambda tensors: tensors.update({QUERY: torch.ones(64, 32)}), f"wrong shape for {QUERY}"),
        (lambda tensors: tensors.clear(), "first version"),
    ],
)
def test_loading_is_strict(store, tmp_path, change, message):
    tensors = seeded_state_dict(official_shapes("tiny"))
    change(tensors)
    with pytest.raises(EvoSceneError, match=message):
        run([store], tmp_path / "run", 1, write_checkpoint(tmp_path / "weights", tensors))


def test_a_cut_download_and_a_missing_path_are_refused(store, tmp_path):
    official = seeded_checkpoint(tmp_path / "weights")
    os.truncate(tmp_path / "weights/model.safetensors", 100_000)
    with pytest.raises(EvoSceneError, match="no readable weights"):
        run([store], tmp_path / "run", 1, official)
    with pytest.raises(EvoSceneError, match="does not exist"):
        run([store], tmp_path / "run", 1, official | {"init.weights": str(tmp_path / "absent")})


@pytest.mark.parametrize(("width", "heads"), [(24, 4), (32, 4), (24, 2)])
def test_a_depth_head_of_the_same_sizes_starts_warm_but_for_its_last_layer(tmp_path, capsys, width, heads):
    teachers = (card("pi3", "3d"), card("lingbot-depth", "depth", width=width))
    write_store(tmp_path / "store", [random_episode(4)], teachers=teachers)
    official = seeded_checkpoint(tmp_path / "weights", "tiny-depth")
    sizes = {"heads.depth_heads": heads, "heads.depth_head_size": 8}
    with begun([tmp_path / "store"], tmp_path / "run", official | sizes) as (trainer, _):
        ours = trainer.state.model.depth_head.reader.to_kv.weight
    theirs = load_file(tmp_path / "weights/model.safetensors")[
        "model.depth_align_head.projector.layers.0.0.to_kv.weight"
    ]
    new = capsys.readouterr().out.partition("Newly initialised")[2]
    assert torch.equal(ours, theirs) == (heads == 4) == ("depth_head.*" not in new)
    assert ("depth_head.to_deviations.weight" in new) == (heads == 4)
    assert "policy.slots.bank" in new and "target_mean" not in new


def test_a_robot_wider_than_the_checkpoint_trains(tmp_path):
    write_store(tmp_path / "store", [random_episode(8, state_width=90, action_width=80)], key_frames=KEY_FRAMES)
    official = seeded_checkpoint(tmp_path / "weights") | {"optimizer.learning_rate": 1e-3, "optimizer.warmup": 0}
    run([tmp_path / "store"], tmp_path / "run", 1, official)
    ours = saved_tensors(tmp_path / "run", 1)
    theirs = load_file(tmp_path / "weights/model.safetensors")["model.state_proj.weight"]
    assert_close(
        ours["policy.expert.state_proj.weight"], torch.nn.functional.pad(theirs, (0, 15)), atol=1.01e-3, rtol=0
    )
    assert ours["policy.expert.action_out_proj.weight"][75:].all()
    assert not ours["policy.vision.blocks.0.mlp.up_proj.weight"][52:].any()  # Padding for tensor cores stays zero.


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Built and saved by transformers."""
    from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

    vision = {"depth": 4, "hidden_size": 32, "intermediate_size": 52, "num_heads": 2, "out_hidden_size": 64}
    text = {"hidden_size": 64, "intermediate_size": 88, "num_hidden_layers": 2, "vocab_size": 256}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
    config = Qwen2_5_VLConfig(vision_config=vision | {"fullatt_block_indexes": [1, 3]}, text_config=text)
    model = Qwen2_5_VLForConditionalGeneration(config).eval()
    model.load_state_dict(seeded_state_dict({key: value.shape for key, value in model.state_dict().items()}))
    folder = tmp_path_factory.mktemp("qwen")
    model.save_pretrained(folder)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return model, {"init.weights": str(folder), "init.tokenizer": str(folder), **TINY_HEADS}


@pytest.mark.parametrize("size", [56, 140, 336])
def test_plain_qwen_loads_and_sees_any_size_as_transformers_does(qwen, tmp_path, capsys, size):
    from transformers import Qwen2VLImageProcessorPil

    reference, settings = qwen
    episode = random_episode(2, size=size, views=1)
    write_store(tmp_path / "store", [episode])
    with begun([tmp_path / "store"], tmp_path / "run", settings) as (trainer, _), torch.no_grad():
        ours = trainer.state.model.policy.vision(torch.tensor(episode.images[0]).movedim(-1, 1))
        inputs = Qwen2VLImageProcessorPil()(images=episode.images[0, 0], do_resize=False, return_tensors="pt")
        theirs = reference.model.visual(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output
    assert_close(ours[0], theirs, atol=5e-5, rtol=0)
    said = capsys.readouterr().out
    assert "Skipped: lm_head.weight" in said
    assert "policy.expert.layers" in said.partition("Newly initialised")[2]


def test_lora_trains_adapters_and_expert_and_resumes_without_the_base_weights(store, tmp_path):
    settings = seeded_checkpoint(tmp_path / "weights") | {"lora.rank": 4, "runtime.precision": "bf16"}
    settings["runtime.recompute"] = True
    base = load_file(tmp_path / "weights/model.safetensors")
    run([store], tmp_path / "run", 1, settings)
    shutil.rmtree(tmp_path / "weights")
    run([store], tmp_path / "run", 2, settings)
    saved = saved_tensors(tmp_path / "run", 2)
    assert torch.equal(saved["policy.layers.1.self_attn.q_proj.weight"], base[QUERY].bfloat16())
    assert "mean/policy.layers.1.self_attn.q_proj.weight" not in saved
    adapters = [value for key, value in saved.items() if key.startswith("policy.") and "lora_B" in key]
    assert len(adapters) == 3 * 7 + 4 * 5
    assert all(adapter.any() for adapter in adapters)
    assert not torch.equal(saved["policy.expert.state_proj.weight"], base["model.state_proj.weight"])
    restored = load_trained(tmp_path / "run").model.policy.layers[1].mlp.up_proj.lora_B["default"].weight
    assert torch.equal(restored, saved["policy.layers.1.mlp.up_proj.lora_B.default.weight"])


@pytest.mark.integration
def test_the_default_hub_ids_load_offline_from_the_cache(store, tmp_path):
    """The cache holds just the files that docs/reproducing.md downloads."""
    seeded_checkpoint(tmp_path / "weights")
    wanted = {"robbyant--lingbot-vla-4b": "model.safetensors", "Qwen--Qwen2.5-VL-3B-Instruct": "tokenizer.json"}
    for repository, file in wanted.items():
        cached = tmp_path / f"hf/hub/models--{repository}"
        (cached / "snapshots" / ("a" * 40)).mkdir(parents=True)
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text("a" * 40)
        shutil.copy(tmp_path / "weights" / file, cached / "snapshots" / ("a" * 40))
    on_cpu = {"runtime.device": "cpu", "runtime.compile": False, "runtime.precision": "fp32", "batch.lanes": 1}
    command = [sys.executable, "-m", "evoscene_trainer", store, "--out", tmp_path / "run", "--steps", "1"]
    offline = {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hf/hub"), "HF_HUB_OFFLINE": "1"}
    arguments = as_arguments(TINY_HEADS | on_cpu | {"validation.batches": 1})
    done = subprocess.run(
        [*command, *arguments], env=os.environ | offline | {"OMP_NUM_THREADS": "1"}, capture_output=True
    )
    assert b"Loaded 163 tensors from robbyant/lingbot-vla-4b" in done.stdout, done.stderr.decode()
    assert json.loads((tmp_path / "run/run.json").read_text())["policy"]["architecture"]["slots"] == 16


def test_the_prompt_is_tokenised_joined_and_never_cut():
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    limited = Tokenizer(models.BPE(vocabulary | {">P": 256}, merges=[(">", "P")]))
    limited.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    limited.enable_truncation(8)
    texts = ["Pick", "<bos>Pick\n", "把碗叠起来" * 40]
    words, real = encode_prompts(parse_tokenizer(limited.to_str()), texts)
    expected = [*(vocabulary[letter] for letter in "<bos"), 256, *(vocabulary[letter] for letter in "ickĊ")]
    assert words[0, real[0]].tolist() == words[1, real[1]].tolist() == expected
    assert real[2].sum() == len("<bos>\n") + len(texts[2].encode())
