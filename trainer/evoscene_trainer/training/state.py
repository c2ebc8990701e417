"""All that training changes, which is the weights, the optimiser and each lane's prior, and the step that does it."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from evoscene_trainer.data.loader import Loader, MicroBatch
from evoscene_trainer.data.steps import Step
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.objective.batch import TERMS
from evoscene_trainer.objective.objective import FeaturePreview
from evoscene_trainer.runs.checkpoint import TensorShard
from evoscene_trainer.runs.record import RunRecord
from evoscene_trainer.training.model import build, named_weights
from evoscene_trainer.training.optimizer import ShardedOptimizer
from evoscene_trainer.training.parallelize import keep_gathered, local_shards, speed_up


class StepResult(NamedTuple):
    """What a step gave on the global batch. Its tensors are on the device until `on_host` fetches them."""

    step: Step
    losses: Float[Tensor, "term unroll lane"]
    gradient_norm: Float[Tensor, ""]
    data_wait: float  # Seconds.

    def on_host(self) -> "StepResult":
        return self._replace(losses=self.losses.cpu(), gradient_norm=self.gradient_norm.cpu())

    def is_finite(self) -> bool:
        return bool(self.losses.isfinite().all() and self.gradient_norm.isfinite())


class ValidationResult(NamedTuple):
    """The held-out losses, as sums and the counts to divide them by, and the error of sampled actions."""

    sums: Float[np.ndarray, " term"]
    counts: Float[np.ndarray, " term"]
    action_error: Float[np.ndarray, " action"]  # Mean absolute, in the robot's units.


class TrainState:
    """The model, its optimiser, and the prior that each of this rank's lanes carries into the next step."""

    def __init__(self, record: RunRecord, loader: Loader, ranks: DistContext, start_step: int) -> None:
        self._config = record.config
        self._spec = record.policy
        self._loader = loader
        self._ranks = ranks
        self.model = build(record, ranks)
        self.recompute = record.config.runtime.recompute or False
        speed_up(self.model, self.recompute, record.config.runtime.compile)
        self._weights = named_weights(self.model)
        self.optimizer = ShardedOptimizer(
            self._weights, record.config.optimizer, ranks, start_step, muon_for_patches=record.recipe > 1
        )
        self._priors = self._zero_priors()
        self._previous_priors = self._priors
        self._loss_weights = np.array([getattr(record.config.loss, term) for term in TERMS])

    def tensors(self) -> dict[str, TensorShard]:
        """Returns what a checkpoint holds, as views that can also be filled from one."""
        lanes = self._loader.lanes
        priors = TensorShard(self._priors.flatten(0, 1)[: len(lanes)], lanes.start)
        return {**local_shards(self._weights, self._ranks), **self.optimizer.moments, "priors": priors}

    def step(self, batches: Iterator[MicroBatch], rate: float) -> StepResult:
        """Runs one step's micro-batches and updates the weights. It never waits for the device."""
        unroll = self._config.batch.unroll
        passes = self._loader.passes
        losses = torch.zeros(len(TERMS), unroll, self._config.batch.lanes, device=self._ranks.device)
        next_priors = torch.empty_like(self._priors)
        data_wait = 0.0
        for index in range(passes):
            keep_gathered(self.model, self._ranks, more_to_come=index + 1 < passes)
            asked_at = time.perf_counter()
            step, lanes, batch = next(batches)
            data_wait += time.perf_counter() - asked_at
            with self._autocast():
                output = self.model(batch, self._priors[index].clone())
            total_loss = output.losses.sum(dim=1) @ self._loss_scales(step)
            total_loss.backward()
            next_priors[index] = output.carried
            by_lane = output.losses.detach().unflatten(1, (unroll, -1))
            losses[:, :, lanes.start : lanes.start + len(lanes)] = by_lane[:, :, : len(lanes)]
        losses = self._ranks.all_reduce(losses)
        gradient_norm = self.optimizer.step(rate, losses.isfinite().all())
        self._previous_priors = self._priors
        self._priors = next_priors
        return StepResult(step, losses, gradient_norm, data_wait)

    def restore_priors(self) -> None:
        """Undoes a step that was not finite, which changed nothing but the priors."""
        self._priors = self._previous_priors

    @torch.no_grad()
    def validate(self, steps: Iterator[Step], read_errors: list[str] | None = None) -> ValidationResult:
        """Measures the losses as in training, and the error of actions that are sampled as on the robot."""
        executed = self._spec.architecture.spacing
        training_priors = self._zero_priors()
        sampling_priors = self._zero_priors()
        sums, counts = np.zeros((2, len(TERMS)))
        error_sums, error_counts = np.zeros((2, len(self._spec.action.dimensions)))
        batches = self._loader.stream(islice(steps, self._config.validation.batches), read_errors=read_errors)
        with closing(batches), self._uncompiled():
            for number, (step, lanes, batch) in enumerate(batches):
                index = number % self._loader.passes
                with self._autocast():
                    losses, training_priors[index] = self.model(batch, training_priors[index])
                    sampled, sampling_priors[index] = self.model.replay(batch, sampling_priors[index])
                errors = self._action_errors(sampled, step, lanes)
                error_sums += errors[:, :, :executed].sum(axis=(0, 1, 2))
                sums += losses.sum(dim=1).cpu().numpy()
                if index == 0:  # These are of the whole step, on all ranks.
                    error_counts += step.has_loss[:, :, :executed].sum(axis=(0, 1, 2))
                    counts += step.counts
        own_totals = torch.tensor([*sums, *error_sums], device=self._ranks.device)
        totals = self._ranks.all_reduce(own_totals).cpu().numpy()
        return ValidationResult(totals[: len(TERMS)], counts, totals[len(TERMS) :] / error_counts)

    @torch.no_grad()
    def preview(self, steps: Iterator[Step], read_errors: list[str] | None = None) -> FeaturePreview | None:
        """Predicts the features of one chunk, from the first step that has targets. Every rank must call this."""
        candidates = islice(steps, self._config.validation.batches)
        with_targets = [step for step in candidates if step.has_targets.any()]
        first_preview = None
        batches = self._loader.stream(with_targets[:1], read_errors=read_errors)
        with closing(batches), self._autocast(), self._uncompiled():
            for _, _, batch in batches:
                preview = self.model.preview(batch)  # All ranks run every pass, since FSDP gathers weights in it.
                if first_preview is None and batch.targets[0].weight[0]:
                    first_preview = preview
        return None if read_errors else first_preview

    def _loss_scales(self, step: Step) -> Float[Tensor, " term"]:
        # FSDP averages over the ranks, and the counts are already those of the global batch.
        scales = self._loss_weights * (step.counts > 0) / step.counts.clip(min=1) * self._ranks.world_size
        return torch.tensor(scales).float().to(self._ranks.device, non_blocking=True)

    def _action_errors(
        self, sampled: Float[Tensor, "chunk horizon width"], step: Step, lanes: range
    ) -> Float[np.ndarray, "unroll lane horizon action"]:
        by_lane = sampled.unflatten(0, (self._config.batch.unroll, -1))
        packed = by_lane[:, : len(lanes)].cpu().numpy()
        actions = self._spec.unpack_actions(packed, step.state[:, lanes])
        return np.abs(actions - step.actions[:, lanes]) * step.has_loss[:, lanes]

    def _zero_priors(self) -> Float[Tensor, "micro_batch lane slot width"]:
        arch = self._spec.architecture
        shape = (self._loader.passes, self._loader.width, *arch.scene_size)
        return torch.zeros(shape, device=self._ranks.device)

    def _uncompiled(self) -> AbstractContextManager:
        """For rare passes of other shapes, which take less time to run than to compile."""
        return torch.compiler.set_stance("force_eager") if self._config.runtime.compile else nullcontext()

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._ranks.device.type, torch.bfloat16, self._config.runtime.precision == "bf16")
