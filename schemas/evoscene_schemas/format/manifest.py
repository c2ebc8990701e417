"""`manifest.json`: what a store holds and what made it. A store is whole exactly when this file exists."""

import hashlib
import json
import math
import re
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, StringConstraints, ValidationError, model_validator

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.images import Resize
from evoscene_schemas.format.mixing import Mix
from evoscene_schemas.format.packing import Codec, Packing
from evoscene_schemas.format.record import Name, Record
from evoscene_schemas.format.robot import Kind, Robot, Signals
from evoscene_schemas.format.teacher import TeacherCard

FORMAT_VERSION = 2  # Format 1 has the same layout, and lacks the fields that have defaults here.
MANIFEST = "manifest.json"
WORKSPACE = ".evoscene-build"  # The plan, receipts and partial files of a build that has not finished.
FRAMES = "frames"
INDEX = "index"
SPARE_MANIFEST = f"{INDEX}/{MANIFEST}"  # One flipped bit must not cost a whole store.
STORE_FILE = re.compile(rf"{INDEX}/[\w-]+/[0-9a-f]{{24}}\.parquet|[\w-]+/\d{{3,}}/\d{{6,}}\.tar")
SHARDS_PER_FOLDER = 1000  # The Hub limits the files in a folder.
MAX_IMAGE_SIZE = 2048

Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
Removed = Literal["keep", "drop"]
RedBlue = Literal["keep", "swap"]


class Settings(Record):
    """Holds the choices that apply to every episode of a store."""

    views: Annotated[tuple[Name, ...], Field(min_length=1)]
    image_size: Annotated[int, Field(gt=0, le=MAX_IMAGE_SIZE)]
    resize: Resize
    stride: PositiveInt
    key_frames: Annotated[tuple[PositiveInt, ...], Field(min_length=1)]
    instruction: str  # The text column that samples take by default.
    sensor_depth: bool = False

    @property
    def horizon(self) -> int:
        """The number of actions in a chunk, which is also the last key frame."""
        return self.key_frames[-1]


class Flags(Record):
    """Records what the user has said about the sources.

    It holds for later builds too, until the user says otherwise.
    """

    kinds: dict[str, dict[int, Kind]] = Field(default_factory=dict)  # By signal, and by the place in it.
    names: dict[str, tuple[str, ...]] = Field(default_factory=dict)  # By signal.
    robot: str | None = None
    fps: float | None = None
    instruction: str | None = None
    mix: tuple[Mix, ...] = ()
    removed_episodes: Removed | None = None
    keep_unqualified: bool = False
    red_blue: RedBlue | None = None


class Defaults(Record):
    """Names the columns that a sample takes unless others are chosen."""

    state: tuple[str, ...]
    action: tuple[str, ...]
    instruction: str


class Source(Record):
    """Describes a dataset that episodes came from."""

    name: str
    format: str
    cameras: dict[str, str]  # The source's key for each view.
    hub_id: str | None = None
    licence: str | None = None
    archive: str | None = None  # The fingerprint of the archive that it came out of.
    # The value of each flag that settled a doubt about this dataset.
    answers: dict[str, str] = Field(default_factory=dict)


class Episode(Record):
    """Describes one episode of a store."""

    name: str
    source: str
    number: NonNegativeInt  # As the source numbers it.
    length: PositiveInt  # Rows with an action.
    fps: float | None
    # A hash of its rows and the sizes of its files: enough to tell two episodes apart at a glance.
    fingerprint: str
    # The same for files that have changed since, and were seen to hold the same episode.
    later_fingerprint: str | None = None
    held_out: bool = False  # Its source puts it in a test or validation split.
    held_out_by: tuple[str, ...] = ()  # The datasets that do so, since a copy's split counts too.
    # It was removed from its source. Its frames stay, for the runs that began with it.
    dropped: bool = False

    @property
    def fingerprints(self) -> set[str]:
        """The one or two fingerprints by which this episode is recognised."""
        return {self.fingerprint, self.later_fingerprint or self.fingerprint}


class Piece(Record):
    """Names the frames of an episode at which a shard's samples start."""

    episode: str
    start: NonNegativeInt
    stop: PositiveInt


