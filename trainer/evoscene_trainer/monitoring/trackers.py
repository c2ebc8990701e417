"""Sends a run's figures and pictures to other people's tools: TensorBoard, and Weights & Biases or Trackio."""

import importlib
import importlib.util
import json
import os
import time
from contextlib import ExitStack
from typing import Any

import numpy as np
from PIL import Image

from evoscene_schemas.errors import EvoSceneError
from evoscene_trainer.config.schema import Config
from evoscene_trainer.runs.folder import RunFolder
from evoscene_trainer.runs.record import RunRecord

PICTURE = "future_features"


def check_tracker(config: Config) -> None:
    """Refuses a tracker that is not installed."""
    name = config.log.tracker
    if name and not importlib.util.find_spec(name):
        raise EvoSceneError(f"log.tracker is {name}, which is not installed. Run `pip install {name}`, or set null.")


class TensorBoard:
    """Writes TensorBoard's events. Its own writer has a thread, whose death after a failed write can block a run."""

    def __init__(self, folder: RunFolder, record: RunRecord, start_step: int, stack: ExitStack) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter
        from torch.utils.tensorboard import summary

        folder.tensorboard.mkdir(exist_ok=True)
        path = folder.tensorboard / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._writer = RecordWriter(stack.enter_context(path.open("wb")))
        self._make_event = Event
        self._summary = summary
        self._add(0, file_version="brain.Event:2")
        self._add(start_step + 1, session_log=SessionLog(status=SessionLog.START))  # Hides steps that are done again.
        settings = []
        for key, value in record.config.flat().items():
            settings.append(f"    {key}: {json.dumps(value, ensure_ascii=False)}")  # Indented, it is no Markdown.
        self._add(start_step + 1, summary=summary.text("settings", "\n".join(settings)))

    def write(self, figures: dict[str, float], step: int) -> None:
        for name, value in figures.items():
            self._add(step, summary=self._summary.scalar(name, value))

    def show(self, picture: Image.Image, step: int) -> None:
        self._add(step, summary=self._summary.image(PICTURE, np.asarray(picture), dataformats="HWC"))

    def _add(self, step: int, **contents: Any) -> None:
        event = self._make_event(wall_time=time.time(), step=step, **contents)
        self._writer.write(event.SerializeToString())
        self._writer.flush()


class Tracker:
    """Writes to Weights & Biases, or to Trackio, which has the same calls."""

    def __init__(self, folder: RunFolder, record: RunRecord, stack: ExitStack) -> None:
        settings = record.config.log
        self._library = importlib.import_module(str(settings.tracker))
        name = folder.path.resolve().name
        options = {"name": f"{name}-{record.identity[:6]}" if record.identity else name}  # Trackio goes by this.
        if settings.tracker == "wandb":
            options["id"] = record.identity or name
            options["dir"] = str(folder.path)
        self._library.init(project=settings.project, config=record.config.flat(), resume="allow", **options)
        stack.callback(self._library.finish)

    def write(self, figures: dict[str, float], step: int) -> None:
        self._library.log(figures, step=step)

    def show(self, picture: Image.Image, step: int) -> None:
        self._library.log({PICTURE: self._library.Image(picture)}, step=step)
