"""Everything up to the first step: a new run is planned and initialised, an old one is checked and restored."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from tokenizers import Tokenizer

from evoscene_schemas.devices import avoid_cudnn_attention, check_compiler, describe_device, has_bf16
from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.config.overrides import inherit
from evoscene_trainer.config.schema import Config
from evoscene_trainer.data.bars import with_bars
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.loader import Loader
from evoscene_trainer.data.prefetch import describe_windows, pinned
from evoscene_trainer.data.sampler import Position
from evoscene_trainer.data.steps import Step, plan_steps
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.policy.prompt import padded_length
from evoscene_trainer.runs import checkpoint
from evoscene_trainer.runs.folder import RunFolder, RunRecord
from evoscene_trainer.training.memory import fit_to_device
from evoscene_trainer.training.model import initialise
from evoscene_trainer.training.new_run import check_sizes_are_obeyed, describe, describe_origin, plan_run, total_steps
from evoscene_trainer.training.state import TrainState
from evoscene_trainer.weights.origin import OwnWeights, choose_tokenizer, open_origin
from evoscene_trainer.weights.pretrained import summarise

WITHOUT_COMPILER = "pass --set runtime.compile=false"


class Session(NamedTuple):
    folder: RunFolder
    record: RunRecord
    corpus: Corpus
    tokenizer: Tokenizer
    loader: Loader
    learner: TrainState
    ranks: DistContext
    done: int
    position: Position | None
    prompt_length: int  # What every training prompt is padded to, or 0 if each step has a length of its own.

    def steps(self) -> Iterator[Step]:
        """The training steps that are still to come. Endless."""
        return plan_steps(
            self.corpus,
            self.record.config,
            self.tokenizer,
            done=self.done,
            position=self.position,
            prompt_length=self.prompt_length,
        )


def start(
    stores: Sequence[str],
    folder: RunFolder,
    config: Config,
    ranks: DistContext,
    stack: ExitStack,
    typed: Collection[str] = (),
) -> Session:
    """The folder stays locked until `stack` closes. Nothing is written unless there are steps to train."""
    with ranks.sync_errors():
        _check_device(config, ranks)
        if ranks.is_main:
            folder.read()  # Refuses someone else's folder before the lock is put there.
            stack.enter_context(folder.locked())
    with ranks.sync_errors():
        saved = folder.read()
        resuming = saved is not None and (saved.saved or bool(folder.saved_steps()))
        if ranks.is_main:
            stores = pinned(stores, saved.stores if saved and resuming else ())
    stores = ranks.all_gather_object(stores)[0]
    if saved and resuming:
        session = _resume(stores, folder, saved, inherit(config, saved.config.flat(), typed), ranks)
    else:
        if saved:
            ranks.say(f"{folder.path} stopped before its first checkpoint, so it starts again from step 0.")
        session = _begin(stores, folder, config, ranks, typed)
    identity = ranks.all_gather_object(session.record.identity)[0]  # And no rank is still reading the folder.
    steps = total_steps(config, session.corpus)
    session = session._replace(record=session.record.replace(identity=identity, planned_steps=steps))
    with ranks.sync_errors():
        if ranks.is_main and session.done < steps:
            checkpoint.sweep(folder)
            folder.write(session.record, None if session.done else session.tokenizer)
    return session


def _begin(
    stores: Sequence[str], folder: RunFolder, config: Config, ranks: DistContext, typed: Collection[str]
) -> Session:
    corpus = Corpus(stores, config)  # Before any download, since a store is the likelier mistake.
    with ExitStack() as reading:
        origin = open_origin(config, ranks, reading)
        if origin:
            check_sizes_are_obeyed(config, origin, typed)
        if isinstance(origin, OwnWeights):
            config = inherit(config, origin.settings, typed)
        tokenizer = choose_tokenizer(config.init, origin)
        record = with_bars(plan_run(corpus, config, origin, tokenizer), corpus, ranks)
        lines = [*describe(record, corpus), *describe_windows(corpus, config), *describe_origin(record, corpus, origin)]
        ranks.say("\n".join(lines))
        session = _assemble(folder, record, corpus, tokenizer, ranks, done=0, position=None)
        found = initialise(session.learner.model, origin, config.seed, ranks, config.init.embedding_scale)
        ranks.all_gather_object(None)
    if origin:
        ranks.say(f"Loaded {len(found.loaded):,} tensors from {origin.where}.")
        ranks.say(f"Skipped: {summarise(found.skipped) or 'none'}.")
        ranks.say(f"Newly initialised: {summarise(found.new) or 'none'}.")
    return session


def _resume(stores: Sequence[str], folder: RunFolder, saved: RunRecord, config: Config, ranks: DistContext) -> Session:
    saved.check_continues_as(config)
    record = saved.replace(config=config, saved=True)
    corpus, tokenizer = Corpus(stores, config, record), folder.read_tokenizer(record)
    manifest = checkpoint.open_checkpoint(folder, record, ranks)
    session = _assemble(folder, record, corpus, tokenizer, ranks, manifest.step, manifest.position)
    checkpoint.read_rows(folder, manifest, session.learner.state())
    ranks.say(f"Restored step {manifest.step} of {folder.path}.")
    for note in corpus.notes:
        ranks.say(note)
    return session


def _check_device(config: Config, ranks: DistContext) -> None:
    device, runtime = ranks.device, config.runtime
    if device.type == "cuda":
        avoid_cudnn_attention()
        if runtime.precision == "bf16" and not has_bf16(device):
            raise EvoSceneError(
                f"The GPU {describe_device(device)} has no bf16 arithmetic. Pass --set runtime.precision=fp32."
            )
    if runtime.compile:
        check_compiler(device, WITHOUT_COMPILER)


def _assemble(
    folder: RunFolder,
    record: RunRecord,
    corpus: Corpus,
    tokenizer: Tokenizer,
    ranks: DistContext,
    done: int,
    position: Position | None,
) -> Session:
    """What is chosen for this device stays out of the record, so that a run can continue on another card."""
    longest = padded_length(tokenizer, corpus.instructions())
    config = fit_to_device(record, longest, ranks)
    loader = Loader(corpus, record.policy, config, ranks)
    ranks.say(
        f"Training on {describe_device(ranks.device)}{f' and {ranks.world_size - 1} more' if ranks.world_size > 1 else ''}, with "
        f"batch.micro_lanes={loader.width} and runtime.recompute={str(config.runtime.recompute).lower()}."
    )
    learner = TrainState(record.replace(config=config), loader, ranks, done)
    prompt_length = longest if config.runtime.compile else 0  # Each new length would be compiled anew.
    return Session(folder, record, corpus, tokenizer, loader, learner, ranks, done, position, prompt_length)
