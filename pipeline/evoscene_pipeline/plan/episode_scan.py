"""Opens and checks each episode, in worker processes, and keeps the few facts that planning needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from tqdm import tqdm

from evoscene_pipeline.config.reading import Cameras, ReadOptions
from evoscene_pipeline.sources import evidence
from evoscene_pipeline.sources.episode import open_episode
from evoscene_pipeline.sources.evidence import Signs
from evoscene_pipeline.sources.recording import BadInput, Dataset, EpisodeRef
from evoscene_pipeline.utils.parallel import map_in_processes
from evoscene_schemas.format.manifest import Settings
from evoscene_schemas.format.robot import Dimension, Robot

DATASETS_DECODED = 64  # One frame is decoded in each of at most this many datasets.


@dataclass(frozen=True)
class EpisodeSchema:
    """Lists an episode's cameras and columns. Thousands of episodes share one schema."""

    cameras: Cameras
    robot_name: str | None
    signals: tuple[tuple[str, tuple[Dimension, ...]], ...] = field(hash=False)  # Slow to hash.
    state: tuple[str, ...]
    action: tuple[str, ...]
    texts: tuple[str, ...]

    @property
    def views(self) -> tuple[str, ...]:
        """Lists the names of the views, in order."""
        return tuple(view for view, _ in self.cameras)

    def robot(self) -> Robot:
        """Describes the robot, with only the kinds that the source declares."""
        return Robot(name=self.robot_name, signals=dict(self.signals), state=self.state, action=self.action)


@dataclass(frozen=True)
class EpisodeScan:
    """Holds what was learned from opening one good episode."""

    schema: EpisodeSchema
    usable: Bool[np.ndarray, " frames"]
    bounds: Float[np.ndarray, "2 state+action"]  # The least and the greatest value of each dimension.
    fps: float | None
    fingerprint: str
    files: list[Path]
    notes: tuple[str, ...]
    questions: dict[str, str]  # Those that a flag has answered, by the flag's name.
    signs: Signs | None  # Only some episodes of each dataset are looked at so closely ...
    image_sizes: list[tuple[int, int]] | None  # ... and only one is decoded.


DatasetScans = list[EpisodeScan | str]  # For each episode of a dataset, its scan or why it is bad.


class _Task(NamedTuple):
    ref: EpisodeRef
    gathers_signs: bool
    decodes_frame: bool


def scan_datasets(datasets: Sequence[Dataset], options: ReadOptions, settings: Settings) -> list[DatasetScans]:
    """Checks every episode of every dataset, and returns the results in the same order."""
    tasks = _plan_tasks(datasets)
    scan = partial(_scan_episode, options=options, settings=settings)
    running = map_in_processes(scan, tasks, worthwhile=16)
    results = list(tqdm(running, "checking", len(tasks), leave=False, unit="episode", disable=None, delay=1))

    remaining = iter(results)
    all_scans = []
    for dataset in datasets:
        scans = list(islice(remaining, len(dataset.entries)))
        if isinstance(scans[0], str):
            _decode_until_one_is_good(dataset, scans, options, settings)
        all_scans.append(scans)
    return all_scans


def why_incompatible(views: Sequence[str], robot: Robot, other_views: Sequence[str], other: Robot) -> str | None:
    """Says why two episodes cannot share a store, with the remedy. It returns None if they can."""
    if tuple(views) != tuple(other_views):
        return f"the views are {', '.join(views)}, not {', '.join(other_views)}. Choose the same ones with --camera"
    for role in ("state", "action"):
        columns = _describe_columns(robot, role)
        other_columns = _describe_columns(other, role)
        if columns != other_columns:
            return f"the {role} is {columns}, not {other_columns}. Choose common columns with --{role} or --arms-only"
    if robot.name and other.name and robot.name != other.name:
        return f"the robot is {robot.name}, not {other.name}. If they are the same, say so with --robot NAME"
    return None


def _describe_columns(robot: Robot, role: str) -> str:
    return " + ".join(f"{key} ({len(robot.signals[key])})" for key in getattr(robot, role))


def _plan_tasks(datasets: Sequence[Dataset]) -> list[_Task]:
    datasets_to_decode = set(evidence.spread_out(len(datasets), DATASETS_DECODED))
    tasks = []
    for dataset_position, dataset in enumerate(datasets):
        sampled = set(evidence.spread_out(len(dataset.entries)))
        for position, ref in enumerate(dataset.entries):
            decodes_frame = position == 0 and dataset_position in datasets_to_decode
            tasks.append(_Task(ref, gathers_signs=position in sampled, decodes_frame=decodes_frame))
    return tasks


def _decode_until_one_is_good(dataset: Dataset, scans: DatasetScans, options: ReadOptions, settings: Settings) -> None:
    """Updates `scans` after a bad first episode, whose fault may lie in the type of all the images."""
    for position, ref in enumerate(dataset.entries):
        if isinstance(scans[position], str):
            continue
        task = _Task(ref, gathers_signs=True, decodes_frame=True)
        scans[position] = _scan_episode(task, options, settings)
        if isinstance(scans[position], EpisodeScan):
            return


def _scan_episode(task: _Task, options: ReadOptions, settings: Settings) -> EpisodeScan | str:
    try:
        episode = open_episode(task.ref, options, settings)
        image_sizes = episode.image_sizes() if task.decodes_frame else None
    except BadInput as problem:
        return str(problem)

    recording = episode.recording
    rows = recording.rows
    schema = EpisodeSchema(
        cameras=tuple(episode.cameras.items()),
        robot_name=recording.robot,
        signals=tuple(recording.dimensions.items()),
        state=recording.state,
        action=recording.action,
        texts=tuple(rows.texts),
    )
    values = rows.joined((*recording.state, *recording.action))
    signs = None
    if task.gathers_signs:
        signs = evidence.gather(rows.signals, recording.dimensions, recording.state)
    return EpisodeScan(
        schema=schema,
        usable=rows.usable,
        bounds=np.stack([values.min(axis=0), values.max(axis=0)]),
        fps=recording.fps,
        fingerprint=episode.fingerprint(),
        files=episode.files,
        notes=recording.notes,
        questions=recording.questions,
        signs=signs,
        image_sizes=image_sizes,
    )
