"""What the user asked `build-teachers` for. A setting left as None takes the existing store's value, or the default."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from evoscene_pipeline.config.corrections import Corrections
from evoscene_pipeline.config.reading import ReadOptions
from evoscene_pipeline.sources.columns import arms_among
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
    sources: tuple[str, ...]
    out: str
    teachers: tuple[str, ...] = ()  # See `teachers.chosen_teachers`.
    weights: Mapping[str, str] = field(default_factory=dict)
    codec: Codec | None = None
    stride: int | None = None
    key_frames: tuple[int, ...] | None = None
    image_size: int | None = None
    resize: Resize | None = None
    sensor_depth: bool | None = None
    selection: Selection = field(default_factory=Selection)
    choices: ReadOptions = field(default_factory=ReadOptions)
    corrections: Corrections = field(default_factory=Corrections)
    skip_bad_episodes: bool = False
    shard_megabytes: float = 1000
    scratch: Path | None = None
    compile: bool = True
    use_ray: bool = True
    ray_address: str | None = None
    gpus: int | None = None  # None takes those that are there.

    def continuing(self, store: Manifest | None) -> Self:
        """With the choices that it leaves out taken from the store."""
        if store is None or not store.episodes:
            return self
        given, state, action = self.choices, store.robot.state, store.robot.action
        if given.arms_only:
            state, action = arms_among(state), arms_among(action)
            if not (state and action):
                raise EvoSceneError("--arms-only is for Galaxea's columns. Choose others with --state and --action.")
        choices = replace(
            given,
            stored_cameras=tuple(dict.fromkeys(tuple(source.cameras.items()) for source in store.sources)),
            state=given.state or state,
            action=given.action or action,
            instruction=given.instruction or store.flags.instruction,
            keep_unqualified=given.keep_unqualified or store.flags.keep_unqualified,
            red_blue=given.red_blue or store.flags.red_blue,
            inherited=frozenset(topic for topic in ("instruction", "red_blue") if not getattr(given, topic)),
        )
        return replace(self, choices=choices)

    def settings(self, existing: Settings | None) -> Settings:
        """With a stand-in for the views, which only the episodes can tell."""
        given = {name: getattr(self, name) for name in (*_DEFAULTS, "key_frames") if getattr(self, name) is not None}
        if existing:
            if changed := [
                f"--{name.replace('_', '-')} is {_typed(getattr(existing, name))} there and {_typed(value)} here"
                for name, value in given.items()
                if value != getattr(existing, name)
            ]:
                raise EvoSceneError(
                    f"{self.out} was built with other settings: {'; '.join(changed)}. Use those, or another --out."
                )
            return existing.replace(instruction=self.choices.instruction or existing.instruction)
        values: dict[str, Any] = _DEFAULTS | given
        if not MIN_IMAGE_SIZE <= values["image_size"] <= MAX_IMAGE_SIZE:
            raise EvoSceneError(f"--image-size must be from {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE}.")
        values["key_frames"] = _key_frames(values["stride"], self.key_frames)
        return Settings(views=("unknown",), instruction=self.choices.instruction or "task", **values)


def _key_frames(stride: int, given: tuple[int, ...] | None) -> tuple[int, ...]:
    if not 1 <= stride <= MAX_HORIZON:
        raise EvoSceneError(f"--stride must be from 1 to {MAX_HORIZON}.")
    near = default_key_frames(stride, max(1, round(DEFAULT_HORIZON / stride)) * stride)
    if given is None:
        if DEFAULT_HORIZON % stride:
            raise EvoSceneError(
                f"--stride {stride} does not divide the horizon of {DEFAULT_HORIZON}. Use 1, 2, 5, 10, 25 or 50, or "
                f"set another horizon as the last key frame: --key-frames {_typed(near)}."
            )
        return near
    if any(earlier >= later for earlier, later in pairwise((0, *given))) or given[-1] > MAX_HORIZON:
        raise EvoSceneError(f"--key-frames must rise, from 1 to at most {MAX_HORIZON}, as in {_typed(near)}.")
    if any(frame % stride for frame in given):
        raise EvoSceneError(f"--key-frames must be multiples of --stride {stride}, as in {_typed(near)}.")
    return given


def _typed(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
