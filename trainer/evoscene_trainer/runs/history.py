"""A run's metrics.jsonl, and the checkpoint that a user means by a path, a step or `best`."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.runs.checkpoint import MANIFEST, CheckpointManifest, held, open_checkpoint
from evoscene_trainer.runs.folder import CHECKPOINT_PREFIX, RECORD, RunFolder, RunRecord

Line = dict[str, Any]
# The one term that every method has. The others' targets move as the model learns.
CRITERION = "val/loss/act_fm"


class Chosen(NamedTuple):
    folder: RunFolder
    record: RunRecord
    manifest: CheckpointManifest


def read_lines(folder: RunFolder) -> list[Line]:
    texts = folder.metrics.read_bytes().splitlines() if folder.metrics.is_file() else []
    lines = []
    for text in texts:
        with suppress(ValueError):  # A kill may have cut the last one.
            lines.append(json.loads(text))
    return lines


def best_line(lines: Iterable[Line], steps: Collection[int]) -> Line | None:
    """Of the validations at these steps. Of two equals, the later."""
    judged = (line for line in lines if line["step"] in steps and line.get(CRITERION) is not None)
    return min(judged, key=lambda line: (line[CRITERION], -line["step"]), default=None)


def is_run_or_checkpoint(path: Path) -> bool:
    return (path / RECORD).exists() or (path / MANIFEST).exists()


@contextmanager
def chosen_checkpoint(path: Path, step: str | None, ranks: DistContext) -> Iterator[Chosen]:
    """`path` is a run or one of its checkpoints, and `step` a number or "best". It is checked, and not pruned."""
    path = path.expanduser()
    if (path / MANIFEST).exists():
        if step:
            raise EvoSceneError(f"{path} is one checkpoint already. Leave out --step, or give its run.")
        path, step = path.resolve().parent.parent, path.resolve().name.removeprefix(CHECKPOINT_PREFIX)
    folder = RunFolder(path)
    if not (path / RECORD).exists() or not (record := folder.read()):
        raise EvoSceneError(
            f"{path} is not a run: it has no {RECORD}. Give the --out of `evoscene-train`, or a checkpoint inside it."
        )
    with ExitStack() as stack:
        with ranks.sync_errors():
            number = _hold(folder, step, stack) if ranks.is_main else None
        yield Chosen(folder, record, open_checkpoint(folder, record, ranks, ranks.all_gather_object(number)[0]))


def _hold(folder: RunFolder, step: str | None, stack: ExitStack) -> int:
    while True:
        number = _number(folder, step)
        with suppress(FileNotFoundError):
            stack.enter_context(held(folder.checkpoint(number)))
        if folder.checkpoint(number).exists():  # Otherwise it was pruned just now, and a newer one is there.
            return number


def _number(folder: RunFolder, step: str | None) -> int:
    if not (steps := folder.saved_steps()):
        raise EvoSceneError(f"{folder.path} has no checkpoint yet. Let `evoscene-train` reach its first.")
    remedy = f"It has steps {', '.join(map(str, steps))}: give one of those."
    if step == "best":
        if best := best_line(read_lines(folder), steps):
            return best["step"]
        raise EvoSceneError(f"No checkpoint of {folder.path} has a validation in {folder.metrics.name}. {remedy}")
    if step is not None and not (step.isdecimal() and int(step) in steps):
        raise EvoSceneError(f"{folder.path} has no checkpoint of step {step}. {remedy}")
    return int(step or steps[-1])
