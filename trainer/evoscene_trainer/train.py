"""The training loop: step, log, save, and only then validate. Whatever ends it, the last sound step is saved."""

import signal
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from evoscene_schemas.devices import compiler_errors
from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.config.schema import Config
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.loader import MicroBatch
from evoscene_trainer.data.prefetch import fetch_ahead
from evoscene_trainer.data.sampler import StepIndices
from evoscene_trainer.data.steps import make_lanes, plan_steps
from evoscene_trainer.distributed import init_distributed, tell
from evoscene_trainer.monitoring.flops import FlopCounter
from evoscene_trainer.monitoring.log import Log, check_tracker
from evoscene_trainer.monitoring.metrics import Monitor
from evoscene_trainer.monitoring.preview import draw_preview
from evoscene_trainer.runs.checkpoint import Saver
from evoscene_trainer.runs.folder import RunFolder
from evoscene_trainer.training.new_run import total_steps
from evoscene_trainer.training.optimizer import learning_rate
from evoscene_trainer.training.startup import WITHOUT_COMPILER, Session, start
from evoscene_trainer.training.state import StepResult

# What terminals and job schedulers send before they kill.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP, signal.SIGXCPU)


def train(stores: Sequence[str], out: Path, config: Config, typed: Collection[str] = ()) -> None:
    """Starts the run in `out`, or continues it. Exits with 128 + the signal's number if one stops it early.

    `typed` names the settings that the user gave, which are obeyed or refused and never inherited.
    """
    folder = RunFolder(out)
    check_tracker(config)
    with init_distributed(config.runtime.device) as ranks, ExitStack() as stack:
        try:
            session = start(stores, folder, config, ranks, stack, typed)
            steps = total_steps(config, session.corpus)
            if session.done >= steps:
                ranks.say(f"{out} has already reached step {session.done}. Give more --steps to continue it.")
                return
            with compiler_errors(WITHOUT_COMPILER), _caught_signals() as caught, ExitStack() as reading:
                loop = Loop(session, steps, caught, reading)
                stopped_by = loop.run()
        except torch.OutOfMemoryError:
            raise EvoSceneError(
                "The GPU ran out of memory. Stop other processes that use it. Or set a lower batch.micro_lanes, or "
                "runtime.recompute=true, neither of which changes the result. Or use more GPUs, or --preset lora."
            ) from None
    if loop.saved < steps:
        name = signal.Signals(stopped_by).name
        ranks.say(f"Stopped by {name} and saved step {loop.saved}. Run again to continue.")
        raise SystemExit(128 + stopped_by)
    ranks.say(f"Finished step {steps}: {folder.checkpoint(steps)}")


