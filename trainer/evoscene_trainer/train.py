"""The trainer. It restores or begins a run, and then steps, logs, saves and validates, in that order.

Whatever ends a run, the last sound step is saved.
"""

import signal
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import islice
from pathlib import Path

import numpy as np

from evoscene_schemas.devices import compiler_errors
from evoscene_trainer.config.overrides import inherit
from evoscene_trainer.config.schema import Config
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.loader import Loader, MicroBatch
from evoscene_trainer.data.prefetch import fetch_ahead
from evoscene_trainer.data.steps import Step, make_sampler, plan_steps
from evoscene_trainer.distributed import DistContext, init_distributed, tell
from evoscene_trainer.monitoring.flops import FlopCounter
from evoscene_trainer.monitoring.log import Log
from evoscene_trainer.monitoring.metrics import Metrics
from evoscene_trainer.monitoring.preview import draw_preview
from evoscene_trainer.monitoring.trackers import check_tracker
from evoscene_trainer.policy.prompt import padded_length
from evoscene_trainer.runs import checkpoint
from evoscene_trainer.runs.folder import RunFolder
from evoscene_trainer.runs.record import Position, RunRecord
from evoscene_trainer.runs.scores import CRITERION, Score, read_scores
from evoscene_trainer.training import startup, stopping
from evoscene_trainer.training.memory import fit_to_device
from evoscene_trainer.training.model import initialise
from evoscene_trainer.training.new_run import total_steps
from evoscene_trainer.training.optimizer import learning_rate
from evoscene_trainer.training.standardising import standardise_heads
from evoscene_trainer.training.state import StepResult, TrainState
from evoscene_trainer.weights.origin import open_origin


def train(stores: Sequence[str], out: Path, config: Config, typed: Collection[str] = ()) -> None:
    """Starts the run in `out`, or continues it. Exits with 128 plus a signal's number if one stops it early.

    `typed` names the settings that the user gave. Those are obeyed or refused, and never inherited.
    """
    check_tracker(config)
    with init_distributed(config.runtime.device) as ranks, stopping.plain_out_of_memory(), ExitStack() as stack:
        trainer = Trainer(stores, RunFolder(out), config, ranks, stack, typed)
        if trainer.start_step >= trainer.total_steps:
            ranks.say(f"{out} has already reached step {trainer.start_step}. Give more --steps to continue it.")
            return
        with compiler_errors(startup.WITHOUT_COMPILER):
            stop_signal = trainer.train()
    if trainer.saved_step < trainer.total_steps:
        name = signal.Signals(stop_signal).name
        ranks.say(f"Stopped by {name} and saved step {trainer.saved_step}. Run again to continue.")
        raise SystemExit(128 + stop_signal)
    ranks.say(f"Finished step {trainer.total_steps}: {trainer.folder.checkpoint(trainer.total_steps)}")


