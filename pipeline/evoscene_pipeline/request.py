"""What the user asked `build-teachers` for. A setting left as None takes the existing store's value, or the default."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from evoscene_pipeline.mapping import Choices
from evoscene_pipeline.sources.selection import Selection
from evoscene_schemas.chunks import DEFAULT_HORIZON, default_key_frames
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.images import Resize
from evoscene_schemas.manifest import MAX_IMAGE_SIZE, Settings
from evoscene_schemas.packing import Codec

MIN_IMAGE_SIZE = 28  # One token of the student's vision tower.
MAX_HORIZON = 1000
_DEFAULTS = {"image_size": 224, "resize": "stretch", "stride": 1, "instruction": "task", "sensor_depth": False}


@dataclass(frozen=True, kw_only=True)
class Request:
    sources: tuple[str, ...]
    out: str
    teachers: tuple[str, ...] = ("pi3", "lingbot-depth")
    weights: Mapping[str, str] = field(default_factory=dict)
    codec: Codec | None = None
    stride: int | None = None
    key_frames: tuple[int, ...] | None = None
    image_size: int | None = None
    resize: Resize | None = None
    instruction: str | None = None
    sensor_depth: bool | None = None
    selection: Selection = field(default_factory=Selection)
    choices: Choices = field(default_factory=Choices)
    skip_bad_episodes: bool = False
    shard_megabytes: float = 1000
    scratch: Path | None = None
    compile: bool = True
    use_ray: bool = True
    ray_address: str | None = None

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
            return existing
        values: dict[str, Any] = _DEFAULTS | given
        if not MIN_IMAGE_SIZE <= values["image_size"] <= MAX_IMAGE_SIZE:
            raise EvoSceneError(f"--image-size must be from {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE}.")
        values["key_frames"] = _key_frames(values["stride"], self.key_frames)
        return Settings(views=("unknown",), **values)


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
