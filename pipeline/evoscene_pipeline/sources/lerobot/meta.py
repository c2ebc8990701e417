"""A LeRobot dataset's `meta` folder."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow.parquet as pq

from evoscene_pipeline.sources.lerobot.features import Feature, read_feature, with_modality
from evoscene_pipeline.sources.lerobot.splits import Splits, read_splits
from evoscene_pipeline.sources.lerobot.text_tables import TextTable, read_text_tables
from evoscene_pipeline.sources.media.json_files import as_index, as_number, read_json, read_lines
from evoscene_pipeline.sources.recording import BadInput, Place, reading

_V2_PATHS = (
    "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
)
_V3_PATHS = (
    "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
)
_NUMBER_CELLS = re.compile(r"data_(chunk|file)_index|videos_.+_(chunk_index|file_index|from_timestamp|to_timestamp)")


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
    rival_tasks: dict[int, list[str]]  # Numbers that a merge has given to several texts.
    task_table: TextTable  # The tasks again, for other columns that point at them.
    text_tables: tuple[TextTable, ...]
    used_cameras: frozenset[str]  # As modality.json lists them, if it does.
    splits: Splits
    discarded: frozenset[int]  # GR00T's recorder marks failed takes so, and leaves them in the list.
    notes: tuple[str, ...]

    @property
    def shares_files(self) -> bool:
        """From v3.0 on, a file holds many episodes."""
        return self.version.startswith("v3")

    @property
    def tasks_file(self) -> Path:
        return self.task_table.path

    def data_file(self, episode: int, chunk: int | None = None, file: int | None = None) -> Path:
        return self._filled("data_path", self.data_template, episode, chunk, file)

    def video_file(self, key: str, episode: int, chunk: int | None = None, file: int | None = None) -> Path:
        return self._filled("video_path", self.video_template, episode, chunk, file, video_key=key)

    def inside(self, name: str) -> Path:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts:
            raise BadInput(f"{self.root}/meta/info.json names a file outside the dataset: {path}")
        return self.root / path

    def _filled(self, entry: str, template: str, episode: int, chunk: int | None, file: int | None, **key: str) -> Path:
        """Writers use either version's names for the fields."""
        chunk, file = episode // self.chunk_size if chunk is None else chunk, episode if file is None else file
        fields = {"chunk_index": chunk, "episode_chunk": chunk, "file_index": file, "episode_file": file, **key}
        try:
            return self.inside(template.format(episode_index=episode, **fields))
        except (KeyError, IndexError, ValueError, AttributeError, TypeError):
            raise BadInput(
                f"{self.root}/meta/info.json has the {entry} {template!r}, which cannot be filled in. Use only the "
                f"fields episode_index, {', '.join(fields)}"
            ) from None


def read_meta(place: Place) -> Meta:
    path = place.path / "meta" / "info.json"
    with reading(path):
        info = read_json(path)
        version = "v" + str(info["codebase_version"]).strip().lstrip("vV")
        if not version.startswith(("v2", "v3")):
            raise BadInput(f"{path} is LeRobot {version}, and v2.0, v2.1 and v3.0 can be read. Convert it to one")
        if (storage := info.get("storage_format")) not in (None, "lerobot", "parquet"):
            raise BadInput(f"{path} has the storage_format {storage!r}. Use a copy in LeRobot's Parquet and MP4 files")
        data, video = _V3_PATHS if version.startswith("v3") else _V2_PATHS
        features = {key: read_feature(key, entry) for key, entry in info["features"].items() if isinstance(entry, dict)}
        features, used_cameras, notes = _with_modality_file(path.with_name("modality.json"), features)
        robot, tasks_file = str(info.get("robot_type") or "unknown"), _tasks_file(path.parent, version >= "v3")
        tasks = _tasks(tasks_file)
        task_rows = [{"task_index": number, "task": text} for number, texts in tasks.items() for text in texts]
        return Meta(
            root=place.path,
            name=place.label.name,
            version=version,
            fps=_rate(path, info.get("fps")),
            robot=None if robot == "unknown" else robot,
            chunk_size=int(info.get("chunks_size") or 1000),
            data_template=info.get("data_path") or data,
            video_template=info.get("video_path") or video,
            features=features,
            tasks={number: texts[0] for number, texts in tasks.items()},
            rival_tasks={number: texts for number, texts in tasks.items() if len(texts) > 1},
            task_table=TextTable.from_rows(tasks_file, task_rows),
            text_tables=tuple(read_text_tables(path.parent)),
            used_cameras=used_cameras,
            splits=read_splits(path, info.get("splits")),
            discarded=frozenset(map(int, info.get("discarded_episode_indices") or ())),
            notes=notes,
        )


