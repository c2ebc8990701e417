"""The records that a run stores: what was decided when it started, and where its sampler stands."""

from typing import Literal, NamedTuple

import xxhash
from pydantic import ConfigDict, Field

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import FRAMES
from evoscene_schemas.format.record import Record
from evoscene_schemas.format.teacher import Role, TeacherCard
from evoscene_trainer.config.schema import FREE_TO_CHANGE, Config, is_among
from evoscene_trainer.policy.spec import PolicySpec


class StorePin(Record):
    """What a run reads from one store."""

    location: str  # A Hub dataset's address holds its commit. Any other store may move.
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
    # The signals that the marks were made from. A later run may train on others.
    state: tuple[str, ...] = ()
    action: tuple[str, ...] = ()


class Ancestry(Record):
    """What comes with starting weights that EvoScene trained."""

    stores: tuple[TrainedOn, ...] = ()
    non_commercial: bool = False


class RunRecord(Record):
    """The contents of `run.json`."""

    config: Config
    policy: PolicySpec
    teachers: dict[Role, TeacherCard]
    stores: tuple[StorePin, ...]
    tokenizer: str  # Its file's checksum.
    saved: bool = False  # Whether there has ever been a checkpoint. If so, the run never starts again from step 0.
    identity: str | None = None  # Its checkpoints have the same. Format 1 has none.
    planned_steps: int | None = None  # `config.steps`, or what the epochs come to.
    ancestry: Ancestry = Ancestry()
    # Decides what no setting does. Recipe 1, of format 1, has raw targets and leaves the patches' embedding to AdamW.
    # A run that starts from its weights has it too.
    recipe: Literal[1, 2] = 1

    @property
    def length(self) -> int | None:
        """The step that the run is meant to reach."""
        return self.planned_steps or self.config.steps

    @property
    def trained_on(self) -> tuple[TrainedOn, ...]:
        """The stores of this run, and of the runs that its weights come from."""
        stores = list(self.ancestry.stores)
        for pin in self.stores:
            trained_on = TrainedOn(
                shards=pin.shards[FRAMES],
                held_out=tuple(map(name_hash, pin.held_out)),
                marks=pin.marks,
                state=self.policy.state.signals,
                action=self.policy.action.signals,
            )
            stores.append(trained_on)
        return tuple(dict.fromkeys(stores))

    @property
    def is_non_commercial(self) -> bool:
        return self.ancestry.non_commercial or any(teacher.is_non_commercial for teacher in self.teachers.values())

    def check_continues_as(self, config: Config) -> None:
        """Refuses settings that would change what the run learns from."""
        old = self.config.flat()
        changes = []
        for key, value in config.flat().items():
            if value != old[key] and not is_among(key, FREE_TO_CHANGE):
                changes.append(f"{key} from {old[key]} to {value}")
        if changes:
            raise EvoSceneError(
                f"The run cannot continue with other settings: this command changes {'; '.join(changes)}. Leave out "
                "--preset and those settings to continue it. Or start a new run from its weights, with another --out "
                "and --set init.weights=RUN."
            )


class GroupCursor(NamedTuple):
    """How far a lane group has come in its shard group."""

    number: int  # Of the shard group, counted over all epochs.
    taken: int  # Chains.


class Position(Record):
    """All that the sampler needs to carry on. The aliases are the names in a checkpoint."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    # By store and lane group.
    cursors: tuple[tuple[GroupCursor, ...], ...] = Field(validation_alias="hands", serialization_alias="hands")
    chunks_taken: tuple[int, ...] = Field(validation_alias="chunks_dealt", serialization_alias="chunks_dealt")
    lanes: tuple[tuple[int, int] | None, ...]  # The store and row that continue each lane's chain.


def name_hash(episode: str) -> str:
    """Hashes an episode's name, so that a published policy does not give it away."""
    return xxhash.xxh3_64_hexdigest(episode.encode())
