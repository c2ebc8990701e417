"""Exports a run's checkpoint to a folder that holds the policy, and uploads that folder to the Hub."""

import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from evoscene_schemas.devices import choose_device
from evoscene_schemas.errors import EvoSceneError, first_line
from evoscene_schemas.storage.retry import retrying
from evoscene_trainer.runs.export_format import (
    CALIBRATION,
    CARD,
    CHECKED,
    CONFIG,
    FILES,
    HEADS,
    REMEDY,
    STATISTICS,
    TOKENIZER,
    WEIGHTS,
    CalibrationFacts,
    Exported,
    Statistics,
    Training,
)
from evoscene_trainer.runs.files import PARTIAL, file_checksum, flush, read_checked_json, write_checked_json
from evoscene_trainer.runs.model_card import model_card
from evoscene_trainer.serving.export_calibration import CalibrationOptions, add_calibration
from evoscene_trainer.serving.loading import cast_to_bf16, read_run
from evoscene_trainer.training.model import Trained


class Outcome(NamedTuple):
    """What an export has written."""

    step: int
    planned_steps: int | None
    calibration: CalibrationFacts | None
    why_uncalibrated: str | None  # With the remedy. None too if the policy has no prior to be surprised by.


def export_run(run: Path, out: Path, step: str | None = None, options: CalibrationOptions | None = None) -> Outcome:
    """Writes the policy of a run's checkpoint to `out`, which appears whole or not at all, and then calibrates it.

    A folder that already holds this very policy is left as it is, except that it gains a calibration if it has none.
    """
    options = options or CalibrationOptions()
    out = out.expanduser().resolve()
    if _is_occupied(out) and not all((out / name).is_file() for name in FILES):
        raise _refusal(out)
    if options.device:
        choose_device(options.device)  # A mistyped name should not wait for the weights.

    trained = read_run(run, step)
    exported = _place_export(trained, out)
    why_uncalibrated = None
    if trained.record.policy.architecture.recurrent and not _has_calibration(out, exported):
        try:
            exported = add_calibration(out, exported, trained, options)
        except (EvoSceneError, OSError) as error:
            if exported.calibration:  # The folder lists a file that is damaged, so it does not open.
                raise
            why_uncalibrated = str(error)
    return Outcome(exported.step, exported.planned_steps, exported.calibration, why_uncalibrated)


def push_to_hub(folder: Path, repo: str, public: bool) -> str:
    """Uploads the export's own files and no others. Returns the repository's address."""
    from huggingface_hub import HfApi, errors
    from huggingface_hub.utils import httpx

    api = HfApi()

    def upload() -> str:
        address = api.create_repo(repo, private=not public, exist_ok=True)
        if not public and not api.repo_info(address.repo_id).private:
            raise EvoSceneError(f"{repo} exists and is public. Pass --public to upload there, or give another name.")
        api.upload_folder(
            repo_id=address.repo_id,
            folder_path=folder.expanduser(),
            allow_patterns=[*FILES, HEADS, CALIBRATION],
            commit_message="Add an EvoScene policy",
        )
        return str(address)

    try:
        return retrying(repo, upload, unanswered_tries=1)
    except (httpx.HTTPError, errors.HFValidationError, OSError, RuntimeError) as error:
        # Xet, the Hub's storage client, raises the last two.
        raise EvoSceneError(
            f"The Hub did not take {repo} ({first_line(error)}). The export in {folder} is complete. "
            "Check the name, log in with `hf auth login`, and run the same command again."
        ) from None


def _is_occupied(out: Path) -> bool:
    return out.exists() and (out.is_file() or any(out.iterdir()))


def _refusal(out: Path) -> EvoSceneError:
    return EvoSceneError(f"{out} already holds something else. Give a new or empty folder.")


def _place_export(trained: Trained, out: Path) -> Exported:
    """Writes the policy to `out`, unless it is there already. Returns the `config.json` that `out` then has."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(suffix=PARTIAL, prefix=f".{out.name}.", dir=out.parent) as scratch:
        draft = Path(scratch, "policy")
        draft.mkdir()
        exported = _write_export(trained, draft)
        if not _is_occupied(out):
            draft.replace(out)
            return exported

    try:
        existing = read_checked_json(out / CONFIG, Exported, REMEDY)
    except EvoSceneError:
        raise _refusal(out) from None
    has_same_files = all(file_checksum(out / name) == exported.checksums[name] for name in CHECKED)
    if not has_same_files or _without_calibration(existing) != exported:
        raise _refusal(out)
    return existing


def _without_calibration(exported: Exported) -> Exported:
    """A calibration rounds differently on each machine, so it does not count when exports are compared."""
    checksums = {name: checksum for name, checksum in exported.checksums.items() if name != CALIBRATION}
    return exported.replace(checksums=checksums, calibration=None)


def _has_calibration(folder: Path, exported: Exported) -> bool:
    path = folder / CALIBRATION
    return path.is_file() and file_checksum(path) == exported.checksums.get(CALIBRATION)


def _write_export(trained: Trained, folder: Path) -> Exported:
    record = trained.record
    spec = record.policy
    tensor_files = _tensors_by_file(trained)
    try:
        for name, tensors in tensor_files.items():
            save_file(tensors, folder / name, {"format": "pt"})
    except SafetensorError as error:
        raise EvoSceneError(f"The weights could not be written ({error}). Free some disk space.") from None

    statistics = Statistics(state=spec.state, action=spec.action)
    weight_count = sum(weight.numel() for weight in tensor_files[WEIGHTS].values())
    text_files = {
        STATISTICS: statistics.model_dump_json(indent=1),
        TOKENIZER: trained.tokenizer.to_str(),
        CARD: model_card(record, trained.step, weight_count),
    }
    for name, text in text_files.items():
        (folder / name).write_text(text, encoding="utf-8")
    for name in tensor_files:
        shutil.copymode(folder / CARD, folder / name)  # safetensors lets only its owner read a file.

    exported = Exported(
        step=trained.step,
        policy=spec.model_dump(mode="json", exclude=set(Statistics.model_fields)),
        training=Training.of(record),
        checksums={name: file_checksum(folder / name) for name in (*CHECKED, *tensor_files)},
        planned_steps=record.length,
    )
    write_checked_json(folder / CONFIG, exported)
    for path in folder.iterdir():
        flush(path)
    return exported


def _tensors_by_file(trained: Trained) -> dict[str, dict[str, Tensor]]:
    """Returns the policy's weights, and those of the training heads if there are any."""
    config = trained.record.config
    network = trained.model.policy
    # Training in bf16 rounded these matrices at every use. It never rounded their sums with LoRA's
    # matrices, whose small changes would be lost.
    if config.runtime.precision == "bf16" and not config.lora.rank:
        cast_to_bf16(network)
    weights = {name: weight.detach() for name, weight in network.named_parameters()}

    heads = {}
    for name, weight in trained.model.named_parameters():
        if not name.startswith("policy."):
            heads[name] = weight.detach()
    if not heads:
        return {WEIGHTS: weights}
    return {WEIGHTS: weights, HEADS: heads}
