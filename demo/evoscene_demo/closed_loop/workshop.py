"""Makes the episodes, stores, policies and measurements that the trials need, each of them once."""

import hashlib
import json
import time
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

from filelock import FileLock

from evoscene_demo.closed_loop.recipe import BUILD, STORES, TEACHER, VARIANTS, Sizes, Trial
from evoscene_demo.commands import as_options, run_command
from evoscene_demo.recorder import record
from evoscene_demo.rollout import FIRST_UNSEEN
from evoscene_demo.tasks import TASKS
from evoscene_demo.training import TRAINING

PACKAGES = ("schemas", "teachers", "pipeline", "trainer", "client", "demo")
LONG_EVERY, LONG_ROUNDS = 10, 3  # Some memory episodes repeat the task, so that training meets longer chains too.


def code_hash() -> str:
    """Names the default work folder, so that changed code is never credited with an earlier result."""
    roots = (Path(str(files(f"evoscene_{name}"))) for name in PACKAGES)
    return hashlib.sha256(b"".join(p.read_bytes() for root in roots for p in sorted(root.rglob("*.py")))).hexdigest()[
        :8
    ]


class Workshop:
    """Several processes may share its folder."""

    def __init__(self, folder: Path, sizes: Sizes) -> None:
        self._folder, self._sizes = folder / "-".join(f"{n}-{what}" for what, n in sizes._asdict().items()), sizes

    def once(self, name: str, make: Callable[[Path], Any]) -> Any:
        """The result of `make`, which may fill the folder that it is given. An interrupted one is called again."""
        folder = self._folder / name
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not (done := folder.with_suffix(".json")).exists():
                print(f"{name} ...", flush=True)
                started, draft = time.perf_counter(), folder.with_suffix(".partial")
                draft.write_text(json.dumps({"result": make(folder), "seconds": time.perf_counter() - started}))
                draft.replace(done)
            return json.loads(done.read_text())["result"]

    def store(self, task: str, kind: str, unseen: bool = False) -> Path:
        episodes = self._episodes(task, unseen)
        options = ("--teacher", TEACHER, *BUILD, *STORES[kind])
        name = f"{task}/stores/{episodes.name}-{kind}"
        return self._command(name, "evoscene-pipeline", "build-teachers", episodes, *options, "--out")

    def run(self, trial: Trial) -> Path:
        variant = VARIANTS[trial.variant]
        settings = as_options({**TRAINING[trial.task], "log.every": 10, **variant.settings})
        options = ("--preset", "tiny", "--steps", self._sizes.steps, "--seed", trial.seed, *settings)
        name = f"{trial.task}/runs/{variant.model}-{trial.seed}"
        return self._command(name, "evoscene-train", self.store(trial.task, variant.store), *options, "--out")

    def policy(self, trial: Trial) -> Path:
        run = self.run(trial)
        return self._command(f"{trial.task}/policies/{run.name}", "evoscene-policy", "export", run)

    def evaluation(self, trial: Trial) -> dict[str, Any]:
        """`evoscene-policy evaluate` on the unseen layouts, with exact features as targets."""
        run, store = self.run(trial), self.store(trial.task, "exact", unseen=True)
        name = f"{trial.task}/evaluations/{run.name}"
        folder = self._command(name, "evoscene-policy", "evaluate", run, store, "--device", "cpu", "--out")
        return json.loads((folder / "report.json").read_text())

    def _episodes(self, task: str, unseen: bool) -> Path:
        def make(folder: Path) -> None:
            for number in range(self._sizes.layouts if unseen else self._sizes.episodes):
                is_long = task == "memory" and not unseen and number % LONG_EVERY == LONG_EVERY - 1
                record(folder, number, TASKS[task](number + unseen * FIRST_UNSEEN), LONG_ROUNDS if is_long else 1)

        name = f"{task}/episodes/{'unseen' if unseen else 'train'}"
        self.once(name, make)
        return self._folder / name

    def _command(self, name: str, command: str, *arguments: object) -> Path:
        """The command's last argument is the folder that it fills."""
        self.once(name, lambda folder: run_command(command, *arguments, folder, log=folder.with_suffix(".log")))
        return self._folder / name
