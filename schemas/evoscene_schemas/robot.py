"""What the numbers in a state or an action mean."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import model_validator

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.record import Record

Kind = Literal["position", "gripper", "velocity"]


class Dimension(Record):
    name: str
    kind: Kind = "position"  # Also for a dimension that the source says nothing about.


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

    def is_velocity(self, keys: Sequence[str]) -> list[bool]:
        return [dimension.kind == "velocity" for dimension in self.dimensions(keys)]
