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
    """Choices that hold for every episode of a store."""

    views: Annotated[tuple[Name, ...], Field(min_length=1)]
    image_size: Annotated[int, Field(gt=0, le=MAX_IMAGE_SIZE)]
    resize: Resize
    stride: PositiveInt
    key_frames: Annotated[tuple[PositiveInt, ...], Field(min_length=1)]
    instruction: str  # The text column that samples take by default.
    sensor_depth: bool = False

    @property
    def horizon(self) -> int:
        return self.key_frames[-1]


class Flags(Record):
    """What the user has said about the sources. It holds for later builds too, until it is said otherwise."""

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
    """The columns that a sample takes unless others are chosen."""

    state: tuple[str, ...]
    action: tuple[str, ...]
    instruction: str


class Source(Record):
    """A dataset that episodes came from."""

    name: str
    format: str
    cameras: dict[str, str]  # The source's key for each view.
    hub_id: str | None = None
    licence: str | None = None
    archive: str | None = None  # The fingerprint of the archive that it came out of.
    answers: dict[str, str] = Field(default_factory=dict)  # The value of each flag that settled a doubt about it.


class Episode(Record):
    name: str
    source: str
    number: NonNegativeInt  # As the source numbers it.
    length: PositiveInt  # Rows with an action.
    fps: float | None
    fingerprint: str  # Of its rows and the sizes of its files: enough to tell two episodes apart at a glance.
    later_fingerprint: str | None = None  # Of files that have changed since, and were seen to hold the same episode.
    held_out: bool = False  # Its source puts it in a test or validation split.
    held_out_by: tuple[str, ...] = ()  # The datasets that do so, since a copy's split counts too.
    dropped: bool = False  # It was removed from its source. Its frames stay, for the runs that began with it.

    @property
    def fingerprints(self) -> set[str]:
        return {self.fingerprint, self.later_fingerprint or self.fingerprint}


class Piece(Record):
    """The frames of an episode at which a shard's samples start."""

    episode: str
    start: NonNegativeInt
    stop: PositiveInt


class File(Record):
    size: NonNegativeInt
    sha256: Sha256


class Tar(File):
    """One column of one shard."""

    made_from: tuple[str, ...]  # Frames: a hash of each piece's source files. Features: the frames tar's hash.
    squared_error: float = 0  # The codec's, measured while building ...
    squared_norm: float = 0  # ... and the features' own, about each view's channel means.


class Shard(Record):
    number: NonNegativeInt
    pieces: Annotated[tuple[Piece, ...], Field(min_length=1)]
    tars: dict[Name, Tar] = Field(default_factory=dict)  # By column. Only a plan has gaps here.
    # What its JSON members hold, if the store's defaults have changed since. A tar is never rewritten for that.
    written_with: Defaults | None = None

    def path(self, column: str) -> str:
        return f"{column}/{self.number // SHARDS_PER_FOLDER:03d}/{self.number:06d}.tar"


class IndexPart(File):
    """The index rows of some shards of one column."""

    column: Name
    shards: tuple[NonNegativeInt, ...]

    @property
    def path(self) -> str:
        # Named by content, so that a part is never rewritten under a reader.
        return f"{INDEX}/{self.column}/{self.sha256[:24]}.parquet"


class Column(Record):
    teacher: TeacherCard
    codec: Codec


