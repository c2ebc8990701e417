"""Makes the episodes, stores, policies and measurements that the trials need, each of them once."""

import hashlib
import json
import time
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

from filelock import FileLock

from evoscene_demo.closed_loop.recipe import BUILD_OPTIONS, STORES, TEACHER, VARIANTS, Sizes, Trial
from evoscene_demo.commands import as_options, run_command
from evoscene_demo.rollout import FIRST_UNSEEN
from evoscene_demo.training import TRAINING
from evoscene_demo.world.recorder import record
from evoscene_demo.world.tasks import TASKS

PACKAGES = ("schemas", "teachers", "pipeline", "trainer", "client", "demo")
# Every tenth memory episode repeats the task three times, so that training meets longer chains too.
LONG_EVERY = 10
LONG_ROUNDS = 3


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
        self._folder = root / f"{sizes.episodes}-episodes-{sizes.steps}-steps-{sizes.layouts}-layouts"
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
                started = time.perf_counter()
                result = make(folder)
                seconds = time.perf_counter() - started
                draft = folder.with_suffix(".partial")
                draft.write_text(json.dumps({"result": result, "seconds": seconds}))
                draft.replace(result_file)
            return json.loads(result_file.read_text())["result"]

    def store(self, task: str, kind: str, unseen: bool = False) -> Path:
        """Builds one of the `STORES` from a task's training episodes, or from its unseen layouts."""
        episodes = self._episodes(task, unseen)
        options = ("--teacher", TEACHER, *BUILD_OPTIONS, *STORES[kind])
        name = f"{task}/stores/{episodes.name}-{kind}"
        return self._command(name, "evoscene-pipeline", "build-teachers", episodes, *options, "--out")

    def run(self, trial: Trial) -> Path:
        """Trains a trial's model, and returns the folder of the run."""
        variant = VARIANTS[trial.variant]
        store = self.store(trial.task, variant.store)
        settings = as_options({**TRAINING[trial.task], "log.every": 10, **variant.settings})
        options = ("--preset", "tiny", "--steps", self._sizes.steps, "--seed", trial.seed, *settings)
        name = f"{trial.task}/runs/{variant.model}-{trial.seed}"
        return self._command(name, "evoscene-train", store, *options, "--out")

    def policy(self, trial: Trial) -> Path:
        """Exports a trial's run, and returns the folder of the policy."""
        run = self.run(trial)
        return self._command(f"{trial.task}/policies/{run.name}", "evoscene-policy", "export", run)

    def evaluation(self, trial: Trial) -> dict[str, Any]:
        """Returns the report of `evoscene-policy evaluate` on the unseen layouts, with exact features."""
        run = self.run(trial)
        store = self.store(trial.task, "exact", unseen=True)
        name = f"{trial.task}/evaluations/{run.name}"
        folder = self._command(name, "evoscene-policy", "evaluate", run, store, "--device", "cpu", "--out")
        return json.loads((folder / "report.json").read_text())

    def _episodes(self, task: str, unseen: bool) -> Path:
        def record_for_training(folder: Path) -> None:
            for number in range(self._sizes.episodes):
                is_long = task == "memory" and number % LONG_EVERY == LONG_EVERY - 1
                record(folder, number, TASKS[task](number), rounds=LONG_ROUNDS if is_long else 1)

        def record_unseen(folder: Path) -> None:
            for number in range(self._sizes.layouts):
                record(folder, number, TASKS[task](FIRST_UNSEEN + number))

        if unseen:
            return self._fill_once(f"{task}/episodes/unseen", record_unseen)
        return self._fill_once(f"{task}/episodes/train", record_for_training)

    def _command(self, name: str, command: str, *arguments: object) -> Path:
        """Runs a command once, with the folder that it fills added as its last argument."""

        def fill(folder: Path) -> None:
            run_command(command, *arguments, folder, log=folder.with_suffix(".log"))

        return self._fill_once(name, fill)

    def _fill_once(self, name: str, fill: Callable[[Path], None]) -> Path:
        self.run_once(name, fill)
        return self._folder / name
