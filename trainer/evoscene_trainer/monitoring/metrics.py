"""The figures of a run's log: losses, speed and memory."""

import resource
import time
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from evoscene_trainer.distributed import DistContext
from evoscene_trainer.monitoring.flops import FlopCounter, peak_flops
from evoscene_trainer.objective.batch import TERMS
from evoscene_trainer.runs.folder import RunRecord
from evoscene_trainer.training.state import StepResult, ValidationResult


class Monitor:
    """Adds up the steps since the last line, so that a line is a mean over all of them."""

    def __init__(self, record: RunRecord, flops: FlopCounter, ranks: DistContext, epoch_chunks: int) -> None:
        self._config, self._spec, self._flops, self._ranks = record.config, record.policy, flops, ranks
        self._epoch_chunks = epoch_chunks
        self._peak = peak_flops(ranks.device, record.config.runtime.peak_tflops)
        self.restart()

    def restart(self) -> None:
        self._sums, self._counts = np.zeros((2, len(TERMS)))
        self._steps, self._waited, self._work, self._since = 0, 0.0, 0.0, time.perf_counter()

    def add(self, report: StepResult) -> None:
        self._sums += report.losses.sum(dim=(1, 2)).numpy()
        self._counts += report.step.counts
        self._steps += 1
        self._waited += report.waited
        self._work += self._config.batch.chunks * self._flops.per_chunk(report.step.input_ids.shape[-1])

    def line(self, report: StepResult, rate: float) -> dict[str, Any]:
        """Every rank must call this: waiting and memory are those of the worst one."""
        ranks, seconds, chunks = self._ranks, time.perf_counter() - self._since, self._config.batch.chunks
        own = torch.zeros(ranks.world_size, 2)
        own[ranks.rank] = torch.tensor([self._waited / seconds, peak_memory(ranks.device) / 1e9])
        waiting, memory = ranks.all_reduce(own.to(ranks.device)).amax(dim=0).tolist()
        return {
            "step": report.step.number,
            **self._losses("loss", self._sums, self._counts),
            "grad_norm": report.gradient_norm.item(),
            "learning_rate": rate,
            "epoch": report.step.number * chunks / self._epoch_chunks,
            "samples_per_second": self._steps * chunks / seconds,
            "flops_share": self._peak and self._work / seconds / (self._peak * ranks.world_size),
            "data_wait_share": waiting,
            "peak_memory_gb": memory,
        }

    def validation_line(self, result: ValidationResult) -> dict[str, Any]:
        names = [f"{index}_{dimension.name}" for index, dimension in enumerate(self._spec.action.dimensions)]
        return {
            **self._losses("val/loss", result.sums, result.counts),
            "val/action_error": float(result.action_error.mean()),
            **{f"val/action_error/{name}": e for name, e in zip(names, result.action_error.tolist(), strict=True)},
        }

    def _losses(
        self, name: str, sums: Float[np.ndarray, " term"], counts: Float[np.ndarray, " term"]
    ) -> dict[str, float | None]:
        means = {term: float(s / count) if count else None for term, s, count in zip(TERMS, sums, counts, strict=True)}
        total = sum(getattr(self._config.loss, term) * (mean or 0) for term, mean in means.items())
        return {name: total, **{f"{name}/{term}": mean for term, mean in means.items()}}


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
