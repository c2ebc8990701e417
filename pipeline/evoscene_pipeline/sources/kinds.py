"""Decides whether each dimension is a position, a velocity or a gripper.

The user's flag counts most, then the dataset's declaration, then the numbers, and last the name.
"""

from collections import Counter
from collections.abc import Sequence

from evoscene_pipeline.sources.evidence import Sign, Signs
from evoscene_pipeline.sources.recording import DECLARED
from evoscene_schemas.format.manifest import Flags
from evoscene_schemas.format.robot import TRACKS_CHANGE, UNRELATED, Dimension, Kind, Robot, Signals, words

# The evidence that a dimension records for its kind.
BY_FLAG = "given by a flag"
BY_NAME = "its name says so"
IS_STATE = "it is a state"
TRACKS_STATE = "it tracks the state"

SHARE_OF_EPISODES = 1 / 3  # A sign must show this often ...
OUTVOTED = 4  # ... and this many times as often as its opposite.

_AXES = {"x", "y", "z", "roll", "pitch", "yaw", "rx", "ry", "rz"}
_SIDES = {"left", "right", "l", "r", "main", "follower", "arm", "robot", "ee", "eef", "k"}
_ROLES = {"observation", "state", "action", "cmd", "command", "target", "pos", "position", "qpos", "joint", "joints"}
_GRIPPER_WORDS = _SIDES | _ROLES | {"gripper", "finger", "open", "opening", "close", "closed", "closedness", "width"}
_DELTA_WORDS = _SIDES | _ROLES | _AXES | {"delta", "deltas", "pose", "rot", "rotation", "translation", "gripper", "q"}
_VELOCITY_ENDINGS = {"vel", "qvel", "velocity", "velocities", "speed", "delta", "deltas", "vx", "vy", "vz", "vyaw"}
_VELOCITY_ENDINGS |= {f"d{axis}" for axis in _AXES}


def with_evidence(robot: Robot, episodes: Sequence[Signs]) -> Signals:
    """Fills in the kinds that are not declared, from the signs in some episodes."""
    state_places = robot.places(robot.state)
    signals = {}
    for key, dimensions in robot.signals.items():
        judged = []
        for position, dimension in enumerate(dimensions):
            if dimension.kind != "unknown":
                judged.append(dimension)
            elif key in robot.state:
                judged.append(dimension.replace(kind="position", evidence=IS_STATE))
            else:
                sign = _prevailing_sign([signs[key][position] for signs in episodes if key in signs])
                judged.append(_with_sign(dimension, sign, state_places))
        signals[key] = tuple(judged)
    return signals


def without_evidence(signals: Signals) -> Signals:
    """Forgets the kinds that were concluded from the numbers, and keeps those that are declared."""
    return {key: tuple(map(_only_declared, dimensions)) for key, dimensions in signals.items()}


def decided(key: str, signals: Signals, flags: Flags) -> tuple[Dimension, ...]:
    """Returns one signal's final dimensions, once the names and the user's flags are applied."""
    state_signals: Signals = {}
    dimensions = []
    for dimension in signals[key]:
        # A dimension that tracks the state is whatever the state holds there.
        if dimension.tracks and dimension.evidence == TRACKS_STATE:
            state_key, position = dimension.tracks
            if state_key not in state_signals:
                state_signals[state_key] = _apply_names_and_flags(state_key, signals[state_key], flags)
            kind = state_signals[state_key][position].kind
            if kind in ("velocity", "unknown"):
                what = "a velocity" if kind == "velocity" else "a dimension of unknown kind"
                dimension = dimension.replace(kind=kind, evidence=f"it tracks {what} in the state")
        dimensions.append(dimension)
    return _apply_names_and_flags(key, dimensions, flags)


def _with_sign(dimension: Dimension, sign: Sign, state_places: Sequence[tuple[str, int]]) -> Dimension:
    if sign.tracks == "change":
        return dimension.replace(kind="velocity", evidence=TRACKS_CHANGE)
    if sign.tracks == "state":
        return dimension.replace(kind="position", evidence=TRACKS_STATE, tracks=state_places[sign.which])
    if sign.tracks == "neither":
        return dimension.replace(evidence=UNRELATED)
    return dimension.replace(evidence="it moves too little to tell")


def _only_declared(dimension: Dimension) -> Dimension:
    if not dimension.evidence or dimension.evidence.startswith(DECLARED):
        return dimension
    return Dimension(name=dimension.name, kind="unknown")


