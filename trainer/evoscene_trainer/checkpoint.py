"""Checkpoints: each rank writes its rows of every tensor to one safetensors file, and a sealed JSON vouches for all.

FSDP cuts tensors by rows and ranks own runs of lanes, so any number of ranks can read any checkpoint by taking the
rows that it needs. torch.distributed.checkpoint is not used because its metadata is a pickle and it has no checksums.
"""

import shutil
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.record import Name, Record
from evoscene_trainer.data.lanes import Position
from evoscene_trainer.ranks import Ranks
from evoscene_trainer.run import RunFolder, RunRecord
from evoscene_trainer.sealed import PARTIAL, file_checksum, flush, read_sealed, write_sealed

MANIFEST = "checkpoint.json"


class Manifest(Record):
    step: int
    position: Position
    files: dict[Name, str]  # Each rank's checksum, in order.


class Rows(NamedTuple):
    """The part of a tensor that this rank holds."""

    values: Tensor
    first: int
    saved: slice = slice(None)  # Of `values`. The ranks share the writing of a tensor that they all hold whole.


def open_checkpoint(folder: RunFolder, ranks: Ranks) -> Manifest:
    """The newest, after checking every byte. The ranks share the work."""
    steps = folder.saved_steps()
    if not steps:
        raise EvoSceneError(f"{folder.checkpoints} holds no checkpoint. Restore it, or start anew with another --out.")
    path = folder.checkpoint(steps[-1])
    way_out = f"move {path} away to go on from step {steps[-2]}" if len(steps) > 1 else "start anew with another --out"
    remedy = f"Restore it from a copy, or {way_out}."
    with ranks.together():
        manifest = read_sealed(path / MANIFEST, Manifest, remedy)
        if manifest.step != steps[-1]:
            raise EvoSceneError(f"{path} holds step {manifest.step}. {remedy}")
        for name in list(manifest.files)[ranks.rank :: ranks.count]:
            file = _file(path, name)
            if not file.exists() or file_checksum(file) != manifest.files[name]:
                raise EvoSceneError(f"{file} is missing or damaged. {remedy}")
    return manifest


def read_rows(folder: RunFolder, manifest: Manifest, state: Mapping[str, Rows]) -> None:
    """Fills `state`, which may be any part of what was saved."""
    passed = dict.fromkeys(state, 0)
    for name in manifest.files:
        with safe_open(_file(folder.checkpoint(manifest.step), name), "pt") as file:
            for key, (values, first, _) in state.items():
                saved = file.get_slice(key)
                begin, passed[key] = passed[key], passed[key] + saved.get_shape()[0]
                start, stop = max(first, begin), min(first + len(values), passed[key])
                if start < stop and values.numel():
                    values[start - first : stop - first].copy_(saved[start - begin : stop - begin])


class Saver:
    """Copies the state to the host, then writes it while training goes on. One save is in flight at a time."""

    def __init__(self, folder: RunFolder, record: RunRecord, ranks: Ranks) -> None:
        self._folder, self._record, self._ranks = folder, record, ranks
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def save(self, step: int, position: Position, state: Mapping[str, Rows]) -> None:
        self.wait()
        copies = {
            key: rows.values[rows.saved].to("cpu", copy=True, memory_format=torch.contiguous_format)
            for key, rows in state.items()
        }
        self._writing = self._thread.submit(self._write, step, position, copies)

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def check(self) -> None:
        """Raises now if the save in flight has failed, and not a whole interval later."""
        if self._writing and self._writing.done():
            self.wait()

    def _write(self, step: int, position: Position, tensors: dict[str, Tensor]) -> None:
        ranks, final = self._ranks, self._folder.checkpoint(step)
        partial, name = final.with_suffix(PARTIAL), f"rank-{ranks.rank:04d}"
        with ranks.together():
            try:
                partial.mkdir(parents=True, exist_ok=True)
                save_file(tensors, _file(partial, name))
                flush(_file(partial, name))
            except (SafetensorError, OSError) as error:
                raise EvoSceneError(
                    f"Step {step} could not be saved in {partial} ({error}). Earlier checkpoints are intact: free some "
                    "disk space and run the same command."
                ) from None
            tensors.clear()
            checksum = file_checksum(_file(partial, name))
        files = dict(ranks.exchange((name, checksum)))
        with ranks.together():
            if ranks.leads:
                self._commit(Manifest(step=step, position=position, files=files), partial, final)

    def _commit(self, manifest: Manifest, partial: Path, final: Path) -> None:
        folder = self._folder
        if not all(_file(partial, name).exists() for name in manifest.files):
            raise EvoSceneError(f"{folder.path} is not one folder on all nodes. Put --out on a shared file system.")
        write_sealed(partial / MANIFEST, manifest)
        flush(partial)
        partial.rename(final)
        flush(folder.checkpoints)
        folder.write(self._record.replace(saved=True))
        for old in map(folder.checkpoint, folder.saved_steps()[: -self._record.config.checkpoint.keep]):
            old.rename(old.with_suffix(PARTIAL))  # So that no half-deleted folder looks like a checkpoint.
        sweep(folder)


def sweep(folder: RunFolder) -> None:
    for path in folder.checkpoints.glob(f"*{PARTIAL}"):
        shutil.rmtree(path)


def _file(checkpoint: Path, name: str) -> Path:
    return checkpoint / f"{name}.safetensors"
