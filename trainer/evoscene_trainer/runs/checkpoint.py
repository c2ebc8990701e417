"""Checkpoints: each rank writes its rows of every tensor to one safetensors file, and a sealed JSON vouches for all.

FSDP cuts tensors by rows and ranks own runs of lanes, so any number of ranks can read any checkpoint by taking the
rows that it needs. torch.distributed.checkpoint is not used because its metadata is a pickle and it has no checksums.
"""

import fcntl
import shutil
from collections.abc import Callable, Iterator, Mapping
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
from evoscene_trainer.data.sampler import Position
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.runs.files import PARTIAL, file_checksum, flush, read_checked_json, write_checked_json
from evoscene_trainer.runs.folder import RunFolder, RunRecord
from evoscene_trainer.runs.tensors import Tensors

MANIFEST = "checkpoint.json"


class CheckpointManifest(Record):
    step: int
    position: Position
    files: dict[Name, str]  # Each rank's checksum, in order.
    run: str | None = None  # The run's identity.


class TensorShard(NamedTuple):
    """The part of a tensor that this rank holds."""

    values: Tensor
    first: int
    saved: slice = slice(None)  # Of `values`. The ranks share the writing of a tensor that they all hold whole.


def open_checkpoint(
    folder: RunFolder, record: RunRecord, ranks: DistContext, step: int | None = None
) -> CheckpointManifest:
    """By default the newest, after checking every byte. The ranks share the work."""
    steps = folder.saved_steps()
    if not steps:
        raise EvoSceneError(f"{folder.checkpoints} holds no checkpoint. Restore it, or start anew with another --out.")
    path, earlier = folder.checkpoint(step or steps[-1]), steps[-2:-1]
    way_out = f"move {path} away to go on from step {earlier[0]}" if earlier else "start anew with another --out"
    remedy = f"Restore it from a copy, or {'take another step' if step else way_out}."
    with ranks.sync_errors():
        manifest = read_checked_json(path / MANIFEST, CheckpointManifest, remedy)
        if manifest.step != (step or steps[-1]):
            raise EvoSceneError(f"{path} holds step {manifest.step}. {remedy}")
        if manifest.run != record.identity:
            raise EvoSceneError(f"{path} belongs to another run than {folder.path}. Move it back to its own.")
        for name in list(manifest.files)[ranks.rank :: ranks.world_size]:
            file = _file(path, name)
            if not file.exists() or file_checksum(file) != manifest.files[name]:
                raise EvoSceneError(f"{file} is missing or damaged. {remedy}")
    return manifest


def saved_tensors(folder: RunFolder, manifest: CheckpointManifest) -> Tensors:
    return Tensors(_file(folder.checkpoint(manifest.step), name) for name in manifest.files)


def read_rows(folder: RunFolder, manifest: CheckpointManifest, state: Mapping[str, TensorShard]) -> None:
    """Fills `state`, which may be any part of what was saved."""
    saved = saved_tensors(folder, manifest)
    for key, (values, first, _) in state.items():
        saved.read(key, values, first)


@contextmanager
def held(checkpoint: Path) -> Iterator[None]:
    """Keeps a run that is still training from pruning it. Raises FileNotFoundError if that has just happened."""
    with (checkpoint / MANIFEST).open("rb") as file:
        with suppress(OSError):  # A copy may lie on a file system with no locks.
            fcntl.flock(file, fcntl.LOCK_SH)
        checkpoint.stat()
        yield


def _prune(checkpoint: Path) -> None:
    """Leaves one that is held to the next save."""
    with (checkpoint / MANIFEST).open("ab") as file:  # On NFS, only a writer can have a lock to itself.
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except OSError:  # No locks here, and so no holder.
            pass
        checkpoint.rename(checkpoint.with_suffix(PARTIAL))  # So that no half-deleted folder looks like a checkpoint.


class Saver:
    """Copies the state to the host, then writes it while training goes on. One save is in flight at a time."""

    def __init__(
        self, folder: RunFolder, record: RunRecord, ranks: DistContext, best: Callable[[], int | None]
    ) -> None:
        """`best` names a step that is never pruned."""
        self._folder, self._record, self._ranks, self._best = folder, record, ranks, best
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def save(self, step: int, position: Position, state: Mapping[str, TensorShard]) -> None:
        self.wait()
        copies = {
            key: rows.values[rows.saved].to("cpu", copy=True, memory_format=torch.contiguous_format)
            for key, rows in state.items()
        }
        self._writing = self._thread.submit(self._write, step, position, copies, self._best())

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    @property
    def has_failed(self) -> bool:
        """So that `wait` can raise now, and not a whole interval later."""
        return bool(self._writing and self._writing.done() and self._writing.exception())

    def _write(self, step: int, position: Position, tensors: dict[str, Tensor], best: int | None) -> None:
        ranks, final = self._ranks, self._folder.checkpoint(step)
        partial, name = final.with_suffix(PARTIAL), f"rank-{ranks.rank:04d}"
        with ranks.sync_errors():
            try:
                partial.mkdir(parents=True, exist_ok=True)
                save_file(tensors, _file(partial, name))
                _file(partial, name).chmod(partial.stat().st_mode & 0o666)  # safetensors lets only its owner read it.
                flush(_file(partial, name))
            except (SafetensorError, OSError) as error:
                raise EvoSceneError(
                    f"Step {step} could not be saved in {partial} ({error}). Earlier checkpoints are intact: free some "
                    "disk space and run the same command."
                ) from None
            tensors.clear()
            checksum = file_checksum(_file(partial, name))
        files = dict(ranks.all_gather_object((name, checksum)))
        with ranks.sync_errors():
            if ranks.is_main:
                manifest = CheckpointManifest(step=step, position=position, files=files, run=self._record.identity)
                self._commit(manifest, partial, final, best)

    def _commit(self, manifest: CheckpointManifest, partial: Path, final: Path, best: int | None) -> None:
        folder = self._folder
        if not all(_file(partial, name).exists() for name in manifest.files):
            raise EvoSceneError(f"{folder.path} is not one folder on all nodes. Put --out on a shared file system.")
        write_checked_json(partial / MANIFEST, manifest)
        flush(partial)
        partial.rename(final)
        flush(folder.checkpoints)
        folder.write(self._record.replace(saved=True))
        for old in folder.saved_steps()[: -self._record.config.checkpoint.keep]:
            if old != best:
                _prune(folder.checkpoint(old))
        sweep(folder)


def sweep(folder: RunFolder) -> None:
    for path in folder.checkpoints.glob(f"*{PARTIAL}"):
        shutil.rmtree(path)


def _file(checkpoint: Path, name: str) -> Path:
    return checkpoint / f"{name}.safetensors"
