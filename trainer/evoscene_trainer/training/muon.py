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
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # The coefficients of the first, third and fifth powers.
ITERATIONS = 5
ADAM_RMS = 0.2  # The usual size of AdamW's update, so that one learning rate serves both.

Matrices = Float[Tensor, "matrix rows columns"]


def same_shaped_matrices(tensors: Mapping[str, Tensor], with_patches: bool) -> list[list[str]]:
    """Groups the names of the linear layers' weights by their shape. The embedding of patches is one too."""
    groups = defaultdict(list)
    for name, tensor in tensors.items():
        is_linear = name.endswith(".weight") and tensor.ndim == 2 and ".embed_tokens." not in name
        is_wide = min(tensor.shape) >= NARROWEST
        if (is_linear and is_wide) or (with_patches and name.endswith(".patch_weight")):
            groups[tensor.shape].append(name)
    return list(groups.values())


def step(
    weights: Sequence[Tensor],
    means: Sequence[Tensor],
    gradients: Float[Tensor, "matrix rows *columns"],
    rate: float,
    settings: OptimizerConfig,
    finite: Bool[Tensor, ""],
) -> None:
    """Updates the weights and their Nesterov momentum in place. Unless `finite`, nothing changes."""
    momentum = settings.betas[0]
    old_weights = torch.stack(list(weights))
    old_means = torch.stack(list(means))
    new_means = gradients.lerp(old_means, momentum)
    direction = orthogonalised(gradients.lerp(new_means, momentum).flatten(2))
    update = (direction * ADAM_RMS * math.sqrt(max(direction.shape[1:]))).reshape_as(old_weights)
    new_weights = old_weights - rate * (update + settings.weight_decay * old_weights)
    _unstack(torch.where(finite, new_weights, old_weights), weights)
    _unstack(torch.where(finite, new_means, old_means), means)


def _unstack(stacked: Matrices, tensors: Sequence[Tensor]) -> None:
    for tensor, values in zip(tensors, stacked, strict=True):
        tensor.copy_(values)


def orthogonalised(matrices: Matrices) -> Matrices:
    """Brings each matrix's singular values near one, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    first, third, fifth = NEWTON_SCHULZ
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        higher_powers = torch.baddbmm(gram, gram, gram, beta=third, alpha=fifth)
        x = torch.baddbmm(x, higher_powers, x, beta=first)
    return x