class Trainer:
    """One rank's part of a run. Every rank makes the same calls in the same order."""

    def __init__(
        self,
        stores: Sequence[str],
        folder: RunFolder,
        config: Config,
        ranks: DistContext,
        stack: ExitStack,
        typed: Collection[str] = (),
    ) -> None:
        """Does everything up to the first step. The folder stays locked until `stack` closes."""
        self.folder = folder
        self.ranks = ranks
        self.start_step = 0
        self._position: Position | None = None

        startup.check_device(config, ranks)
        saved_run = startup.claim_folder(folder, ranks, stack)
        stores = startup.pin_stores(stores, saved_run, ranks)
        if saved_run:
            self._resume(stores, saved_run, inherit(config, saved_run.config.flat(), typed))
        else:
            self._begin(stores, config, typed)
        self.config = self.record.config
        self.total_steps = total_steps(self.config, self.corpus)
        self._write_record()

        self.saved_step = self.start_step
        self._logged_step = self.start_step
        self._last_sound: StepResult | None = None  # The step whose outcome `state` holds.
        self._read_errors: list[str] = []

    def train(self) -> int:
        """Takes the remaining steps. Returns the signal that stopped it early, or 0."""
        with stopping.catch_signals() as caught, ExitStack() as stack:
            self._open_outputs(stack)
            try:
                stop_signal = self._take_steps(self._open_batches(stack), caught)
            except Exception:
                # One rank of several cannot save alone. So the faults that they can foresee spoil the loss instead,
                # which all of them see.
                is_intact = not self.state.optimizer.is_updating and not self._saver.has_failed
                if self.ranks.world_size == 1 and is_intact:
                    with suppress(Exception):  # A failed device gives nothing back, and the first error says why.
                        self._save_last_sound_step()
                raise
            self._saver.wait()
            if self._log:
                self._log.print_summary()
        return stop_signal

    def _take_steps(self, batches: Iterator[MicroBatch], caught: Collection[int]) -> int:
        config = self.config
        has_held_out = self.corpus.chunks(held_out=True) > 0
        if has_held_out and self._missed_validation():
            self.validate(self.start_step, has_held_out)
            self._metrics.restart()
        for step in range(self.start_step + 1, self.total_steps + 1):
            result, stop_signal = self._take_step(step, batches, caught)
            is_last = step == self.total_steps
            validating = is_last or step % config.validation.every == 0
            is_due = is_last or step % config.checkpoint.every == 0
            saving = is_due or stop_signal or (validating and has_held_out)
            logging = validating or saving or step % config.log.every == 0
            if logging:
                self.log(result)
            if saving:
                self.save(result)
            if stop_signal:
                return stop_signal
            if validating:
                self.validate(step, has_held_out)
            if logging:
                self._metrics.restart()  # Only now, so that saving and validating do not count as training time.
        return 0

    def _take_step(self, step: int, batches: Iterator[MicroBatch], caught: Collection[int]) -> tuple[StepResult, int]:
        """Returns the step's result, and any signal that a rank has caught."""
        previous = self._last_sound
        result = self.state.step(batches, self._learning_rate(step))
        self._last_sound = None  # Until the device has said whether this step counts.
        stop_signal, save_failed = stopping.vote(self.ranks, caught, self._saver.has_failed)
        result = result.on_host()
        if not result.is_finite():
            self.state.restore_priors()
            self._last_sound = previous
            self._save_last_sound_step()
            raise stopping.explain_failed_step(result, self._read_errors, self.corpus, self.ranks)
        self._last_sound = result
        self._metrics.add(result)
        if save_failed:
            self._saver.wait()  # Raises the cause on every rank.
        return result, stop_signal

    def log(self, result: StepResult) -> None:
        """Writes a line with the mean of the steps since the last line."""
        self._logged_step = result.step.number
        line = self._metrics.line(result, self._learning_rate(self._logged_step))
        if self._log:
            self._log.write(line)

    def save(self, result: StepResult) -> None:
        """Starts to write a checkpoint in the background."""
        self._saver.save(result.step.number, result.step.indices.after, self.state.tensors())
        self.saved_step = result.step.number

    def validate(self, step: int, has_held_out: bool) -> None:
        """Measures the held-out losses and draws the preview. A failure to read or draw only warns."""
        read_errors: list[str] = []
        if has_held_out:
            held_out_steps = plan_steps(self.corpus, self.config, self.tokenizer, held_out=True)
            result = self.state.validate(held_out_steps, read_errors)
            if self._log and np.isfinite(result.sums).all():
                figures = self._metrics.validation_line(result)
                self._log.add_validation(figures, step)
                self._saver.add_score(Score(step=step, loss=figures[CRITERION], batches=self.config.validation.batches))
            elif self._log:
                tell(f"warning: The validation of step {step} failed or is not finite. Training goes on without it.")
        if "3d" in self.record.teachers:
            shown_steps = plan_steps(self.corpus, self.config, self.tokenizer, held_out=has_held_out)
            preview = self.state.preview(shown_steps, read_errors)
            if self._log and preview:
                with self._log.optional("The picture"):
                    self._log.show(draw_preview(preview, self.record), step)
        if read_errors:
            tell(f"warning: {read_errors[0]}")

    def steps(self) -> Iterator[Step]:
        """Plans the training steps that are still to come, without end."""
        return plan_steps(
            self.corpus,
            self.config,
            self.tokenizer,
            start_step=self.start_step,
            position=self._position,
            prompt_length=self.prompt_length,
        )

    def _begin(self, stores: Sequence[str], config: Config, typed: Collection[str]) -> None:
        self.corpus = Corpus(stores, config)  # Before any download, since a store is the likelier mistake.
        with ExitStack() as reading:
            origin = open_origin(config, self.ranks, reading)
            self.record, self.tokenizer = startup.plan_new_run(self.corpus, config, origin, self.ranks, typed)
            self._build()
            match = initialise(self.state.model, origin, config.seed, self.ranks)
            self.ranks.barrier()  # A source checkpoint may be pruned once no rank reads it.
        notes = standardise_heads(self.state.model, match.loaded, self.corpus, self.record.config, self.ranks)
        if origin:
            self.ranks.say("\n".join([match.describe(origin.where), *notes]))

    def _resume(self, stores: Sequence[str], saved_run: RunRecord, config: Config) -> None:
        saved_run.check_continues_as(config)
        self.record = saved_run.replace(config=config, saved=True)
        self.corpus = Corpus(stores, config, self.record)
        self.tokenizer = self.folder.read_tokenizer(self.record)
        manifest = checkpoint.open_checkpoint(self.folder, self.record, self.ranks)
        self.start_step = manifest.step
        self._position = manifest.position
        self._build()
        checkpoint.read_rows(self.folder, manifest, self.state.tensors())
        self.ranks.say(f"Restored step {manifest.step} of {self.folder.path}.")
        for note in self.corpus.notes:
            self.ranks.say(note)

    def _build(self) -> None:
        """Makes the loader and the model, whose weights have no values yet."""
        longest_prompt = padded_length(self.tokenizer, self.corpus.longest_instructions())
        # What is chosen for this device stays out of the record, so that the run can continue on another card.
        fitted = fit_to_device(self.record, longest_prompt, self.ranks)
        self.loader = Loader(self.corpus, self.record.policy, fitted, self.ranks)
        self.ranks.say(startup.describe_fit(fitted, self.loader.width, self.ranks))
        self.state = TrainState(self.record.replace(config=fitted), self.loader, self.ranks, self.start_step)
        # Each new length would be compiled anew. With 0, a step is padded to its own longest prompt.
        self.prompt_length = longest_prompt if fitted.runtime.compile else 0

    def _write_record(self) -> None:
        identity = self.ranks.from_main(self.record.identity)  # After this, no rank is still reading the folder.
        self.record = self.record.replace(identity=identity, planned_steps=self.total_steps)
        with self.ranks.sync_errors():
            if self.ranks.is_main and self.start_step < self.total_steps:
                checkpoint.sweep(self.folder)
                if not self.start_step:  # A run that continues records its new settings with its next checkpoint.
                    self.folder.write(self.record, self.tokenizer)

    def _open_outputs(self, stack: ExitStack) -> None:
        self._log: Log | None = None
        if self.ranks.is_main:
            self._log = stack.enter_context(closing(Log(self.folder, self.record, self.start_step, self.total_steps)))
        self._saver = checkpoint.Saver(self.folder, self.record, self.ranks)
        epoch_chunks = self.corpus.chunks(held_out=False)
        self._metrics = Metrics(self.record, FlopCounter(self.state.model), self.ranks, epoch_chunks)

    def _open_batches(self, stack: ExitStack) -> Iterator[MicroBatch]:
        remaining = self.total_steps - self.start_step
        steps: Iterator[Step] = islice(self.steps(), remaining)
        if self.corpus.cached_stores:
            # A second sampler runs ahead of the first, to tell which shards these lanes will read.
            sampler = make_sampler(self.corpus, self.config, held_out=False, position=self._position)
            prefetched = fetch_ahead(steps, islice(sampler, remaining), self.corpus, self.loader.lanes)
            steps = stack.enter_context(closing(prefetched))
        batches = self.loader.stream(steps, self.config.data.colour_jitter, self._read_errors)
        return stack.enter_context(closing(batches))

    def _missed_validation(self) -> bool:
        """Tells whether the run was stopped between saving a step and validating it."""
        was_due = self.start_step > 0 and self.start_step % self.config.validation.every == 0
        scored_steps = [score.step for score in read_scores(self.folder)]
        return self.ranks.from_main(was_due and self.start_step not in scored_steps)

    def _save_last_sound_step(self) -> None:
        result = self._last_sound
        self._last_sound = None  # So that it is done once.
        if result and result.step.number > self.saved_step:
            if result.step.number > self._logged_step:
                self.log(result)
            self.save(result)
        self._saver.wait()
        if result and self.folder.checkpoint(self.saved_step).exists():
            self.ranks.say(f"Saved step {self.saved_step}, the last sound one.")

    def _learning_rate(self, step: int) -> float:
        return learning_rate(self.config.optimizer, step, self.total_steps)
