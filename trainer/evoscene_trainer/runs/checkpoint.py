"""Saves and opens checkpoints. Each rank writes its rows of every tensor to one file, and a manifest vouches for all.

FSDP cuts tensors by rows and ranks own runs of lanes, so any number of ranks can read any checkpoint by taking the
rows that it needs. torch.distributed.checkpoint is not used because its metadata is a pickle and it has no checksums.
"""

import fcntl
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.record import Name, Record
from evoscene_trainer.distributed import DistContext, tell
from evoscene_trainer.runs.files import PARTIAL, file_checksum, flush, read_checked_json, write_checked_json
from evoscene_trainer.runs.folder import RunFolder
from evoscene_trainer.runs.record import Position, RunRecord
from evoscene_trainer.runs.scores import Score, best_scores, write_score
from evoscene_trainer.runs.tensors import Tensors

MANIFEST = "checkpoint.json"


class CheckpointManifest(Record):
    """The contents of `checkpoint.json`."""

    step: int
    position: Position
    files: dict[Name, str]  # Each rank's checksum, in order.
    run: str | None = None  # The run's identity.


class TensorShard(NamedTuple):
    """The rows of a tensor that this rank holds."""

    values: Tensor
    first_row: int
    saved: slice = slice(None)  # Of `values`. The ranks share the writing of a tensor that they all hold whole.


def open_checkpoint(
    folder: RunFolder, record: RunRecord, ranks: DistContext, step: int | None = None
) -> CheckpointManifest:
    """Checks every byte of a checkpoint, by default the newest, and returns its manifest. The ranks share the work."""
    steps = folder.saved_steps()
    if not steps:
        raise EvoSceneError(f"{folder.checkpoints} holds no checkpoint. Restore it, or start anew with another --out.")
    wanted_step = step or steps[-1]
    path = folder.checkpoint(wanted_step)
    if step:
        remedy = "Restore it from a copy, or take another step."
    elif len(steps) > 1:
        remedy = f"Restore it from a copy, or move {path} away to go on from step {steps[-2]}."
    else:
        remedy = "Restore it from a copy, or start anew with another --out."
    with ranks.sync_errors():
        manifest = read_checked_json(path / MANIFEST, CheckpointManifest, remedy)
        if manifest.step != wanted_step:
            raise EvoSceneError(f"{path} holds step {manifest.step}. {remedy}")
        if manifest.run != record.identity:
            raise EvoSceneError(f"{path} belongs to another run than {folder.path}. Move it back to its own.")
        for name in list(manifest.files)[ranks.rank :: ranks.world_size]:
            file = _rank_file(path, name)
            if not file.exists() or file_checksum(file) != manifest.files[name]:
                raise EvoSceneError(f"{file} is missing or damaged. {remedy}")
    return manifest


def saved_tensors(folder: RunFolder, manifest: CheckpointManifest) -> Tensors:
    """Opens a checkpoint's tensors, with the ranks' parts joined."""
    path = folder.checkpoint(manifest.step)
    return Tensors(_rank_file(path, name) for name in manifest.files)


def read_rows(folder: RunFolder, manifest: CheckpointManifest, shards: Mapping[str, TensorShard]) -> None:
    """Fills `shards`, which may be any part of what was saved."""
    saved = saved_tensors(folder, manifest)
    for key, shard in shards.items():
        saved.read(key, shard.values, shard.first_row)


@contextmanager
def held(checkpoint: Path) -> Iterator[None]:
    """Keeps a run that is still training from pruning a checkpoint. Raises FileNotFoundError if it is too late."""
    with (checkpoint / MANIFEST).open("rb") as file:
        with suppress(OSError):  # A copy may lie on a file system with no locks.
            fcntl.flock(file, fcntl.LOCK_SH)
        checkpoint.stat()
        yield


def sweep(folder: RunFolder) -> None:
    """Deletes the checkpoints that are half written or half deleted."""
    for path in folder.checkpoints.glob(f"*{PARTIAL}"):
        with _or_warn(f"{path} could not be deleted"):
            if path.is_symlink():
                path.unlink()  # Whoever moved the checkpoint elsewhere means to keep it.
            else:
                shutil.rmtree(path)


