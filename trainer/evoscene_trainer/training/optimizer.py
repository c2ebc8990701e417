"""The learning rate's schedule, and the optimiser that updates each rank's own rows."""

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
from evoscene_trainer.training.parallelize import is_sharded, local_part, local_shards

COSINE_FLOOR = 0.1


def learning_rate(settings: OptimizerConfig, step: int, total_steps: int) -> float:
    """Returns the rate of a step from 1 to `total_steps`."""
    if step <= settings.warmup:
        return settings.learning_rate * step / settings.warmup
    if settings.schedule == "constant":
        return settings.learning_rate
    if settings.schedule == "linear":  # The step after the last would have a rate of zero.
        return settings.learning_rate * (total_steps + 1 - step) / (total_steps + 1 - settings.warmup)
    angle = math.pi * (step - settings.warmup) / (total_steps - settings.warmup)
    decay = (1 + math.cos(angle)) / 2
    return settings.learning_rate * (COSINE_FLOOR + (1 - COSINE_FLOOR) * decay)


class ShardedOptimizer:
    """Fused AdamW, with Muon for the hidden matrices if asked.

    It calls PyTorch's functional AdamW, so that clipping and the refusal of a non-finite step happen on the device.
    The moments exist from the start, so a run that will not fit says so at once and a checkpoint has fixed keys.
    """

    def __init__(
        self,
        weights: dict[str, nn.Parameter],
        settings: OptimizerConfig,
        ranks: DistContext,
        start_step: int,
        muon_for_patches: bool = True,
    ) -> None:
        if settings.muon and ranks.world_size > 1:
            raise EvoSceneError(
                "Muon needs whole matrices, and ranks hold rows. Use one device, or optimizer.muon=false."
            )
        self._settings = settings
        self._ranks = ranks
        self._muon_for_patches = muon_for_patches
        self.is_updating = False  # Still true after an error, if that has left only some weights updated.
        self._weights = {name: weight for name, weight in weights.items() if weight.requires_grad}
        self.moments: dict[str, TensorShard] = {}
        self._update_counts: dict[str, Tensor] = {}
        for name, shard in local_shards(self._weights, ranks).items():
            for moment in ("mean", "square"):
                self.moments[f"{moment}/{name}"] = TensorShard(torch.zeros_like(shard.values), shard.first_row)
            self._update_counts[name] = torch.full((), float(start_step), device=ranks.device)

    def gradients(self) -> dict[str, Tensor]:
        """Returns this rank's rows of each gradient, where it has any."""
        gradients = {}
        for name, weight in self._weights.items():
            if weight.grad is None:
                continue
            gradient = local_part(weight.grad, is_sharded(weight, self._ranks))
            if gradient.numel():
                gradients[name] = gradient
        return gradients

    def step(self, rate: float, loss_is_finite: Bool[Tensor, ""]) -> Float[Tensor, ""]:
        """Updates the weights, and returns the gradient's norm before clipping.

        If that norm or the loss is not finite, nothing changes.
        """
        gradients = self.gradients()
        own_norm = nn.utils.get_total_norm(gradients.values())
        norm = self._ranks.all_reduce(own_norm.square()).sqrt()
        clip_divisor = (norm / self._settings.clip).clamp(min=1)
        is_finite = norm.isfinite() & loss_is_finite

        self.is_updating = True
        if self._settings.muon:
            for names in muon.same_shaped_matrices(gradients, self._muon_for_patches):
                stacked = torch.stack([gradients.pop(name) for name in names]) / clip_divisor
                muon.step(self._local(names), self._moment("mean", names), stacked, rate, self._settings, is_finite)
        self._adamw(gradients, rate, clip_divisor, is_finite)
        self.is_updating = False

        for weight in self._weights.values():
            weight.grad = None
        return norm

    def _adamw(self, gradients: dict[str, Tensor], rate: float, clip_divisor: Tensor, is_finite: Tensor) -> None:
        names = list(gradients)
        adamw(
            self._local(names),
            list(gradients.values()),
            self._moment("mean", names),
            self._moment("square", names),
            [],
            [self._update_counts[name] for name in names],
            fused=True,
            grad_scale=clip_divisor,
            found_inf=(~is_finite).float(),
            amsgrad=False,
            beta1=self._settings.betas[0],
            beta2=self._settings.betas[1],
            lr=rate,
            weight_decay=self._settings.weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _local(self, names: list[str]) -> list[Tensor]:
        weights = [self._weights[name] for name in names]
        return [local_part(weight, is_sharded(weight, self._ranks)) for weight in weights]

    def _moment(self, moment: str, names: list[str]) -> list[Tensor]:
        return [self.moments[f"{moment}/{name}"].values for name in names]
