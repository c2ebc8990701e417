"""What every format gives the pipeline. A format is a module with `find(place) -> Dataset | None`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Protocol

import numpy as np

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.members import Rows
from evoscene_schemas.format.robot import Dimension, Kind, Signals

# Limits, far above real data, so that a wrong or hostile header cannot use up the machine.
MAX_PIXELS = 8192 * 4096
MAX_FRAMES = 500_000
MAX_SIGNAL_WIDTH = 1024  # A wider column is a point cloud or a picture, and stays out of the index.
DECLARED = "declared by "  # Starts the evidence for a kind that the dataset or its format states.
_POINTERS = {
    b"version https://git-lfs": "a Git LFS pointer, and not the file itself. Run `git lfs pull` in the dataset",
    b"/annex/objects/": "a git-annex pointer, and not the file itself. Run `git annex get` in the dataset",
}


class BadInput(EvoSceneError):
    """A problem with one episode, or with one dataset's files, which `--skip-bad-episodes` can leave out."""


class Track(Protocol):
    """One camera of one episode."""

    @property
    def files(self) -> Sequence[Path]: ...

    def check(self) -> str | None:
        """Raises `BadInput` unless there is a frame for each row, as far as can be told without decoding.

        If the frames are not simply taken as they are stored, it says what is done to them.
        """

    def read(self, rows: range) -> Iterator[np.ndarray]:
        """True RGB as uint8 [height, width, 3], or depth in metres [height, width] with 0 for a hole."""


@dataclass(frozen=True, kw_only=True)
class Recording:
    """One episode, with its rows in memory and its pixels still on disk. It reports, and leaves choosing to others."""

    file: Path  # Of its rows, for messages.
    rows: Rows  # Its text column "task" is the default instruction.
    dimensions: Signals
    cameras: dict[str, Track]
    depths: dict[str, Track] = field(default_factory=dict)  # By the key of the camera that it is aligned with.
    state: tuple[str, ...] = ()  # The signals to take, where the format knows better than the usual names.
    action: tuple[str, ...] = ()
    robot: str | None = None
    fps: float | None = None
    notes: tuple[str, ...] = ()
    faults: dict[str, str] = field(default_factory=dict)  # Columns that cannot be signals, with the cause.
    text_faults: dict[str, str] = field(default_factory=dict)  # Texts that cannot be the instruction, with the cause.
    # Why the default "state", "action", "instruction" or "red_blue", or a camera by its key, must not be taken unasked.
    doubts: dict[str, str] = field(default_factory=dict)
    spare_cameras: frozenset[str] = frozenset()  # Views only if the user chooses them.

    @property
    def questions(self) -> dict[str, str]:
        """The doubts that any value of their flag settles."""
        return {topic: self.doubts[topic] for topic in ("instruction", "red_blue") if topic in self.doubts}


@dataclass(frozen=True)
class EpisodeRef:
    """An episode that has not been opened yet. It travels to the workers, so `open` must pickle."""

    number: int
    open: Callable[[], Recording]
    file: Path | None = None  # Where its number is only a file's name, and two files could share it.
    held_out: bool = False  # The dataset puts it in a test or validation split.
    dispute: str | None = None  # How the dataset's list of episodes contradicts it, as a clause after its name.


@dataclass(frozen=True)
class Place:
    """A file or folder, and the path that the user knows it by: they differ inside an archive or a download."""

    path: Path
    label: PurePosixPath

    def __truediv__(self, name: str) -> "Place":
        return Place(self.path / name, self.label / name)

    def reword(self, message: str, name: object = None) -> str:
        """Speaks of this place by its label, or by `name`."""
        return message.replace(str(self.path), str(name or self.label))


@dataclass(frozen=True, kw_only=True)
class Dataset:
    place: Place
    format: str
    entries: Sequence[EpisodeRef]
    name_parts: int = 1  # How many of the label's last parts name it.
    notes: tuple[str, ...] = ()
    is_whole: bool = True  # False if it was given as single files, and so may have other episodes.
    strays: dict[Place, str] = field(default_factory=dict)  # Files in it that may be episodes, and why they are not.
    removal_question: str | None = None  # A contradiction that `--removed-episodes` settles.
    hub_id: str | None = None
    licence: str | None = None
    archive: str | None = None  # The fingerprint of the archive that it came out of.


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file in whatever a format's library raises, since each has errors of its own for a damaged one."""
    try:
        yield
    except (EvoSceneError, MemoryError):
        raise
    except FileNotFoundError:
        raise BadInput(missing(path)) from None
    except PermissionError:
        raise BadInput(f"{path} may not be read by this user. Change its permissions") from None
    except KeyError as error:
        raise unreadable(path, f"{path} lacks a field that its format requires: {error.args[0]}") from error
    except Exception as error:
        raise unreadable(path, f"{path} is damaged or not laid out as expected ({error})") from error


def missing(path: Path) -> str:
    for link in (path, *path.parents):
        if link.is_symlink() and not link.exists():
            return f"{link} is a broken link to {link.readlink()}. Mount or restore that, or remove the link"
    return f"{path} is missing"


def unreadable(path: Path, cause: str) -> BadInput:
    """With the given cause, unless the file was never downloaded."""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(64)
        if pointer := next((text for mark, text in _POINTERS.items() if start.startswith(mark)), None):
            return BadInput(f"{path} is {pointer}")
        if not start:
            return BadInput(f"{path} is empty. Copy or download it again")
    return BadInput(cause)


def check_length(path: Path, frames: int) -> None:
    if frames < 1:
        raise BadInput(f"{path} holds no row with an action for this episode")
    if frames > MAX_FRAMES:
        raise BadInput(f"{path} has {frames:,} rows in one episode, and the limit is {MAX_FRAMES:,}")


def check_size(path: Path, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise BadInput(f"{path} has images of {width}x{height}, and the limit is {MAX_PIXELS:,} pixels")


def is_blank(text: str) -> bool:
    """Also true of separators with nothing between them."""
    return not any(map(str.isalnum, text))


def task_from_name(name: str) -> str:
    """For an episode with no text: `beat_block_hammer` says "beat block hammer"."""
    return " ".join(name.replace("_", " ").split())


@cache
def dimensions(
    key: str, names: tuple[str, ...], kinds: tuple[Kind, ...] = (), declared_by: str = ""
) -> tuple[Dimension, ...]:
    """Give `kinds` only where the dataset or its format states them. Cached, so that all episodes share the result."""
    unknown: list[Kind] = ["unknown" for _ in names]
    return tuple(
        Dimension(name=name, kind=kind, evidence="" if kind == "unknown" else DECLARED + declared_by)
        for name, kind in zip(names, kinds or unknown, strict=True)
    )


def as_signal(values: np.ndarray) -> np.ndarray:
    """As [rows, width], with truth values as 0 and 1."""
    return (values.astype(np.uint8) if values.dtype == bool else values).reshape(len(values), -1)


def numbered(key: str, width: int) -> tuple[str, ...]:
    return (key,) if width == 1 else tuple(f"{key}[{position}]" for position in range(width))
