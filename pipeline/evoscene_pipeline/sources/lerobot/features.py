"""Reads what a LeRobot dataset declares about each column and camera, in info.json and GR00T's modality.json."""

from dataclasses import dataclass, field, replace
from typing import Any

from evoscene_pipeline.sources.names import Shows, array_shows, camera_shows
from evoscene_pipeline.sources.recording import MAX_SIGNAL_WIDTH, dimensions, numbered
from evoscene_schemas.format.robot import Dimension, Kind

# The column that each section of modality.json describes, unless it names another.
_MODALITY_COLUMNS = {"state": "observation.state", "action": "action"}


@dataclass(frozen=True, kw_only=True)
class Feature:
    """Describes one column or camera. "Feature" is LeRobot's word, and has nothing to do with a teacher's."""

    dtype: str = ""
    shape: tuple[int, ...] = ()
    names: tuple[str, ...] = ()
    details: dict[str, Any] = field(default_factory=dict)  # Of a video or an image.
    is_camera: bool = False
    shows: Shows = "colour"
    is_declared: bool = True
    # What modality.json says about the value at each position.
    part_names: dict[int, str] = field(default_factory=dict)
    kinds: dict[int, Kind] = field(default_factory=dict)

    def dimensions(self, key: str, width: int) -> tuple[Dimension, ...]:
        """Names the values of the column `key`. A declaration counts only if it fits the real `width`."""
        names = self.names if len(self.names) == width else numbered(key, width)
        if not self.part_names or max(self.part_names) >= width:
            return dimensions(key, names)
        stems = {name.rstrip("0123456789[]") for name in names}
        if len(stems) == 1:  # The names of limbs say more than `action_0`, `action_1`, ...
            names = tuple(self.part_names.get(position, name) for position, name in enumerate(names))
        kinds = tuple(self.kinds.get(position, "unknown") for position in range(width))
        return dimensions(key, names, kinds, "modality.json")


UNDECLARED = Feature(is_declared=False)
UNDECLARED_VIDEO = Feature(dtype="video", is_camera=True, is_declared=False)


def read_features(entries: dict[str, Any]) -> dict[str, Feature]:
    """Reads the `features` of info.json."""
    features = {}
    for key, entry in entries.items():
        if isinstance(entry, dict):
            features[key] = _read_feature(key, entry)
    return features


def _read_feature(key: str, entry: dict[str, Any]) -> Feature:
    details = (entry.get("video_info") or {}) | (entry.get("info") or {})
    dtype = str(entry.get("dtype")).strip().lower()
    shape = _read_shape(entry.get("shape"))
    shows = _guess_content(key, dtype, shape, details)
    # LeRobot used to write a false flag for every video, so only a true one says anything.
    if shows and (details.get("is_depth_map") or details.get("video.is_depth_map")):
        shows = "depth"
    return Feature(
        dtype=dtype,
        shape=shape,
        names=tuple(_flatten_names(entry.get("names"))),
        details=details,
        is_camera=shows is not None,
        shows=shows or "colour",
    )


def _read_shape(shape: object) -> tuple[int, ...]:
    if isinstance(shape, list) and all(isinstance(size, int) for size in shape):
        return tuple(shape)
    return ()


def _guess_content(key: str, dtype: str, shape: tuple[int, ...], details: dict[str, Any]) -> Shows | None:
    """Says what a camera shows, or None if the feature is no camera."""
    is_array = len(shape) > 0 and dtype.startswith(("float", "int", "uint", "bool"))
    # With no type or no shape to go by, a camera is still looked for, and never passed over in silence.
    is_camera_by_name = not is_array and ".images." in key and len(shape) != 1
    if dtype in ("video", "image") or is_camera_by_name:
        pixel_format = str(details.get("video.pix_fmt"))
        is_grey = len(shape) == 2 or 1 in shape or pixel_format.startswith("gray")
        return camera_shows(key, is_grey)
    return array_shows(key, shape, is_bytes=dtype == "uint8" or not is_array)


def _flatten_names(names: object) -> list[str]:
    """Names come as a list, a list in a list, a dict of lists, a dict of positions, or not at all."""
    if names is None:
        return []
    if isinstance(names, dict):
        if all(isinstance(value, int) for value in names.values()):
            positions = names
            names = sorted(positions, key=lambda name: positions[name])
        else:
            names = list(names.values())
    if not isinstance(names, list):
        return [str(names)]
    flat = []
    for item in names:
        flat += _flatten_names(item)
    return flat


def with_modality(features: dict[str, Feature], modality: dict[str, Any]) -> dict[str, Feature]:
    """Adds what modality.json says: which values belong to which limb, and which are deltas."""
    features = dict(features)
    for section, usual_key in _MODALITY_COLUMNS.items():
        for name, part in modality.get(section, {}).items():
            key = part.get("original_key") or usual_key
            features[key] = _with_part(features.get(key, UNDECLARED), name, part)
    return features


def _with_part(feature: Feature, name: str, part: dict[str, Any]) -> Feature:
    """Adds one entry of modality.json, such as `"left_arm": {"start": 0, "end": 7, "absolute": true}`."""
    positions = range(part["start"], min(part["end"], MAX_SIGNAL_WIDTH))
    is_absolute = part.get("absolute")
    part_names = dict(feature.part_names)
    kinds = dict(feature.kinds)
    for position, part_name in zip(positions, numbered(name, len(positions)), strict=True):
        part_names[position] = part_name
        if isinstance(is_absolute, bool):
            kinds[position] = "position" if is_absolute else "velocity"
    return replace(feature, part_names=part_names, kinds=kinds)


def modality_cameras(modality: dict[str, Any]) -> frozenset[str]:
    """Returns the keys of the cameras that modality.json lists."""
    keys = set()
    for name, entry in modality.get("video", {}).items():
        keys.add(entry.get("original_key") or f"observation.images.{name}")
    return frozenset(keys)
