"""A LeRobot dataset's `meta` folder."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow.parquet as pq

from evoscene_pipeline.sources.recording import MAX_SIGNAL_WIDTH, BadInput, Place, reading
from evoscene_pipeline.sources.text import read_json, read_lines

_V2_PATHS = (
    "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
)
_V3_PATHS = (
    "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
)


@dataclass(frozen=True)
class Feature:
    dtype: str
    names: tuple[str, ...]
    details: dict[str, Any]  # Of a video or an image.
    is_depth: bool


@dataclass(frozen=True)
class Meta:
    root: Path
    name: str
    version: str
    fps: float | None
    robot: str | None
    chunk_size: int
    data_template: str
    video_template: str
    features: dict[str, Feature]
    tasks: dict[int, str]

    @property
    def shares_files(self) -> bool:
        """From v3.0 on, a file holds many episodes."""
        return self.version.startswith("v3")

    def file(self, template: str, **fields: int | str) -> Path:
        with reading(self.root / "meta" / "info.json"):
            path = PurePosixPath(template.format(**fields))
        if path.is_absolute() or ".." in path.parts:
            raise BadInput(f"{self.root}/meta/info.json names a file outside the dataset: {path}")
        return self.root / path


def read_meta(place: Place) -> Meta:
    path = place.path / "meta" / "info.json"
    with reading(path):
        info = read_json(path)
        version = "v" + str(info["codebase_version"]).strip().lstrip("vV")
        if not version.startswith(("v2", "v3")):
            raise BadInput(f"{path} is LeRobot {version}, and v2.0, v2.1 and v3.0 can be read. Convert it to one")
        data, video = _V3_PATHS if version.startswith("v3") else _V2_PATHS
        groups = _modality_names(path.with_name("modality.json"))
        robot = str(info.get("robot_type") or "unknown")
        return Meta(
            root=place.path,
            name=place.label.name,
            version=version,
            fps=float(info.get("fps") or 0) or None,
            robot=None if robot == "unknown" else robot,
            chunk_size=int(info.get("chunks_size") or 1000),
            data_template=info.get("data_path") or data,
            video_template=info.get("video_path") or video,
            features={key: _feature(key, entry, groups.get(key, ())) for key, entry in info["features"].items()},
            tasks=_tasks(path.parent),
        )


def read_episode_table(meta: Meta) -> dict[int, dict[str, Any]]:
    """What the metadata says about each episode, by its number."""
    folder = meta.root / "meta"
    if not meta.shares_files:
        path = folder / "episodes.jsonl"
        return dict(read_lines(path, lambda line: (int(line["episode_index"]), line))) if path.exists() else {}
    episodes = {}
    for path in sorted((folder / "episodes").rglob("[!.]*.parquet")):
        with reading(path):
            file = pq.ParquetFile(path)
            for row in file.read([key for key in file.schema_arrow.names if not key.startswith("stats/")]).to_pylist():
                # Some writers join the parts of a column's name with underscores.
                episodes[int(row["episode_index"])] = {key.replace("/", "_"): value for key, value in row.items()}
    return episodes


def _tasks(folder: Path) -> dict[int, str]:
    if (path := folder / "tasks.parquet").exists():
        with reading(path):
            columns = pq.ParquetFile(path).read().to_pydict()
            texts = columns["task"] if "task" in columns else columns["__index_level_0__"]
            return {int(number): _text(text) for number, text in zip(columns["task_index"], texts, strict=True)}
    path = folder / "tasks.jsonl"
    return dict(read_lines(path, lambda line: (int(line["task_index"]), _text(line["task"])))) if path.exists() else {}


def _text(task: object) -> str:
    if not isinstance(task, str | None):
        raise TypeError(f"the task {task!r} is not text")
    return task or ""


def _feature(key: str, entry: dict[str, Any], group_names: tuple[str, ...]) -> Feature:
    details = (entry.get("video_info") or {}) | (entry.get("info") or {})
    flagged = details.get("is_depth_map") or details.get("video.is_depth_map")
    names = tuple(_flattened(entry.get("names")))
    if group_names and len({name.rstrip("0123456789") for name in names}) <= 1:
        names = group_names  # They say more than `action_0`, `action_1`, ...
    # Many writers leave the flag false on their depth maps.
    named = "depth" in key.lower() and not any(word in key.lower() for word in ("rgb", "color"))
    dtype = str(entry.get("dtype")).strip().lower()
    if ".images." in key and dtype != "image":
        dtype = "video"  # Whatever else it says, a camera is looked for, and never passed over in silence.
    return Feature(dtype, names, details, bool(flagged) or named)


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


def _modality_names(path: Path) -> dict[str, tuple[str, ...]]:
    """GR00T's datasets say here which values belong to which limb."""
    if not path.exists():
        return {}
    with reading(path):
        modality, names = read_json(path), {}
        for kind, key in (("state", "observation.state"), ("action", "action")):
            parts = {
                name: part for name, part in modality.get(kind, {}).items() if part.get("original_key", key) == key
            }
            found = {
                position: name if part["end"] - part["start"] == 1 else f"{name}[{position - part['start']}]"
                for name, part in parts.items()
                for position in range(part["start"], min(part["end"], MAX_SIGNAL_WIDTH))
            }
            names[key] = tuple(
                found.get(position, f"{key}[{position}]") for position in range(max(found, default=-1) + 1)
            )
        return names
