"""What the two stages need, and what they hand back. Neither knows whether it runs under Ray."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from evoscene_pipeline.config.reading import ReadOptions
from evoscene_pipeline.plan.planner import is_current
from evoscene_pipeline.plan.teachers import TeacherSpec
from evoscene_pipeline.sources.recording import EpisodeRef
from evoscene_schemas.format.manifest import FRAMES, Manifest, Shard

Advance = Callable[[str, int], None]  # Reports a count of frames that a column has finished.


@dataclass(frozen=True)
class BuildJob:
    store: str
    plan: Manifest
    entries: Mapping[str, EpisodeRef]  # By episode name.
    choices: ReadOptions
    teachers: Mapping[str, TeacherSpec]  # By column.
    on_cluster: bool = False  # Then a worker may see other files than the driver did.
    compile: bool = True  # The built-in teachers, on a GPU.

    def missing(self, shard: Shard) -> list[str]:
        frames = [] if FRAMES in shard.tars else [FRAMES]
        return frames + [column for column in self.teachers if not is_current(shard, column)]

    def todo(self) -> list[Shard]:
        return [shard for shard in self.plan.shards if self.missing(shard)]

    def records(self, shard: Shard) -> int:
        return sum(len(self.plan.frames_of(piece)) for piece in shard.pieces)


@dataclass(frozen=True)
class GpuTime:
    """In seconds. What is not busy was spent waiting for frames or for the disk."""

    busy: float = 0
    total: float = 0

    def __add__(self, other: "GpuTime") -> "GpuTime":
        return GpuTime(self.busy + other.busy, self.total + other.total)

    @property
    def waiting_share(self) -> float:
        return max(0, 1 - self.busy / self.total)


@dataclass(frozen=True)
class ShardResult:
    shard: Shard  # With the tars that exist now.
    bad_episodes: Mapping[str, str] = field(default_factory=dict)  # The other shards can go on.
    failure: str | None = None  # The build must stop.
    gpu_time: GpuTime = field(default_factory=GpuTime)
