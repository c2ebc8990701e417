"""Outputs of the authors' own code on seeded weights, and the inputs that gave them."""

import json

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from testkit.teachers import GOLDEN, reference_file

EXACT = 2e-5
THROUGH_THE_SOLVE = 1e-3

_views = [load_file(GOLDEN / f"inputs.view{view}.safetensors") for view in range(3)]
IMAGES = torch.stack([view["image"] for view in _views])[None]
DEPTH = torch.stack([view["depth"] for view in _views])[None].float()
WITH_MIRROR = torch.cat([IMAGES, IMAGES.flip(-1)])


def relative_error(ours, expected):
    return float((ours - expected).norm() / expected.norm())


def golden_error(ours, network, name, size="tiny"):
    """A golden file keeps every so many values of the flattened output."""
    with safe_open(reference_file(network, size, "golden.safetensors"), "pt") as file:
        layout = json.loads(file.metadata()[name])
        assert list(ours.shape) == layout["shape"]
        error = relative_error(ours.cpu().flatten()[:: layout["stride"]], file.get_tensor(name).flatten())
    print(f"{size} {network} {name}: {error:.1e}")
    return error
