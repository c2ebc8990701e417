"""What an exported policy's folder holds. No file is a pickle, and none names a local path."""

from pathlib import Path
from typing import Any, Literal

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.record import Record
from evoscene_trainer.config.schema import HeadsConfig, Normalisation
from evoscene_trainer.policy.normalisation import Vector
from evoscene_trainer.policy.spec import PolicySpec
from evoscene_trainer.runs.files import file_checksum, read_checked_json
from evoscene_trainer.runs.record import RunRecord, TrainedOn

CONFIG = "config.json"
CARD = "README.md"
WEIGHTS = "model.safetensors"
STATISTICS = "statistics.json"
TOKENIZER = "tokenizer.json"
CHECKED = (WEIGHTS, STATISTICS, TOKENIZER)
FILES = (*CHECKED, CONFIG, CARD)
HEADS = "training-heads.safetensors"  # Read only by a run that starts from the policy.
CALIBRATION = "calibration.safetensors"  # Of `scene_surprise`, if the policy has that signal.
REMEDY = "Export or download the policy again."


class Statistics(Record):
    """The contents of `statistics.json`."""

    state: Vector
    action: Vector


class Training(Record):
    """What serving, evaluating and further training need to know of the run."""

    precision: Literal["bf16", "fp32"]
    instruction: str | None  # The text column; None is the store's default.
    stores: tuple[TrainedOn, ...]
    normalisation: Normalisation | None = None  # Format 1 does not say.
    heads: HeadsConfig | None = None
    gives_mismatch: bool = True  # A run that began in format 1 keeps that format's signal.

    @classmethod
    def of(cls, run: RunRecord) -> "Training":
        """Takes these facts from a run's record."""
        config = run.config
        instruction = config.data.instruction
        text_columns = {pin.instruction for pin in run.stores}
        if not instruction and len(text_columns) == 1:
            instruction = text_columns.pop()
        return cls(
            precision=config.runtime.precision,
            instruction=instruction,
            stores=run.trained_on,
            normalisation=config.data.normalisation,
            heads=config.heads,
            gives_mismatch=run.identity is None,
        )


class CalibrationFacts(Record):
    """The calm chunks that set the scale of `scene_surprise`."""

    chunks: int
    episodes: int
    held_out: bool  # Whether the policy was trained on none of them.

    def __str__(self) -> str:
        kind = "held-out episodes" if self.held_out else "episodes of the training data"
        return f"{self.chunks:,} chunks of {self.episodes:,} {kind}"


class Exported(Record):
    """The contents of `config.json`."""

    step: int
    policy: dict[str, Any]  # A PolicySpec, less its Statistics.
    training: Training
    checksums: dict[str, str]  # Of the CHECKED files, and of HEADS and CALIBRATION if there are any.
    planned_steps: int | None = None
    calibration: CalibrationFacts | None = None


def read_export(folder: Path) -> tuple[Exported, PolicySpec]:
    """Checks every byte that serving needs, and returns the policy's description."""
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
    """Refuses a file that does not have the checksum that `config.json` gives it."""
    if not path.is_file() or file_checksum(path) != exported.checksums.get(path.name):
        raise EvoSceneError(f"{path} is missing or damaged. {REMEDY}")


def misfit(folder: Path, error: Exception) -> EvoSceneError:
    """Makes the error for files that are each sound, and contradict each other."""
    return EvoSceneError(f"The files of {folder} do not fit together ({error}). {REMEDY}")
