"""The checks and decisions that come before a run's first step."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack

from tokenizers import Tokenizer

from evoscene_schemas.devices import avoid_cudnn_attention, check_compiler, describe_device, has_bf16
from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.config.overrides import inherit, without_recipe
from evoscene_trainer.config.schema import Config
from evoscene_trainer.data.bars import with_bars
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.prefetch import describe_windows, pin_hub_commits
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.runs.folder import RunFolder
from evoscene_trainer.runs.record import RunRecord
from evoscene_trainer.training.new_run import check_sizes_are_obeyed, choose_recipe, plan_run
from evoscene_trainer.training.overview import describe_origin, describe_run
from evoscene_trainer.weights.origin import Origin, OwnWeights, choose_tokenizer

WITHOUT_COMPILER = "pass --set runtime.compile=false"


def check_device(config: Config, ranks: DistContext) -> None:
    """Refuses a device that cannot train with these settings."""
    device = ranks.device
    with ranks.sync_errors():
        if device.type == "cuda":
            avoid_cudnn_attention()
            if config.runtime.precision == "bf16" and not has_bf16(device):
                raise EvoSceneError(
                    f"The GPU {describe_device(device)} has no bf16 arithmetic. Pass --set runtime.precision=fp32."
                )
        if config.runtime.compile:
            check_compiler(device, WITHOUT_COMPILER)


def claim_folder(folder: RunFolder, ranks: DistContext, stack: ExitStack) -> RunRecord | None:
    """Locks the folder until `stack` closes. Returns the run to continue, or None if one is to begin."""
    with ranks.sync_errors():
        if ranks.is_main:
            folder.read()  # Refuses someone else's folder before the lock is put there.
            stack.enter_context(folder.locked())
    with ranks.sync_errors():
        record = folder.read()
    if record and not record.saved and not folder.saved_steps():
        ranks.say(f"{folder.path} stopped before its first checkpoint, so it starts again from step 0.")
        return None
    return record


def pin_stores(stores: Sequence[str], saved_run: RunRecord | None, ranks: DistContext) -> Sequence[str]:
    """Returns the stores' addresses, with each Hub dataset at the same commit on all ranks."""
    with ranks.sync_errors():
        if ranks.is_main:
            stores = pin_hub_commits(stores, saved_run.stores if saved_run else ())
    return ranks.from_main(stores)


def plan_new_run(
    corpus: Corpus, config: Config, origin: Origin | None, ranks: DistContext, typed: Collection[str]
) -> tuple[RunRecord, Tokenizer]:
    """Decides a new run, and prints what was decided."""
    if origin:
        check_sizes_are_obeyed(config, origin, typed)
    if choose_recipe(config, origin) == 1:
        config = without_recipe(config, typed)
    if isinstance(origin, OwnWeights):
        config = inherit(config, origin.settings, typed)
    tokenizer = choose_tokenizer(config.init, origin)
    record = plan_run(corpus, config, origin, tokenizer)
    record = with_bars(record, corpus, ranks)
    lines = describe_run(record, corpus) + describe_windows(corpus, config) + describe_origin(record, corpus, origin)
    ranks.say("\n".join(lines))
    return record, tokenizer


def describe_fit(config: Config, micro_lanes: int, ranks: DistContext) -> str:
    """Says where the run trains, and how it uses the memory there."""
    devices = describe_device(ranks.device)
    if ranks.world_size > 1:
        devices += f" and {ranks.world_size - 1} more"
    recompute = str(config.runtime.recompute).lower()
    return f"Training on {devices}, with batch.micro_lanes={micro_lanes} and runtime.recompute={recompute}."
