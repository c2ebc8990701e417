"""Which of a recording's cameras are the views, and which of its signals are the state and the action."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from evoscene_pipeline.sources.lerobot.galaxea import ARMS
from evoscene_pipeline.sources.names import VIEWS, own_view, usual_view
from evoscene_pipeline.sources.recording import BadInput, Recording
from evoscene_pipeline.sources.selection import Selection
from evoscene_schemas.robot import Signals

_USUAL_SIGNALS = {
    "state": ("observation.state", "state", "observation.qpos", "qpos"),
    "action": ("action", "actions"),
}


@dataclass(frozen=True, kw_only=True)
class Choices:
    """The user's word on how to read episodes."""

    cameras: tuple[tuple[str, str], ...] = ()  # (view, key). A view may have several keys, for several sources.
    state: tuple[str, ...] = ()
    action: tuple[str, ...] = ()
    velocities: Selection | None = None  # Positions in the action.
    arms_only: bool = False
    keep_unqualified: bool = False
    robot: str | None = None


def map_cameras(keys: Collection[str], chosen: Sequence[tuple[str, str]]) -> dict[str, str]:
    """The camera for each view: the usual views first, in their fixed order."""
    if not keys:
        raise BadInput("no colour camera has any frames")
    views = _chosen_cameras(keys, chosen) if chosen else _usual_cameras(keys)
    return {view: views[view] for view in (*VIEWS, *views) if view in views}


def map_signals(kind: str, recording: Recording, choices: Choices) -> tuple[str, ...]:
    """`kind` is "state" or "action"."""
    signals = recording.rows.signals
    listing = ", ".join(f"{key} ({values.shape[1]})" for key, values in signals.items())
    if chosen := getattr(choices, kind):
        if unknown := [key for key in chosen if key not in signals]:
            raise BadInput(f"--{kind} names {unknown[0]}, but the numeric columns are: {listing}")
        return chosen
    known = getattr(recording, kind)
    if choices.arms_only:
        if not known:
            raise BadInput(f"--arms-only is for Galaxea's columns. Choose with --{kind} KEY,KEY from: {listing}")
        return tuple(key for key in known if key.rpartition(".")[2] in ARMS)
    if known:
        return known
    usual = [key for key in _USUAL_SIGNALS[kind] if key in signals][:1]
    if len(candidates := usual or [key for key in signals if kind in key.lower()]) != 1:
        raise BadInput(
            f"cannot tell which columns are the {kind}. Choose with --{kind} KEY,KEY from the columns that have the "
            f"same count of numbers in every row: {listing}"
        )
    return tuple(candidates)


def mark_velocities(signals: Signals, action: Sequence[str], positions: Selection) -> Signals:
    """For actions whose names do not tell."""
    width = sum(len(signals[key]) for key in action)
    if any(span.stop > width for span in positions.spans):
        raise BadInput(f"--velocities must lie within the action's dimensions, 0-{width - 1}")
    marked = (position in positions for position in range(width))
    return signals | {k: tuple(d.replace(kind="velocity") if next(marked) else d for d in signals[k]) for k in action}


def _chosen_cameras(keys: Collection[str], chosen: Sequence[tuple[str, str]]) -> dict[str, str]:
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


def _usual_cameras(keys: Collection[str]) -> dict[str, str]:
    named = [(usual_view(key) or own_view(key), key) for key in keys]
    if set(VIEWS) <= {view for view, _ in named}:
        named = [(view, key) for view, key in named if view in VIEWS]
    if len(named) > len(VIEWS) or len({view.lower() for view, _ in named}) < len(named):
        example = " ".join(f"--camera {view}={key}" for view, key in list(dict(named).items())[: len(VIEWS)])
        raise BadInput(f"cannot tell which cameras to use among {', '.join(keys)}. Choose them, as in: {example}")
    return dict(named)
