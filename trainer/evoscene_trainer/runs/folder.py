"""A run's folder, and the record of what was decided when it started."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import xxhash
from tokenizers import Tokenizer

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import FRAMES
from evoscene_schemas.format.record import Record
from evoscene_schemas.format.teacher import Role, TeacherCard
from evoscene_trainer.config.schema import FREE_TO_CHANGE, Config, is_among
from evoscene_trainer.policy.prompt import parse_tokenizer
from evoscene_trainer.policy.spec import PolicySpec
from evoscene_trainer.runs.files import PARTIAL, file_checksum, read_checked_json, write_checked_json, write_whole

RECORD, TOKENIZER, LOCK = "run.json", "tokenizer.json", ".lock"
CHECKPOINT_PREFIX = "step-"


class StorePin(Record):
    """What a run reads from one store."""

    location: str  # A Hub dataset's holds its commit. Any other store may move.
    shards: dict[str, tuple[str, ...]]  # By column, the start of each tar's SHA-256.
    rows: str  # A hash of the states, actions and instructions.
    teachers: dict[Role, str]
    held_out: tuple[str, ...]
    window: int | None = None  # It decides the order, so it stays when the cache changes.
    instruction: str | None = None  # The text column. In format 1, the config's or the store's first default.
    dropped: tuple[str, ...] = ()  # Episodes that the store drops later stay in the run.
    marks: str | None = None  # Of the training episodes; see data/split.py. Format 1 has none.


class TrainedOn(Record):
    """Enough to tell a store's training episodes from others, with no name or value given away."""

    shards: tuple[str, ...]  # The start of each frames tar's SHA-256.
    held_out: tuple[str, ...]  # By `name_hash`.
    marks: str | None = None


class Ancestry(Record):
    """What comes with starting weights that EvoScene trained."""

    stores: tuple[TrainedOn, ...] = ()
    non_commercial: bool = False


class RunRecord(Record):
    config: Config
    policy: PolicySpec
    teachers: dict[Role, TeacherCard]
    stores: tuple[StorePin, ...]
    tokenizer: str  # Its file's checksum.
    saved: bool = False  # Whether there has ever been a checkpoint. If so, the run never starts again from step 0.
    identity: str | None = None  # Its checkpoints have the same. Format 1 has none.
    planned_steps: int | None = None  # `config.steps`, or what the epochs come to.
    ancestry: Ancestry = Ancestry()

    @property
    def length(self) -> int | None:
        """The step that it is meant to reach."""
        return self.planned_steps or self.config.steps

    @property
    def trained_on(self) -> tuple[TrainedOn, ...]:
        own = (
            TrainedOn(shards=pin.shards[FRAMES], held_out=tuple(map(name_hash, pin.held_out)), marks=pin.marks)
            for pin in self.stores
        )
        return tuple(dict.fromkeys([*self.ancestry.stores, *own]))

    @property
    def is_non_commercial(self) -> bool:
        return self.ancestry.non_commercial or any(teacher.is_non_commercial for teacher in self.teachers.values())

    def check_continues_as(self, config: Config) -> None:
        before, now = self.config.flat(), config.flat()
        fixed = [key for key in now if not is_among(key, FREE_TO_CHANGE)]
        if changed := [f"{key} from {before[key]} to {now[key]}" for key in fixed if before[key] != now[key]]:
            raise EvoSceneError(
                f"The run cannot continue with other settings: this command changes {'; '.join(changed)}. Leave out "
                "--preset and those settings to continue it. Or start a new run from its weights, with another --out "
                "and --set init.weights=RUN."
            )


def name_hash(episode: str) -> str:
    return xxhash.xxh3_64_hexdigest(episode.encode())


def tokenizer_checksum(tokenizer: Tokenizer) -> str:
    return xxhash.xxh3_128_hexdigest(tokenizer.to_str().encode())


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.pictures = self.path / "pictures"
        self.checkpoints = self.path / "checkpoints"

    def read(self) -> RunRecord | None:
        """None for a folder that is empty or absent."""
        if (self.path / RECORD).exists():
            return read_checked_json(self.path / RECORD, RunRecord, "Restore it from a copy, or give another --out.")
        ours = {LOCK, RECORD + PARTIAL, "lost+found"}
        if self.path.exists() and (self.path.is_file() or {entry.name for entry in self.path.iterdir()} - ours):
            raise EvoSceneError(f"{self.path} is not a run and not an empty folder. Give another --out.")
        return None

    def write(self, record: RunRecord, tokenizer: Tokenizer | None = None) -> None:
        write_checked_json(self.path / RECORD, record)
        if tokenizer:
            write_whole(self.path / TOKENIZER, tokenizer.to_str())

    def read_tokenizer(self, record: RunRecord) -> Tokenizer:
        path = self.path / TOKENIZER
        if not path.exists() or file_checksum(path) != record.tokenizer:
            raise EvoSceneError(f"{path} is missing or damaged. Restore it from a copy.")
        return parse_tokenizer(path.read_text(encoding="utf-8"))

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"{CHECKPOINT_PREFIX}{step:06d}"

    def saved_steps(self) -> list[int]:
        """Of the finished checkpoints, oldest first."""
        numbers = (path.name.removeprefix(CHECKPOINT_PREFIX) for path in self.checkpoints.glob(f"{CHECKPOINT_PREFIX}*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock when its process dies, so a killed run never blocks the next.

        A start that is refused leaves no folder behind.
        """
        made = [path for path in (self.path, *self.path.parents) if not path.exists()]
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
                    with suppress(OSError):
                        (self.path / LOCK).unlink()
                        for path in made:
                            path.rmdir()
