"""Describes what the numbers in a state or an action mean."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Literal, Self

from pydantic import model_validator

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.record import Record

# A velocity is any value for which zero means staying put, so a delta is one too.
Kind = Literal["position", "gripper", "velocity", "unknown"]

# Values of `Dimension.evidence` that the code tests for.
UNRELATED = "it tracks neither the state nor its change"
TRACKS_CHANGE = "it tracks the state's change"
DISPUTED = "the sources disagree"

# These words say which vector a dimension belongs to, and not what it is.
_ROLE_WORDS = {
    *("action", "actions", "observation", "observations", "obs", "state", "states"),
    *("next", "target", "goal", "cmd", "command"),
    *("pos", "position", "positions", "qpos", "motor", "motors", "dim"),
}


class Dimension(Record):
    """Describes one number of a signal, such as the angle of one joint."""

    name: str
    kind: Kind = "position"
    evidence: str = ""  # Why it has this kind. Format 1 recorded none.
    # The state's signal, and the place in it, whose values this dimension was seen to take.
    tracks: tuple[str, int] | None = None


Signals = dict[str, tuple[Dimension, ...]]


class Robot(Record):
    """Describes a robot's signals, and says which of them make up its state and its action.

    A signal is one numeric column of the source. States and actions are signals joined end to end.
    """

    name: str | None
    signals: Signals  # Those that every episode has.
    state: tuple[str, ...]
    action: tuple[str, ...]

    @model_validator(mode="after")
    def _defaults_exist(self) -> Self:
        unknown = {*self.state, *self.action} - self.signals.keys()
        if not self.state or not self.action or unknown:
            raise ValueError("the state and the action must each name at least one of the signals")
        return self

    def dimensions(self, keys: Sequence[str]) -> tuple[Dimension, ...]:
        """Returns the dimensions of these signals, joined in order."""
        dimensions: list[Dimension] = []
        for key in keys:
            if key not in self.signals:
                raise EvoSceneError(f"There is no signal {key!r}. Choose from: {', '.join(self.signals)}.")
            dimensions.extend(self.signals[key])
        return tuple(dimensions)

    def places(self, keys: Sequence[str]) -> list[tuple[str, int]]:
        """Returns, for each dimension of these signals, its signal and its place in that signal."""
        places = []
        for key in keys:
            for place in range(len(self.signals[key])):
                places.append((key, place))
        return places


@cache
def words(name: str) -> tuple[str, ...]:
    """Splits a name into its words and numbers: `kLeftArm_2.pos` is k, left, arm, 2, pos."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return tuple(re.findall(r"[^\W\d_]+|\d+", spaced.lower()))


def plain_name(dimension: Dimension) -> str | None:
    """Returns the part of a dimension's name that its counterpart in another vector would share.

    `action.left_elbow.pos` gives `left elbow`. A dimension that has only a number gives None.
    """
    kept_words = [word for word in words(dimension.name) if word not in _ROLE_WORDS]
    if all(word.isdecimal() for word in kept_words):
        return None
    return " ".join(kept_words)


def namesakes(action: Sequence[Dimension], state: Sequence[Dimension]) -> list[int | None]:
    """Returns, for each action dimension, the position of the one state dimension that has its name."""
    state_names = [plain_name(dimension) for dimension in state]
    positions: list[int | None] = []
    for dimension in action:
        name = plain_name(dimension)
        if name and state_names.count(name) == 1:
            positions.append(state_names.index(name))
        else:
            positions.append(None)
    return positions


def are_unnamed_alike(action: Sequence[Dimension], state: Sequence[Dimension]) -> bool:
    """Says whether two vectors are equally wide, and nothing but their order could pair their dimensions."""
    if len(action) != len(state):
        return False
    return not (_has_names(action) and _has_names(state))


def _has_names(vector: Sequence[Dimension]) -> bool:
    return any(plain_name(dimension) for dimension in vector)


def combined(first: Sequence[Dimension], second: Sequence[Dimension]) -> tuple[Dimension, ...]:
    """Merges two descriptions of one vector. The second fills in the names and kinds that the first lacks."""
    return tuple(_merge(one, other) for one, other in zip(first, second, strict=True))


def _merge(first: Dimension, second: Dimension) -> Dimension:
    name = first.name
    if plain_name(second) and not plain_name(first):
        name = second.name
    if first.evidence == DISPUTED or contradict(first, second):
        return Dimension(name=name, kind="unknown", evidence=DISPUTED)

    second_knows_the_kind = first.kind == "unknown" and second.kind != "unknown"
    second_is_more_exact = first.kind == "position" and second.kind == "gripper"
    chosen = second if second_knows_the_kind or second_is_more_exact else first
    if chosen.name == name:
        return chosen
    return chosen.replace(name=name)


def contradict(first: Dimension, second: Dimension) -> bool:
    """Says whether one dimension stays put at zero, while the other stays put by holding its value."""
    kinds = {first.kind, second.kind}
    return kinds in ({"velocity", "position"}, {"velocity", "gripper"})
