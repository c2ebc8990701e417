"""Which of a recording's cameras are the views, and which of its signals are the state and the action."""

from collections.abc import Collection, Iterator, Sequence

from evoscene_pipeline.config.reading import Cameras, ReadOptions
from evoscene_pipeline.sources.lerobot.galaxea import ARMS
from evoscene_pipeline.sources.names import VIEWS, is_bookkeeping, own_view, usual_columns, usual_view
from evoscene_pipeline.sources.recording import BadInput, Recording
from evoscene_schemas.format.robot import words

_ROBOTWIN_ACTIONS = ("joint_action/", "action/", "next/")  # These groups hold other forms of the same action.


def map_cameras(recording: Recording, choices: ReadOptions) -> dict[str, str]:
    """The camera for each view: the usual views first, in their fixed order."""
    keys = recording.cameras.keys()
    if not keys:
        raise BadInput(f"{recording.file} comes with no colour camera")
    stored = [views for views in map(dict, choices.stored_cameras) if keys >= set(views.values())]
    if choices.cameras:
        views = chosen_cameras(keys, choices.cameras)
    else:
        views = stored[0] if stored else _usual_cameras(recording)
    return {view: views[view] for view in (*VIEWS, *views) if view in views}


def map_signals(role: str, recording: Recording, choices: ReadOptions) -> tuple[str, ...]:
    """`role` is "state" or "action". A faulty column is refused, and never replaced by another."""
    signals = recording.rows.signals
    listing = ", ".join(f"{key} ({values.shape[1]})" for key, values in signals.items())
    remedy = f"Choose with --{role} KEY,KEY from the numeric columns: {listing}"
    keys: tuple[str, ...] = getattr(choices, role)
    if not keys:
        if role in recording.doubts:
            raise BadInput(recording.doubts[role])
        keys = getattr(recording, role) or _usual_signal(role, [*signals, *recording.faults])
        if choices.arms_only and not (keys := arms_among(keys)):
            raise BadInput(f"--arms-only is for Galaxea's columns. {remedy}")
    if not keys:
        raise BadInput(f"cannot tell which columns are the {role}. {remedy}")
    for key in keys:
        if key in recording.faults:
            raise BadInput(f"the {role} {key} of {recording.file} {recording.faults[key]}. Mend it. Or: {remedy}")
        if key not in signals:
            raise BadInput(f"there is no column {key} for the {role}. {remedy}")
    return keys


def arms_among(keys: Sequence[str]) -> tuple[str, ...]:
    return tuple(key for key in keys if key.rpartition(".")[2] in ARMS)


def left_out(recording: Recording, cameras: dict[str, str]) -> Iterator[str]:
    """A note on the cameras that are no view, and one on the columns that may belong to the action."""
    if unused := [key for key in recording.cameras if key not in cameras.values()]:
        yield f"these cameras are not used, and --camera chooses others: {', '.join(unused)}"
    chosen = {key.partition("[")[0] for key in recording.action}
    columns = [key for key in (*recording.rows.signals, *recording.faults) if key.partition("[")[0] not in chosen]
    named = [key for key in columns if {"action", "actions"} & {*words(key)[:1], *words(key)[-1:]}]
    if unused := [key for key in named if not key.startswith(_ROBOTWIN_ACTIONS) and not is_bookkeeping(key)]:
        yield f"these columns are not part of the action, and --action chooses others: {', '.join(unused)}"


def _usual_signal(role: str, keys: Sequence[str]) -> tuple[str, ...]:
    """The column with a usual name, or else the only part of one, such as `action.joints`."""
    columns = usual_columns(role, dict.fromkeys(keys))
    return tuple(columns) if len(columns) == 1 else ()


def chosen_cameras(keys: Collection[str], chosen: Cameras) -> dict[str, str]:
    views = {}
    for view in dict.fromkeys(view for view, _ in chosen):
        names = [name for other, name in chosen if other == view]
        matches = [name for name in names if name in keys] or [
            key for name in names for key in keys if key.endswith(f".{name}")
        ]
        if len(matches) != 1:
            raise BadInput(
                f"--camera {view}={'|'.join(names)} must match exactly one of the cameras: {', '.join(keys)}"
            )
        views[view] = matches[0]
    return views


def _usual_cameras(recording: Recording) -> dict[str, str]:
    keys = [key for key in recording.cameras if key not in recording.spare_cameras]
    named = [(usual_view(key) or own_view(key), key) for key in keys or recording.cameras]
    if set(VIEWS) <= {view for view, _ in named}:
        named = [(view, key) for view, key in named if view in VIEWS]
    sound = dict(named) if len(named) == 1 else {view: key for view, key in named if key not in recording.doubts}
    example = " ".join(f"--camera {view}={key}" for view, key in list(sound.items())[: len(VIEWS)])
    if doubt := next((recording.doubts[key] for _, key in named if key in recording.doubts), None):
        raise BadInput(f"{doubt}. Mend that, or choose the cameras, as in: {example or '--camera VIEW=KEY'}")
    if len(named) > len(VIEWS) or len({view.lower() for view, _ in named}) < len(named):
        raise BadInput(f"cannot tell which cameras to use among {', '.join(keys)}. Choose them, as in: {example}")
    return dict(named)
