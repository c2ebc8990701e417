"""The flags that describe a robot. They are metadata, so a later command can change any of them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self, cast, get_args

from evoscene_pipeline.utils.selection import Selection
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import Flags, Removed
from evoscene_schemas.format.mixing import Mix
from evoscene_schemas.format.robot import Kind, Robot

AUTO = "auto"  # Takes back what an earlier command said.
_KINDS = (*get_args(Kind), AUTO)

_KindFlag = tuple[str, Kind | Literal["auto"]]  # The dimensions as typed, and their kind.
_NamesFlag = tuple[str, tuple[str, ...]]  # "state", "action" or a signal, and its dimensions' names.
_Names = dict[str, tuple[str, ...]]  # By signal.
_Place = tuple[str, int]  # A dimension, as its signal and its position in that signal.


@dataclass(frozen=True, kw_only=True)
class Corrections:
    """Holds what this command says about the robot. Whatever it leaves out stays as the store has it."""

    kinds: tuple[_KindFlag, ...] = ()
    velocities: str | None = None
    names: tuple[_NamesFlag, ...] = ()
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
        """Reads the flags as they were typed, and refuses the first that is malformed."""
        return cls(
            kinds=tuple(map(_parse_kind, kinds)),
            velocities=velocities,
            names=tuple(map(_parse_names, names)),
            mix=_parse_mix(mix),
            fps=_parse_fps(fps),
            robot=robot,
            removed_episodes=removed_episodes,
        )

    def applied_to(self, flags: Flags, robot: Robot) -> Flags:
        """Returns a store's flags with these corrections made. `robot` has the sources' own names."""
        names = self._corrected_names(flags.names, robot)
        kinds = self._corrected_kinds(flags.kinds, robot, names)
        fps = self.fps or flags.fps
        return flags.replace(
            kinds=kinds,
            names=names,
            robot=self.robot or flags.robot,
            fps=None if fps == AUTO else fps,
            mix=flags.mix if self.mix is None else sorted(set(self.mix)),
            removed_episodes=self.removed_episodes or flags.removed_episodes,
        )

    def without_earlier(self, flags: Flags, robot: Robot) -> Flags:
        """Returns `flags` with only the kinds and names that this command gives.

        `flags` must include these corrections already.
        """
        # A kind can be given by a name from an earlier command, so those names are still looked up.
        all_names = self._corrected_names(flags.names, robot)
        kinds = self._corrected_kinds({}, robot, all_names)
        return flags.replace(kinds=kinds, names=self._corrected_names({}, robot))

    def _corrected_names(self, earlier: _Names, robot: Robot) -> _Names:
        names = dict(earlier)
        for vector, given in self.names:
            keys = _signal_keys(robot, vector, "--names")
            if given == (AUTO,):
                for key in keys:
                    names.pop(key, None)
                continue
            width = len(robot.places(keys))
            if len(given) != width:
                raise EvoSceneError(f"--names gives {len(given)} names, and {vector} has {width} values.")
            start = 0
            for key in keys:
                stop = start + len(robot.signals[key])
                names[key] = given[start:stop]
                start = stop
        return names

    def _corrected_kinds(
        self, earlier: dict[str, dict[int, Kind]], robot: Robot, names: _Names
    ) -> dict[str, dict[int, Kind]]:
        by_place: dict[_Place, Kind] = {}
        for key, by_position in earlier.items():
            # --velocities names all the action's velocities, so those of an earlier command go.
            resets_velocities = self.velocities is not None and key in robot.action
            for position, kind in by_position.items():
                if not (resets_velocities and kind == "velocity"):
                    by_place[key, position] = kind

        if self.velocities is not None and self.velocities != "none":
            for place in _parse_places(robot, names, self.velocities, "--velocities"):
                by_place[place] = "velocity"
        for dimensions, given in self.kinds:
            for place in _parse_places(robot, names, dimensions, "--kind"):
                if given == "auto":
                    by_place.pop(place, None)
                else:
                    by_place[place] = given

        kinds: dict[str, dict[int, Kind]] = {}
        for (key, position), kind in sorted(by_place.items()):
            kinds.setdefault(key, {})[position] = kind
        return kinds


def _parse_kind(text: str) -> _KindFlag:
    dimensions, _, kind = text.rpartition("=")
    if not dimensions or kind not in _KINDS:
        raise EvoSceneError(f"--kind cannot read {text!r}. Write 0-5=KIND, with one of {', '.join(_KINDS)}.")
    return cast(_KindFlag, (dimensions, kind))


def _parse_names(text: str) -> _NamesFlag:
    vector, _, listed = text.partition("=")
    names = _split_commas(listed)
    if not vector or "" in names:
        raise EvoSceneError("Write --names action=NAME,NAME, with a name for each dimension.")
    return vector, names


def _parse_mix(texts: Sequence[str]) -> tuple[Mix, ...] | None:
    if not texts:
        return None
    topics = []
    for topic in _split_commas(",".join(texts)):
        if topic in get_args(Mix):
            topics.append(cast(Mix, topic))
        elif topic != "none":
            raise EvoSceneError(f"--mix takes {', '.join(get_args(Mix))} or none.")
    return tuple(topics)


def _parse_fps(text: str | None) -> float | Literal["auto"] | None:
    if text is None:
        return None
    if text == AUTO:
        return "auto"
    if not re.fullmatch(r"\d+(\.\d*)?", text) or float(text) == 0:
        raise EvoSceneError(f"--fps cannot read {text!r}. Give frames a second, such as 30 or 16.7, or auto.")
    return float(text)


def _split_commas(text: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in text.split(","))


def _signal_keys(robot: Robot, vector: str, flag: str) -> Sequence[str]:
    """Returns the signals that make up `vector`, which is "state", "action" or one signal."""
    if vector == "state":
        return robot.state
    if vector == "action":
        return robot.action
    if vector in robot.signals:
        return (vector,)
    raise EvoSceneError(f"{flag} names {vector}. Give state, action, or one of: {', '.join(robot.signals)}.")


def _parse_places(robot: Robot, names: _Names, text: str, flag: str) -> list[_Place]:
    """Finds the dimensions that `text` lists by number, range or name, as in `0-5,gripper`.

    They are the action's, unless the text starts with another vector, as in `state:0-5`.
    """
    vector, _, listed = text.partition(":")
    if not listed or vector not in ("state", "action", *robot.signals):
        vector = "action"
        listed = text
    places = robot.places(_signal_keys(robot, vector, flag))

    dimension_names = []
    for key, position in places:
        if key in names:
            dimension_names.append(names[key][position])
        else:
            dimension_names.append(robot.signals[key][position].name)

    chosen = []
    for part in _split_commas(listed):
        positions = _positions_of(part, dimension_names, flag)
        if not positions:
            raise EvoSceneError(
                f"{flag} must lie within the {vector}'s dimensions, 0-{len(places) - 1}, or name "
                f"one of them: {', '.join(dimension_names)}. It has {part!r}."
            )
        for position in positions:
            chosen.append(places[position])
    return chosen


def _positions_of(part: str, dimension_names: Sequence[str], flag: str) -> Sequence[int]:
    """Returns the positions that one name, number or range stands for, or none if it does not fit."""
    if part in dimension_names and not part.isdecimal():
        return [position for position, name in enumerate(dimension_names) if name == part]
    if part[:1].isdecimal():
        span = Selection.parse(part, flag).spans[0]
        if span.stop <= len(dimension_names):
            return span
    return []
