"""The options that decide how episodes are read."""

from dataclasses import dataclass

from evoscene_schemas.format.manifest import RedBlue

Cameras = tuple[tuple[str, str], ...]  # (view, key)


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The user's word on how to read episodes, in this command or in the one that built the store."""

    cameras: Cameras = ()  # A view may have several keys, for several sources.
    stored_cameras: tuple[Cameras, ...] = ()  # Each set that the store's sources have.
    state: tuple[str, ...] = ()
    action: tuple[str, ...] = ()
    instruction: str | None = None
    arms_only: bool = False
    keep_unqualified: bool = False
    red_blue: RedBlue | None = None  # Only for files that leave the order of their colours in doubt.
    inherited: frozenset[str] = frozenset()  # Of "instruction" and "red_blue", those that come from the store.
