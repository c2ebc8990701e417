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
from evoscene_demo.closed_loop.work_folder import WorkFolder, code_hash
from evoscene_demo.commands import serve_policy, use_one_thread
from evoscene_demo.rollout import FIRST_UNSEEN
from evoscene_demo.world.tasks import TASKS


def run_benchmark(trials: Sequence[Trial], sizes: Sizes, out: Path, work: Path | None) -> None:
    """Trains and measures every trial, writes the success rates to `out`, and prints the tables.

    Whatever an earlier call finished under `work` is not done again.
    """
    use_one_thread()
    if work is None:
        work = out.with_suffix("") / code_hash()
    folder = WorkFolder(work, sizes)
    layouts = range(FIRST_UNSEEN, FIRST_UNSEEN + sizes.layouts)
    print(f"Stores, runs and logs are kept under {work}.")

    results = _measure_success(folder, trials, layouts, out)
    sections = {f"Success on {sizes.layouts} unseen layouts": tables.success_table(results)}
    # The closer looks take one model: the memory task's full one, with the first seed.
    for trial in trials:
        if trial.task == "memory" and trial.variant == "full":
            sections |= _closer_looks(folder, trial, layouts)
            break

    for title, table in sections.items():
        print(f"\n{title}\n\n{table}")
    print(f"\nBrackets are 95% intervals. The success rates are in {out}.")


def _measure_success(folder: WorkFolder, trials: Sequence[Trial], layouts: range, out: Path) -> tables.Results:
    """Rolls out each trial's policy. It rewrites `out` after every trial, so a stopped run leaves results."""
    out.parent.mkdir(parents=True, exist_ok=True)
    results = {}
    rows = []
    for trial in trials:
        carry_prior = VARIANTS[trial.variant].carry_prior
        probe = partial(probes.roll_out, task=TASKS[trial.task], layouts=layouts, carry_prior=carry_prior)
        results[trial] = _measure(folder, "success", trial, probe)

        success_rate = fmean(results[trial]["success"])
        rows.append(trial._asdict() | {"success": success_rate})
        out.write_text(json.dumps(rows, indent=1))
        print(f"{trial.task}, {trial.variant}, seed {trial.seed}: {success_rate:.1%}", flush=True)
    return results


def _closer_looks(folder: WorkFolder, trial: Trial, layouts: range) -> dict[str, str]:
    """Studies the prior of one policy, and returns the tables by their titles."""
    drift = _measure(folder, "drift", trial, partial(probes.drift, layouts=layouts))
    mismatch = _measure(folder, "mismatch", trial, partial(probes.disturbances, layouts=layouts))
    evaluation = folder.evaluation(trial)
    return {
        "Teacher features on the same layouts": tables.anchor_table(trial, evaluation),
        "A prior carried for 30 chunks": tables.drift_table(trial, drift),
        "scene_surprise as a sign of disturbance": tables.mismatch_table(trial, mismatch),
    }


def _measure(folder: WorkFolder, name: str, trial: Trial, probe: Callable[[Client], Any]) -> Any:
    """Serves the trial's policy and runs the probe on it, unless that result is already saved."""
    policy = folder.policy(trial)

    def run_probe(_: Path) -> Any:
        with serve_policy(policy) as client:
            return probe(client)

    return folder.run_once(f"{trial.task}/{name}/{trial.variant}-{trial.seed}", run_probe)