class File(Record):
    """Gives the size and the checksum that a file must have."""

    size: NonNegativeInt
    sha256: Sha256


class Tar(File):
    """Describes the tar that holds one column of one shard."""

    # For frames, a hash of each piece's source files. For features, the hash of the frames tar.
    made_from: tuple[str, ...]
    squared_error: float = 0  # Of the codec, measured while building.
    squared_norm: float = 0  # Of the features, about each view's channel means.


class Shard(Record):
    """Lists some pieces of episodes that are stored together, in one tar for each column."""

    number: NonNegativeInt
    pieces: Annotated[tuple[Piece, ...], Field(min_length=1)]
    tars: dict[Name, Tar] = Field(default_factory=dict)  # By column. Only a plan has gaps here.
    # What its JSON members hold, if the store's defaults have changed since. A tar is never rewritten for that.
    written_with: Defaults | None = None

    def path(self, column: str) -> str:
        """Returns the path of this shard's tar of a column, from the store's root."""
        subfolder = self.number // SHARDS_PER_FOLDER
        return f"{column}/{subfolder:03d}/{self.number:06d}.tar"


class IndexPart(File):
    """Describes the Parquet file that holds the index rows of some shards of one column."""

    column: Name
    shards: tuple[NonNegativeInt, ...]

    @property
    def path(self) -> str:
        """The file's path from the store's root."""
        # It is named by content, so that a part is never rewritten under a reader.
        return f"{INDEX}/{self.column}/{self.sha256[:24]}.parquet"


class Column(Record):
    """Says which teacher made a column's features, and which codec packed them."""

    teacher: TeacherCard
    codec: Codec