class Saver:
    """Copies the state to the host, and writes it while training goes on. One save is in flight at a time."""

    def __init__(self, folder: RunFolder, record: RunRecord, ranks: DistContext) -> None:
        self._folder = folder
        self._record = record
        self._ranks = ranks
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def save(self, step: int, position: Position, shards: Mapping[str, TensorShard]) -> None:
        """Waits for the save before, and starts this one."""
        self.wait()
        copies = {}
        for key, shard in shards.items():
            copies[key] = shard.values[shard.saved].to("cpu", copy=True, memory_format=torch.contiguous_format)
        self._writing = self._thread.submit(self._write, step, position, copies)

    def add_score(self, score: Score) -> None:
        """Records a validation's score, once the checkpoint of its step has been written."""
        self._thread.submit(self._write_score, score)

    def wait(self) -> None:
        """Waits for the save in flight, and raises if it has failed."""
        writing = self._writing
        self._writing = None
        if writing:
            writing.result()
        self._thread.submit(lambda: None).result()  # Scores are written by the same thread.

    @property
    def has_failed(self) -> bool:
        """Tells without waiting, so that a failure can stop the run now and not a whole interval later."""
        return self._writing is not None and self._writing.done() and self._writing.exception() is not None

    def _write(self, step: int, position: Position, tensors: dict[str, Tensor]) -> None:
        ranks = self._ranks
        partial = self._folder.checkpoint(step).with_suffix(PARTIAL)
        name = f"rank-{ranks.rank:04d}"
        with ranks.sync_errors():
            _write_tensors(tensors, _rank_file(partial, name), step)
            tensors.clear()
            checksum = file_checksum(_rank_file(partial, name))
        checksums = dict(ranks.all_gather_object((name, checksum)))
        manifest = CheckpointManifest(step=step, position=position, files=checksums, run=self._record.identity)
        with ranks.sync_errors():
            if ranks.is_main:
                self._commit(manifest, partial)
                self._prune()

    def _commit(self, manifest: CheckpointManifest, partial: Path) -> None:
        folder = self._folder
        if not all(_rank_file(partial, name).exists() for name in manifest.files):
            raise EvoSceneError(f"{folder.path} is not one folder on all nodes. Put --out on a shared file system.")
        write_checked_json(partial / MANIFEST, manifest)
        flush(partial)
        partial.rename(folder.checkpoint(manifest.step))
        flush(folder.checkpoints)
        folder.write(self._record.replace(saved=True))

    def _write_score(self, score: Score) -> None:
        with _or_warn(f"The score of step {score.step} could not be recorded"):
            write_score(self._folder, score)

    def _prune(self) -> None:
        best_steps = {score.step for score in best_scores(self._folder)}
        for step in self._folder.saved_steps()[: -self._record.config.checkpoint.keep]:
            if step not in best_steps:
                with _or_warn(f"The checkpoint of step {step} could not be pruned"):
                    _discard_unless_held(self._folder.checkpoint(step))
        sweep(self._folder)


@contextmanager
def _or_warn(failure: str) -> Iterator[None]:
    """For housekeeping, which must never stop a run."""
    try:
        yield
    except OSError as error:
        tell(f"warning: {failure} ({error}).")


def _write_tensors(tensors: dict[str, Tensor], file: Path, step: int) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, file)
        file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors lets only its owner read it.
        flush(file)
    except (SafetensorError, OSError) as error:
        raise EvoSceneError(
            f"Step {step} could not be saved in {file.parent} ({error}). Earlier checkpoints are intact: free some "
            "disk space and run the same command."
        ) from None


def _discard_unless_held(checkpoint: Path) -> None:
    with (checkpoint / MANIFEST).open("ab") as file:  # On NFS, only a writer can have a lock to itself.
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:  # The next save tries again.
            return
        except OSError:  # There are no locks here, and so no holder.
            pass
        checkpoint.rename(checkpoint.with_suffix(PARTIAL))  # So that no half-deleted folder looks like a checkpoint.


def _rank_file(checkpoint: Path, name: str) -> Path:
    return checkpoint / f"{name}.safetensors"
