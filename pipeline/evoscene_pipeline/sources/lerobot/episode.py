"""Opens one LeRobot episode as a `Recording`."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from evoscene_pipeline.sources.lerobot import galaxea
from evoscene_pipeline.sources.lerobot.annotations import read_annotations
from evoscene_pipeline.sources.lerobot.columns import Columns, read_columns
from evoscene_pipeline.sources.lerobot.features import UNDECLARED
from evoscene_pipeline.sources.lerobot.layout import Location
from evoscene_pipeline.sources.lerobot.meta import Meta
from evoscene_pipeline.sources.lerobot.tasks import with_task
from evoscene_pipeline.sources.lerobot.timing import RowTimes, episode_fps, read_row_times
from evoscene_pipeline.sources.lerobot.tracks import ParquetTrack, VideoTrack
from evoscene_pipeline.sources.names import USUAL_SIGNALS, Shows, camera_doubts, camera_words, usual_columns
from evoscene_pipeline.sources.recording import Recording, Track, missing
from evoscene_schemas.format.members import Rows
from evoscene_schemas.format.robot import Signals


def open_episode(meta: Meta, location: Location) -> Recording:
    """Reads an episode's rows and texts, and finds its cameras. No pixels are read yet."""
    columns = read_columns(meta, location.spans)
    length = len(columns.table)
    signals = {key: values.reshape(length, -1) for key, values in columns.numbers.items()}
    row_times = read_row_times(meta, location, signals, length)
    annotations, text_faults = read_annotations(meta, columns.table, signals, row_times.seconds)
    recording = Recording(
        file=location.data_file,
        rows=Rows(signals, annotations | columns.texts, np.ones(length, bool)),
        dimensions=_describe_signals(meta, signals),
        cameras={},
        robot=meta.robot,
        fps=episode_fps(meta.fps, signals),
        notes=_notes_on_sizes(meta, location, signals, length),
        faults=columns.faults,
        text_faults=text_faults,
    )
    for role in USUAL_SIGNALS:
        recording = _with_single_step(meta, columns, role, recording)
    recording = _with_cameras(meta, location, columns, row_times, recording)
    if galaxea.matches(signals):
        recording = galaxea.adapt(meta, recording)
    else:
        recording = with_task(meta, location.listed_tasks, recording)
    recording = _with_gaps_filled(annotations, recording)
    if _lacks_last_action(signals):
        recording = _without_last_row(recording)
    return recording


def _describe_signals(meta: Meta, signals: dict[str, np.ndarray]) -> Signals:
    described = {}
    for key, values in signals.items():
        feature = meta.features.get(key, UNDECLARED)
        described[key] = feature.dimensions(key, values.shape[1])
    return described


def _notes_on_sizes(meta: Meta, location: Location, signals: dict[str, np.ndarray], length: int) -> tuple[str, ...]:
    """Tells the user where the data has another length or width than the metadata says."""
    notes = []
    if location.listed_length is not None and location.listed_length != length:
        comparison = "more" if length > location.listed_length else "fewer"
        notes.append(f"there are {comparison} rows than the list of episodes says, and the rows are used as they are")
    for key, values in signals.items():
        declared_shape = meta.features.get(key, UNDECLARED).shape
        declared_width = math.prod(declared_shape)
        width = values.shape[1]
        if declared_shape and declared_width != width:
            notes.append(f"{key} is declared with {declared_width} values and has {width}, which are all used")
    return tuple(notes)


def _with_single_step(meta: Meta, columns: Columns, role: str, recording: Recording) -> Recording:
    """Handles a "state" or an "action" that is a matrix in each row, and so may be a whole history or chunk.

    The row's own step is added as a signal. It becomes the default if the data shows that the matrix
    holds steps in time. Otherwise the user has to choose.
    """
    keys = [key for key in USUAL_SIGNALS[role] if key in columns.numbers]
    if not keys:
        return recording
    key = keys[0]
    values = columns.numbers[key]
    if values.ndim != 3 or 1 in values.shape[1:]:
        return recording

    length, step_count, width = values.shape
    step = 0 if role == "action" else step_count - 1  # A chunk starts at its row, and a history ends there.
    step_key = f"{key}[{step}]"
    signals = recording.rows.signals | {step_key: values[:, step]}
    feature = meta.features.get(key, UNDECLARED)
    dimensions = recording.dimensions | {step_key: feature.dimensions(key, width)}
    recording = replace(recording, rows=replace(recording.rows, signals=signals), dimensions=dimensions)

    slides_with_rows = length > 1 and np.array_equal(values[:-1, 1], values[1:, 0])
    has_padding_mask = f"{key}_is_pad" in columns.numbers  # LeRobot adds one to a column of steps.
    if not slides_with_rows and not has_padding_mask:
        doubt = (
            f"{key} holds {step_count} x {width} values in each row. If those are steps in time, "
            f"pass --{role} '{step_key}'. If they are one {role}, pass --{role} {key}"
        )
        return replace(recording, doubts=recording.doubts | {role: doubt})
    note = f"{key} holds {step_count} steps in each row, and only the row's own is used: {step_key}"
    notes = (*recording.notes, note)
    if role == "action":
        return replace(recording, action=(step_key,), notes=notes)
    return replace(recording, state=(step_key,), notes=notes)


