"""Keeps a run's log: metrics.jsonl, the console and the trackers. No failure here stops training."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta

from PIL import Image
from tqdm import tqdm

from evoscene_trainer.distributed import tell
from evoscene_trainer.monitoring.metrics import Line
from evoscene_trainer.monitoring.trackers import TensorBoard, Tracker
from evoscene_trainer.objective.batch import TERMS
from evoscene_trainer.runs.files import write_whole
from evoscene_trainer.runs.folder import RunFolder
from evoscene_trainer.runs.record import RunRecord
from evoscene_trainer.runs.scores import CRITERION, best_scores

LOGGED_GAP_SECONDS = 60  # Between two drawings of the bar, when it goes to a file.


class Log:
    """The log of one start of a run. Only the main rank has one."""

    def __init__(self, folder: RunFolder, record: RunRecord, start_step: int, total_steps: int) -> None:
        self._folder = folder
        self._start_step = start_step
        self._started_at = time.perf_counter()
        self._stack = ExitStack()
        self._warned_of: set[str] = set()
        # The steps after the checkpoint are about to be done again.
        self._lines = [line for line in _read_lines(folder) if line["step"] <= start_step]
        self._file_size: int | None = None  # Known only while the file holds just these lines.
        self._update_file()

        self._trackers: dict[str, TensorBoard | Tracker] = {}
        with self.optional("TensorBoard"):
            self._trackers["TensorBoard"] = TensorBoard(folder, record, start_step, self._stack)
        tracker = record.config.log.tracker
        if tracker:
            with self.optional(tracker):
                self._trackers[tracker] = Tracker(folder, record, self._stack)

        bar = tqdm(total=total_steps, initial=start_step, unit="step", dynamic_ncols=True)
        self._bar = self._stack.enter_context(bar)
        if not bar.fp.isatty():
            bar.mininterval = bar.maxinterval = LOGGED_GAP_SECONDS

    def write(self, line: Line) -> None:
        """Adds a line of training figures."""
        self._lines.append(line)
        self._update_file()
        self._send(line, line["step"])
        with self.optional("The progress bar"):
            self._bar.set_postfix(loss=f"{line['loss']:.4f}", refresh=False)
            self._bar.update(line["step"] - self._bar.n)

    def add_validation(self, figures: Line, step: int) -> None:
        """Adds a validation's figures to the line of its step, and prints them."""
        if not self._lines or self._lines[-1]["step"] != step:  # The file was lost.
            self._lines.append({"step": step})
        line = self._lines[-1]
        line.update(figures)
        self._file_size = None
        self._update_file()
        self._send(figures, line["step"])
        losses = _describe_losses(line, "val/loss")
        tell(f"Validation at step {line['step']}: {losses}; action error {line['val/action_error']:.4g}.")

    def show(self, picture: Image.Image, step: int) -> None:
        """Saves a picture in the run's folder, and sends it to the trackers."""
        for name, tracker in self._trackers.items():
            with self.optional(name):
                tracker.show(picture, step)
        self._folder.pictures.mkdir(exist_ok=True)
        picture.save(self._folder.pictures / f"step-{step:06d}.png")

    def print_summary(self) -> None:
        """Prints how far this start has come, and which checkpoint is best."""
        last = self._lines[-1]
        duration = timedelta(seconds=round(time.perf_counter() - self._started_at))
        tell(
            f"Trained steps {self._start_step + 1} to {last['step']} in {duration}, and has seen the data "
            f"{last['epoch']:.3g} times. Training: {_describe_losses(last, 'loss')}."
        )
        scores = best_scores(self._folder)
        if scores:
            best = scores[-1]
            tell(f"Best by {CRITERION}, at {best.loss:.4g}: {self._folder.checkpoint(best.step)}")

    def close(self) -> None:
        """Tries once more to write any lines that are missing, and closes the trackers."""
        if self._file_size is None:
            self._update_file()
        with self.optional("Closing the logs"):
            self._stack.close()

    @contextmanager
    def optional(self, what: str) -> Iterator[None]:
        """Turns any failure of the block into a warning, which is printed once."""
        try:
            yield
        except Exception as error:  # Other people's libraries and services fail in any way.
            if what not in self._warned_of:
                tell(f"warning: {what} failed, and training goes on without it ({type(error).__name__}: {error}).")
            self._warned_of.add(what)

    def _send(self, line: Line, step: int) -> None:
        figures = {name: value for name, value in line.items() if name != "step" and value is not None}
        for name, tracker in self._trackers.items():
            with self.optional(name):
                tracker.write(figures, step)

    def _update_file(self) -> None:
        """Appends the last line. After a failure or a change it writes them all, so that none stays lost."""
        path = self._folder.metrics
        expected_size = self._file_size
        self._file_size = None
        with self.optional(f"Writing {path}"):
            if path.is_file() and path.stat().st_size == expected_size:
                with path.open("a", encoding="utf-8") as file:
                    file.write(json.dumps(self._lines[-1]) + "\n")
            else:
                write_whole(path, "".join(json.dumps(line) + "\n" for line in self._lines))
            self._file_size = path.stat().st_size


def _read_lines(folder: RunFolder) -> list[Line]:
    texts = folder.metrics.read_bytes().splitlines() if folder.metrics.is_file() else []
    lines = []
    for text in texts:
        with suppress(ValueError):  # A kill may have cut the last one.
            lines.append(json.loads(text))
    return lines


def _describe_losses(line: Line, name: str) -> str:
    terms = []
    for term in TERMS:
        value = line[f"{name}/{term}"]
        if value is not None:
            terms.append(f"{term} {value:.4g}")
    return f"loss {line[name]:.4g} ({', '.join(terms)})"
