"""A run's folder: its files, its checkpoints and its lock."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import xxhash
from tokenizers import Tokenizer

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.policy.prompt import parse_tokenizer
from evoscene_trainer.runs.files import PARTIAL, file_checksum, read_checked_json, write_checked_json, write_whole
from evoscene_trainer.runs.record import RunRecord

RECORD = "run.json"
TOKENIZER = "tokenizer.json"
LOCK = ".lock"
CHECKPOINT_PREFIX = "step-"
ALLOWED_IN_A_NEW_FOLDER = {LOCK, RECORD + PARTIAL, "lost+found"}


def tokenizer_checksum(tokenizer: Tokenizer) -> str:
    """Returns the checksum that the tokenizer's file will have."""
    return xxhash.xxh3_128_hexdigest(tokenizer.to_str().encode())


class RunFolder:
    """The paths of a run, whether or not it exists yet."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.pictures = self.path / "pictures"
        self.checkpoints = self.path / "checkpoints"

    def read(self) -> RunRecord | None:
        """Reads the run's record. Returns None for a folder that is empty or absent, and refuses any other."""
        if (self.path / RECORD).exists():
            return read_checked_json(self.path / RECORD, RunRecord, "Restore it from a copy, or give another --out.")
        if not self.path.exists():
            return None
        if self.path.is_file() or any(entry.name not in ALLOWED_IN_A_NEW_FOLDER for entry in self.path.iterdir()):
            raise EvoSceneError(f"{self.path} is not a run and not an empty folder. Give another --out.")
        return None

    def write(self, record: RunRecord, tokenizer: Tokenizer | None = None) -> None:
        """Writes the run's record, and its tokenizer if one is given."""
        write_checked_json(self.path / RECORD, record)
        if tokenizer:
            write_whole(self.path / TOKENIZER, tokenizer.to_str())

    def read_tokenizer(self, record: RunRecord) -> Tokenizer:
        """Reads the tokenizer, after checking it against the record."""
        path = self.path / TOKENIZER
        if not path.exists() or file_checksum(path) != record.tokenizer:
            raise EvoSceneError(f"{path} is missing or damaged. Restore it from a copy.")
        return parse_tokenizer(path.read_text(encoding="utf-8"))

    def checkpoint(self, step: int) -> Path:
        """Returns the folder of a step's checkpoint."""
        return self.checkpoints / f"{CHECKPOINT_PREFIX}{step:06d}"

    def saved_steps(self) -> list[int]:
        """Lists the steps of the finished checkpoints, oldest first."""
        steps = []
        for path in self.checkpoints.glob(f"{CHECKPOINT_PREFIX}*"):
            number = path.name.removeprefix(CHECKPOINT_PREFIX)
            if number.isdecimal() and path == self.checkpoint(int(number)):
                steps.append(int(number))
        return sorted(steps)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other trainers out. A start that is refused leaves no folder behind.

        The system releases the lock when its process dies, so a killed run never blocks the next.
        """
        new_folders = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise EvoSceneError(
                f"Another process is training in {self.path}. Stop it, or give another --out."
            ) from None
        with lock:
            try:
                yield
            finally:
                if not (self.path / RECORD).exists():
                    self._remove(new_folders)

    def _remove(self, empty_folders: list[Path]) -> None:
        with suppress(OSError):
            (self.path / LOCK).unlink()
            for path in empty_folders:
                path.rmdir()
