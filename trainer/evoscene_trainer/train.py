"""The training loop: restore, then step, log, validate and save."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from evoscene_schemas.devices import compiler_errors
from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.checkpoint import Saver
from evoscene_trainer.config import Config
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.lanes import Deal
from evoscene_trainer.data.remote import fetch_ahead
from evoscene_trainer.data.steps import make_lanes, plan_steps
from evoscene_trainer.flops import FlopCounter
from evoscene_trainer.learner import Report
from evoscene_trainer.monitor import Monitor, open_log
from evoscene_trainer.optimizer import learning_rate
from evoscene_trainer.picture import draw_foresight
from evoscene_trainer.planning import total_steps
from evoscene_trainer.ranks import Ranks, join_ranks
from evoscene_trainer.run import RunFolder
from evoscene_trainer.session import WITHOUT_COMPILER, Session, start

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


def train(stores: Sequence[str], out: Path, config: Config) -> None:
    """Starts the run in `out`, or continues it. Exits with 128 + the signal's number if one stops it early."""
    folder = RunFolder(out)
    with join_ranks(config.runtime.device) as ranks, ExitStack() as stack:
        try:
            session = start(stores, folder, config, ranks, stack)
            steps = total_steps(config, session.corpus)
            if session.done >= steps:
                ranks.say(f"{out} has already reached step {session.done}. Give more --steps to continue it.")
                return
            with compiler_errors(WITHOUT_COMPILER):
                reached, stopped_by = _loop(session, steps)
        except torch.OutOfMemoryError:
            raise EvoSceneError(
                "The GPU ran out of memory. Stop other processes that use it. Or set a lower batch.micro_lanes, or "
                "runtime.recompute=true, neither of which changes the result. Or use more GPUs, or --preset lora."
            ) from None
    if reached < steps:
        ranks.say(f"Stopped by {signal.Signals(stopped_by).name} and saved step {reached}. Run again to continue.")
        raise SystemExit(128 + stopped_by)
    ranks.say(f"Finished step {steps}: {folder.checkpoint(steps)}")


def _loop(session: Session, steps: int) -> tuple[int, int]:
    """Returns the step reached, and the signal that stopped it there or 0."""
    folder, record, corpus, tokenizer, loader, learner, ranks, done, position, _ = session
    config = record.config
    planned = islice(session.steps(), steps - done)

    def deal_again() -> Iterator[Deal]:
        return islice(make_lanes(corpus, config, corpus.starts(held_out=False), config.seed, position), steps - done)

    saver, has_held_out = Saver(folder, record, ranks), corpus.chunks(held_out=True) > 0
    with (
        _caught_signals() as caught,
        open_log(folder, done, steps, ranks) as log,
        closing(fetch_ahead(planned, deal_again, corpus, loader.lanes)) as fetched,
        closing(loader.stream(fetched, config.data.colour_jitter)) as batches,
    ):
        monitor = Monitor(record, FlopCounter(learner.model), ranks, corpus.chunks(held_out=False))
        for step in range(done + 1, steps + 1):
            rate = learning_rate(config.optimizer, step, steps)
            report = learner.step(batches, rate)
            stopped_by = _agreed_signal(caught, ranks)
            report = report._replace(errors=report.errors.cpu(), gradient_norm=report.gradient_norm.cpu())
            if not (report.errors.isfinite().all() and report.gradient_norm.isfinite()):
                saver.wait()
                raise _not_finite(report, corpus)
            monitor.add(report)

            last = step == steps
            looking = last or step % config.validation.every == 0
            validating = looking and has_held_out
            saving = last or stopped_by or step % config.checkpoint.every == 0
            if looking or saving or step % config.log.every == 0:
                line = monitor.line(report, rate)
                if validating and not stopped_by:
                    result = learner.validate(plan_steps(corpus, config, tokenizer, held_out=True))
                    line |= monitor.validation_line(result)
                if looking and not stopped_by and "3d" in record.teachers:
                    foresight = learner.foresee(plan_steps(corpus, config, tokenizer, held_out=has_held_out))
                    if log and foresight:
                        log.show(draw_foresight(foresight, record), step)
                if log:
                    log.write(line)
                monitor.restart()
            saver.check()
            if saving:
                saver.save(step, report.step.deal.after, learner.state())
            if stopped_by:
                break
        saver.wait()
    return step, stopped_by


@contextmanager
def _caught_signals() -> Iterator[set[int]]:
    caught: set[int] = set()
    before = {number: signal.signal(number, lambda number, _: caught.add(number)) for number in STOP_SIGNALS}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _agreed_signal(caught: set[int], ranks: Ranks) -> int:
    """A signal to any rank stops them all after the same step."""
    votes = torch.tensor([number in caught for number in STOP_SIGNALS]).int().to(ranks.device)
    return next((number for number, vote in zip(STOP_SIGNALS, ranks.sum(votes).tolist(), strict=True) if vote), 0)


def _not_finite(report: Report, corpus: Corpus) -> EvoSceneError:
    deal, broken = report.step.deal, ~report.errors.isfinite().all(dim=0).numpy()
    what, suspects = ("loss", broken) if broken.any() else ("gradient", np.ones_like(broken))
    stores = (corpus.sources[index].store for index in deal.source[suspects])
    names = (f"  {s.folder}: {s.index.locate(row)}" for s, row in zip(stores, deal.row[suspects], strict=True))
    return EvoSceneError(
        f"The {what} of step {report.step.number} is not finite, so the weights were left as they were. It came from:\n"
        + "\n".join(names)
        + "\nCheck those samples. If they are sound, start a new run with a lower optimizer.learning_rate."
    )
