"""Computes the figures of a run's log: losses, speed and memory."""

import resource
import time
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from evoscene_trainer.distributed import DistContext
from evoscene_trainer.monitoring.flops import FlopCounter, peak_flops
from evoscene_trainer.objective.batch import TERMS
from evoscene_trainer.runs.record import RunRecord
from evoscene_trainer.training.state import StepResult, ValidationResult

Line = dict[str, Any]  # One line of metrics.jsonl.


class Metrics:
    """Adds up the steps since the last line, so that a line is a mean over all of them."""

    def __init__(self, record: RunRecord, flops: FlopCounter, ranks: DistContext, epoch_chunks: int) -> None:
        self._config = record.config
        self._spec = record.policy
        self._flop_counter = flops
        self._ranks = ranks
        self._epoch_chunks = epoch_chunks
        self._peak_flops = peak_flops(ranks.device, record.config.runtime.peak_tflops)
        self.restart()

    def restart(self) -> None:
        """Begins the next line."""
        self._sums = np.zeros(len(TERMS))
        self._counts = np.zeros(len(TERMS))
        self._steps = 0
        self._data_wait = 0.0
        self._flops = 0.0
        self._started_at = time.perf_counter()

    def add(self, result: StepResult) -> None:
        """Counts a step whose tensors are on the host."""
        self._sums += result.losses.sum(dim=(1, 2)).numpy()
        self._counts += result.step.counts
        self._steps += 1
        self._data_wait += result.data_wait
        prompt_length = result.step.input_ids.shape[-1]
        self._flops += self._config.batch.chunks * self._flop_counter.per_chunk(prompt_length)

    def line(self, result: StepResult, rate: float) -> Line:
        """Makes the line of metrics.jsonl that ends with this step. Every rank must call this."""
        seconds = time.perf_counter() - self._started_at
        chunks = self._config.batch.chunks
        wait_share, memory = self._worst_of_ranks(self._data_wait / seconds, peak_memory(self._ranks.device) / 1e9)
        flops_share = None
        if self._peak_flops:
            flops_share = self._flops / seconds / (self._peak_flops * self._ranks.world_size)
        return {
            "step": result.step.number,
            **self._losses("loss", self._sums, self._counts),
            "grad_norm": result.gradient_norm.item(),
            "learning_rate": rate,
            "epoch": result.step.number * chunks / self._epoch_chunks,
            "samples_per_second": self._steps * chunks / seconds,
            "flops_share": flops_share,
            "data_wait_share": wait_share,
            "peak_memory_gb": memory,
        }

    def validation_line(self, result: ValidationResult) -> Line:
        """Makes the figures that a validation adds to its step's line."""
        line = self._losses("val/loss", result.sums, result.counts)
        line["val/action_error"] = float(result.action_error.mean())
        for index, dimension in enumerate(self._spec.action.dimensions):
            line[f"val/action_error/{index}_{dimension.name}"] = float(result.action_error[index])
        return line

    def _worst_of_ranks(self, *values: float) -> list[float]:
        ranks = self._ranks
        by_rank = torch.zeros(ranks.world_size, len(values))
        by_rank[ranks.rank] = torch.tensor(values)
        return ranks.all_reduce(by_rank.to(ranks.device)).amax(dim=0).tolist()

    def _losses(self, name: str, sums: Float[np.ndarray, " term"], counts: Float[np.ndarray, " term"]) -> Line:
        means: Line = {}
        weighted = []
        for term, total, count in zip(TERMS, sums, counts, strict=True):
            mean = float(total / count) if count else None
            means[f"{name}/{term}"] = mean
            weighted.append(getattr(self._config.loss, term) * (mean or 0))
        return {name: sum(weighted), **means}


def peak_memory(device: torch.device) -> int:
    """Returns the most bytes that this process has held, on its GPU or else on the host."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
