"""Writes a dataset in LeRobot's format v3.0, with one video for each episode and camera."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Float, UInt8

FILES_PER_FOLDER = 1000
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
# Frequent key frames make random access cheap. With several threads, x264's bytes would not repeat.
X264_OPTIONS = {"crf": "15", "g": "2", "threads": "1"}
INDEX_COLUMNS = ("frame_index", "episode_index", "index", "task_index")
SAMPLED_FRAMES = 10  # One frame in so many gives the pictures' statistics.
SAMPLED_PIXELS = 4  # The same for its rows and its columns.


class Demonstration(NamedTuple):
    """One episode, frame by frame. Each action is the one taken at its frame."""

    images: list[Mapping[str, UInt8[np.ndarray, "height width 3"]]]
    states: list[Float[np.ndarray, " dimension"]]
    actions: list[Float[np.ndarray, " dimension"]]


class LeRobotWriter:
    """Collects episodes of one task. Call `finish` after the last."""

    def __init__(self, out: Path, robot: str, fps: int, dimensions: Sequence[str], task: str) -> None:
        self._out = out
        self._robot = robot
        self._fps = fps
        self._dimensions = list(dimensions)
        self._task = task
        self._columns: dict[str, list[Any]] = defaultdict(list)
        self._episodes: list[dict[str, Any]] = []
        self._image_shapes: dict[str, tuple[int, ...]] = {}
        self._colours: dict[str, list[np.ndarray]] = defaultdict(list)

    def finish(self) -> None:
        """Writes all but the videos."""
        self._write_tables()
        self._write_descriptions()

    def add(self, demonstration: Demonstration) -> None:
        """Writes an episode's videos, and keeps its rows for the end."""
        number = len(self._episodes)
        length = len(demonstration.actions)
        first_row = len(self._columns["index"])
        frames = np.arange(length)
        self._columns["observation.state"] += demonstration.states
        self._columns["action"] += demonstration.actions
        self._columns["timestamp"].extend((frames / self._fps).astype(np.float32))
        self._columns["frame_index"].extend(frames)
        self._columns["episode_index"] += [number] * length
        self._columns["index"].extend(first_row + frames)
        self._columns["task_index"] += [0] * length

        entry = {
            "episode_index": number,
            "tasks": [self._task],
            "length": length,
            "dataset_from_index": first_row,
            "dataset_to_index": first_row + length,
            "data/chunk_index": 0,
            "data/file_index": 0,
            "meta/episodes/chunk_index": 0,
            "meta/episodes/file_index": 0,
        }
        for view in demonstration.images[0]:
            pictures = np.stack([images[view] for images in demonstration.images])
            entry |= self._add_video(f"observation.images.{view}", number, pictures)
        self._episodes.append(entry)

    def _add_video(self, key: str, number: int, pictures: UInt8[np.ndarray, "frame y x 3"]) -> dict[str, float]:
        """Writes one camera's video. Returns the columns by which the list of episodes finds it."""
        chunk_index, file_index = divmod(number, FILES_PER_FOLDER)
        path = self._new_file(VIDEO_PATH.format(video_key=key, chunk_index=chunk_index, file_index=file_index))
        with av.open(str(path), "w") as file:
            stream = file.add_stream("libx264", self._fps, X264_OPTIONS)
            stream.height, stream.width = pictures.shape[1:3]
            stream.pix_fmt = "yuv444p"  # Halved colour planes would blur an object of a few pixels.
            for picture in pictures:
                file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
            file.mux(stream.encode())

        self._image_shapes[key] = pictures.shape[1:]
        sampled = pictures[::SAMPLED_FRAMES, ::SAMPLED_PIXELS, ::SAMPLED_PIXELS]
        self._colours[key].append(sampled.reshape(-1, 3))
        return {
            f"videos/{key}/chunk_index": chunk_index,
            f"videos/{key}/file_index": file_index,
            f"videos/{key}/from_timestamp": 0.0,
            f"videos/{key}/to_timestamp": len(pictures) / self._fps,
        }

    def _write_tables(self) -> None:
        data_file = self._new_file(DATA_PATH.format(chunk_index=0, file_index=0))
        pq.write_table(pa.table(self._columns), data_file)
        episodes_file = self._new_file("meta/episodes/chunk-000/file-000.parquet")
        pq.write_table(pa.Table.from_pylist(self._episodes), episodes_file)
        # LeRobot reads this table with pandas, and expects each task's text as the index of its row.
        column = {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object"}
        pandas_layout = {"index_columns": ["task"], "columns": [column | {"metadata": None}]}
        tasks = pa.table({"task_index": [0], "task": [self._task]}, metadata={"pandas": json.dumps(pandas_layout)})
        pq.write_table(tasks, self._new_file("meta/tasks.parquet"))

    def _write_descriptions(self) -> None:
        features: dict[str, dict[str, Any]] = {}
        statistics = {}
        for key, shape in self._image_shapes.items():
            features[key] = {"dtype": "video", "shape": shape, "names": ["height", "width", "channels"]}
            statistics[key] = _statistics(np.concatenate(self._colours[key])[:, :, None, None] / 255)
        for key in ("observation.state", "action"):
            features[key] = {"dtype": "float32", "shape": [len(self._dimensions)], "names": self._dimensions}
            statistics[key] = _statistics(np.array(self._columns[key]))
        features["timestamp"] = {"dtype": "float32", "shape": [1], "names": None}
        for key in INDEX_COLUMNS:
            features[key] = {"dtype": "int64", "shape": [1], "names": None}

        info = {
            "codebase_version": "v3.0",
            "robot_type": self._robot,
            "total_episodes": len(self._episodes),
            "total_frames": len(self._columns["index"]),
            "total_tasks": 1,
            "chunks_size": FILES_PER_FOLDER,
            "fps": self._fps,
            "splits": {"train": f"0:{len(self._episodes)}"},
            "data_path": DATA_PATH,
            "video_path": VIDEO_PATH,
            "features": features,
        }
        self._new_file("meta/info.json").write_text(json.dumps(info, indent=4))
        self._new_file("meta/stats.json").write_text(json.dumps(statistics, indent=4))

    def _new_file(self, name: str) -> Path:
        path = self._out / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def _statistics(values: Float[np.ndarray, "sample *shape"]) -> dict[str, list[Any]]:
    """Computes what LeRobot's own policies normalise with."""
    return {
        "min": values.min(axis=0).tolist(),
        "max": values.max(axis=0).tolist(),
        "mean": values.mean(axis=0).tolist(),
        "std": values.std(axis=0).tolist(),
        "count": [len(values)],
    }
