"""What an exported policy's folder holds. No file is a pickle, and none names a local path."""

from typing import Any, Literal

import xxhash

from evoscene_schemas.manifest import FRAMES
from evoscene_schemas.record import Record
from evoscene_trainer.policy.vectors import Vector
from evoscene_trainer.run import RunRecord

CONFIG, CARD = "config.json", "README.md"
WEIGHTS, STATISTICS, TOKENIZER = CHECKED = ("model.safetensors", "statistics.json", "tokenizer.json")
FILES = (*CHECKED, CONFIG, CARD)


class Statistics(Record):
    state: Vector
    action: Vector


class TrainedOn(Record):
    """Enough to tell a store's training episodes from its held-out ones, with no name given away."""

    shards: tuple[str, ...]  # The start of each frames tar's SHA-256.
    held_out: tuple[str, ...]  # By `name_hash`.


class Training(Record):
    """What serving and evaluating need to know of the run."""

    precision: Literal["bf16", "fp32"]
    instruction: str | None  # The text column; None is the store's default.
    stores: tuple[TrainedOn, ...]

    @classmethod
    def of(cls, run: RunRecord) -> "Training":
        stores = (TrainedOn(shards=p.shards[FRAMES], held_out=tuple(map(name_hash, p.held_out))) for p in run.stores)
        config, texts = run.config, {pin.instruction for pin in run.stores}
        instruction = config.data.instruction or (texts.pop() if len(texts) == 1 else None)
        return cls(precision=config.runtime.precision, instruction=instruction, stores=tuple(stores))


class Exported(Record):
    """`config.json`, which is sealed with a format version and a checksum."""

    step: int
    policy: dict[str, Any]  # A PolicySpec, less its Statistics.
    training: Training
    checksums: dict[str, str]  # Of the CHECKED files.


def name_hash(episode: str) -> str:
    return xxhash.xxh3_64_hexdigest(episode.encode())
