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
from evoscene_demo.datasets import is_meta_world
from evoscene_demo.rollout import FIRST_UNSEEN
from evoscene_demo.world.tasks import TASKS

PUSH = "metaworld/push-v3"
DRIFT_LAYOUTS = 25  # Each of them takes 42 chunks.


def run_benchmark(trials: Sequence[Trial], sizes: Sizes, out: Path, work: Path | None) -> None:
    """Trains and measures every trial, writes the results to `out`, and prints the tables.

    Whatever an earlier call finished under `work` is not done again.
    """
    use_one_thread()
    if work is None:
        work = out.with_suffix("") / code_hash()
    folder = WorkFolder(work, sizes)
    layouts = range(FIRST_UNSEEN, FIRST_UNSEEN + sizes.layouts)
    print(f"Stores, runs and logs are kept under {work}.")

    out.parent.mkdir(parents=True, exist_ok=True)
    results: dict[Trial, tables.Result] = {}
    rows = []
    for trial in trials:
        results[trial] = _measure_trial(folder, trial, layouts)
        success_rate = fmean(results[trial]["success"])
        rows.append(trial._asdict() | {"success": success_rate})
        out.write_text(json.dumps(rows, indent=1))  # After every trial, so that a stopped run leaves results.
        print(f"{trial.task}, {trial.variant}, seed {trial.seed}: {success_rate:.1%}", flush=True)

    for title, table in tables.all_tables(results).items():
        print(f"\n{title}\n\n{table}")
    print(f"\nEvery policy played the same {sizes.layouts} unseen layouts. The success rates are in {out}.")


def _measure_trial(folder: WorkFolder, trial: Trial, layouts: range) -> tables.Result:
    """Measures a trial's success. The full model of two tasks also gets a closer look."""

    def measure(name: str, probe: Callable[[Client], Any]) -> Any:
        policy = folder.policy(trial)

        def run_probe(_: Path) -> Any:
            with serve_policy(policy) as client:
                return probe(client)

        return folder.run_once(f"{trial.task}/{name}/{trial.variant}-{trial.seed}", run_probe)

    result: tables.Result = {"training_seconds": folder.training_seconds(trial)}
    if is_meta_world(trial.task):
        result["success"] = [episode["success"] for episode in folder.rollout(trial, layouts)["episodes"]]
    else:
        carry_prior = VARIANTS[trial.variant].carry_prior
        roll_out = partial(probes.roll_out, task=TASKS[trial.task], layouts=layouts, carry_prior=carry_prior)
        result["success"] = measure("success", roll_out)

    if trial.variant != "full" or trial.task not in ("memory", PUSH):
        return result
    result["anchors"] = folder.evaluation(trial)["anchors"]
    if trial.task == PUSH:
        from evoscene_demo.meta_world.probes import moved_object  # Meta-World is an optional extra.

        result["disturbances"] = measure("disturbances", partial(moved_object, task="push-v3", layouts=layouts))
    else:
        result["disturbances"] = measure("disturbances", partial(probes.disturbances, layouts=layouts))
        result["drift"] = measure("drift", partial(probes.drift, layouts=layouts[:DRIFT_LAYOUTS]))
    return result
