"""A short run of the `lora` preset through the trainer's own loop, and its first step again in plain fp32."""

import shutil
from statistics import fmean

from benchmarks.rows import Row
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.objective.batch import TERMS
from evoscene_trainer.train import train
from testkit.training import begun_with, metrics

MEMORY_GB = 24
ON_24_GB = {"batch.micro_lanes": 4, "runtime.recompute": "batched"}  # What a run chooses on such a card.
LOSS_LIMIT, GRADIENT_LIMIT = 0.02, 0.1


def rows(rig):
    settings = {"steps": rig.by_size(20, 8), "log.every": 1, "optimizer.warmup": 2}
    settings |= rig.by_size(ON_24_GB, {"batch.lanes": 1, "optimizer.learning_rate": 3e-3})
    run = rig.scratch / "run"
    train(rig.training_stores(), run, rig.config("lora", settings))
    lines = metrics(run)
    shutil.rmtree(run)
    quarter = len(lines) // 4
    first, last = (fmean(line["loss"] for line in part) for part in (lines[:quarter], lines[-quarter:]))
    rate = f"{lines[-1]['samples_per_second']:.3g} samples/s"
    yield Row.of_check("learning", last, first, "loss", f"the last quarter of {len(lines)} steps, beside the first")
    yield Row.of_check("memory-lora", lines[-1]["peak_memory_gb"], MEMORY_GB, "GB", rate)

    plain = rig.config("lora", settings | {"runtime.precision": "fp32", "runtime.compile": False})
    with begun_with(plain, rig.training_stores(), run, DistContext(rig.device)) as (trainer, batches):
        report = trainer.state.step(batches, rate=0)
    sums = report.losses.sum(dim=(1, 2)).tolist()
    by_term = zip(TERMS, sums, report.step.counts.tolist(), strict=True)
    error = max(abs(lines[0][f"loss/{term}"] * count / total - 1) for term, total, count in by_term if count)
    yield Row.of_check("error-losses", error, LOSS_LIMIT, "relative error", "bf16 and compiled; the worst term")
    error = abs(lines[0]["grad_norm"] / report.gradient_norm.item() - 1)
    yield Row.of_check("error-gradient", error, GRADIENT_LIMIT, "relative error", "of its norm")
