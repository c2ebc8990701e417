"""The flags that describe a robot. They are metadata, so a later command can change any of them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

from evoscene_pipeline.utils.selection import Selection
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import Flags, Removed
from evoscene_schemas.format.mixing import Mix
from evoscene_schemas.format.robot import Kind, Robot

AUTO = "auto"  # Takes back what an earlier command said.
_KINDS = (*get_args(Kind), AUTO)


@dataclass(frozen=True, kw_only=True)
class Corrections:
    """What this command says. Whatever it leaves out stays as the store has it."""

    kinds: tuple[tuple[str, Kind | Literal["auto"]], ...] = ()  # Each with its dimensions, as typed.
    velocities: str | None = None
    names: tuple[tuple[str, tuple[str, ...]], ...] = ()  # Each with "state", "action" or a signal.
    robot: str | None = None
    fps: float | Literal["auto"] | None = None
    mix: tuple[Mix, ...] | None = None
    removed_episodes: Removed | None = None

    @classmethod
    def parse(
        cls,
        kinds: Sequence[str],
        velocities: str | None,
        names: Sequence[str],
        robot: str | None,
        fps: str | None,
        mix: Sequence[str],
        removed_episodes: Removed | None,
    ) -> Self:
        """From the flags as typed."""
        marks: list[Any] = [text.rpartition("=")[::2] for text in kinds]
        if wrong := [text for text, (at, kind) in zip(kinds, marks, strict=True) if not at or kind not in _KINDS]:
            raise EvoSceneError(f"--kind cannot read {wrong[0]!r}. Write 0-5=KIND, with one of {', '.join(_KINDS)}.")
        named = [(target, _parts(given)) for target, _, given in (text.partition("=") for text in names)]
        if not all(target and all(given) for target, given in named):
            raise EvoSceneError("Write --names action=NAME,NAME, with a name for each dimension.")
        topics: list[Any] = [topic for text in mix for topic in _parts(text) if topic != "none"]
        if not set(topics) <= set(get_args(Mix)):
            raise EvoSceneError(f"--mix takes {', '.join(get_args(Mix))} or none.")
        if fps not in (None, AUTO) and not (re.fullmatch(r"\d+(\.\d*)?", fps or "") and float(fps or 0)):
            raise EvoSceneError(f"--fps cannot read {fps!r}. Give frames a second, such as 30 or 16.7, or auto.")
        return cls(
            kinds=tuple(marks),
            velocities=velocities,
            names=tuple(named),
            robot=robot,
            fps=None if fps is None else "auto" if fps == AUTO else float(fps),
            mix=tuple(topics) if mix else None,
            removed_episodes=removed_episodes,
        )

    def applied_to(self, flags: Flags, robot: Robot) -> Flags:
        """`robot` has the sources' own names."""
        names = dict(flags.names)
        for target, given in self.names:
            keys = _signals(robot, target, "--names")
            if given == (AUTO,):
                names = {key: found for key, found in names.items() if key not in keys}
                continue
            if len(given) != len(robot.places(keys)):
                raise EvoSceneError(
                    f"--names gives {len(given)} names, and {target} has {len(robot.places(keys))} values."
                )
            for key in keys:
                names[key], given = given[: len(robot.signals[key])], given[len(robot.signals[key]) :]

        marks = {(key, place): kind for key, found in flags.kinds.items() for place, kind in found.items()}
        if self.velocities is not None:  # It names all of them, so those of an earlier command go.
            marks = {at: kind for at, kind in marks.items() if kind != "velocity" or at[0] not in robot.action}
            if self.velocities != "none":
                marks |= dict.fromkeys(_places(robot, names, self.velocities, "--velocities"), "velocity")
        for typed, kind in self.kinds:
            places = _places(robot, names, typed, "--kind")
            marks = {at: mark for at, mark in marks.items() if at not in places}
            if kind != "auto":
                marks |= dict.fromkeys(places, kind)
        kinds: dict[str, dict[int, Kind]] = {}
        for (key, place), mark in sorted(marks.items()):
            kinds.setdefault(key, {})[place] = mark

        return flags.replace(
            kinds=kinds,
            names=names,
            robot=self.robot or flags.robot,
            fps=None if self.fps == AUTO else self.fps or flags.fps,
            mix=flags.mix if self.mix is None else sorted(set(self.mix)),
            removed_episodes=self.removed_episodes or flags.removed_episodes,
        )

    def alone(self, flags: Flags, robot: Robot) -> Flags:
        """Of `flags`, which include these corrections, only the kinds and names that this command gives."""
        kinds = self.applied_to(flags.replace(kinds={}), robot).kinds
        return flags.replace(kinds=kinds, names=Corrections(names=self.names).applied_to(Flags(), robot).names)


def _parts(text: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in text.split(","))


def _signals(robot: Robot, target: str, flag: str) -> Sequence[str]:
    if target not in ("state", "action", *robot.signals):
        raise EvoSceneError(f"{flag} names {target}. Give state, action, or one of: {', '.join(robot.signals)}.")
    return getattr(robot, target) if target in ("state", "action") else (target,)


def _places(robot: Robot, names: dict[str, tuple[str, ...]], typed: str, flag: str) -> list[tuple[str, int]]:
    """From numbers, ranges and names of the action's dimensions, or of another vector's after `VECTOR:`."""
    target, _, parts = typed.partition(":")
    if not parts or target not in ("state", "action", *robot.signals):
        target, parts = "action", typed
    places = robot.places(_signals(robot, target, flag))
    known = [names[key][place] if key in names else robot.signals[key][place].name for key, place in places]
    positions: list[int] = []
    for part in _parts(parts):
        if part in known and not part.isdecimal():
            positions += [position for position, name in enumerate(known) if name == part]
        elif part[:1].isdecimal() and (span := Selection.parse(part, flag).spans[0]).stop <= len(places):
            positions += span
        else:
            raise EvoSceneError(
                f"{flag} must lie within the {target}'s dimensions, 0-{len(places) - 1}, or name one of them: "
                f"{', '.join(known)}. It has {part!r}."
            )
    return [places[position] for position in positions]
