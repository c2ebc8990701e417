"""The ways in which a run stops early: a signal, a step that fails, or a full GPU."""

import signal
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.distributed import DistContext
from evoscene_trainer.training.state import StepResult

# What terminals and job schedulers send before they kill.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP, signal.SIGXCPU)


@contextmanager
def catch_signals() -> Iterator[set[int]]:
    """Collects the stop signals that arrive, so that the step under way can finish."""
    caught: set[int] = set()
    old_handlers = {}
    for number in STOP_SIGNALS:
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            old_handlers[number] = signal.signal(number, lambda received, _: caught.add(received))
    try:
        yield caught
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, handler)


def vote(ranks: DistContext, caught: Collection[int], save_failed: bool) -> tuple[int, bool]:
    """Returns a signal that any rank has caught, or 0, and whether any rank's save has failed.

    All ranks get the same answer, so they stop after the same step.
    """
    flags = [number in caught for number in STOP_SIGNALS]
    votes = torch.tensor([*flags, save_failed]).int().to(ranks.device)
    *signal_votes, failures = ranks.all_reduce(votes).tolist()
    for number, count in zip(STOP_SIGNALS, signal_votes, strict=True):
        if count:
            return number, failures > 0
    return 0, failures > 0


def explain_failed_step(
    result: StepResult, read_errors: list[str], corpus: Corpus, ranks: DistContext
) -> EvoSceneError:
    """Makes the error for a step that is not finite. Every rank must call this."""
    step = result.step
    for errors_of_rank in ranks.all_gather_object(read_errors):
        if errors_of_rank:
            return EvoSceneError(f"Step {step.number} could not be read: {errors_of_rank[0]}")

    what = "loss"
    suspects = ~result.losses.isfinite().all(dim=0).numpy()
    if not suspects.any():
        what = "gradient"
        suspects = np.ones_like(suspects)
    lines = [f"The {what} of step {step.number} is not finite, so the weights were left as they were. It came from:"]
    for source, row in zip(step.indices.source[suspects], step.indices.row[suspects], strict=True):
        store = corpus.sources[source].store
        lines.append(f"  {store.folder}: {store.index.locate(row)}")
    lines.append(
        "Check those samples. If they are sound, go on in a new run, with --set init.weights=RUN and a lower "
        "optimizer.learning_rate."
    )
    return EvoSceneError("\n".join(lines))


@contextmanager
def plain_out_of_memory() -> Iterator[None]:
    """Turns a full GPU into a message with the remedies."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise EvoSceneError(
            "The GPU ran out of memory. Stop other processes that use it. Or set a lower batch.micro_lanes, or "
            "runtime.recompute=true, neither of which changes the result. Or use more GPUs, or --preset lora."
        ) from None
