"""What the numbers in a state or an action mean."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Literal, Self

from pydantic import model_validator

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.record import Record

# A velocity is any value for which zero means staying put, so a delta is one too.
Kind = Literal["position", "gripper", "velocity", "unknown"]

UNRELATED = "it tracks neither the state nor its change"
TRACKS_CHANGE = "it tracks the state's change"
DISPUTED = "the sources disagree"
# These words say which vector a dimension belongs to, and not what it is.
_ROLE_WORDS = {"action", "actions", "observation", "observations", "obs", "state", "states", "next", "target", "goal"}
_ROLE_WORDS |= {"cmd", "command", "pos", "position", "positions", "qpos", "motor", "motors", "dim"}


class Dimension(Record):
    name: str
    kind: Kind = "position"
    evidence: str = ""  # For its kind. Format 1 recorded none.
    tracks: tuple[str, int] | None = None  # The state's signal, and the place in it, whose values it was seen to take.


Signals = dict[str, tuple[Dimension, ...]]


class Robot(Record):
    """A signal is one numeric column of the source. States and actions are signals joined end to end."""

    name: str | None
    signals: Signals  # Those that every episode has.
    state: tuple[str, ...]
    action: tuple[str, ...]

    @model_validator(mode="after")
    def _defaults_exist(self) -> Self:
        if not self.state or not self.action or not {*self.state, *self.action} <= self.signals.keys():
            raise ValueError("the state and the action must each name at least one of the signals")
        return self

    def dimensions(self, keys: Sequence[str]) -> tuple[Dimension, ...]:
        """The dimensions of these signals, joined in order."""
        if unknown := [key for key in keys if key not in self.signals]:
            raise EvoSceneError(f"There is no signal {unknown[0]!r}. Choose from: {', '.join(self.signals)}.")
        return tuple(dimension for key in keys for dimension in self.signals[key])

    def places(self, keys: Sequence[str]) -> list[tuple[str, int]]:
        """For each dimension of these signals, its signal and its place there."""
        return [(key, place) for key in keys for place in range(len(self.signals[key]))]


@cache
def words(name: str) -> tuple[str, ...]:
    """The whole words and numbers of a name: `kLeftArm_2.pos` is k, left, arm, 2, pos."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return tuple(re.findall(r"[^\W\d_]+|\d+", spaced.lower()))


def plain_name(dimension: Dimension) -> str | None:
    """What a dimension has in common with its counterpart in another vector. None if it has only a number."""
    found = [word for word in words(dimension.name) if word not in _ROLE_WORDS]
    return None if all(map(str.isdecimal, found)) else " ".join(found)


def namesakes(action: Sequence[Dimension], state: Sequence[Dimension]) -> list[int | None]:
    """For each action dimension, the one state dimension that has its name."""
    state_names = [plain_name(dimension) for dimension in state]
    action_names = [plain_name(dimension) for dimension in action]
    return [state_names.index(name) if name and state_names.count(name) == 1 else None for name in action_names]


def are_unnamed_alike(action: Sequence[Dimension], state: Sequence[Dimension]) -> bool:
    """Whether nothing but their order could pair the dimensions of two vectors."""
    return len(action) == len(state) and not (any(map(plain_name, action)) and any(map(plain_name, state)))


def combined(first: Sequence[Dimension], second: Sequence[Dimension]) -> tuple[Dimension, ...]:
    """Two descriptions of one vector as one. The second fills in the names and kinds that the first lacks."""
    found = []
    for ours, theirs in zip(first, second, strict=True):
        name = theirs.name if plain_name(theirs) and not plain_name(ours) else ours.name
        if ours.evidence == DISPUTED or contradict(ours, theirs):
            chosen = Dimension(name=name, kind="unknown", evidence=DISPUTED)
        elif ours.kind == "unknown" != theirs.kind or (ours.kind, theirs.kind) == ("position", "gripper"):
            chosen = theirs
        else:
            chosen = ours
        found.append(chosen if chosen.name == name else chosen.replace(name=name))
    return tuple(found)


def contradict(first: Dimension, second: Dimension) -> bool:
    """Whether one stops at zero and the other holds its value."""
    kinds = {first.kind, second.kind}
    return "velocity" in kinds and not kinds.isdisjoint({"position", "gripper"})