class Manifest(Record):
    """Holds no path: every file's place follows from a column's name and a number, and so lies inside the store."""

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
    found_signals: Signals | None = None  # What the sources declare or show, before names and flags have their say.

    @model_validator(mode="after")
    def _pieces_tile_the_episodes(self) -> Self:
        covered = dict.fromkeys(self.episode_by_name, 0)
        for shard in self.shards:
            for piece in shard.pieces:
                if covered.get(piece.episode) != piece.start or piece.stop <= piece.start:
                    raise ValueError(f"shard {shard.number} does not continue episode {piece.episode!r}")
                covered[piece.episode] = piece.stop
        if list(covered.values()) != [episode.length for episode in self.episodes]:
            raise ValueError("the shards do not hold each episode exactly once")
        if any(earlier.number >= later.number for earlier, later in pairwise(self.shards)):
            raise ValueError("the shards are out of order")
        if {FRAMES, INDEX} & self.columns.keys():
            raise ValueError(f"a teacher cannot be named {FRAMES} or {INDEX}")
        return self

    @cached_property
    def episode_by_name(self) -> dict[str, Episode]:
        return {episode.name: episode for episode in self.episodes}

    @cached_property
    def kept_episodes(self) -> tuple[Episode, ...]:
        return tuple(episode for episode in self.episodes if not episode.dropped)

    @property
    def defaults(self) -> Defaults:
        return Defaults(state=self.robot.state, action=self.robot.action, instruction=self.settings.instruction)

    @property
    def rates(self) -> list[float]:
        """The frame rates of its episodes. There is one, unless none is stated or they were mixed on purpose."""
        stated = {self.flags.fps or episode.fps for episode in self.kept_episodes}
        return sorted(rate for rate in stated if rate)

    @property
    def all_columns(self) -> tuple[str, ...]:
        return (FRAMES, *self.columns)

    def packing(self, column: str) -> Packing:
        teacher = self.columns[column].teacher
        return Packing(self.columns[column].codec, len(self.settings.views), teacher.tokens, teacher.width)

    def codec_error(self, column: str) -> float:
        """‖decoded - x‖ / ‖x - mean‖ over the whole column."""
        tars = [shard.tars[column] for shard in self.shards]
        norm = sum(tar.squared_norm for tar in tars)
        return math.sqrt(sum(tar.squared_error for tar in tars) / norm) if norm else 0.0

    def column_bytes(self, column: str) -> int:
        return sum(shard.tars[column].size for shard in self.shards)

    def frames_of(self, piece: Piece) -> range:
        """The frames that a shard holds for a piece: its own, then the next horizon's again, as targets only."""
        return range(piece.start, min(piece.stop + self.settings.horizon, self.episode_by_name[piece.episode].length))

    def with_columns(self, columns: Collection[str]) -> Self:
        """The same store with only these teachers."""
        kept = {FRAMES, *columns}
        return self.replace(
            columns={name: column for name, column in self.columns.items() if name in kept},
            shards=[s.replace(tars={name: tar for name, tar in s.tars.items() if name in kept}) for s in self.shards],
            index=[part for part in self.index if part.column in kept],
        )

    def first_shards(self, count: int) -> Self:
        """The store as it was before its later shards were added."""
        shards = self.shards[:count]
        names = {piece.episode for shard in shards for piece in shard.pieces}
        return self.replace(
            shards=shards,
            episodes=[episode for episode in self.episodes if episode.name in names],
            index=[part for part in self.index if part.shards[0] <= shards[-1].number],
        )

    def files(self) -> Iterator[tuple[str, File]]:
        """Every file but the manifest, with its path in the store."""
        for shard in self.shards:
            yield from ((shard.path(column), tar) for column, tar in shard.tars.items())
        yield from ((part.path, part) for part in self.index)

    def to_bytes(self) -> bytes:
        body = {"format_version": FORMAT_VERSION, **self.model_dump(mode="json")}
        return json.dumps({**body, "checksum": _checksum(body)}, ensure_ascii=False, separators=(",", ":")).encode()

    @classmethod
    def from_bytes(cls, data: bytes, where: str) -> Self:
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
            if body.pop("checksum") != _checksum(body):
                raise EvoSceneError(f"{damaged}: its checksum does not match. {remedy}")
            del body["format_version"]
            return cls.model_validate(body)
        except ValidationError as error:
            first = error.errors()[0]
            raise EvoSceneError(f"{damaged}: {'.'.join(map(str, first['loc']))} {first['msg']}. {remedy}") from None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise EvoSceneError(f"{damaged} ({type(error).__name__}: {error}). {remedy}") from None


def _checksum(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, separators=(",", ":")).encode()).hexdigest()
