"""Fused AdamW on each rank's own rows, with clipping and the refusal of a non-finite step done on the device."""

import math

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.optim.adamw import adamw

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.config.schema import OptimizerConfig
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.runs.checkpoint import TensorShard
from evoscene_trainer.training import muon
from evoscene_trainer.training.model import local, local_rows

COSINE_FLOOR = 0.1


def learning_rate(settings: OptimizerConfig, step: int, steps: int) -> float:
    """For a step from 1 to `steps`."""
    if step <= settings.warmup:
        return settings.learning_rate * step / settings.warmup
    if settings.schedule == "constant":
        return settings.learning_rate
    decay = (1 + math.cos(math.pi * (step - settings.warmup) / (steps - settings.warmup))) / 2
    return settings.learning_rate * (COSINE_FLOOR + (1 - COSINE_FLOOR) * decay)


class ShardedOptimizer:
    """Its moments exist from the start, so a run that will not fit says so at once and a checkpoint has fixed keys."""

    def __init__(
        self, weights: dict[str, nn.Parameter], settings: OptimizerConfig, ranks: DistContext, done: int
    ) -> None:
        if settings.muon and ranks.world_size > 1:
            raise EvoSceneError(
                "Muon needs whole matrices, and ranks hold rows. Use one device, or optimizer.muon=false."
            )
        self._settings, self._ranks = settings, ranks
        self.is_updating = False  # Still true after an error, if that has left only some weights updated.
        self._weights = {name: weight for name, weight in weights.items() if weight.requires_grad}
        self.moments = {
            f"{moment}/{name}": TensorShard(torch.zeros_like(values), first)
            for name, (values, first, _) in local_rows(self._weights, ranks).items()
            for moment in ("mean", "square")
        }
        self._updates = {name: torch.full((), float(done), device=ranks.device) for name in self._weights}

    def gradients(self) -> dict[str, Tensor]:
        found = {name: local(weight.grad) for name, weight in self._weights.items() if weight.grad is not None}
        return {name: gradient for name, gradient in found.items() if gradient.numel()}

    def step(self, rate: float, loss_is_finite: Bool[Tensor, ""]) -> Float[Tensor, ""]:
        """Returns the gradient's norm before clipping. If that or the loss is not finite, nothing changes."""
        settings, gradients = self._settings, self.gradients()
        norm = self._ranks.all_reduce(nn.utils.get_total_norm(gradients.values()).square()).sqrt()
        shrink, finite = (norm / settings.clip).clamp(min=1), norm.isfinite() & loss_is_finite
        self.is_updating = True
        for names in muon.same_shaped_matrices(gradients) if settings.muon else ():
            weights, means = [local(self._weights[n]) for n in names], [self.moments[f"mean/{n}"].values for n in names]
            muon.step(weights, means, torch.stack([gradients.pop(n) for n in names]) / shrink, rate, settings, finite)
        adamw(
            [local(self._weights[name]) for name in gradients],
            list(gradients.values()),
            [self.moments[f"mean/{name}"].values for name in gradients],
            [self.moments[f"square/{name}"].values for name in gradients],
            [],
            [self._updates[name] for name in gradients],
            fused=True,
            grad_scale=shrink,
            found_inf=(~finite).float(),
            amsgrad=False,
            beta1=settings.betas[0],
            beta2=settings.betas[1],
            lr=rate,
            weight_decay=settings.weight_decay,
            eps=1e-8,
            maximize=False,
        )
        self.is_updating = False
        for weight in self._weights.values():
            weight.grad = None
        return norm
