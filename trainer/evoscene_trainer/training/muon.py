"""Muon: a matrix moves along its momentum with all singular values set near one.

Faint directions then move as fast as strong ones, which shortens the plateau before a small model starts to use its
prior. Matrices of one shape are stacked, since `torch.optim.Muon` takes them one by one and in bf16, which is slow on
a CPU.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from evoscene_trainer.config.schema import OptimizerConfig

NARROWEST = 32  # Thinner matrices read or write the robot's few dimensions.
NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.775, 2.0315), 5
ADAM_RMS = 0.2  # The usual size of AdamW's update, so that one learning rate serves both.

Matrices = Float[Tensor, "matrix rows columns"]


def same_shaped_matrices(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """The names of the linear layers' weights, by shape."""
    groups = defaultdict(list)
    for name, tensor in tensors.items():
        is_linear = name.endswith(".weight") and tensor.ndim == 2 and ".embed_tokens." not in name
        if is_linear and min(tensor.shape) >= NARROWEST:
            groups[tensor.shape].append(name)
    return list(groups.values())


def step(
    weights: Sequence[Tensor],
    means: Sequence[Tensor],
    gradients: Matrices,
    rate: float,
    settings: OptimizerConfig,
    finite: Bool[Tensor, ""],
) -> None:
    """With Nesterov momentum, in place. Unless `finite`, nothing changes."""
    momentum, before, old_means = settings.betas[0], torch.stack(list(weights)), torch.stack(list(means))
    new_means = gradients.lerp(old_means, momentum)
    update = orthogonalised(gradients.lerp(new_means, momentum)) * ADAM_RMS * math.sqrt(max(before.shape[1:]))
    after = before - rate * (update + settings.weight_decay * before)
    for tensors, old, new in ((weights, before, after), (means, old_means, new_means)):
        for tensor, values in zip(tensors, torch.where(finite, new, old), strict=True):
            tensor.copy_(values)


def orthogonalised(matrices: Matrices) -> Matrices:
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    (first, third, fifth), x = NEWTON_SCHULZ, matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=third, alpha=fifth), x, beta=first)
    return x
