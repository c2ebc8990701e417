"""Chooses which of a recording's cameras are the views, and which signals are the state and the action."""

from collections.abc import Collection, Iterator, Sequence

from evoscene_pipeline.config.reading import Cameras, ReadOptions, arm_columns
from evoscene_pipeline.sources.names import VIEWS, is_bookkeeping, usual_columns, view_name
from evoscene_pipeline.sources.recording import BadInput, Recording
from evoscene_schemas.format.robot import words

# These groups hold other forms of the same action.
_ROBOTWIN_ACTIONS = ("joint_action/", "action/", "next/")


def map_cameras(recording: Recording, options: ReadOptions) -> dict[str, str]:
    """Returns the camera's key for each view, with the usual views first and in their fixed order."""
    if not recording.cameras:
        raise BadInput(f"{recording.file} comes with no colour camera")
    if options.cameras:
        cameras = chosen_cameras(recording.cameras.keys(), options.cameras)
    else:
        cameras = _default_cameras(recording, options.stored_cameras)
    usual_first = {view: cameras[view] for view in VIEWS if view in cameras}
    return usual_first | cameras


def chosen_cameras(keys: Collection[str], chosen: Cameras) -> dict[str, str]:
    """Finds among `keys` the one camera that --camera names for each view."""
    names_by_view: dict[str, list[str]] = {}
    for view, name in chosen:
        names_by_view.setdefault(view, []).append(name)

    cameras = {}
    for view, names in names_by_view.items():
        matches = _matching_keys(keys, names)
        if len(matches) != 1:
            raise BadInput(
                f"--camera {view}={'|'.join(names)} must match exactly one of the cameras: {', '.join(keys)}"
            )
        cameras[view] = matches[0]
    return cameras


def map_signals(role: str, recording: Recording, options: ReadOptions) -> tuple[str, ...]:
    """Returns the columns that make up the `role`, which is "state" or "action".

    A faulty column is refused, and never replaced by another.
    """
    signals = recording.rows.signals
    available = ", ".join(f"{key} ({values.shape[1]})" for key, values in signals.items())
    remedy = f"Choose with --{role} KEY,KEY from the numeric columns: {available}"

    keys: tuple[str, ...] = getattr(options, role)
    if not keys:
        keys = _default_signals(role, recording)
        if options.arms_only:
            keys = arm_columns(keys)
            if not keys:
                raise BadInput(f"--arms-only is for Galaxea's columns. {remedy}")
    if not keys:
        raise BadInput(f"cannot tell which columns are the {role}. {remedy}")

    for key in keys:
        if key in recording.faults:
            fault = recording.faults[key]
            raise BadInput(f"the {role} {key} of {recording.file} {fault}. Mend it. Or: {remedy}")
        if key not in signals:
            raise BadInput(f"there is no column {key} for the {role}. {remedy}")
    return keys


def notes_on_unused(recording: Recording, cameras: dict[str, str]) -> Iterator[str]:
    """Yields a note on the cameras that are no view, and one on columns that may belong to the action."""
    unused_cameras = [key for key in recording.cameras if key not in cameras.values()]
    if unused_cameras:
        yield f"these cameras are not used, and --camera chooses others: {', '.join(unused_cameras)}"

    action_columns = set(map(_whole_column, recording.action))
    unused_columns = []
    for key in (*recording.rows.signals, *recording.faults):
        if _whole_column(key) not in action_columns and _is_named_like_action(key):
            unused_columns.append(key)
    if unused_columns:
        listed = ", ".join(unused_columns)
        yield f"these columns are not part of the action, and --action chooses others: {listed}"


def _whole_column(key: str) -> str:
    """Removes the index from a part of a column: `action[0]` gives `action`."""
    return key.partition("[")[0]


def _is_named_like_action(key: str) -> bool:
    first_and_last = {*words(key)[:1], *words(key)[-1:]}
    if first_and_last.isdisjoint({"action", "actions"}):
        return False
    return not key.startswith(_ROBOTWIN_ACTIONS) and not is_bookkeeping(key)


def _default_signals(role: str, recording: Recording) -> tuple[str, ...]:
    """Returns the format's own choice, or the column with a usual name, or the only part of one."""
    if role in recording.doubts:
        raise BadInput(recording.doubts[role])
    formats_choice: tuple[str, ...] = getattr(recording, role)
    if formats_choice:
        return formats_choice
    all_columns = dict.fromkeys([*recording.rows.signals, *recording.faults])
    columns = usual_columns(role, all_columns)
    return tuple(columns) if len(columns) == 1 else ()


def _matching_keys(keys: Collection[str], names: Sequence[str]) -> list[str]:
    """Returns the keys that equal one of the names, or else those whose last part does."""
    matches = [name for name in names if name in keys]
    if matches:
        return matches
    for name in names:
        matches += [key for key in keys if key.endswith(f".{name}")]
    return matches


def _default_cameras(recording: Recording, stored_cameras: Sequence[Cameras]) -> dict[str, str]:
    """Returns the first of the store's camera sets that the recording has, or else goes by the names."""
    for pairs in stored_cameras:
        cameras = dict(pairs)
        if set(cameras.values()) <= recording.cameras.keys():
            return cameras
    return _cameras_by_name(recording)


def _cameras_by_name(recording: Recording) -> dict[str, str]:
    keys = [key for key in recording.cameras if key not in recording.spare_cameras]
    candidates = {key: view_name(key) for key in keys or recording.cameras}
    if set(VIEWS) <= set(candidates.values()):
        candidates = {key: view for key, view in candidates.items() if view in VIEWS}

    for key in candidates:
        if recording.doubts.get(key):
            example = _example_flags(candidates, recording) or "--camera VIEW=KEY"
            raise BadInput(f"{recording.doubts[key]}. Mend that, or choose the cameras, as in: {example}")

    distinct_views = {view.lower() for view in candidates.values()}
    if len(candidates) > len(VIEWS) or len(distinct_views) < len(candidates):
        example = _example_flags(candidates, recording)
        raise BadInput(f"cannot tell which cameras to use among {', '.join(keys)}. Choose them, as in: {example}")
    return {view: key for key, view in candidates.items()}


def _example_flags(view_by_key: dict[str, str], recording: Recording) -> str:
    """Writes --camera flags for the cameras that are in no doubt, or for the only one there is."""
    flags = {}
    for key, view in view_by_key.items():
        if key not in recording.doubts or len(view_by_key) == 1:
            flags[view] = f"--camera {view}={key}"
    return " ".join(list(flags.values())[: len(VIEWS)])