def _prevailing_sign(signs: Sequence[Sign]) -> Sign:
    """Returns what one dimension tracks in enough of the episodes."""
    tested = [sign for sign in signs if sign.tracks != "untested"]
    if not tested:
        return Sign("untested")
    votes = Counter(Sign(sign.tracks, sign.which) for sign in tested)
    votes_by_tracks = Counter(sign.tracks for sign in tested)
    clear_signs = {Sign(sign.tracks, sign.which) for sign in tested if sign.is_clear}

    for sign, count in votes.most_common():
        if sign.tracks == "neither":
            continue
        opposing_votes = votes_by_tracks["change" if sign.tracks == "state" else "state"]
        is_no_accident = count > 1 or (sign in clear_signs and 2 * count >= len(tested))
        is_frequent = count >= SHARE_OF_EPISODES * len(tested)
        wins_vote = votes_by_tracks[sign.tracks] >= OUTVOTED * opposing_votes
        if is_no_accident and is_frequent and wins_vote:
            return sign
    return Sign("neither")


def _apply_names_and_flags(key: str, dimensions: Sequence[Dimension], flags: Flags) -> tuple[Dimension, ...]:
    new_names = flags.names.get(key)
    if new_names:
        pairs = zip(dimensions, new_names, strict=True)
        dimensions = [dimension.replace(name=name) for dimension, name in pairs]

    flagged_kinds = flags.kinds.get(key, {})
    result = []
    for position, dimension in enumerate(dimensions):
        by_name = _kind_by_name(key, dimension.name, dimensions)
        result.append(_with_final_kind(dimension, flagged_kinds.get(position), by_name))
    return tuple(result)


def _with_final_kind(dimension: Dimension, by_flag: Kind | None, by_name: Kind | None) -> Dimension:
    # Joints are told from poses by this evidence, so it stays whatever their kind is said to be.
    kept_evidence = ""
    if dimension.evidence == UNRELATED and (by_flag or by_name) != "gripper":
        kept_evidence = f"; {UNRELATED}"

    if by_flag:
        return dimension.replace(kind=by_flag, evidence=BY_FLAG + kept_evidence)
    if by_name is None:
        return dimension
    is_velocity_in_state = dimension.evidence == IS_STATE and by_name == "velocity"
    if dimension.kind == "unknown" or is_velocity_in_state:
        return dimension.replace(kind=by_name, evidence=BY_NAME + kept_evidence)
    if dimension.kind == "position" and by_name == "gripper":  # Numbers cannot tell a gripper from a joint.
        evidence = f"{dimension.evidence}; {BY_NAME}" if dimension.evidence else BY_NAME
        return dimension.replace(kind=by_name, evidence=evidence)
    return dimension


def _kind_by_name(key: str, name: str, siblings: Sequence[Dimension]) -> Kind | None:
    """Tells a dimension's kind from its own name, or else from its signal's."""
    name_words = words(name)
    # `wz` is a rate of turning beside `vx`, and part of a rotation vector beside `x`.
    if name_words and name_words[-1] in ("wx", "wy", "wz"):
        vx_words = (*name_words[:-1], "vx")
        has_vx = any(words(sibling.name) == vx_words for sibling in siblings)
        return "velocity" if has_vx else None
    return _well_known_kind(name) or _well_known_kind(key)


def _well_known_kind(name: str) -> Kind | None:
    """Knows a name only as a whole: `gripper_link_x` is no gripper, and `wrist_twist` no twist."""
    name_words = [word for word in words(name) if not word.isdecimal()]
    if not name_words:
        return None
    ends_with_axis = len(name_words) > 1 and name_words[-1] in _AXES
    ending = name_words[-2] if ends_with_axis else name_words[-1]

    is_twist = ends_with_axis and ending in ("linear", "angular")
    is_delta = "delta" in name_words and _DELTA_WORDS.issuperset(name_words)
    if is_twist or is_delta or ending in _VELOCITY_ENDINGS:
        return "velocity"
    if "gripper" in name_words and _GRIPPER_WORDS.issuperset(name_words):
        return "gripper"
    is_joint_position = name_words[-2:] in (["joint", "position"], ["joint", "positions"])
    if is_joint_position or name.endswith(".pos") or name_words[-1] == "qpos":
        return "position"
    return None