def _rate(path: Path, stated: object) -> float | None:
    """None if it is left empty, and then the timestamps tell."""
    with suppress(ValueError):
        if (rate := as_number(stated or None) or 0) >= 0:
            return rate or None
    raise BadInput(f"{path} has the fps {stated!r}. Write the frames a second as a number, such as 30")


def read_episode_table(meta: Meta, damaged: dict[Path, str]) -> dict[int, dict[str, Any]]:
    """What the metadata says about each episode, by its number.

    A crash spoils only the last file of the table, so any file but the first can go to `damaged`.
    """
    folder = meta.root / "meta"
    if not meta.shares_files:
        path = folder / "episodes.jsonl"
        return _by_number(
            path, read_lines(path, lambda line: (as_index(line["episode_index"]), line)) if path.exists() else []
        )
    episodes = []
    for path in sorted((folder / "episodes").rglob("[!.]*.parquet")):
        try:
            episodes += _episode_rows(path)
        except BadInput as problem:
            if not episodes:
                raise
            damaged[path] = str(problem)
    return _by_number(folder / "episodes", episodes)


def _episode_rows(path: Path) -> list[tuple[int, dict[str, Any]]]:
    with reading(path):
        file = pq.ParquetFile(path)
        stored = file.read([key for key in file.schema_arrow.names if not key.startswith("stats/")]).to_pydict()
        columns = {}
        for key, cells in stored.items():
            name = key.replace("/", "_")  # As some writers join the parts.
            try:
                columns[name] = list(map(as_number, cells)) if _NUMBER_CELLS.fullmatch(name) else cells
            except ValueError as error:
                raise BadInput(f"{path} has a faulty {key}: {error}. Correct that column") from None
        numbers = map(as_index, columns["episode_index"])
        return [(number, {key: cells[row] for key, cells in columns.items()}) for row, number in enumerate(numbers)]


def _by_number(path: Path, episodes: Iterable[tuple[int, dict[str, Any]]]) -> dict[int, dict[str, Any]]:
    found: dict[int, dict[str, Any]] = {}
    for number, row in episodes:
        first = found.setdefault(number, row)
        compared = (key for key in row if key == "tasks" or key.startswith("videos_"))
        if first is not row and any(first.get(key) != row[key] for key in compared):
            raise BadInput(f"{path} lists episode {number} twice, with other tasks or videos. Keep the right one")
    return found


def _tasks_file(folder: Path, prefers_parquet: bool) -> Path:
    """Converting between versions can leave both."""
    paths = [folder / "tasks.parquet", folder / "tasks.jsonl"][:: 1 if prefers_parquet else -1]
    return next((path for path in paths if path.exists()), paths[0])


def _tasks(path: Path) -> dict[int, list[str]]:
    """The different texts for each number."""
    if not path.exists():
        return {}
    if path.suffix == ".parquet":
        with reading(path):
            columns = pq.ParquetFile(path).read().to_pydict()
            texts = columns["__index_level_0__" if "__index_level_0__" in columns and "task" not in columns else "task"]
            pairs = [(as_index(number), _text(text)) for number, text in zip(columns["task_index"], texts, strict=True)]
    else:
        pairs = read_lines(path, lambda line: (as_index(line["task_index"]), _text(line["task"])))
    tasks = defaultdict(list)
    for number, text in dict.fromkeys(pairs):
        tasks[number].append(text)
    return tasks


def _text(task: object) -> str:
    if not isinstance(task, str | None):
        raise TypeError(f"the task {task!r} is not text")
    return (task or "").rstrip("\0")  # The padding of a fixed-width string.


def _with_modality_file(
    path: Path, features: dict[str, Feature]
) -> tuple[dict[str, Feature], frozenset[str], tuple[str, ...]]:
    """The features with what it adds, the cameras that it lists, and a note if it cannot be understood."""
    if not path.exists():
        return features, frozenset(), ()
    try:
        with reading(path):
            modality = read_json(path)
            videos = modality.get("video", {}).items()
            cameras = frozenset(entry.get("original_key") or f"observation.images.{name}" for name, entry in videos)
            return with_modality(features, modality), cameras, ()
    except BadInput:
        return features, frozenset(), ("meta/modality.json is not in GR00T's form, and is not used",)
