import getpass
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.policy.inference import Engine
from evoscene_trainer.policy.policy import Policy
from evoscene_trainer.runs import files
from evoscene_trainer.runs.folder import RunFolder
from evoscene_trainer.runs.model_card import model_card
from evoscene_trainer.serving.loading import open_policy, prepare_engine
from evoscene_trainer.training.model import load_trained
from testkit.commands import contents, flip_bit
from testkit.hub import Repo, fake_hub
from testkit.serving import observation, policy_command
from testkit.stores import TEACHERS, FakeEpisode, random_episode, write_store
from testkit.training import KEY_FRAMES, begun, run, saved_tensors, seeded_checkpoint

FILES = {
    "README.md",
    "config.json",
    "model.safetensors",
    "statistics.json",
    "tokenizer.json",
}


def two_chunks(policy):
    return np.stack([policy.act(*observation(seed)) for seed in (0, 1)])


def as_trained(run):
    """With nothing merged or joined."""
    model, record, tokenizer, _ = load_trained(run)
    return Policy(Engine(model.policy), record.policy, tokenizer)


def test_an_export_holds_the_policy_and_nothing_of_training(exported, trained):
    assert set(contents(exported)) == {*FILES, "training-heads.safetensors"}
    weights, saved = load_file(exported / "model.safetensors"), saved_tensors(trained, 3)
    assert {name.partition(".")[0] for name in weights} == {
        "vision",
        "embed_tokens",
        "layers",
        "norm",
        "slots",
        "expert",
    }
    assert {f"policy.{name}" for name in weights} == {name for name in saved if name.startswith("policy.")}
    assert all(torch.equal(value, saved[f"policy.{name}"]) for name, value in weights.items())
    assert json.loads((exported / "config.json").read_text())["format_version"] == 2


def test_an_export_names_no_path_user_or_episode(exported, root):
    for name in FILES - {"model.safetensors", "tokenizer.json"}:
        text = (exported / name).read_text()
        assert not any(private in text for private in (root.name, f"/{getpass.getuser()}", "fake/episode")), name