def _with_cameras(
    meta: Meta, location: Location, columns: Columns, row_times: RowTimes, recording: Recording
) -> Recording:
    """Adds a track for each colour camera and for the depth that is aligned with it."""

    def make_track(key: str, is_depth: bool) -> Track:
        feature = meta.features[key]
        has_videos = feature.dtype == "video" and key in location.cameras_with_videos
        if key in columns.cameras and not has_videos:
            return ParquetTrack(key, feature, meta, location.spans, len(columns.table), is_depth)
        return VideoTrack(key, feature, location.clips[key], row_times, is_depth)

    cameras = {}
    declared = {}
    for key, feature in meta.cameras.items():
        if feature.shows != "depth":
            cameras[key] = make_track(key, is_depth=False)
        if feature.is_declared:
            declared[key] = feature.shows
    depths = {}
    for colour_key, depth_key in _match_depths(declared).items():
        depths[colour_key] = make_track(depth_key, is_depth=True)
    doubts, spare_cameras = _doubt_cameras(meta, location, columns, declared)
    return replace(
        recording, cameras=cameras, depths=depths, doubts=recording.doubts | doubts, spare_cameras=spare_cameras
    )


def _match_depths(declared: dict[str, Shows]) -> dict[str, str]:
    """Pairs `images.head` with `depth.head` or `images.head_depth`, and a lone camera with a lone depth map."""
    colour_keys = [key for key in declared if declared[key] == "colour"]
    depth_keys = [key for key in declared if declared[key] != "colour"]
    if len(colour_keys) == 1 and len(depth_keys) == 1:
        return {colour_keys[0]: depth_keys[0]}
    depths_by_words = {camera_words(key): key for key in depth_keys}
    pairs = {}
    for key in colour_keys:
        words = camera_words(key)
        if words in depths_by_words:
            pairs[key] = depths_by_words[words]
    return pairs


def _doubt_cameras(
    meta: Meta, location: Location, columns: Columns, declared: dict[str, Shows]
) -> tuple[dict[str, str], frozenset[str]]:
    """Says why each doubtful camera must not be taken unasked, and which of them can simply be left out."""
    doubts, spare_cameras = camera_doubts(declared)
    for key in meta.cameras:
        if key not in declared:
            doubts[key] = f"{key} has videos, but meta/info.json does not declare it"
            spare_cameras |= {key}
        elif key not in location.cameras_with_videos and key not in columns.cameras:
            cause = missing(location.clips[key].path)
            doubts[key] = f"the camera {key} is declared, but has no column and no files: {cause}"
            if meta.used_cameras and key not in meta.used_cameras:  # modality.json does without it too.
                spare_cameras |= {key}
    return doubts, spare_cameras


def _with_gaps_filled(annotation_keys: Iterable[str], recording: Recording) -> Recording:
    """Gives a row that nobody annotated its task instead."""
    texts = dict(recording.rows.texts)
    for key in annotation_keys:
        texts[key] = [text or task for text, task in zip(texts[key], texts["task"], strict=True)]
    return replace(recording, rows=replace(recording.rows, texts=texts))


def _lacks_last_action(signals: dict[str, np.ndarray]) -> bool:
    """Making each row's action from the next row's state leaves the last one empty."""
    for key in usual_columns("action", signals):
        action = signals[key]
        if len(action) > 1 and np.isnan(action[-1]).all() and np.isfinite(action[-2]).all():
            return True
    return False


def _without_last_row(recording: Recording) -> Recording:
    rows = recording.rows
    signals = {key: values[:-1] for key, values in rows.signals.items()}
    texts = {key: column[:-1] for key, column in rows.texts.items()}
    notes = (*recording.notes, "the last row has no action, and is left out")
    return replace(recording, rows=Rows(signals, texts, rows.usable[:-1]), notes=notes)
