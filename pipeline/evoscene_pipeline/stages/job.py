"""What the two stages need, and what they hand back. Neither stage knows whether it runs under Ray."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from evoscene_pipeline.config.reading import ReadOptions
from evoscene_pipeline.plan.planner import is_current
from evoscene_pipeline.plan.teachers import TeacherSpec
from evoscene_pipeline.sources.recording import EpisodeRef
from evoscene_schemas.format.manifest import FRAMES, Manifest, Shard

# A stage calls this with a column and the number of frames that it has just finished for that column.
ProgressCallback = Callable[[str, int], None]


@dataclass(frozen=True, kw_only=True)
class BuildJob:
    """Everything that a worker needs to build any shard of a plan."""

    store: str  # The store's address.
    plan: Manifest
    episode_refs: Mapping[str, EpisodeRef]  # By episode name.
    options: ReadOptions
    teachers: Mapping[str, TeacherSpec]  # By column.
    on_cluster: bool = False  # Then a worker may see other files than the driver did.
    compile: bool = True  # Applies to the built-in teachers, on a GPU.

    def missing_columns(self, shard: Shard) -> list[str]:
        """Lists the columns whose tars this job still has to write for a shard."""
        columns = [column for column in self.teachers if not is_current(shard, column)]
        if FRAMES not in shard.tars:
            return [FRAMES, *columns]
        return columns

    def unfinished_shards(self) -> list[Shard]:
        """Lists the shards for which this job still has to write a tar."""
        return [shard for shard in self.plan.shards if self.missing_columns(shard)]

    def record_count(self, shard: Shard) -> int:
        """Counts the records in each of a shard's tars. There is one for each frame."""
        return sum(len(self.plan.frames_of(piece)) for piece in shard.pieces)


@dataclass(frozen=True)
class GpuTime:
    """How long a GPU worked, and how much time passed meanwhile, in seconds."""

    busy: float = 0
    total: float = 0

    def __add__(self, other: "GpuTime") -> "GpuTime":
        return GpuTime(self.busy + other.busy, self.total + other.total)

    @property
    def waiting_share(self) -> float:
        """The share of the time that the GPU spent waiting for frames or for the disk."""
        return max(0, 1 - self.busy / self.total)


@dataclass(frozen=True)
class ShardResult:
    """What became of a shard in a stage."""

    shard: Shard  # With the tars that exist now.
    bad_episodes: Mapping[str, str] = field(default_factory=dict)  # Causes by name. The other shards can go on.
    failure: str | None = None  # The build must stop, with this message.
    gpu_time: GpuTime = field(default_factory=GpuTime)

    @property
    def succeeded(self) -> bool:
        """Whether the shard can go on to the next stage."""
        return not self.failure and not self.bad_episodes
