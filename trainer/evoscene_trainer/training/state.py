"""All that training changes, the weights, the optimiser and each lane's prior, and the step that changes it."""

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
from evoscene_trainer.runs.folder import RunRecord
from evoscene_trainer.training.model import build, keep_gathered, local_rows, named_weights, speed_up
from evoscene_trainer.training.optimizer import ShardedOptimizer


class StepResult(NamedTuple):
    """Of the global batch. The tensors are still on the device."""

    step: Step
    losses: Float[Tensor, "term unroll lane"]
    gradient_norm: Float[Tensor, ""]
    waited: float  # Seconds, for data.


class ValidationResult(NamedTuple):
    sums: Float[np.ndarray, " term"]
    counts: Float[np.ndarray, " term"]
    action_error: Float[np.ndarray, " action"]  # Mean absolute, in the robot's units.


class TrainState:
    def __init__(self, record: RunRecord, loader: Loader, ranks: DistContext, done: int) -> None:
        self._config, self._spec, self._loader, self._ranks = record.config, record.policy, loader, ranks
        self.model = build(record, ranks)
        self.recompute = record.config.runtime.recompute or False
        speed_up(self.model, self.recompute, record.config.runtime.compile)
        self._weights = named_weights(self.model)
        self.optimizer = ShardedOptimizer(self._weights, record.config.optimizer, ranks, done)
        self._priors = self._earlier_priors = self._no_priors()
        self._loss_weights = np.array([getattr(record.config.loss, term) for term in TERMS])

    def state(self) -> dict[str, TensorShard]:
        """What a checkpoint holds, as views that can also be filled from one."""
        lanes = self._loader.lanes
        priors = TensorShard(self._priors.flatten(0, 1)[: len(lanes)], lanes.start)
        return {**local_rows(self._weights, self._ranks), **self.optimizer.moments, "priors": priors}

    def step(self, batches: Iterator[MicroBatch], rate: float) -> StepResult:
        """Never waits for the device."""
        ranks, sizes, waited = self._ranks, self._config.batch, 0.0
        losses = torch.zeros(len(TERMS), sizes.unroll, sizes.lanes, device=ranks.device)
        carried = torch.empty_like(self._priors)
        for number, prior in enumerate(self._priors, 1):
            keep_gathered(self.model, number < len(self._priors))
            asked = time.perf_counter()
            step, lanes, batch = next(batches)
            waited += time.perf_counter() - asked
            with self._precision():
                outcome = self.model(batch, prior.clone())
            # FSDP averages over the ranks, and the counts are already those of the global batch.
            scales = self._loss_weights * (step.counts > 0) / step.counts.clip(min=1) * ranks.world_size
            (outcome.losses.sum(dim=1) @ torch.tensor(scales).float().to(ranks.device, non_blocking=True)).backward()
            carried[number - 1] = outcome.carried
            by_lane = outcome.losses.detach().unflatten(1, (sizes.unroll, -1))
            losses[:, :, lanes.start : lanes.start + len(lanes)] = by_lane[:, :, : len(lanes)]
        losses = ranks.all_reduce(losses)
        norm = self.optimizer.step(rate, losses.isfinite().all())
        self._earlier_priors, self._priors = self._priors, carried
        return StepResult(step, losses, norm, waited)

    def take_back(self) -> None:
        """After a step that was not finite, which changed nothing but the priors."""
        self._priors = self._earlier_priors

    @torch.no_grad()
    def validate(self, steps: Iterator[Step], unread: list[str] | None = None) -> ValidationResult:
        """The losses as in training, and the error of actions sampled as on the robot, on the sampler's own prior."""
        config, passes, executed = self._config, self._loader.passes, self._spec.architecture.spacing
        taught, sampled = self._no_priors(), self._no_priors()
        sums, counts = np.zeros((2, len(TERMS)))
        distance, compared = np.zeros((2, len(self._spec.action.dimensions)))
        stream = self._loader.stream(islice(steps, config.validation.batches), unread=unread)
        with closing(stream) as batches, self._uncompiled():
            for number, (step, lanes, batch) in enumerate(batches):
                part = number % passes
                with self._precision():
                    losses, taught[part] = self.model(batch, taught[part])
                    packed, sampled[part] = self.model.replay(batch, sampled[part])
                packed = packed.unflatten(0, (config.batch.unroll, -1))[:, : len(lanes)].cpu().numpy()
                actions = self._spec.unpack_actions(packed, step.state[:, lanes])
                misses = np.abs(actions - step.actions[:, lanes]) * step.has_loss[:, lanes]
                distance += misses[:, :, :executed].sum(axis=(0, 1, 2))
                compared += step.has_loss[:, :, :executed].sum(axis=(0, 1, 2)) if part == 0 else 0
                sums += losses.sum(dim=1).cpu().numpy()
                counts += step.counts if part == 0 else 0
        totals = self._ranks.all_reduce(torch.tensor([*sums, *distance], device=self._ranks.device)).cpu().numpy()
        return ValidationResult(totals[: len(TERMS)], counts, totals[len(TERMS) :] / compared)

    @torch.no_grad()
    def preview(self, steps: Iterator[Step], unread: list[str] | None = None) -> FeaturePreview | None:
        """From the first step that has a 3D target. Every rank must call this, and gets a chunk of its own."""
        early = islice(steps, self._config.validation.batches)
        chosen = [step for step in early if step.has_targets.any()][:1]
        found = None
        with closing(self._loader.stream(chosen, unread=unread)) as batches, self._precision(), self._uncompiled():
            for _, _, batch in batches:
                preview = self.model.preview(batch)
                found = found or (preview if batch.targets[0].weight[0] else None)
        return None if unread else found

    def _no_priors(self) -> Float[Tensor, "micro_batch lane slot width"]:
        arch, loader = self._spec.architecture, self._loader
        return torch.zeros(loader.passes, loader.width, arch.slots, arch.backbone.width, device=self._ranks.device)

    def _uncompiled(self) -> AbstractContextManager:
        """For rare passes of other shapes, which take less time to run than to compile."""
        return torch.compiler.set_stance("force_eager") if self._config.runtime.compile else nullcontext()

    def _precision(self) -> torch.autocast:
        return torch.autocast(self._ranks.device.type, torch.bfloat16, self._config.runtime.precision == "bf16")
