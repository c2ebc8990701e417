"""Finds the checkpoint that a user means by a path, a step or `best`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.runs.checkpoint import MANIFEST, CheckpointManifest, held, open_checkpoint
from evoscene_trainer.runs.folder import RECORD, RunFolder
from evoscene_trainer.runs.record import RunRecord
from evoscene_trainer.runs.scores import best_scores


class Chosen(NamedTuple):
    """A checkpoint that has been checked, and its run."""

    folder: RunFolder
    record: RunRecord
    manifest: CheckpointManifest


def is_run_or_checkpoint(path: Path) -> bool:
    """Tells whether a path is a run's folder or one of its checkpoints."""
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
        path, step = _run_and_step(path)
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


def _run_and_step(checkpoint: Path) -> tuple[Path, str]:
    """Finds the run that lists this very folder. Either the path or the run's `checkpoints` may be a link."""
    for path in (checkpoint.absolute(), checkpoint.resolve()):
        folder = RunFolder(path.parent.parent)
        for step in folder.saved_steps():
            if folder.checkpoint(step).resolve() == checkpoint.resolve():
                return folder.path, str(step)
    raise EvoSceneError(
        f"{checkpoint} is a checkpoint outside its place in a run, and it needs that run's settings and statistics. "
        "Give it as RUN/checkpoints/step-N. To keep one step apart from its run, use `evoscene-policy export`."
    )


def _hold(folder: RunFolder, step: str | None, stack: ExitStack) -> int:
    while True:
        number = _number(folder, step)
        with suppress(FileNotFoundError):
            stack.enter_context(held(folder.checkpoint(number)))
        if number in folder.saved_steps():  # Otherwise it was pruned just now, and a newer one is there.
            return number


def _number(folder: RunFolder, step: str | None) -> int:
    steps = folder.saved_steps()
    if not steps:
        raise EvoSceneError(f"{folder.path} has no checkpoint yet. Let `evoscene-train` reach its first.")
    remedy = f"It has steps {', '.join(map(str, steps))}: give one of those."
    if step == "best":
        best = best_scores(folder)
        if best:
            return best[-1].step
        raise EvoSceneError(f"No checkpoint of {folder.path} has a validation score. {remedy}")
    if step is not None and not (step.isdecimal() and int(step) in steps):
        raise EvoSceneError(f"{folder.path} has no checkpoint of step {step}. {remedy}")
    return int(step or steps[-1])
