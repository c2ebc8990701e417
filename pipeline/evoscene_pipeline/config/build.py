"""What the user asked `build-teachers` for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from evoscene_pipeline.config.corrections import Corrections
from evoscene_pipeline.config.reading import Cameras, ReadOptions, arm_columns
from evoscene_pipeline.utils.selection import Selection
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.chunks import DEFAULT_HORIZON, default_key_frames
from evoscene_schemas.format.images import Resize
from evoscene_schemas.format.manifest import MAX_IMAGE_SIZE, Manifest, Settings
from evoscene_schemas.format.packing import Codec

MIN_IMAGE_SIZE = 28  # One token of the student's vision tower.
MAX_HORIZON = 1000
_DEFAULTS = {"image_size": 224, "resize": "stretch", "stride": 1, "sensor_depth": False}


@dataclass(frozen=True, kw_only=True)
class BuildConfig:
    """Holds the flags of one `build-teachers` command.

    A setting left as None takes the existing store's value, or else the default.
    """

    sources: tuple[str, ...]
    out: str
    teachers: tuple[str, ...] = ()  # If empty, `plan.teachers.chosen_teachers` decides.
    weights: Mapping[str, str] = field(default_factory=dict)
    codec: Codec | None = None
    stride: int | None = None
    key_frames: tuple[int, ...] | None = None
    image_size: int | None = None
    resize: Resize | None = None
    sensor_depth: bool | None = None
    selection: Selection = field(default_factory=Selection)
    read_options: ReadOptions = field(default_factory=ReadOptions)
    corrections: Corrections = field(default_factory=Corrections)
    skip_bad_episodes: bool = False
    shard_megabytes: float = 1000
    scratch: Path | None = None
    compile: bool = True
    use_ray: bool = True
    ray_address: str | None = None
    gpus: int | None = None  # None takes all that are there.

    def continuing(self, store: Manifest | None) -> Self:
        """Returns a copy in which the read options that were left out come from the store."""
        if store is None or not store.episodes:
            return self
        return replace(self, read_options=_inherit_options(self.read_options, store))

    def settings(self, existing: Settings | None) -> Settings:
        """Checks the settings that were given, and returns those that the store will have.

        A new store's views are a placeholder, because only the episodes can tell them.
        """
        instruction = self.read_options.instruction
        if existing:
            self._check_matches(existing)
            return existing.replace(instruction=instruction or existing.instruction)

        values: dict[str, Any] = _DEFAULTS | self._given_settings()
        if not MIN_IMAGE_SIZE <= values["image_size"] <= MAX_IMAGE_SIZE:
            raise EvoSceneError(f"--image-size must be from {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE}.")
        values["key_frames"] = _checked_key_frames(values["stride"], self.key_frames)
        return Settings(views=("unknown",), instruction=instruction or "task", **values)

    def _given_settings(self) -> dict[str, Any]:
        given = {}
        for name in (*_DEFAULTS, "key_frames"):
            value = getattr(self, name)
            if value is not None:
                given[name] = value
        return given

    def _check_matches(self, existing: Settings) -> None:
        differences = []
        for name, value in self._given_settings().items():
            stored = getattr(existing, name)
            if value != stored:
                flag = "--" + name.replace("_", "-")
                differences.append(f"{flag} is {_as_typed(stored)} there and {_as_typed(value)} here")
        if differences:
            raise EvoSceneError(
                f"{self.out} was built with other settings: {'; '.join(differences)}. Use those, or another --out."
            )


def _inherit_options(given: ReadOptions, store: Manifest) -> ReadOptions:
    state = store.robot.state
    action = store.robot.action
    if given.arms_only:
        state = arm_columns(state)
        action = arm_columns(action)
        if not state or not action:
            raise EvoSceneError("--arms-only is for Galaxea's columns. Choose others with --state and --action.")

    camera_sets: list[Cameras] = [tuple(source.cameras.items()) for source in store.sources]
    inherited = set()
    if not given.instruction:
        inherited.add("instruction")
    if not given.red_blue:
        inherited.add("red_blue")
    return replace(
        given,
        stored_cameras=tuple(dict.fromkeys(camera_sets)),
        state=given.state or state,
        action=given.action or action,
        instruction=given.instruction or store.flags.instruction,
        keep_unqualified=given.keep_unqualified or store.flags.keep_unqualified,
        red_blue=given.red_blue or store.flags.red_blue,
        inherited=frozenset(inherited),
    )


def _checked_key_frames(stride: int, given: tuple[int, ...] | None) -> tuple[int, ...]:
    """Returns the given key frames, or the default ones, if they fit the stride."""
    if not 1 <= stride <= MAX_HORIZON:
        raise EvoSceneError(f"--stride must be from 1 to {MAX_HORIZON}.")
    nearest_horizon = max(1, round(DEFAULT_HORIZON / stride)) * stride
    suggested = default_key_frames(stride, nearest_horizon)
    example = _as_typed(suggested)

    if given is None:
        if DEFAULT_HORIZON % stride != 0:
            raise EvoSceneError(
                f"--stride {stride} does not divide the horizon of {DEFAULT_HORIZON}. "
                "Use 1, 2, 5, 10, 25 or 50, or set another horizon as the last key frame: "
                f"--key-frames {example}."
            )
        return suggested

    is_rising = all(earlier < later for earlier, later in pairwise((0, *given)))
    if not is_rising or given[-1] > MAX_HORIZON:
        raise EvoSceneError(f"--key-frames must rise, from 1 to at most {MAX_HORIZON}, as in {example}.")
    if any(frame % stride != 0 for frame in given):
        raise EvoSceneError(f"--key-frames must be multiples of --stride {stride}, as in {example}.")
    return given


def _as_typed(value: object) -> str:
    """Writes a value as it is typed after its flag."""
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value)
