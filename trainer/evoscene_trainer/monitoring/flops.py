"""Counts the arithmetic that training needs, and looks up what the device could do."""

import torch
from torch import nn

from evoscene_trainer.objective.objective import Objective
from evoscene_trainer.policy.architecture import MERGE
from evoscene_trainer.policy.vision import VisionBlock

# Dense bf16 TFLOP/s from the makers' data sheets. The first name found in the device's counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "B200": 2250, "A100": 312, "4090": 165}


def peak_flops(device: torch.device, tflops: float | None) -> float | None:
    """Returns the device's peak in FLOP/s, from `tflops` or else by its name. None if it is not known."""
    if tflops:
        return tflops * 1e12
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        for model, peak in PEAK_TFLOPS.items():
            if model in name:
                return peak * 1e12
    return None


class FlopCounter:
    """Counts the forward and backward passes of the transformers. Recomputation and the light heads earn no credit."""

    def __init__(self, model: Objective) -> None:
        policy = model.policy
        arch = self._arch = model.arch
        self._language = _per_token(policy.layers)
        self._expert = _per_token(policy.expert.layers)
        self._predictor = _per_token(model.predictor) if arch.slots else 0
        patches = arch.tokens_per_view * MERGE**2
        keys = sum(patches / block.windows for block in model.modules() if isinstance(block, VisionBlock))
        per_patch = _per_token(policy.vision.blocks) + 12 * keys * arch.backbone.vision_width
        self._view = patches * per_patch + arch.tokens_per_view * _per_token(policy.vision.merger)

    def per_chunk(self, prompt_length: int) -> float:
        """Returns the FLOPs of training on one chunk."""
        arch = self._arch
        backbone = arch.backbone
        prefix = arch.prefix_tokens(prompt_length) + arch.slots
        suffix = arch.suffix_tokens
        attended_pairs = prefix**2 + suffix * (prefix + suffix)
        attention = 12 * backbone.layers * backbone.heads * backbone.head_size * attended_pairs
        products = prefix * self._language + suffix * self._expert + (suffix + arch.slots) * self._predictor
        return arch.views * self._view + products + attention


def _per_token(module: nn.Module) -> int:
    """A frozen matrix needs no gradient of its own. The time modulation runs once per chunk, and is left out."""
    flops = 0
    for name, weight in module.named_parameters():
        if weight.ndim == 2 and "layernorm" not in name:
            flops += weight.numel() * (6 if weight.requires_grad else 4)
    return flops
