"""What every source format gives the pipeline, and small helpers for writing a format.

A format is a module with `find(place) -> Dataset | None`. A `Dataset` lists an `EpisodeRef` for each
episode. Opening one gives a `Recording`, which has the rows and a `Track` for each camera.
"""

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
    """Reports a problem with one episode or one dataset, which `--skip-bad-episodes` can leave out."""


class Track(Protocol):
    """Reads the frames of one camera of one episode."""

    @property
    def files(self) -> Sequence[Path]:
        """Lists the files that hold the frames."""

    def check(self) -> str | None:
        """Raises `BadInput` unless there is a frame for each row, as far as can be told without decoding.

        If the frames are not simply taken as they are stored, it returns what is done to them.
        """

    def read(self, rows: range) -> Iterator[np.ndarray]:
        """Yields the frame of each row.

        A frame is true RGB as uint8 [height, width, 3], or depth in metres as [height, width] with
        0 for a hole.
        """


@dataclass(frozen=True, kw_only=True)
class Recording:
    """Holds one episode, with its rows in memory and its pixels still on disk.

    A format reports here all that the episode has. `columns.py` chooses among it.
    """

    file: Path  # The file of its rows, for messages.
    rows: Rows  # Its text column "task" is the default instruction.
    dimensions: Signals
    cameras: dict[str, Track]
    depths: dict[str, Track] = field(default_factory=dict)  # By the camera that each is aligned with.
    # The signals to take, where the format knows better than the usual names.
    state: tuple[str, ...] = ()
    action: tuple[str, ...] = ()
    robot: str | None = None
    fps: float | None = None
    notes: tuple[str, ...] = ()
    # The columns that cannot be signals, and the texts that cannot be the instruction, with the causes.
    faults: dict[str, str] = field(default_factory=dict)
    text_faults: dict[str, str] = field(default_factory=dict)
    # Why a default must not be taken unasked. The key is "state", "action", "instruction",
    # "red_blue" or a camera's key.
    doubts: dict[str, str] = field(default_factory=dict)
    spare_cameras: frozenset[str] = frozenset()  # These are views only if the user chooses them.

    @property
    def questions(self) -> dict[str, str]:
        """Returns the doubts that the user settles by giving their flag, with any value."""
        topics = ("instruction", "red_blue")
        return {topic: self.doubts[topic] for topic in topics if topic in self.doubts}


@dataclass(frozen=True)
class EpisodeRef:
    """Points to an episode that has not been opened yet. It travels to the workers, so `open` must pickle."""

    number: int
    open: Callable[[], Recording]
    file: Path | None = None  # Set if the number comes from a file's name, since two files could share it.
    held_out: bool = False  # The dataset puts it in a test or validation split.
    # How the dataset's list of episodes contradicts it, as a clause that can follow its name.
    dispute: str | None = None


@dataclass(frozen=True)
class Place:
    """Pairs a file or folder with the path that the user knows it by.

    The two differ inside an archive or a download.
    """

    path: Path
    label: PurePosixPath

    def __truediv__(self, name: str) -> "Place":
        return Place(self.path / name, self.label / name)

    def reword(self, message: str, name: object = None) -> str:
        """Replaces this place's path in a message by its label, or by `name`."""
        return message.replace(str(self.path), str(name or self.label))


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """Lists the episodes that a format has found at one place."""

    place: Place
    format: str
    entries: Sequence[EpisodeRef]
    name_parts: int = 1  # How many of the label's last parts name it.
    notes: tuple[str, ...] = ()
    is_whole: bool = True  # False if it was given as single files, and so may have other episodes.
    # Files in it that may be episodes, and why they are not taken.
    strays: dict[Place, str] = field(default_factory=dict)
    removal_question: str | None = None  # A contradiction that `--removed-episodes` settles.
    hub_id: str | None = None
    licence: str | None = None
    archive: str | None = None  # The fingerprint of the archive that it came out of.


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever is raised while a file is read into a `BadInput` that names the file.

    Each format's library has errors of its own for a damaged file, so all are caught.
    """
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
    """Writes the message for a file that is not there, which may be because of a broken link."""
    for link in (path, *path.parents):
        if link.is_symlink() and not link.exists():
            return f"{link} is a broken link to {link.readlink()}. Mount or restore that, or remove the link"
    return f"{path} is missing"


def unreadable(path: Path, cause: str) -> BadInput:
    """Makes the error for a file that cannot be read: `cause`, unless it was never downloaded."""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(64)
        for prefix, explanation in _POINTERS.items():
            if start.startswith(prefix):
                return BadInput(f"{path} is {explanation}")
        if not start:
            return BadInput(f"{path} is empty. Copy or download it again")
    return BadInput(cause)


def check_length(path: Path, frames: int) -> None:
    """Refuses an episode that is empty or longer than the limit."""
    if frames < 1:
        raise BadInput(f"{path} holds no row with an action for this episode")
    if frames > MAX_FRAMES:
        raise BadInput(f"{path} has {frames:,} rows in one episode, and the limit is {MAX_FRAMES:,}")


def check_size(path: Path, height: int, width: int) -> None:
    """Refuses images that have more pixels than the limit."""
    if height * width > MAX_PIXELS:
        raise BadInput(f"{path} has images of {width}x{height}, and the limit is {MAX_PIXELS:,} pixels")


def is_blank(text: str) -> bool:
    """Tells whether a text has no letter or digit. Separators with nothing between them are blank."""
    return not any(map(str.isalnum, text))


def task_from_name(name: str) -> str:
    """Makes an instruction for an episode with no text: `beat_block_hammer` gives "beat block hammer"."""
    return " ".join(name.replace("_", " ").split())


@cache
def dimensions(
    key: str, names: tuple[str, ...], kinds: tuple[Kind, ...] = (), declared_by: str = ""
) -> tuple[Dimension, ...]:
    """Describes the dimensions of the signal `key`.

    Give `kinds` only where the dataset or its format states them. The result is cached, so that
    all episodes share it.
    """
    if not kinds:
        return tuple(Dimension(name=name, kind="unknown") for name in names)
    described = []
    for name, kind in zip(names, kinds, strict=True):
        evidence = "" if kind == "unknown" else DECLARED + declared_by
        described.append(Dimension(name=name, kind=kind, evidence=evidence))
    return tuple(described)


def as_signal(values: np.ndarray) -> np.ndarray:
    """Reshapes a column to [rows, width], and turns truth values into 0 and 1."""
    if values.dtype == bool:
        values = values.astype(np.uint8)
    return values.reshape(len(values), -1)


def numbered(key: str, width: int) -> tuple[str, ...]:
    """Names the dimensions of a column that has no names: `action[0]`, `action[1]` and so on."""
    if width == 1:
        return (key,)
    return tuple(f"{key}[{position}]" for position in range(width))
