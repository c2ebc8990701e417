"""Decides each dimension's kind: by the user's flag, the dataset's declaration, its numbers, and last its name."""

from collections import Counter
from collections.abc import Sequence

from evoscene_pipeline.sources.evidence import Sign, Signs
from evoscene_pipeline.sources.recording import DECLARED
from evoscene_schemas.format.manifest import Flags
from evoscene_schemas.format.robot import TRACKS_CHANGE, UNRELATED, Dimension, Kind, Robot, Signals, words

BY_FLAG, BY_NAME = "given by a flag", "its name says so"
IS_STATE, TRACKS_STATE = "it is a state", "it tracks the state"
SHARE_OF_EPISODES, OUTVOTED = 1 / 3, 4  # A sign must show this often, and this many times as often as its opposite.

_AXES = {"x", "y", "z", "roll", "pitch", "yaw", "rx", "ry", "rz"}
_SIDES = {"left", "right", "l", "r", "main", "follower", "arm", "robot", "ee", "eef", "k"}
_ROLES = {"observation", "state", "action", "cmd", "command", "target", "pos", "position", "qpos", "joint", "joints"}
_GRIPPER_WORDS = _SIDES | _ROLES | {"gripper", "finger", "open", "opening", "close", "closed", "closedness", "width"}
_DELTA_WORDS = _SIDES | _ROLES | _AXES | {"delta", "deltas", "pose", "rot", "rotation", "translation", "gripper", "q"}
_VELOCITY_ENDINGS = {"vel", "qvel", "velocity", "velocities", "speed", "delta", "deltas", "vx", "vy", "vz", "vyaw"}
_VELOCITY_ENDINGS |= {f"d{axis}" for axis in _AXES}


def with_evidence(robot: Robot, episodes: Sequence[Signs]) -> Signals:
    """Fills in the kinds that are not declared from the signs in some episodes."""
    places = robot.places(robot.state)

    def judged(key: str, place: int, dimension: Dimension) -> Dimension:
        if dimension.kind != "unknown":
            return dimension
        if key in robot.state:
            return dimension.replace(kind="position", evidence=IS_STATE)
        sign = _prevailing([signs[key][place] for signs in episodes if key in signs])
        if sign.tracks == "change":
            return dimension.replace(kind="velocity", evidence=TRACKS_CHANGE)
        if sign.tracks == "state":
            return dimension.replace(kind="position", evidence=TRACKS_STATE, tracks=places[sign.which])
        return dimension.replace(evidence=UNRELATED if sign.tracks == "neither" else "it moves too little to tell")

    return {key: tuple(judged(key, *entry) for entry in enumerate(found)) for key, found in robot.signals.items()}


def without_evidence(signals: Signals) -> Signals:
    """Forgets what was concluded from the numbers."""

    def blank(dimension: Dimension) -> Dimension:
        is_stated = not dimension.evidence or dimension.evidence.startswith(DECLARED)
        return dimension if is_stated else Dimension(name=dimension.name, kind="unknown")

    return {key: tuple(map(blank, found)) for key, found in signals.items()}


def decided(key: str, signals: Signals, flags: Flags) -> tuple[Dimension, ...]:
    """One signal's dimensions, once the names and the user's flags have had their say."""
    found = list(signals[key])
    tracked = {other: _named(other, signals[other], flags) for other in {d.tracks[0] for d in found if d.tracks}}
    for place, dimension in enumerate(found):
        if dimension.tracks and dimension.evidence == TRACKS_STATE:  # It is whatever the state holds there.
            other, its_place = dimension.tracks
            if (kind := tracked[other][its_place].kind) in ("velocity", "unknown"):
                what = "a velocity" if kind == "velocity" else "a dimension of unknown kind"
                found[place] = dimension.replace(kind=kind, evidence=f"it tracks {what} in the state")
    return _named(key, found, flags)


def _named(key: str, found: Sequence[Dimension], flags: Flags) -> tuple[Dimension, ...]:
    if names := flags.names.get(key):
        found = [dimension.replace(name=name) for dimension, name in zip(found, names, strict=True)]
    result = []
    for place, dimension in enumerate(found):
        named, flagged = _named_kind(key, found, place), flags.kinds.get(key, {}).get(place)
        # Joints are told from poses by this, whatever their kind is said to be.
        kept = f"; {UNRELATED}" if dimension.evidence == UNRELATED and (flagged or named) != "gripper" else ""
        if flagged:
            dimension = dimension.replace(kind=flagged, evidence=BY_FLAG + kept)
        elif named and (dimension.kind == "unknown" or (dimension.evidence, named) == (IS_STATE, "velocity")):
            dimension = dimension.replace(kind=named, evidence=BY_NAME + kept)
        elif dimension.kind == "position" and named == "gripper":  # Numbers cannot tell a gripper from a joint.
            dimension = dimension.replace(kind=named, evidence="; ".join(filter(None, [dimension.evidence, BY_NAME])))
        result.append(dimension)
    return tuple(result)


def _prevailing(signs: Sequence[Sign]) -> Sign:
    tested = [sign for sign in signs if sign.tracks != "untested"]
    ways = Counter(sign.tracks for sign in tested)
    for (tracks, which), count in Counter((sign.tracks, sign.which) for sign in tested).most_common():
        sign, opposed = Sign(tracks, which), ways["change" if tracks == "state" else "state"]
        is_clear = any(other.is_clear for other in tested if (other.tracks, other.which) == (tracks, which))
        is_no_accident = count > 1 or (is_clear and 2 * count >= len(tested))
        is_usual = count >= SHARE_OF_EPISODES * len(tested) and ways[tracks] >= OUTVOTED * opposed
        if tracks != "neither" and is_no_accident and is_usual:
            return sign
    return Sign("neither" if tested else "untested")


def _named_kind(key: str, signal: Sequence[Dimension], place: int) -> Kind | None:
    name = signal[place].name
    # `wz` is a rate of turning beside `vx`, and part of a rotation vector beside `x`.
    if {"wx", "wy", "wz"}.intersection(words(name)[-1:]):
        return "velocity" if any(words(other.name) == (*words(name)[:-1], "vx") for other in signal) else None
    return _kind_of(name) or _kind_of(key)


def _kind_of(name: str) -> Kind | None:
    """Only for names that are well known as a whole: `gripper_link_x` is no gripper, and `wrist_twist` no twist."""
    found = [word for word in words(name) if not word.isdecimal()]
    without_axis = found[:-1] if len(found) > 1 and found[-1] in _AXES else found
    if not found:
        return None
    is_twist = without_axis != found and without_axis[-1] in ("linear", "angular")
    if is_twist or without_axis[-1] in _VELOCITY_ENDINGS or ("delta" in found and _DELTA_WORDS.issuperset(found)):
        return "velocity"
    if "gripper" in found and _GRIPPER_WORDS.issuperset(found):
        return "gripper"
    is_position = (
        name.endswith(".pos") or found[-1] == "qpos" or found[-2:] in (["joint", "position"], ["joint", "positions"])
    )
    return "position" if is_position else None
