"""Makes the episodes, stores, policies and measurements that the trials need, each of them once."""

import hashlib
import json
import os
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

from filelock import FileLock

from evoscene_demo.closed_loop.recipe import STORES, VARIANTS, Sizes, Trial
from evoscene_demo.commands import as_flags, as_options, run_command
from evoscene_demo.datasets import build_options

PACKAGES = ("schemas", "teachers", "pipeline", "trainer", "client", "demo")


def code_hash() -> str:
    """Hashes the source of all EvoScene packages.

    It names the default work folder, so that changed code is never credited with an earlier result.
    """
    digest = hashlib.sha256()
    for name in PACKAGES:
        package = Path(str(files(f"evoscene_{name}")))
        for path in sorted(package.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:8]


class WorkFolder:
    """A folder that keeps the benchmark's finished work. Several processes may share it.

    Each method first makes whatever its result depends on: a policy needs a run, which needs a
    store, which needs episodes.
    """

    def __init__(self, root: Path, sizes: Sizes) -> None:
        given = [f"{size}-{name}" for name, size in sizes._asdict().items() if size]
        self._folder = root / "-".join(given)
        self._sizes = sizes

    def run_once(self, name: str, make: Callable[[Path], Any]) -> Any:
        """Returns the saved result of this name, and calls `make` first if there is none.

        `make` may fill the folder that it is given. If it was interrupted, it is called again.
        """
        folder = self._folder / name
        result_file = folder.with_suffix(".json")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not result_file.exists():
                print(f"{name} ...", flush=True)
                result = make(folder)
                draft = folder.with_suffix(".partial")
                draft.write_text(json.dumps({"result": result}))
                draft.replace(result_file)
            return json.loads(result_file.read_text())["result"]

    def store(self, task: str, kind: str) -> Path:
        """Builds one of the `STORES` from a task's episodes."""
        flags = as_flags({"--episodes": self._sizes.episodes})
        episodes = self._command(f"{task}/episodes", "evoscene-demo", "record", task, *flags, "--out")
        options = as_flags(build_options(task) | STORES[kind])
        arguments = ("build-teachers", episodes, *options, "--no-ray", "--out")
        return self._command(f"{task}/stores/{kind}", "evoscene-pipeline", *arguments)

    def run(self, trial: Trial) -> Path:
        """Trains a trial's model, and returns the folder of the run."""
        variant = VARIANTS[trial.variant]
        store = self.store(trial.task, variant.store)
        flags = as_flags({"--preset": "small", "--seed": trial.seed, "--steps": self._sizes.steps})
        name = f"{trial.task}/runs/{variant.model}-{trial.seed}"
        return self._command(name, "evoscene-train", store, *flags, *as_options(variant.settings), "--out")

    def training_seconds(self, trial: Trial) -> float:
        """Returns the CPU time of the command that finished a trial's run."""
        return json.loads(self.run(trial).with_suffix(".json").read_text())["result"]

    def policy(self, trial: Trial) -> Path:
        """Exports a trial's run, and returns the folder of the policy."""
        run = self.run(trial)
        return self._command(f"{trial.task}/policies/{run.name}", "evoscene-policy", "export", run)

    def rollout(self, trial: Trial, layouts: range) -> dict[str, Any]:
        """Returns the report of `evoscene-policy rollout`, for a task of Meta-World."""
        flags = as_flags({"--env": trial.task, "--seed": layouts.start, "--episodes": len(layouts), "--videos": 1})
        if not VARIANTS[trial.variant].carry_prior:
            flags.append("--reset-prior")
        name = f"{trial.task}/rollouts/{trial.variant}-{trial.seed}"
        return self._report(name, "rollout", self.policy(trial), *flags, "--workers", 1)

    def evaluation(self, trial: Trial) -> dict[str, Any]:
        """Returns the report of `evoscene-policy evaluate` on the run's held-out episodes."""
        run = self.run(trial)
        store = self.store(trial.task, VARIANTS[trial.variant].store)
        return self._report(f"{trial.task}/evaluations/{run.name}", "evaluate", run, store)

    def _report(self, name: str, *arguments: object) -> dict[str, Any]:
        folder = self._command(name, "evoscene-policy", *arguments, "--device", "cpu", "--out")
        return json.loads((folder / "report.json").read_text())

    def _command(self, name: str, command: str, *arguments: object) -> Path:
        """Runs a command once, with the folder that it fills added as its last argument."""

        def fill(folder: Path) -> float:
            before = _cpu_seconds_of_commands()
            run_command(command, *arguments, folder, log=folder.with_suffix(".log"))
            return _cpu_seconds_of_commands() - before

        self.run_once(name, fill)
        return self._folder / name


def _cpu_seconds_of_commands() -> float:
    times = os.times()
    return times.children_user + times.children_system
