"""Where a run's figures go: metrics.jsonl, the console, TensorBoard and a tracker. No failure here stops training."""

import importlib
import importlib.util
import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.config.schema import Config
from evoscene_trainer.distributed import tell
from evoscene_trainer.objective.batch import TERMS
from evoscene_trainer.runs.files import write_whole
from evoscene_trainer.runs.folder import RunFolder, RunRecord
from evoscene_trainer.runs.history import CRITERION, Line, best_line, read_lines

LOGGED_GAP_SECONDS = 60  # Between two drawings of the bar, when it goes to a file.
PICTURE = "future_features"


def check_tracker(config: Config) -> None:
    if (name := config.log.tracker) and not importlib.util.find_spec(name):
        raise EvoSceneError(f"log.tracker is {name}, which is not installed. Run `pip install {name}`, or set null.")


class Board:
    """TensorBoard's events. Its own writer has a thread, whose death after a failed write can block the caller."""

    def __init__(self, folder: RunFolder, record: RunRecord, done: int, stack: ExitStack) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter
        from torch.utils.tensorboard import summary

        folder.tensorboard.mkdir(exist_ok=True)
        path = folder.tensorboard / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._writer, self._event, self._summary = RecordWriter(stack.enter_context(path.open("wb"))), Event, summary
        self._add(0, file_version="brain.Event:2")
        self._add(done + 1, session_log=SessionLog(status=SessionLog.START))  # Hides the steps that are done again.
        # Indented, Markdown shows them as they are.
        settings = (
            f"    {key}: {json.dumps(value, ensure_ascii=False)}" for key, value in record.config.flat().items()
        )
        self._add(done + 1, summary=summary.text("settings", "\n".join(settings)))

    def write(self, figures: dict[str, float], step: int) -> None:
        for name, value in figures.items():
            self._add(step, summary=self._summary.scalar(name, value))

    def show(self, picture: Image.Image, step: int) -> None:
        self._add(step, summary=self._summary.image(PICTURE, np.asarray(picture), dataformats="HWC"))

    def _add(self, step: int, **contents: Any) -> None:
        self._writer.write(self._event(wall_time=time.time(), step=step, **contents).SerializeToString())
        self._writer.flush()


class Tracker:
    """Weights & Biases or Trackio, which has the same calls."""

    def __init__(self, folder: RunFolder, record: RunRecord, done: int, stack: ExitStack) -> None:
        settings, name = record.config.log, folder.path.resolve().name
        self._library = importlib.import_module(str(settings.tracker))
        own = {"name": f"{name}-{record.identity[:6]}" if record.identity else name}  # Trackio knows a run by its name.
        if settings.tracker == "wandb":
            own |= {"id": record.identity or name, "dir": str(folder.path)}
        self._library.init(project=settings.project, config=record.config.flat(), resume="allow", **own)
        stack.callback(self._library.finish)

    def write(self, figures: dict[str, float], step: int) -> None:
        self._library.log(figures, step=step)

    def show(self, picture: Image.Image, step: int) -> None:
        self._library.log({PICTURE: self._library.Image(picture)}, step=step)


class Log:
    """Kept by the leading rank alone."""

    def __init__(self, folder: RunFolder, record: RunRecord, done: int, steps: int) -> None:
        self._folder, self._stack, self._started, self._done = folder, ExitStack(), time.perf_counter(), done
        self._failed: set[str] = set()
        self._lines = [line for line in read_lines(folder) if line["step"] <= done]  # Later steps are done again.
        self._size: int | None = None  # Of the file, while it is known to hold just these lines.
        self._store()
        self._sinks: dict[str, Board | Tracker] = {}
        kinds: dict[str | None, type[Board | Tracker]] = {"TensorBoard": Board, record.config.log.tracker: Tracker}
        for name, kind in kinds.items():
            if name:
                with self.optional(name):
                    self._sinks[name] = kind(folder, record, done, self._stack)
        self._bar = self._stack.enter_context(tqdm(total=steps, initial=done, unit="step", dynamic_ncols=True))
        if not self._bar.fp.isatty():
            self._bar.mininterval = self._bar.maxinterval = LOGGED_GAP_SECONDS

    def write(self, line: Line) -> None:
        self._lines.append(line)
        self._store()
        self._send(line, line["step"])
        with self.optional("The progress bar"):
            self._bar.set_postfix(loss=f"{line['loss']:.4f}", refresh=False)
            self._bar.update(line["step"] - self._bar.n)

    def add_validation(self, figures: Line) -> None:
        """To the last line."""
        line, self._size = self._lines[-1], None
        line |= figures
        self._store()
        self._send(figures, line["step"])
        losses, error = _terms(line, "val/loss"), line["val/action_error"]
        tell(f"Validation at step {line['step']}: {losses}; action error {error:.4g}.")

    def show(self, picture: Image.Image, step: int) -> None:
        for name, sink in self._sinks.items():
            with self.optional(name):
                sink.show(picture, step)
        self._folder.pictures.mkdir(exist_ok=True)
        picture.save(self._folder.pictures / f"step-{step:06d}.png")

    def best_step(self) -> int | None:
        best = best_line(self._lines, self._folder.saved_steps())
        return best["step"] if best else None

    def summary(self) -> list[str]:
        if not self._lines or (last := self._lines[-1])["step"] <= self._done:
            return []
        taken = timedelta(seconds=round(time.perf_counter() - self._started))
        lines = [
            f"Trained steps {self._done + 1} to {last['step']} in {taken}, and has seen the data {last['epoch']:.3g} "
            f"times. Training: {_terms(last, 'loss')}."
        ]
        if best := best_line(self._lines, self._folder.saved_steps()):
            lines.append(f"Best by {CRITERION}, at {best[CRITERION]:.4g}: {self._folder.checkpoint(best['step'])}")
        return lines

    def close(self) -> None:
        if self._size is None:
            self._store()
        with self.optional("Closing the logs"):
            self._stack.close()

    @contextmanager
    def optional(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Other people's libraries and services fail in any way.
            if what not in self._failed:
                tell(f"warning: {what} failed, and training goes on without it ({type(error).__name__}: {error}).")
            self._failed.add(what)

    def _send(self, line: Line, step: int) -> None:
        figures = {name: value for name, value in line.items() if name != "step" and value is not None}
        for name, sink in self._sinks.items():
            with self.optional(name):
                sink.write(figures, step)

    def _store(self) -> None:
        """Appends the last line. After a failure or a change it writes them all, so that none stays lost."""
        path, expected, self._size = self._folder.metrics, self._size, None
        with self.optional(f"Writing {path}"):
            if path.is_file() and path.stat().st_size == expected:
                with path.open("a", encoding="utf-8") as file:
                    file.write(json.dumps(self._lines[-1]) + "\n")
            else:
                write_whole(path, "".join(json.dumps(line) + "\n" for line in self._lines))
            self._size = path.stat().st_size


def _terms(line: Line, name: str) -> str:
    terms = (f"{term} {value:.4g}" for term in TERMS if (value := line[f"{name}/{term}"]) is not None)
    return f"loss {line[name]:.4g} ({', '.join(terms)})"
