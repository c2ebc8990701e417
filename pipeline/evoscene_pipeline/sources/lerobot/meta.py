"""Reads what a LeRobot dataset's `meta` folder says about the dataset as a whole."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from evoscene_pipeline.sources.lerobot.features import Feature, modality_cameras, read_features, with_modality
from evoscene_pipeline.sources.lerobot.splits import Splits, read_splits
from evoscene_pipeline.sources.lerobot.text_tables import TextTable, read_tasks, read_text_tables
from evoscene_pipeline.sources.media.json_files import as_number, read_json
from evoscene_pipeline.sources.recording import BadInput, Place, reading

# What LeRobot itself uses, for a dataset whose info.json does not say.
_V2_DATA_TEMPLATE = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
_V2_VIDEO_TEMPLATE = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
_V3_DATA_TEMPLATE = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_V3_VIDEO_TEMPLATE = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_DEFAULT_CHUNK_SIZE = 1000


@dataclass(frozen=True, kw_only=True)
class Meta:
    """Holds a dataset's metadata, and works out the paths of its files."""

    root: Path
    name: str
    version: str
    fps: float | None
    robot: str | None
    chunk_size: int  # How many episodes share a folder, before v3.0.
    data_template: str
    video_template: str
    features: dict[str, Feature]
    tasks: dict[int, str]  # By task_index.
    ambiguous_tasks: dict[int, list[str]]  # Numbers that a merge has given to several texts.
    task_table: TextTable  # The tasks again, for other columns that point at them.
    text_tables: tuple[TextTable, ...]
    used_cameras: frozenset[str]  # As modality.json lists them, if it does.
    splits: Splits
    discarded: frozenset[int]  # GR00T's recorder marks failed episodes so, and leaves them in the list.
    notes: tuple[str, ...]

    @property
    def shares_files(self) -> bool:
        """Whether a file holds many episodes, as it does from v3.0 on."""
        return self.version.startswith("v3")

    @property
    def cameras(self) -> dict[str, Feature]:
        """The features that are cameras, by their keys."""
        return {key: feature for key, feature in self.features.items() if feature.is_camera}

    @property
    def tasks_file(self) -> Path:
        """The file that lists the tasks. It need not exist."""
        return self.task_table.path

    def data_file(self, episode: int, chunk: int | None = None, file: int | None = None) -> Path:
        """Returns the path of an episode's Parquet file. `chunk` and `file` default to its place in v2."""
        fields = self._template_fields(episode, chunk, file)
        return self._fill_template("data_path", self.data_template, episode, fields)

    def video_file(self, camera: str, episode: int, chunk: int | None = None, file: int | None = None) -> Path:
        """Returns the path of an episode's video. `chunk` and `file` default to its place in v2."""
        fields = self._template_fields(episode, chunk, file)
        fields["video_key"] = camera
        return self._fill_template("video_path", self.video_template, episode, fields)

    def path_inside(self, name: str) -> Path:
        """Turns a file name from the dataset into a path, and refuses one that leads out of the dataset."""
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts:
            raise BadInput(f"{self.root}/meta/info.json names a file outside the dataset: {path}")
        return self.root / path

    def _template_fields(self, episode: int, chunk: int | None, file: int | None) -> dict[str, int | str]:
        if chunk is None:
            chunk = episode // self.chunk_size
        if file is None:
            file = episode
        # Writers use either version's names for the fields.
        return {"chunk_index": chunk, "episode_chunk": chunk, "file_index": file, "episode_file": file}

    def _fill_template(self, info_key: str, template: str, episode: int, fields: dict[str, int | str]) -> Path:
        try:
            return self.path_inside(template.format(episode_index=episode, **fields))
        except (KeyError, IndexError, ValueError, AttributeError, TypeError):
            raise BadInput(
                f"{self.root}/meta/info.json has the {info_key} {template!r}, which cannot be filled in. Use only the "
                f"fields episode_index, {', '.join(fields)}"
            ) from None


def read_meta(place: Place) -> Meta:
    """Reads info.json and the files beside it, apart from the list of episodes."""
    folder = place.path / "meta"
    path = folder / "info.json"
    with reading(path):
        info = read_json(path)
        version = _read_version(path, info)
        is_v3 = version.startswith("v3")
        default_data_template = _V3_DATA_TEMPLATE if is_v3 else _V2_DATA_TEMPLATE
        default_video_template = _V3_VIDEO_TEMPLATE if is_v3 else _V2_VIDEO_TEMPLATE
        robot = str(info.get("robot_type") or "unknown")

        features = read_features(info["features"])
        used_cameras: frozenset[str] = frozenset()
        notes: tuple[str, ...] = ()
        try:
            features, used_cameras = _read_modality(folder / "modality.json", features)
        except BadInput:
            notes = ("meta/modality.json is not in GR00T's form, and is not used",)

        tasks_file = _choose_tasks_file(folder, is_v3)
        task_texts = read_tasks(tasks_file)
        return Meta(
            root=place.path,
            name=place.label.name,
            version=version,
            fps=_read_fps(path, info.get("fps")),
            robot=None if robot == "unknown" else robot,
            chunk_size=int(info.get("chunks_size") or _DEFAULT_CHUNK_SIZE),
            data_template=info.get("data_path") or default_data_template,
            video_template=info.get("video_path") or default_video_template,
            features=features,
            tasks={number: texts[0] for number, texts in task_texts.items()},
            ambiguous_tasks={number: texts for number, texts in task_texts.items() if len(texts) > 1},
            task_table=TextTable.from_tasks(tasks_file, task_texts),
            text_tables=read_text_tables(folder),
            used_cameras=used_cameras,
            splits=read_splits(path, info.get("splits")),
            discarded=frozenset(map(int, info.get("discarded_episode_indices") or ())),
            notes=notes,
        )


def _read_version(path: Path, info: dict[str, Any]) -> str:
    """Returns the version as in "v2.1", and refuses a version or a storage format that we cannot read."""
    version = "v" + str(info["codebase_version"]).strip().lstrip("vV")
    if not version.startswith(("v2", "v3")):
        raise BadInput(f"{path} is LeRobot {version}, and v2.0, v2.1 and v3.0 can be read. Convert it to one")
    storage = info.get("storage_format")
    if storage not in (None, "lerobot", "parquet"):
        raise BadInput(f"{path} has the storage_format {storage!r}. Use a copy in LeRobot's Parquet and MP4 files")
    return version


def _read_fps(path: Path, stated: object) -> float | None:
    """Returns None if the rate is left empty or is 0. Then the timestamps tell."""
    if not stated:
        return None
    with suppress(ValueError):
        fps = as_number(stated)
        if not fps:
            return None
        if fps > 0:
            return fps
    raise BadInput(f"{path} has the fps {stated!r}. Write the frames a second as a number, such as 30")


def _choose_tasks_file(folder: Path, is_v3: bool) -> Path:
    """Prefers the file of the dataset's own version, because converting between versions can leave both."""
    preferred = folder / ("tasks.parquet" if is_v3 else "tasks.jsonl")
    other = folder / ("tasks.jsonl" if is_v3 else "tasks.parquet")
    if not preferred.exists() and other.exists():
        return other
    return preferred


def _read_modality(path: Path, features: dict[str, Feature]) -> tuple[dict[str, Feature], frozenset[str]]:
    """Returns the features with what GR00T's modality.json adds to them, and the cameras that it lists."""
    if not path.exists():
        return features, frozenset()
    with reading(path):
        modality = read_json(path)
        return with_modality(features, modality), modality_cameras(modality)
