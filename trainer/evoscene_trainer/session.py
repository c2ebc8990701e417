"""Everything up to the first step: a new run is planned and initialised, an old one is checked and restored."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from tokenizers import Tokenizer

from evoscene_trainer import checkpoint
from evoscene_trainer.assembly import initialise
from evoscene_trainer.config import Config
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.lanes import Position
from evoscene_trainer.data.loader import Loader
from evoscene_trainer.data.remote import describe_windows, pinned
from evoscene_trainer.learner import Learner
from evoscene_trainer.planning import describe, plan_run
from evoscene_trainer.pretrained import Pretrained, load_tokenizer, summarise
from evoscene_trainer.ranks import Ranks
from evoscene_trainer.run import RunFolder, RunRecord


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


def start(stores: Sequence[str], folder: RunFolder, config: Config, ranks: Ranks, stack: ExitStack) -> Session:
    """The folder stays locked until `stack` closes. A new one is made last, so that a refused start leaves nothing."""
    with ranks.together():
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
    loader = Loader(corpus, record.policy, config, ranks)
    learner = Learner(record, loader, ranks, done=0)
    found = initialise(learner.model, pretrained, config.seed, ranks, config.init.embedding_scale)
    if pretrained:
        ranks.say(f"Loaded {len(found.loaded):,} tensors from {pretrained.where}.")
        ranks.say(f"Skipped: {summarise(found.skipped) or 'none'}.")
        ranks.say(f"Newly initialised: {summarise(found.new) or 'none'}.")
    return Session(folder, record, corpus, tokenizer, loader, learner, ranks, 0, None)


def _resume(stores: Sequence[str], folder: RunFolder, saved: RunRecord, config: Config, ranks: Ranks) -> Session:
    saved.check_continues_as(config)
    record = saved.replace(config=config, saved=True)
    corpus, tokenizer = Corpus(stores, config, record.stores), folder.read_tokenizer(record)
    manifest = checkpoint.open_checkpoint(folder, ranks)
    loader = Loader(corpus, record.policy, config, ranks)
    learner = Learner(record, loader, ranks, manifest.step)
    checkpoint.read_rows(folder, manifest, learner.state())
    ranks.say(f"Restored step {manifest.step} of {folder.path}.")
    for source in corpus.sources:
        if added := source.store.index.rows - len(source.state):
            ranks.say(f"{source.store.folder} has gained {added:,} frames since this run began. They are not used.")
    return Session(folder, record, corpus, tokenizer, loader, learner, ranks, manifest.step, manifest.position)
