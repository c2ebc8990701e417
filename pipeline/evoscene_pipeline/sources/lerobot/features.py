"""What a LeRobot dataset declares about each of its columns and cameras, in info.json and GR00T's modality.json."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from evoscene_pipeline.sources.names import Shows, array_shows, camera_shows
from evoscene_pipeline.sources.recording import MAX_SIGNAL_WIDTH, dimensions, numbered
from evoscene_schemas.format.robot import Dimension, Kind


@dataclass(frozen=True)
class Feature:
    dtype: str = ""
    shape: tuple[int, ...] = ()
    names: tuple[str, ...] = ()
    details: dict[str, Any] = field(default_factory=dict)  # Of a video or an image.
    is_camera: bool = False
    shows: Shows = "colour"
    is_declared: bool = True
    # From modality.json, by position.
    part_names: dict[int, str] = field(default_factory=dict)
    kinds: dict[int, Kind] = field(default_factory=dict)

    def dimensions(self, key: str, width: int) -> tuple[Dimension, ...]:
        """A declaration counts only if it fits the column's real `width`."""
        names = self.names if len(self.names) == width else numbered(key, width)
        if not self.part_names or max(self.part_names) >= width:
            return dimensions(key, names)
        if len({name.rstrip("0123456789[]") for name in names}) == 1:  # Limbs say more than `action_0`, `action_1`, ...
            names = tuple(self.part_names.get(position, name) for position, name in enumerate(names))
        kinds = tuple(self.kinds.get(position, "unknown") for position in range(width))
        return dimensions(key, names, kinds, "modality.json")


UNDECLARED = Feature(is_declared=False)
UNDECLARED_VIDEO = Feature("video", is_camera=True, is_declared=False)


def read_feature(key: str, entry: dict[str, Any]) -> Feature:
    details = (entry.get("video_info") or {}) | (entry.get("info") or {})
    dtype, shape = str(entry.get("dtype")).strip().lower(), entry.get("shape")
    shape = tuple(shape) if isinstance(shape, list) and all(isinstance(size, int) for size in shape) else ()
    shows = _shows(key, dtype, shape, details)
    # LeRobot used to write a false flag for every video, so only a true one says anything.
    if shows and (details.get("is_depth_map") or details.get("video.is_depth_map")):
        shows = "depth"
    return Feature(dtype, shape, tuple(_flattened(entry.get("names"))), details, bool(shows), shows or "colour")


def _shows(key: str, dtype: str, shape: tuple[int, ...], details: dict[str, Any]) -> Shows | None:
    is_array = bool(shape) and dtype.startswith(("float", "int", "uint", "bool"))
    # With no type or no shape to go by, a camera is still looked for, and never passed over in silence.
    if dtype in ("video", "image") or (not is_array and ".images." in key and len(shape) != 1):
        return camera_shows(key, len(shape) == 2 or 1 in shape or str(details.get("video.pix_fmt")).startswith("gray"))
    return array_shows(key, shape, is_bytes=dtype == "uint8" or not is_array)


def with_modality(features: dict[str, Feature], modality: dict[str, Any]) -> dict[str, Feature]:
    """Adds which values belong to which limb, and which are deltas."""
    features = dict(features)
    for role, usual in (("state", "observation.state"), ("action", "action")):
        for name, part in modality.get(role, {}).items():
            key, positions = part.get("original_key") or usual, range(part["start"], min(part["end"], MAX_SIGNAL_WIDTH))
            feature, absolute = features.get(key, UNDECLARED), part.get("absolute")
            names = dict(zip(positions, numbered(name, len(positions)), strict=True))
            kind: Kind = "position" if absolute else "velocity"
            kinds = dict.fromkeys(positions if isinstance(absolute, bool) else (), kind)
            features[key] = replace(feature, part_names=feature.part_names | names, kinds=feature.kinds | kinds)
    return features


def _flattened(names: object) -> Iterator[str]:
    """Names come as a list, a list in a list, a dict of lists, a dict of positions, or not at all."""
    if isinstance(names, dict):
        by_position = all(isinstance(value, int) for value in names.values())
        names = sorted(names, key=names.__getitem__) if by_position else list(names.values())
    if isinstance(names, list):
        for name in names:
            yield from _flattened(name)
    elif names is not None:
        yield str(names)
