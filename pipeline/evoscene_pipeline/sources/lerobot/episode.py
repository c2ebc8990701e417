"""Opens one LeRobot episode."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from evoscene_pipeline.sources.lerobot import galaxea
from evoscene_pipeline.sources.lerobot.columns import Columns, read_columns
from evoscene_pipeline.sources.lerobot.features import UNDECLARED
from evoscene_pipeline.sources.lerobot.layout import Location, Span
from evoscene_pipeline.sources.lerobot.meta import Meta
from evoscene_pipeline.sources.lerobot.pairing import RowClock
from evoscene_pipeline.sources.lerobot.texts import annotations, with_task
from evoscene_pipeline.sources.lerobot.tracks import ParquetImages, Video
from evoscene_pipeline.sources.names import USUAL_SIGNALS, camera_doubts, camera_words, usual_columns
from evoscene_pipeline.sources.recording import BadInput, Recording, Track, missing
from evoscene_schemas.format.members import Rows

OTHER_RATE = 0.1  # A loop that runs a little slow still has the rate that it declares.
PLAUSIBLE_RATES = (1.5, 1000)  # Beyond these, timestamps are not in seconds.


def open_episode(meta: Meta, location: Location) -> Recording:
    columns = read_columns(meta, location.spans)
    length = len(columns.table)
    signals = {key: values.reshape(length, -1) for key, values in columns.numbers.items()}
    clock = _clock(meta, location, signals, length)
    annotated, text_faults = annotations(meta, columns.table, signals, clock.seconds)
    notes, described = [], {}
    if location.length is not None and location.length != length:
        more_or_fewer = "more" if length > location.length else "fewer"
        notes.append(
            f"there are {more_or_fewer} rows than the list of episodes says, and the rows are used as they are"
        )
    for key, values in signals.items():
        feature = meta.features.get(key, UNDECLARED)
        described[key] = feature.dimensions(key, values.shape[1])
        if feature.shape and (declared := math.prod(feature.shape)) != values.shape[1]:
            notes.append(f"{key} is declared with {declared} values and has {values.shape[1]}, which are all used")
    recording = Recording(
        file=location.spans[0].path,
        rows=Rows(signals, annotated | columns.texts, np.ones(length, bool)),
        dimensions=described,
        cameras={},
        robot=meta.robot,
        fps=_rate(meta, signals),
        notes=tuple(notes),
        faults=columns.faults,
        text_faults=text_faults,
    )
    recording = _with_cameras(meta, location, columns, clock, _with_single_steps(meta, columns, recording))
    recording = (
        galaxea.adapt(meta, recording) if galaxea.matches(signals) else with_task(meta, location.tasks, recording)
    )
    texts = recording.rows.texts
    for key in annotated:  # A row that nobody annotated still has its task.
        texts[key] = [text or task for text, task in zip(texts[key], texts["task"], strict=True)]
    return _without_last_row(recording) if _lacks_last_action(signals) else recording


def _clock(meta: Meta, location: Location, signals: dict[str, np.ndarray], length: int) -> RowClock:
    counted = np.arange(length)
    frames = signals["frame_index"][:, 0] if "frame_index" in signals else None
    if "timestamp" in signals:
        seconds, flaw = signals["timestamp"][:, 0].astype(np.float64), None
        is_restarted = np.allclose(seconds * (meta.fps or 0), counted, atol=0.1)
        if is_restarted and frames is not None and (frames != counted).any():
            flaw = "its frame_index and its timestamps disagree"
    else:
        seconds = (counted if frames is None else frames) / (meta.fps or 1)
        flaw = "it has no timestamps" if frames is None else None
    if (claimed := _claimed_number(signals)) not in (None, location.number):
        _check_not_exchanged(meta, location, claimed)
        flaw = f"its rows say that they are episode {claimed}"
    return RowClock(seconds, flaw)


def _claimed_number(numbers: dict[str, np.ndarray]) -> int | None:
    first = numbers["episode_index"].flat[0] if "episode_index" in numbers else np.nan
    return int(first) if np.isfinite(first) else None


def _check_not_exchanged(meta: Meta, location: Location, claimed: int | None) -> None:
    """Merging by renaming files leaves old numbers in the rows, which is harmless. Numbers that form a ring are not."""
    passed: set[int] = set()
    while claimed is not None and claimed not in passed:
        if claimed == location.number:
            raise BadInput(
                f"{location.spans[0].path} and the files of episodes {sorted(passed)} have each other's episode_index, "
                "so either they or their videos were renamed. Correct the names, or that column"
            )
        passed.add(claimed)
        if not (path := meta.data_file(claimed)).exists():
            return
        claimed = _claimed_number(read_columns(meta, [Span(path)]).numbers)


def _rate(meta: Meta, signals: dict[str, np.ndarray]) -> float | None:
    """The declared rate, unless the timestamps show another, as they do after a merge."""
    steps = np.diff(signals["timestamp"][:, 0].astype(np.float64)) if "timestamp" in signals else np.empty(0)
    if len(steps) < 2 or not (steps > 0).all():
        return meta.fps
    measured = 1 / float(np.median(steps))
    is_other = not meta.fps or abs(measured / meta.fps - 1) > OTHER_RATE
    return float(f"{measured:.3g}") if is_other and PLAUSIBLE_RATES[0] < measured < PLAUSIBLE_RATES[1] else meta.fps


def _with_single_steps(meta: Meta, columns: Columns, recording: Recording) -> Recording:
    """A state or an action that is a matrix in each row may be a whole history or chunk. One step of it is enough."""
    for role, usual in USUAL_SIGNALS.items():
        key = next((key for key in usual if key in columns.numbers), None)
        if key is None or (values := columns.numbers[key]).ndim != 3 or 1 in values.shape[1:]:
            continue
        # A chunk starts at its row, and a history ends there.
        place = 0 if role == "action" else values.shape[1] - 1
        step = f"{key}[{place}]"
        recording.rows.signals[step] = values[:, place]
        recording.dimensions[step] = meta.features.get(key, UNDECLARED).dimensions(key, values.shape[2])
        moves_along = len(values) > 1 and np.array_equal(values[:-1, 1], values[1:, 0])
        if moves_along or f"{key}_is_pad" in columns.numbers:
            note = f"{key} holds {values.shape[1]} steps in each row, and only the row's own is used: {step}"
            changes: dict[str, Any] = {"notes": (*recording.notes, note), role: (step,)}
            recording = replace(recording, **changes)
        else:
            recording.doubts[role] = (
                f"{key} holds {values.shape[1]} x {values.shape[2]} values in each row. If those are steps in time, "
                f"pass --{role} '{step}'. If they are one {role}, pass --{role} {key}"
            )
    return recording


def _with_cameras(meta: Meta, location: Location, columns: Columns, clock: RowClock, recording: Recording) -> Recording:
    def track(key: str, is_depth: bool) -> Track:
        feature = meta.features[key]
        if key in columns.cameras and (feature.dtype != "video" or key not in location.filmed):
            return ParquetImages(key, feature, meta, location.spans, len(columns.table), is_depth)
        return Video(key, feature, location.clips[key], clock, is_depth)

    cameras = {key: feature for key, feature in meta.features.items() if feature.is_camera}
    declared = {key: feature.shows for key, feature in cameras.items() if feature.is_declared}
    colours = [key for key, shows in declared.items() if shows == "colour"]
    depths = _aligned(colours, [key for key in declared if key not in colours])
    doubts, spare = camera_doubts(declared)
    for key in cameras:
        if key not in declared:
            spare |= {key}
            doubts[key] = f"{key} has videos, but meta/info.json does not declare it"
        elif key not in location.filmed and key not in columns.cameras:
            if meta.used_cameras and key not in meta.used_cameras:
                spare |= {key}
            doubts[key] = (
                f"the camera {key} is declared, but has no column and no files: {missing(location.clips[key].path)}"
            )
    return replace(
        recording,
        cameras={key: track(key, is_depth=False) for key, feature in cameras.items() if feature.shows != "depth"},
        depths={key: track(depth, is_depth=True) for key, depth in depths.items()},
        doubts=recording.doubts | doubts,
        spare_cameras=spare,
    )


def _aligned(colours: list[str], depths: list[str]) -> dict[str, str]:
    """Pairs `images.head` with `depth.head` or `images.head_depth`, and a lone camera with a lone depth map."""
    if len(colours) == len(depths) == 1:
        return {colours[0]: depths[0]}
    by_words = {camera_words(key): key for key in depths}
    return {key: by_words[camera_words(key)] for key in colours if camera_words(key) in by_words}


def _lacks_last_action(signals: dict[str, np.ndarray]) -> bool:
    """Making each row's action from the next row's state leaves the last one empty."""
    actions = (signals[key] for key in usual_columns("action", signals))
    return any(len(action) > 1 and np.isnan(action[-1]).all() and np.isfinite(action[-2]).all() for action in actions)


def _without_last_row(recording: Recording) -> Recording:
    rows = recording.rows
    signals = {key: values[:-1] for key, values in rows.signals.items()}
    shorter = Rows(signals, {key: texts[:-1] for key, texts in rows.texts.items()}, rows.usable[:-1])
    return replace(recording, rows=shorter, notes=(*recording.notes, "the last row has no action, and is left out"))
