"""The options that decide how episodes are read."""

from collections.abc import Sequence
from dataclasses import dataclass

from evoscene_schemas.format.manifest import RedBlue

Cameras = tuple[tuple[str, str], ...]  # Pairs of a view's name and a camera's key.

# The body parts of a Galaxea robot that --arms-only keeps.
ARMS = ("left_arm", "left_gripper", "right_arm", "right_gripper")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Says how to read episodes, as the user asked in this command or when building the store."""

    cameras: Cameras = ()  # A view may have several keys, for several sources.
    stored_cameras: tuple[Cameras, ...] = ()  # Each set that the store's sources have.
    state: tuple[str, ...] = ()
    action: tuple[str, ...] = ()
    instruction: str | None = None
    arms_only: bool = False
    keep_unqualified: bool = False
    red_blue: RedBlue | None = None  # Only for files that leave their colour order in doubt.
    # Which of "instruction" and "red_blue" come from the store, and not from this command.
    inherited: frozenset[str] = frozenset()


def arm_columns(keys: Sequence[str]) -> tuple[str, ...]:
    """Returns the columns that --arms-only keeps, such as `action.left_arm`."""
    return tuple(key for key in keys if key.rpartition(".")[2] in ARMS)
