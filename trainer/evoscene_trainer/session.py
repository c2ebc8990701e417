"""Everything up to the first step: a new run is planned and initialised, an old one is checked and restored."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from tokenizers import Tokenizer

from evoscene_schemas.devices import avoid_cudnn_attention, check_compiler, describe_device, has_bf16
from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer import checkpoint
from evoscene_trainer.assembly import initialise
from evoscene_trainer.config import Config
from evoscene_trainer.data.bars import with_bars
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.lanes import Position
from evoscene_trainer.data.loader import Loader
from evoscene_trainer.data.remote import describe_windows, pinned
from evoscene_trainer.data.steps import Step, plan_steps
from evoscene_trainer.learner import Learner
from evoscene_trainer.memory import fit_to_device
from evoscene_trainer.planning import describe, plan_run
from evoscene_trainer.policy.prompt import padded_length
from evoscene_trainer.pretrained import Pretrained, load_tokenizer, summarise
from evoscene_trainer.ranks import Ranks
from evoscene_trainer.run import RunFolder, RunRecord

WITHOUT_COMPILER = "pass --set runtime.compile=false"


class Session(NamedTuple):
    folder: RunFolder
    record: RunRecord
    corpus: Corpus
    tokenizer: Tokenizer
    loader: Loader
    learner: Learner
    ranks: Ranks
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


def start(stores: Sequence[str], folder: RunFolder, config: Config, ranks: Ranks, stack: ExitStack) -> Session:
    """The folder stays locked until `stack` closes. A new one is made last, so that a refused start leaves nothing."""
    with ranks.together():
        _check_device(config, ranks)
        saved = folder.read()
        resuming = saved is not None and (saved.saved or bool(folder.saved_steps()))
        if ranks.leads:
            stores = pinned(stores, saved.stores if saved and resuming else ())
            if saved:
                stack.enter_context(folder.locked())
    stores = ranks.exchange(stores)[0]
    if saved and resuming:
        session = _resume(stores, folder, saved, config, ranks)
    else:
        if saved:
            ranks.say(f"{folder.path} stopped before its first checkpoint, so it starts again from step 0.")
        session = _begin(stores, folder, config, ranks)
    ranks.exchange(None)  # No rank is still reading the folder.
    with ranks.together():
        if ranks.leads:
            if not saved:
                stack.enter_context(folder.locked())
            checkpoint.sweep(folder)
            folder.write(session.record, None if session.done else session.tokenizer)
    return session


def _begin(stores: Sequence[str], folder: RunFolder, config: Config, ranks: Ranks) -> Session:
    corpus = Corpus(stores, config)
    tokenizer = load_tokenizer(config.init)
    pretrained = Pretrained(config.init.weights) if config.init.weights else None
    record = plan_run(corpus, config, pretrained, tokenizer)
    ranks.say("\n".join([*describe(record, corpus), *describe_windows(corpus, config)]))
    record = with_bars(record, corpus, ranks)
    session = _assemble(folder, record, corpus, tokenizer, ranks, done=0, position=None)
    found = initialise(session.learner.model, pretrained, config.seed, ranks, config.init.embedding_scale)
    if pretrained:
        ranks.say(f"Loaded {len(found.loaded):,} tensors from {pretrained.where}.")
        ranks.say(f"Skipped: {summarise(found.skipped) or 'none'}.")
        ranks.say(f"Newly initialised: {summarise(found.new) or 'none'}.")
    return session


def _resume(stores: Sequence[str], folder: RunFolder, saved: RunRecord, config: Config, ranks: Ranks) -> Session:
    saved.check_continues_as(config)
    record = saved.replace(config=config, saved=True)
    corpus, tokenizer = Corpus(stores, config, record), folder.read_tokenizer(record)
    manifest = checkpoint.open_checkpoint(folder, ranks)
    session = _assemble(folder, record, corpus, tokenizer, ranks, manifest.step, manifest.position)
    checkpoint.read_rows(folder, manifest, session.learner.state())
    ranks.say(f"Restored step {manifest.step} of {folder.path}.")
    for note in corpus.notes:
        ranks.say(note)
    return session


def _check_device(config: Config, ranks: Ranks) -> None:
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
    ranks: Ranks,
    done: int,
    position: Position | None,
) -> Session:
    """What is chosen for this device stays out of the record, so that a run can continue on another card."""
    longest = padded_length(tokenizer, corpus.instructions())
    config = fit_to_device(record, longest, ranks)
    loader = Loader(corpus, record.policy, config, ranks)
    ranks.say(
        f"Training on {describe_device(ranks.device)}{f' and {ranks.count - 1} more' if ranks.count > 1 else ''}, with "
        f"batch.micro_lanes={loader.width} and runtime.recompute={str(config.runtime.recompute).lower()}."
    )
    learner = Learner(record.replace(config=config), loader, ranks, done)
    prompt_length = longest if config.runtime.compile else 0  # Each new length would be compiled anew.
    return Session(folder, record, corpus, tokenizer, loader, learner, ranks, done, position, prompt_length)
