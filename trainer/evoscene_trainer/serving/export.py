"""From a run's checkpoint to a folder that holds the policy, and from there to the Hub."""

import shutil
import tempfile
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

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


def export_run(run: Path, out: Path, step: str | None = None) -> Exported:
    """`out` appears whole or not at all. One that already holds this very export is left as it is."""
    out = out.expanduser().resolve()
    taken = out.exists() and (out.is_file() or any(out.iterdir()))
    refusal = EvoSceneError(f"{out} already holds something else. Give a new or empty folder.")
    if taken and not all((out / name).is_file() for name in FILES):
        raise refusal
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(PARTIAL, f".{out.name}.", out.parent) as scratch:
        draft = Path(scratch, "policy")
        draft.mkdir()
        exported = _write(run, step, draft)
        if not taken:
            draft.replace(out)
        elif any(file_checksum(out / name) != file_checksum(draft / name) for name in (CONFIG, *CHECKED)):
            raise refusal
    return exported


def _write(run: Path, step: str | None, folder: Path) -> Exported:
    trained = read_run(run, step)
    spec, network = trained.record.policy, trained.model.policy
    config = trained.record.config
    # Training rounded the matrices so at every use. It never rounded a sum with LoRA's, whose small changes would go.
    if config.runtime.precision == "bf16" and not config.lora.rank:
        cast_to_bf16(network)
    weights = {name: weight.detach() for name, weight in network.named_parameters()}
    heads = {name: w.detach() for name, w in trained.model.named_parameters() if not name.startswith("policy.")}
    tensors = {WEIGHTS: weights, HEADS: heads} if heads else {WEIGHTS: weights}
    try:
        for name, contents in tensors.items():
            save_file(contents, folder / name, {"format": "pt"})
    except SafetensorError as error:
        raise EvoSceneError(f"The weights could not be written ({error}). Free some disk space.") from None
    statistics = Statistics(state=spec.state, action=spec.action)
    texts = {
        STATISTICS: statistics.model_dump_json(indent=1),
        TOKENIZER: trained.tokenizer.to_str(),
        CARD: model_card(trained.record, trained.step, sum(weight.numel() for weight in weights.values())),
    }
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    for name in tensors:
        shutil.copymode(folder / CARD, folder / name)  # safetensors lets only its owner read it.
    exported = Exported(
        step=trained.step,
        policy=spec.model_dump(mode="json", exclude=set(Statistics.model_fields)),
        training=Training.of(trained.record),
        checksums={name: file_checksum(folder / name) for name in (*CHECKED, *tensors)},
        planned_steps=trained.record.length,
    )
    write_checked_json(folder / CONFIG, exported)
    for path in folder.iterdir():
        flush(path)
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
    except (httpx.HTTPError, errors.HFValidationError, OSError, RuntimeError) as error:  # Xet raises the last two.
        cause = first_line(error)
        raise EvoSceneError(
            f"The Hub did not take {repo} ({cause}). The export in {folder} is complete. Check the name, log in with "
            "`hf auth login`, and run the same command again."
        ) from None