class Loop:
    def __init__(self, session: Session, steps: int, caught: set[int], stack: ExitStack) -> None:
        folder, record, corpus, ranks = session.folder, session.record, session.corpus, session.ranks
        self._session, self._config, self._steps, self._caught = session, record.config, steps, caught
        self._log = stack.enter_context(closing(Log(folder, record, session.done, steps))) if ranks.is_main else None
        self._saver = Saver(folder, record, ranks, best=self._log.best_step if self._log else lambda: None)
        self._monitor = Monitor(record, FlopCounter(session.learner.model), ranks, corpus.chunks(held_out=False))
        self._unread: list[str] = []
        self._batches = self._stream(stack)
        self._sound: StepResult | None = None  # Of the step whose outcome the learner holds.
        self.saved = self._logged = session.done

    def run(self) -> int:
        """Returns the signal that stopped it, or 0."""
        ranks, learner = self._session.ranks, self._session.learner
        try:
            stopped_by = self._take_steps()
        except Exception:
            # A rank cannot save alone. So all that several ranks can foresee goes through the loss, to `_give_up`.
            if ranks.world_size == 1 and not learner.optimizer.is_updating and not self._saver.has_failed:
                with suppress(Exception):  # A device that has failed gives nothing back, and the first error says why.
                    self._save_before_an_error()
            raise
        self._saver.wait()
        for line in self._log.summary() if self._log else ():
            ranks.say(line)
        return stopped_by

    def _stream(self, stack: ExitStack) -> Iterator[MicroBatch]:
        session, config, remaining = self._session, self._config, self._steps - self._session.done
        corpus, loader = session.corpus, session.loader

        def deal_again() -> Iterator[StepIndices]:
            lanes = make_lanes(corpus, config, corpus.starts(held_out=False), config.seed, session.position)
            return islice(lanes, remaining)

        planned = islice(session.steps(), remaining)
        fetched = stack.enter_context(closing(fetch_ahead(planned, deal_again, corpus, loader.lanes)))
        return stack.enter_context(closing(loader.stream(fetched, config.data.colour_jitter, self._unread)))

    def _take_steps(self) -> int:
        config, has_held_out = self._config, self._session.corpus.chunks(held_out=True) > 0
        for step in range(self._session.done + 1, self._steps + 1):
            earlier = self._sound
            report = self._session.learner.step(self._batches, learning_rate(config.optimizer, step, self._steps))
            self._sound = None  # Until the device has said whether this step counts.
            stopped_by, save_failed = self._vote()
            report = report._replace(losses=report.losses.cpu(), gradient_norm=report.gradient_norm.cpu())
            if not (report.losses.isfinite().all() and report.gradient_norm.isfinite()):
                self._session.learner.take_back()
                self._sound = earlier
                raise self._give_up(report)
            self._sound = report
            self._monitor.add(report)
            if save_failed:
                self._saver.wait()

            looking = step == self._steps or step % config.validation.every == 0
            due = step == self._steps or step % config.checkpoint.every == 0
            saving = due or stopped_by or (looking and has_held_out)
            if looking or saving or step % config.log.every == 0:
                self._write_line(report)
            if saving:
                self._save(report)
            if stopped_by:
                return stopped_by
            if looking:
                self._look(step, has_held_out)
            if self._logged == step:
                self._monitor.restart()
        return 0

    def _vote(self) -> tuple[int, bool]:
        """A signal or a failed save on any rank stops them all after the same step."""
        ranks, own = self._session.ranks, [number in self._caught for number in STOP_SIGNALS]
        *signals, failed = ranks.all_reduce(
            torch.tensor([*own, self._saver.has_failed]).int().to(ranks.device)
        ).tolist()
        return next((number for number, vote in zip(STOP_SIGNALS, signals, strict=True) if vote), 0), bool(failed)

    def _write_line(self, report: StepResult) -> None:
        self._logged = report.step.number
        line = self._monitor.line(report, learning_rate(self._config.optimizer, self._logged, self._steps))
        if self._log:
            self._log.write(line)

    def _save(self, report: StepResult) -> None:
        self._saver.save(report.step.number, report.step.indices.after, self._session.learner.state())
        self.saved = report.step.number

    def _save_before_an_error(self) -> None:
        report, self._sound = self._sound, None
        if report and report.step.number > self.saved:
            if report.step.number > self._logged:
                self._write_line(report)
            self._save(report)
        self._saver.wait()
        if report and self._session.folder.checkpoint(self.saved).exists():
            self._session.ranks.say(f"Saved step {self.saved}, the last sound one.")

    def _give_up(self, report: StepResult) -> EvoSceneError:
        """On all ranks at once."""
        self._save_before_an_error()
        if causes := [cause for own in self._session.ranks.all_gather_object(self._unread) for cause in own]:
            return EvoSceneError(f"Step {report.step.number} could not be read: {causes[0]}")
        return _not_finite(report, self._session.corpus)

    def _look(self, step: int, has_held_out: bool) -> None:
        """Validates, and draws the picture."""
        session, log, unread = self._session, self._log, list[str]()
        inputs = session.corpus, self._config, session.tokenizer
        if has_held_out:
            result = session.learner.validate(plan_steps(*inputs, held_out=True), unread)
            if log and np.isfinite(result.sums).all():
                log.add_validation(self._monitor.validation_line(result))
            elif log:
                tell(f"warning: The validation of step {step} failed or is not finite. Training goes on without it.")
        if "3d" in session.record.teachers:
            preview = session.learner.preview(plan_steps(*inputs, held_out=has_held_out), unread)
            if log and preview:
                with log.optional("The picture"):
                    log.show(draw_preview(preview, session.record), step)
        if unread:
            tell(f"warning: {unread[0]}")


@contextmanager
def _caught_signals() -> Iterator[set[int]]:
    caught: set[int] = set()
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [number for number in STOP_SIGNALS if not (number == signal.SIGHUP and under_nohup)]
    before = {number: signal.signal(number, lambda number, _: caught.add(number)) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _not_finite(report: StepResult, corpus: Corpus) -> EvoSceneError:
    indices, broken = report.step.indices, ~report.losses.isfinite().all(dim=0).numpy()
    what, suspects = ("loss", broken) if broken.any() else ("gradient", np.ones_like(broken))
    stores = (corpus.sources[index].store for index in indices.source[suspects])
    names = (f"  {s.folder}: {s.index.locate(row)}" for s, row in zip(stores, indices.row[suspects], strict=True))
    return EvoSceneError(
        f"The {what} of step {report.step.number} is not finite, so the weights were left as they were. It came from:\n"
        + "\n".join(names)
        + "\nCheck those samples. If they are sound, go on in a new run, with --set init.weights=RUN and a lower "
        "optimizer.learning_rate."
    )
