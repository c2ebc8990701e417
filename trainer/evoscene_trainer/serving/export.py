"""Exports a run's checkpoint to a folder that holds the policy, and uploads that folder to the Hub."""

import shutil
import tempfile
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from evoscene_schemas.errors import EvoSceneError, first_line
from evoscene_schemas.storage.retry import retrying
from evoscene_trainer.runs.export_format import (
    CARD,
    CHECKED,
    CONFIG,
    FILES,
    HEADS,
    STATISTICS,
    TOKENIZER,
    WEIGHTS,
    Exported,
    Statistics,
    Training,
)
from evoscene_trainer.runs.files import PARTIAL, file_checksum, flush, write_checked_json
from evoscene_trainer.runs.model_card import model_card
from evoscene_trainer.serving.loading import cast_to_bf16, read_run
from evoscene_trainer.training.model import Trained


def export_run(run: Path, out: Path, step: str | None = None) -> Exported:
    """Writes the policy of a run's checkpoint to `out`, which appears whole or not at all.

    A folder that already holds this very export is left as it is.
    """
    out = out.expanduser().resolve()
    is_occupied = out.exists() and (out.is_file() or any(out.iterdir()))
    refusal = EvoSceneError(f"{out} already holds something else. Give a new or empty folder.")
    if is_occupied and not all((out / name).is_file() for name in FILES):
        raise refusal

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(suffix=PARTIAL, prefix=f".{out.name}.", dir=out.parent) as scratch:
        draft = Path(scratch, "policy")
        draft.mkdir()
        exported = _write_export(read_run(run, step), draft)
        if not is_occupied:
            draft.replace(out)
        elif not _is_same_export(out, draft):
            raise refusal
    return exported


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
            allow_patterns=[*FILES, HEADS],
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


def _is_same_export(first: Path, second: Path) -> bool:
    return all(file_checksum(first / name) == file_checksum(second / name) for name in (CONFIG, *CHECKED))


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
