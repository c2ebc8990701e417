"""Runs the trials, writes their results and prints the tables."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from evoscene_client import Client
from evoscene_demo.closed_loop import probes, tables
from evoscene_demo.closed_loop.recipe import VARIANTS, Sizes, Trial
from evoscene_demo.closed_loop.workshop import Workshop, code_hash
from evoscene_demo.commands import served, use_one_thread
from evoscene_demo.rollout import FIRST_UNSEEN
from evoscene_demo.tasks import TASKS


def benchmark(trials: Sequence[Trial], sizes: Sizes, out: Path, work: Path | None) -> None:
    use_one_thread()
    work = work or out.with_suffix("") / code_hash()
    workshop, layouts = Workshop(work, sizes), range(FIRST_UNSEEN, FIRST_UNSEEN + sizes.layouts)
    print(f"Stores, runs and logs are kept under {work}.")

    def measure(what: str, trial: Trial, probe: Callable[[Client], Any]) -> Any:
        policy = workshop.policy(trial)

        def make(_: Path) -> Any:
            with served(policy) as client:
                return probe(client)

        return workshop.once(f"{trial.task}/{what}/{trial.variant}-{trial.seed}", make)

    results = {}
    out.parent.mkdir(parents=True, exist_ok=True)
    for trial in trials:
        carry = VARIANTS[trial.variant].carry_prior
        probe = partial(probes.roll_out, task=TASKS[trial.task], layouts=layouts, carry_prior=carry)
        results[trial] = measure("success", trial, probe)
        rows = [done._asdict() | {"success": fmean(found["success"])} for done, found in results.items()]
        out.write_text(json.dumps(rows, indent=1))
        print(f"{trial.task}, {trial.variant}, seed {trial.seed}: {rows[-1]['success']:.1%}", flush=True)

    sections = {f"Success on {sizes.layouts} unseen layouts": tables.success_table(results)}
    # The closer looks take one model: the memory task's full one, with the first seed.
    if studied := next((trial for trial in trials if trial[:2] == ("memory", "full")), None):
        drift = measure("drift", studied, partial(probes.drift, layouts=layouts))
        mismatch = measure("mismatch", studied, partial(probes.disturbances, layouts=layouts))
        sections["Teacher features on the same layouts"] = tables.anchor_table({studied: workshop.evaluation(studied)})
        sections["A prior carried for 30 chunks"] = tables.drift_table({studied: drift})
        sections["scene_mismatch as a sign of disturbance"] = tables.mismatch_table({studied: mismatch})
    for title, table in sections.items():
        print(f"\n{title}\n\n{table}")
    print(f"\nBrackets are 95% intervals. The success rates are in {out}.")