def test_an_export_acts_as_its_run_does(policy, trained):
    actions = two_chunks(policy)
    assert (actions.shape, actions.dtype) == ((2, 4, 14), np.float32)
    assert np.array_equal(actions, two_chunks(open_policy(trained, "cpu")))
    assert actions == pytest.approx(two_chunks(as_trained(trained)), abs=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_lora_is_merged_with_nothing_rounded_away(root, truth, tmp_path, precision):
    settings = {"lora.rank": 4, "optimizer.warmup": 0, "runtime.precision": precision}
    settings |= seeded_checkpoint(tmp_path / "weights")
    run([root / "store"], tmp_path / "run", 2, settings)
    policy_command("export", tmp_path / "run", tmp_path / "policy")
    weights, name = load_file(tmp_path / "policy/model.safetensors"), "layers.0.mlp.up_proj"
    assert not any("lora" in key or "base_layer" in key for key in weights)
    saved = saved_tensors(tmp_path / "run", 2)
    base, a, b = (saved[f"policy.{name}.{part}weight"] for part in ("", "lora_A.default.", "lora_B.default."))
    assert (b @ a).abs().max() > 1e-4
    torch.testing.assert_close(weights[f"{name}.weight"], base + 32 / 4 * b @ a)
    adapted = two_chunks(as_trained(tmp_path / "run"))
    for folder in ("policy", "run"):
        assert two_chunks(open_policy(tmp_path / folder, "cpu")) == pytest.approx(adapted, abs=1e-3)
    assert str(tmp_path) not in (tmp_path / "policy/README.md").read_text()


def test_a_reset_clears_the_prior_and_a_seed_repeats_the_noise(policy):
    first, second = (policy.infer(*observation(0)) for _ in range(2))
    assert not torch.equal(first.scene, second.scene)
    policy.reset(seed=0)
    again = policy.infer(*observation(0))
    assert torch.equal(again.scene, first.scene)
    assert np.array_equal(again.actions, first.actions)


def test_serving_and_training_make_the_same_of_a_camera_frame(tmp_path):
    """The store holds Pillow's resize of the frame, and the policy is given the frame itself."""
    frames, state, text = observation(0)
    stored = [Image.fromarray(frame).resize((28, 28), Image.Resampling.BILINEAR) for frame in frames.values()]
    episode = FakeEpisode(np.array([stored]), np.float32([state]), np.float32([state]), text)
    write_store(tmp_path / "store", [episode], key_frames=(1,))
    with begun([tmp_path / "store"], tmp_path / "run") as (trainer, batches):
        network, batch = trainer.state.model.policy, next(batches).batch
        trained_on = network.observe(batch.images, batch.input_ids, batch.present)
    served = Policy(Engine(network), trainer.record.policy, trainer.tokenizer).infer(frames, state, text)
    torch.testing.assert_close(served.hidden[0], trained_on.hidden[0], atol=1e-4, rtol=0)


def test_half_precision_stays_close(policy, exported):
    exact = two_chunks(policy)
    engine = prepare_engine(open_policy(exported, "cpu").engine.network, half_precision=True, compile=False)
    rounded = two_chunks(Policy(engine, policy.spec, policy.tokenizer))
    assert 0 < np.abs(rounded - exact).max() < 0.05


def test_a_run_in_bf16_is_exported_in_bf16_with_nothing_lost(root, truth, tmp_path):
    run([root / "store"], tmp_path / "run", 1, {"runtime.precision": "bf16"})
    policy_command("export", tmp_path / "run", tmp_path / "policy")
    weights = load_file(tmp_path / "policy/model.safetensors")
    assert weights["layers.0.mlp.up_proj.weight"].dtype == torch.bfloat16
    assert {weights[name].dtype for name in ("norm.weight", "expert.action_out_proj.weight")} == {torch.float32}
    as_in_training, opened = as_trained(tmp_path / "run"), open_policy(tmp_path / "policy", "cpu")
    assert opened.engine.network.layers[0].mlp.up_proj.weight.dtype == torch.float32
    ours, theirs = (
        two_chunks(Policy(Engine(policy.engine.network, half_precision=True), policy.spec, policy.tokenizer))
        for policy in (opened, as_in_training)
    )
    assert ours == pytest.approx(theirs, abs=1e-6)


def test_exporting_again_is_harmless_and_other_files_are_never_replaced(trained, exported, tmp_path):
    before = contents(exported)
    policy_command("export", trained, exported)
    assert contents(exported) == before
    shutil.copytree(exported, tmp_path / "other")
    flip_bit(tmp_path / "other/model.safetensors", -1)
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for out in (tmp_path, tmp_path / "notes.txt", tmp_path / "other"):
        assert "already holds something else" in policy_command("export", trained, out, fails=True)
    assert "is not a run" in policy_command("export", exported, tmp_path / "new", fails=True)
    assert contents(tmp_path) == before
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("name", sorted(FILES - {"README.md"}))
def test_a_damaged_file_is_named(exported, tmp_path, name):
    copy = shutil.copytree(exported, tmp_path / "copy")
    flip_bit(copy / name, 300, bit=0)
    with pytest.raises(EvoSceneError, match=f"{name} is .*damaged"):
        open_policy(copy)


def test_a_newer_format_and_wrong_places_are_refused(trained, exported, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT_VERSION", 99)
        policy_command("export", trained, tmp_path / "newer")
    for where, device, message in [
        (tmp_path / "newer", "cpu", "format version 99"),
        (tmp_path, "cpu", "neither a policy nor a run"),
        (tmp_path / "absent", "cpu", "does not exist"),
        (exported, "gpu", "device gpu cannot be used"),
    ]:
        with pytest.raises(EvoSceneError, match=message):
            open_policy(where, device)


def test_the_card_keeps_names_as_text_and_passes_on_a_teachers_licence(trained):
    record, name = RunFolder(trained).read(), "arm\n```\n<b>bold</b> {size}"
    teachers = {"3d": record.teachers["3d"].replace(licence="CC BY-NC 4.0")}
    card = model_card(record.replace(policy=record.policy.replace(robot=name), teachers=teachers), 3, 10)
    before, facts = card.split("\n```json\n")
    assert json.loads(facts.partition("\n```")[0])["robot"] == name
    assert "bold" not in before
    assert "license: cc-by-nc-4.0" in before
    assert "non-commercial" not in model_card(record, 3, 10)


def test_a_push_is_private_and_loads_back(trained, policy, tmp_path):
    with fake_hub(tmp_path) as hub:
        policy_command("export", trained, tmp_path / "out")
        (tmp_path / "out/notes.txt").write_text("mine")
        policy_command("export", trained, tmp_path / "out", "--push", "me/policy")
        assert hub.repos["models/me/policy"].private
        assert set(hub.repos["models/me/policy"].files) - {".gitattributes"} == {*FILES, "training-heads.safetensors"}
        assert np.array_equal(two_chunks(open_policy("me/policy", "cpu")), two_chunks(policy))
        with pytest.raises(EvoSceneError, match="the Hub gave no such model"):
            open_policy("me/absent")
        run([trained.parent / "store"], tmp_path / "next", 1, {"init.weights": "me/policy"})
        assert RunFolder(tmp_path / "next").read().policy.action == policy.spec.action


def test_a_licence_passes_to_a_policy_that_starts_from_these_weights(root, truth, tmp_path):
    teachers = [TEACHERS[0].replace(licence="CC BY-NC 4.0"), TEACHERS[1]]
    write_store(tmp_path / "store", [random_episode(9)], key_frames=KEY_FRAMES, teachers=teachers)
    run([tmp_path / "store"], tmp_path / "first", 1)
    policy_command("export", tmp_path / "first", tmp_path / "policy")
    run([root / "store"], tmp_path / "second", 1, {"init.weights": str(tmp_path / "policy")})
    policy_command("export", tmp_path / "second", tmp_path / "next")
    assert "license: cc-by-nc-4.0" in (tmp_path / "next/README.md").read_text()


def test_a_public_repository_takes_a_push_only_when_asked(trained, tmp_path):
    with fake_hub(tmp_path) as hub:
        repo = hub.repos["models/me/open"] = Repo(private=False)
        repo.commit({})
        push = ("export", trained, tmp_path / "out", "--push", "me/open")
        assert "is public" in policy_command(*push, fails=True)
        assert not repo.files
        policy_command(*push, "--public")
        assert set(repo.files) == {*FILES, "training-heads.safetensors"}
