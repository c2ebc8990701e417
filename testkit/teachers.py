"""Teacher checkpoints with seeded weights, in the official containers."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from testkit.paths import GOLDENS
from testkit.seeded import seeded_state_dict

GOLDEN = GOLDENS / "teachers"
STEMS = {
    "tiny": {"pi3": "pi3-tiny", "lingbot-depth": "lingbot-depth-tiny", "moge": "moge2-tiny"},
    "full": {"pi3": "pi3", "lingbot-depth": "lingbot-depth-vitl", "moge": "moge2-vitb-normal"},
}


def reference_file(network, size, ending):
    return GOLDEN / f"{STEMS[size][network]}.{ending}"


def shapes(network, size="tiny"):
    return json.loads(reference_file(network, size, "keys.json").read_text())


def model_config(network, size="tiny"):
    return json.loads(reference_file(network, size, "config.json").read_text())


def seeded_weights(network, size="tiny"):
    """MoGe-2's golden file replaces a few tensors, without which its shift has no well-defined value."""
    golden = load_file(reference_file(network, size, "golden.safetensors"))
    overrides = {key.removeprefix("override/"): value for key, value in golden.items() if key.startswith("override/")}
    return seeded_state_dict(shapes(network, size)) | overrides


def write_checkpoint(folder, network, size="tiny", tensors=None, config=None):
    path = Path(folder) / network / ("model.safetensors" if network == "pi3" else "model.pt")
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = seeded_weights(network, size) if tensors is None else tensors
    if network == "pi3":
        save_file(tensors, path)
    else:
        torch.save({"model_config": config or model_config(network, size), "model": tensors}, path)
    return path


def write_checkpoints(folder, size="tiny"):
    """The files by network. Tiny features are 256 (pi3) and 128 (lingbot-depth) wide; full size takes 5.5 GB."""
    return {network: write_checkpoint(folder, network, size) for network in STEMS[size]}


def write_dinov2(folder, width=32, patch_size=56, registers=0):
    """A two-block DINOv2 as `transformers` saves it. Its grid has 224 / patch_size tokens a side."""
    from transformers import AutoModel, Dinov2Config, Dinov2WithRegistersConfig

    sizes = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": patch_size}
    config = Dinov2WithRegistersConfig(num_register_tokens=registers, **sizes) if registers else Dinov2Config(**sizes)
    model = AutoModel.from_config(config)
    model.load_state_dict(seeded_state_dict({key: tuple(value.shape) for key, value in model.state_dict().items()}))
    model.save_pretrained(folder)
    return Path(folder)


def hollow_checkpoint(folder, network):
    """Full-size shapes in a small file: every tensor is one number, repeated."""
    tensors = {key: torch.ones(()).expand(shape) for key, shape in shapes(network, "full").items()}
    content = tensors if network == "pi3" else {"model_config": model_config(network, "full"), "model": tensors}
    torch.save(content, folder / network)
    return folder / network
