"""The arithmetic that training needs, against what the device could do."""

import torch
from torch import nn

from evoscene_trainer.objective.objective import Objective
from evoscene_trainer.policy.architecture import MERGE
from evoscene_trainer.policy.vision import VisionBlock

# Dense bf16 TFLOP/s from the makers' data sheets. The first name found in the device's counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "B200": 2250, "A100": 312, "4090": 165}


def peak_flops(device: torch.device, tflops: float | None) -> float | None:
    if not tflops and device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        tflops = next((peak for model, peak in PEAK_TFLOPS.items() if model in name), None)
    return tflops and tflops * 1e12


class FlopCounter:
    """Forward and backward, in the transformer stacks. Recomputation and the light heads earn no credit."""

    def __init__(self, model: Objective) -> None:
        policy, self._arch = model.policy, model.arch
        self._language, self._expert = _per_token(policy.layers), _per_token(policy.expert.layers)
        self._predictor = _per_token(model.predictor) if model.arch.slots else 0
        patches = model.arch.tokens_per_view * MERGE**2
        keys = sum(patches / block.windows for block in model.modules() if isinstance(block, VisionBlock))
        per_patch = _per_token(policy.vision.blocks) + 12 * keys * model.arch.backbone.vision_width
        self._view = patches * per_patch + model.arch.tokens_per_view * _per_token(policy.vision.merger)

    def per_chunk(self, words: int) -> float:
        arch, sizes = self._arch, self._arch.backbone
        prefix = arch.prefix_tokens(words) + arch.slots
        suffix = arch.suffix_tokens
        attention = 12 * sizes.layers * sizes.heads * sizes.head_size * (prefix**2 + suffix * (prefix + suffix))
        products = prefix * self._language + suffix * self._expert + (suffix + arch.slots) * self._predictor
        return arch.views * self._view + products + attention


def _per_token(module: nn.Module) -> int:
    """A frozen matrix needs no gradient of its own. The time modulation runs once per chunk, and is left out."""
    matrices = (weight for name, weight in module.named_parameters() if weight.ndim == 2 and "layernorm" not in name)
    return sum(weight.numel() * (6 if weight.requires_grad else 4) for weight in matrices)