class Manifest(Record):
    """Describes a whole store.

    It holds no path: every file's place follows from a column's name and a number, and so lies inside the store.
    """

    settings: Settings
    robot: Robot
    texts: tuple[str, ...]  # The text columns that every episode has.
    columns: dict[Name, Column]  # The teachers' columns; `frames` is always there.
    sources: tuple[Source, ...]
    skipped: dict[str, str] = Field(default_factory=dict)  # The reason, by episode.
    episodes: tuple[Episode, ...]
    shards: tuple[Shard, ...]
    index: tuple[IndexPart, ...] = ()
    flags: Flags = Flags()
    # What the sources declare or show, before names and flags have their say.
    found_signals: Signals | None = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        self._check_pieces_cover_episodes()
        for earlier, later in pairwise(self.shards):
            if earlier.number >= later.number:
                raise ValueError("the shards are out of order")
        if FRAMES in self.columns or INDEX in self.columns:
            raise ValueError(f"a teacher cannot be named {FRAMES} or {INDEX}")
        return self

    def _check_pieces_cover_episodes(self) -> None:
        frames_covered = dict.fromkeys(self.episode_by_name, 0)
        for shard in self.shards:
            for piece in shard.pieces:
                if frames_covered.get(piece.episode) != piece.start or piece.stop <= piece.start:
                    raise ValueError(f"shard {shard.number} does not continue episode {piece.episode!r}")
                frames_covered[piece.episode] = piece.stop
        lengths = [episode.length for episode in self.episodes]
        if list(frames_covered.values()) != lengths:
            raise ValueError("the shards do not hold each episode exactly once")

    @cached_property
    def episode_by_name(self) -> dict[str, Episode]:
        """All episodes by name, including the dropped ones."""
        return {episode.name: episode for episode in self.episodes}

    @cached_property
    def kept_episodes(self) -> tuple[Episode, ...]:
        """The episodes that have not been dropped."""
        return tuple(episode for episode in self.episodes if not episode.dropped)

    @property
    def defaults(self) -> Defaults:
        """The columns that a sample takes as its state, its action and its instruction."""
        return Defaults(
            state=self.robot.state,
            action=self.robot.action,
            instruction=self.settings.instruction,
        )

    @property
    def rates(self) -> list[float]:
        """The frame rates of the episodes. There is one, unless none is stated or they were mixed on purpose."""
        stated = {self.flags.fps or episode.fps for episode in self.kept_episodes}
        return sorted(rate for rate in stated if rate)

    @property
    def all_columns(self) -> tuple[str, ...]:
        """The name `frames`, and then the name of each teacher's column."""
        return (FRAMES, *self.columns)

    def packing(self, column: str) -> Packing:
        """Returns the layout of one frame's bytes in a teacher's column."""
        teacher = self.columns[column].teacher
        codec = self.columns[column].codec
        return Packing(codec, len(self.settings.views), teacher.tokens, teacher.width)

    def codec_error(self, column: str) -> float:
        """Returns the codec's relative error over a whole column: ‖decoded - x‖ / ‖x - mean‖."""
        tars = [shard.tars[column] for shard in self.shards]
        squared_error = sum(tar.squared_error for tar in tars)
        squared_norm = sum(tar.squared_norm for tar in tars)
        if not squared_norm:
            return 0.0
        return math.sqrt(squared_error / squared_norm)

    def column_bytes(self, column: str) -> int:
        """Adds up the sizes of a column's tars."""
        return sum(shard.tars[column].size for shard in self.shards)

    def frames_of(self, piece: Piece) -> range:
        """Returns the frames that a shard holds for a piece.

        Those are the piece's own, and then up to one horizon of the next piece's, which serve only as targets.
        """
        length = self.episode_by_name[piece.episode].length
        return range(piece.start, min(piece.stop + self.settings.horizon, length))

    def with_columns(self, columns: Collection[str]) -> Self:
        """Returns the manifest of the same store with only these teachers."""
        kept = {FRAMES, *columns}
        shards = []
        for shard in self.shards:
            tars = {name: tar for name, tar in shard.tars.items() if name in kept}
            shards.append(shard.replace(tars=tars))
        return self.replace(
            columns={name: column for name, column in self.columns.items() if name in kept},
            shards=shards,
            index=[part for part in self.index if part.column in kept],
        )

    def first_shards(self, count: int) -> Self:
        """Returns the manifest of the store as it was before its later shards were added."""
        shards = self.shards[:count]
        names: set[str] = set()
        for shard in shards:
            names.update(piece.episode for piece in shard.pieces)
        return self.replace(
            shards=shards,
            episodes=[episode for episode in self.episodes if episode.name in names],
            index=[part for part in self.index if part.shards[0] <= shards[-1].number],
        )

    def files(self) -> Iterator[tuple[str, File]]:
        """Yields every file but the manifest, with its path in the store."""
        for shard in self.shards:
            for column, tar in shard.tars.items():
                yield shard.path(column), tar
        for part in self.index:
            yield part.path, part

    def to_bytes(self) -> bytes:
        """Returns the contents of `manifest.json`: the format's version, these fields and a checksum."""
        body = {"format_version": FORMAT_VERSION, **self.model_dump(mode="json")}
        document = {**body, "checksum": _checksum(body)}
        return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode()

    @classmethod
    def from_bytes(cls, data: bytes, where: str) -> Self:
        """Parses and checks the output of `to_bytes`. `where` names the file in messages."""
        damaged = f"{where} is damaged, or is not an EvoScene manifest"
        remedy = "Download it again, or run `evoscene-pipeline verify --repair` on the store."
        try:
            body = json.loads(data)
            version = body["format_version"]
            if version > FORMAT_VERSION:
                raise EvoSceneError(
                    f"{where} has format version {version}, and this EvoScene reads up to {FORMAT_VERSION}. "
                    "Upgrade EvoScene."
                )
            stored_checksum = body.pop("checksum")
            if stored_checksum != _checksum(body):
                raise EvoSceneError(f"{damaged}: its checksum does not match. {remedy}")
            del body["format_version"]
            return cls.model_validate(body)
        except ValidationError as error:
            problem = error.errors()[0]
            field = ".".join(str(part) for part in problem["loc"])
            raise EvoSceneError(f"{damaged}: {field} {problem['msg']}. {remedy}") from None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise EvoSceneError(f"{damaged} ({type(error).__name__}: {error}). {remedy}") from None


def _checksum(body: dict[str, Any]) -> str:
    text = json.dumps(body, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
