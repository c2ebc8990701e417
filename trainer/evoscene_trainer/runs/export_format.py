"""What an exported policy's folder holds. No file is a pickle, and none names a local path."""

from pathlib import Path
from typing import Any, Literal

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.record import Record
from evoscene_trainer.config.schema import HeadsConfig, Normalisation
from evoscene_trainer.policy.normalisation import Vector
from evoscene_trainer.policy.spec import PolicySpec
from evoscene_trainer.runs.files import file_checksum, read_checked_json
from evoscene_trainer.runs.folder import RunRecord, TrainedOn

CONFIG, CARD = "config.json", "README.md"
WEIGHTS, STATISTICS, TOKENIZER = CHECKED = ("model.safetensors", "statistics.json", "tokenizer.json")
FILES = (*CHECKED, CONFIG, CARD)
HEADS = "training-heads.safetensors"  # Read only by a run that starts from the policy.
REMEDY = "Export or download the policy again."


class Statistics(Record):
    state: Vector
    action: Vector


class Training(Record):
    """What serving, evaluating and further training need to know of the run."""

    precision: Literal["bf16", "fp32"]
    instruction: str | None  # The text column; None is the store's default.
    stores: tuple[TrainedOn, ...]
    normalisation: Normalisation | None = None  # Format 1 does not say.
    heads: HeadsConfig | None = None

    @classmethod
    def of(cls, run: RunRecord) -> "Training":
        config, texts = run.config, {pin.instruction for pin in run.stores}
        instruction = config.data.instruction or (texts.pop() if len(texts) == 1 else None)
        return cls(
            precision=config.runtime.precision,
            instruction=instruction,
            stores=run.trained_on,
            normalisation=config.data.normalisation,
            heads=config.heads,
        )


class Exported(Record):
    """`config.json`, which is sealed with a format version and a checksum."""

    step: int
    policy: dict[str, Any]  # A PolicySpec, less its Statistics.
    training: Training
    checksums: dict[str, str]  # Of the CHECKED files, and of HEADS if there are any.
    planned_steps: int | None = None


def read_export(folder: Path) -> tuple[Exported, PolicySpec]:
    """After checking every byte."""
    if not (folder / CONFIG).is_file():
        raise EvoSceneError(f"{folder} is neither a policy nor a run. Give the OUT of `evoscene-policy export`.")
    exported = read_checked_json(folder / CONFIG, Exported, REMEDY)
    for name in CHECKED:
        check_file(folder / name, exported)
    try:
        statistics = Statistics.model_validate_json((folder / STATISTICS).read_bytes())
        return exported, PolicySpec.model_validate(exported.policy | dict(statistics))
    except ValueError as error:
        raise misfit(folder, error) from None


def check_file(path: Path, exported: Exported) -> None:
    if not path.is_file() or file_checksum(path) != exported.checksums.get(path.name):
        raise EvoSceneError(f"{path} is missing or damaged. {REMEDY}")


def misfit(folder: Path, error: Exception) -> EvoSceneError:
    return EvoSceneError(f"The files of {folder} do not fit together ({error}). {REMEDY}")
