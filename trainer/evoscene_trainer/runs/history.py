"""A run's metrics.jsonl, and the checkpoint that a user means by a path, a step or `best`."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.runs.checkpoint import MANIFEST, CheckpointManifest, held, open_checkpoint
from evoscene_trainer.runs.folder import CHECKPOINT_PREFIX, RECORD, RunFolder
from evoscene_trainer.runs.record import RunRecord

Line = dict[str, Any]
# The one term that every method has. The others' targets move as the model learns.
CRITERION = "val/loss/act_fm"


class Chosen(NamedTuple):
    """A checkpoint that has been checked, and its run."""

    folder: RunFolder
    record: RunRecord
    manifest: CheckpointManifest


def read_lines(folder: RunFolder) -> list[Line]:
    """Reads the whole lines of metrics.jsonl."""
    texts = folder.metrics.read_bytes().splitlines() if folder.metrics.is_file() else []
    lines = []
    for text in texts:
        with suppress(ValueError):  # A kill may have cut the last one.
            lines.append(json.loads(text))
    return lines


def best_line(lines: Iterable[Line], steps: Collection[int]) -> Line | None:
    """Returns the line with the best validation among these steps. Of two equals, it takes the later."""
    judged = [line for line in lines if line["step"] in steps and line.get(CRITERION) is not None]
    return min(judged, key=lambda line: (line[CRITERION], -line["step"]), default=None)


def is_run_or_checkpoint(path: Path) -> bool:
    return (path / RECORD).exists() or (path / MANIFEST).exists()


@contextmanager
def chosen_checkpoint(path: Path, step: str | None, ranks: DistContext) -> Iterator[Chosen]:
    """Checks a checkpoint, and keeps it from being pruned while the block runs.

    `path` is a run or one of its checkpoints. `step` is a number, "best", or None for the newest.
    """
    path = path.expanduser()
    if (path / MANIFEST).exists():
        if step:
            raise EvoSceneError(f"{path} is one checkpoint already. Leave out --step, or give its run.")
        step = path.resolve().name.removeprefix(CHECKPOINT_PREFIX)
        path = path.resolve().parent.parent
    folder = RunFolder(path)
    record = folder.read() if (path / RECORD).exists() else None
    if record is None:
        raise EvoSceneError(
            f"{path} is not a run: it has no {RECORD}. Give the --out of `evoscene-train`, or a checkpoint inside it."
        )
    with ExitStack() as stack:
        with ranks.sync_errors():
            number = _hold(folder, step, stack) if ranks.is_main else None
        manifest = open_checkpoint(folder, record, ranks, ranks.from_main(number))
        yield Chosen(folder, record, manifest)


def _hold(folder: RunFolder, step: str | None, stack: ExitStack) -> int:
    while True:
        number = _number(folder, step)
        with suppress(FileNotFoundError):
            stack.enter_context(held(folder.checkpoint(number)))
        if folder.checkpoint(number).exists():  # Otherwise it was pruned just now, and a newer one is there.
            return number


def _number(folder: RunFolder, step: str | None) -> int:
    steps = folder.saved_steps()
    if not steps:
        raise EvoSceneError(f"{folder.path} has no checkpoint yet. Let `evoscene-train` reach its first.")
    remedy = f"It has steps {', '.join(map(str, steps))}: give one of those."
    if step == "best":
        best = best_line(read_lines(folder), steps)
        if best:
            return best["step"]
        raise EvoSceneError(f"No checkpoint of {folder.path} has a validation in {folder.metrics.name}. {remedy}")
    if step is not None and not (step.isdecimal() and int(step) in steps):
        raise EvoSceneError(f"{folder.path} has no checkpoint of step {step}. {remedy}")
    return int(step or steps[-1])
