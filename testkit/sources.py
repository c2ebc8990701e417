"""Writes one set of episodes in each source format, as the formats' own writers do."""

import io
import json
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

ROBOTWIN_CAMERAS = ("head_camera", "left_camera", "right_camera")
ALOHA_CAMERAS = ("cam_high", "cam_left_wrist", "cam_right_wrist")
LEROBOT_CAMERAS = tuple(f"observation.images.{name}" for name in ALOHA_CAMERAS)
BITS = 16


@dataclass
class Take:
    """A recording as RoboTwin sees it: one more row than there are actions."""

    images: np.ndarray  # uint8 [rows, cameras, height, width, 3], true RGB
    joints: np.ndarray
    text: str = "pick up the block"
    depth: np.ndarray | None = None  # Metres [rows, cameras, height, width]

    @property
    def length(self):
        return len(self.joints) - 1


def numbered_frame(number, camera=0):
    """The number in black and white squares, above a band that is red, green or blue by camera."""
    frame = np.zeros((48, 64, 3), np.uint8)
    bits = (number >> np.arange(BITS) & 1).reshape(2, 8)
    frame[:32] = np.kron(bits, np.ones((16, 8), int))[..., None] * 255
    frame[32:, :, camera % 3] = 220
    return frame


def frame_number(image):
    """Reads `numbered_frame` back from [3, size, size]."""
    size = image.shape[-1]
    rows, columns = (np.array([1, 3]) * size // 6), ((2 * np.arange(8) + 1) * size // 16)
    return int(((np.asarray(image)[1][np.ix_(rows, columns)].ravel() > 127) << np.arange(BITS)).sum())


def band_colour(image):
    return int(np.asarray(image)[:, -2, image.shape[-1] // 2].argmax())


def take(length, first=0, cameras=3, width=14, **others):
    images = np.array([[numbered_frame(first + row, c) for c in range(cameras)] for row in range(length + 1)])
    joints = np.random.default_rng(first).normal(0, 0.1, (length + 1, width)).cumsum(0).astype(np.float32)
    return Take(images, joints, **others)


def encoded(image, kind, **options):
    data = io.BytesIO()
    Image.fromarray(image).save(data, kind, **options)
    return data.getvalue()


def robotwin_jpegs(images, marked=False):
    """Red and blue are exchanged unless marked, and every string is padded to the longest."""
    marks = np.broadcast_to(marked, len(images))
    return np.array(
        [
            encoded(image, "JPEG", quality=95, comment=b"XPL-RGB1")
            if mark
            else encoded(image[..., ::-1].copy(), "JPEG", quality=95)
            for image, mark in zip(images, marks, strict=True)
        ]
    )


def _limbs(joints):
    arm = joints.shape[1] // 2 - 1
    parts = np.split(joints, [arm, arm + 1, 2 * arm + 1], axis=1)
    return zip(("left", "left", "right", "right"), (True, False) * 2, parts, strict=True)


def _json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False), encoding="utf-8")


def _hdf5(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return h5py.File(path, "w")


def robotwin_classic(root, takes, marked=False):
    for number, one in enumerate(takes):
        with _hdf5(root / "data" / f"episode{number}.hdf5") as file:
            file["joint_action/vector"] = one.joints.astype(np.float64)
            for side, is_arm, values in _limbs(one.joints.astype(np.float64)):
                file[f"joint_action/{side}_{'arm' if is_arm else 'gripper'}"] = values if is_arm else values[:, 0]
            file["endpose/left_endpose"] = one.joints[:, :7] + 1
            file["pointcloud"] = np.zeros((len(one.joints), 0))
            for position, camera in enumerate(ROBOTWIN_CAMERAS[: one.images.shape[1]]):
                file[f"observation/{camera}/rgb"] = robotwin_jpegs(one.images[:, position], marked)
                file[f"observation/{camera}/intrinsic_cv"] = np.tile(np.eye(3), (len(one.joints), 1, 1))
                if one.depth is not None:
                    file[f"observation/{camera}/depth"] = one.depth[:, position].astype(np.float64) * 1000
            if one.images.shape[1] == 3:
                file["observation/front_camera/rgb"] = robotwin_jpegs(255 - one.images[:, 0])
        _json(root / "instructions" / f"episode{number}.json", {"seen": [one.text, "again"], "unseen": ["held out"]})
    return root


def robotwin_2026(root, takes, marked=True):
    for number, one in enumerate(takes):
        with _hdf5(root / "data" / f"episode_{number:07d}.hdf5") as file:
            for group, joints in (("state", one.joints[:-1]), ("action", one.joints[1:])):
                for side, is_arm, values in _limbs(joints):
                    file[f"{group}/{side}_{'arm' if is_arm else 'ee'}_joint_states"] = values
            for position, camera in enumerate(("cam_head", "cam_left_wrist", "cam_right_wrist")):
                file[f"vision/{camera}/colors"] = robotwin_jpegs(one.images[:-1, position], marked)
                if one.depth is not None:
                    file[f"vision/{camera}/depths"] = one.depth[:-1, position] * 1000
            file["instructions"] = json.dumps([one.text])
            file["additional_info/frequency"] = 15
    return root


def robotwin_aloha(root, takes, act=False):
    for number, one in enumerate(takes):
        folder = root if act else root / f"episode_{number}"
        with _hdf5(folder / f"episode_{number}.hdf5") as file:
            file["observations/qpos"], file["action"] = one.joints[:-1], one.joints[1:]
            for side in ("left", "right"):
                file[f"observations/{side}_arm_dim"] = np.full(one.length, one.joints.shape[1] // 2 - 1)
            for position, camera in enumerate(ALOHA_CAMERAS):
                images = one.images[:-1, position]
                file[f"observations/images/{camera}"] = images if act else robotwin_jpegs(images)
        if not act:
            _json(folder / "instructions.json", {"instructions": [one.text]})
    return root


def robotwin_zarr(root, takes):
    import zarr

    group = zarr.open_group(root, mode="w", zarr_format=2)
    arrays = {
        "data/head_camera": np.concatenate([one.images[:-1, 0] for one in takes]).transpose(0, 3, 1, 2),
        "data/state": np.concatenate([one.joints[:-1] for one in takes]),
        "data/action": np.concatenate([one.joints[1:] for one in takes]),
        "meta/episode_ends": np.cumsum([one.length for one in takes]),
    }
    for key, values in arrays.items():
        group.create_array(key, data=values, chunks=(7, *values.shape[1:]))
    return root


def write_video(path, frames, fps=30, codec="libx264", source="rgb24", pixels="yuv420p", options=None, container=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    # With several threads, x264 now and then writes other bytes for the same frames, which counts as a changed source.
    x264 = {"crf": "15", "g": "12", "threads": "1"}
    quality = {"libx264": x264, "libsvtav1": {"g": "2", "preset": "12"}, "mpeg4": {"qmax": "3"}}
    with av.open(str(path), "w", options=container or {}) as file:
        stream = file.add_stream(codec, Fraction(fps), quality.get(codec, {}) | (options or {}))
        stream.codec_context.pix_fmt = pixels
        for position, frame in enumerate(frames):
            if position == 0:
                stream.codec_context.height, stream.codec_context.width = frame.shape[:2]
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), source)))
        file.mux(stream.encode())


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines), encoding="utf-8")


def write_parquet(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    lists = {key: list(values) if getattr(values, "ndim", 1) > 1 else values for key, values in columns.items()}
    pq.write_table(pa.table(lists), path, row_group_size=1000)


def edit_parquet(path, **columns):
    """A column given as None is removed."""
    table = pq.read_table(path)
    merged = dict(zip(table.column_names, table.columns, strict=True)) | columns
    write_parquet(path, {key: values for key, values in merged.items() if values is not None})


def edit_json(path, change):
    value = json.loads(path.read_text(encoding="utf-8"))
    change(value)
    _json(path, value)


def _rows(one, number, task, fps):
    return {
        "observation.state": one.joints[:-1],
        "action": one.joints[1:],
        "timestamp": (np.arange(one.length) / fps).astype(np.float32),
        "frame_index": np.arange(one.length),
        "episode_index": np.full(one.length, number),
        "task_index": np.full(one.length, task),
    }


def _info(root, version, cameras, dtype, fps, robot="aloha"):
    features = {key: {"dtype": "float32", "shape": [14], "names": None} for key in ("observation.state", "action")}
    features |= {
        key: {"dtype": dtype, "shape": [48, 64, 3], "names": ["height", "width", "channel"]} for key in cameras
    }
    if version.startswith("v3"):
        data, video = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet", "videos/{video_key}/chunk-"
        video += "{chunk_index:03d}/file-{file_index:03d}.mp4"
    else:
        data, video = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet", "videos/chunk-"
        video += "{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    info = {"codebase_version": version, "robot_type": robot, "fps": fps, "chunks_size": 1000}
    _json(root / "meta/info.json", info | {"data_path": data, "video_path": video, "features": features})


def data_file(root, number):
    return Path(root) / f"data/chunk-{number // 1000:03d}/episode_{number:06d}.parquet"


def video_file(root, number, camera=LEROBOT_CAMERAS[0]):
    return Path(root) / f"videos/chunk-{number // 1000:03d}/{camera}/episode_{number:06d}.mp4"


def _pngs(images):
    return [{"bytes": encoded(image, "PNG"), "path": None} for image in images]


def lerobot_v2(root, takes, codec="libx264", numbers=None, cameras=None, fps=30, version="v2.1"):
    """With no codec, the images lie in the Parquet files."""
    cameras, numbers = cameras or LEROBOT_CAMERAS[: takes[0].images.shape[1]], numbers or range(len(takes))
    tasks = list(dict.fromkeys(one.text for one in takes))
    for number, one in zip(numbers, takes, strict=True):
        columns = _rows(one, number, tasks.index(one.text), fps)
        for position, camera in enumerate(cameras):
            if codec:
                write_video(video_file(root, number, camera), one.images[:-1, position], fps, codec)
            else:
                columns[camera] = _pngs(one.images[:-1, position])
        write_parquet(data_file(root, number), columns)
    _info(root, version, cameras, "video" if codec else "image", fps)
    write_lines(root / "meta/tasks.jsonl", [{"task_index": n, "task": text} for n, text in enumerate(tasks)])
    listed = [{"episode_index": n, "tasks": [t.text], "length": t.length} for n, t in zip(numbers, takes, strict=True)]
    write_lines(root / "meta/episodes.jsonl", listed)
    return root


def lerobot_v3(root, takes, codec="libx264", per_file=(100, 2, 1), fps=30):
    """Each camera starts a new video after its own number of episodes, and the data after the last camera's."""
    cameras, tasks = LEROBOT_CAMERAS[: takes[0].images.shape[1]], list(dict.fromkeys(one.text for one in takes))
    listed = [{"episode_index": n, "tasks": [one.text], "length": one.length} for n, one in enumerate(takes)]
    rows = [_rows(one, number, tasks.index(one.text), fps) for number, one in enumerate(takes)]
    for position, (camera, count) in enumerate(zip(cameras, per_file, strict=False)):
        for file, first in enumerate(range(0, len(takes), count)):
            group, clock = takes[first : first + count], np.float32(0)  # A float32 sum drifts, as real ones do.
            for number, one in enumerate(group, start=first):
                times = {"from_timestamp": float(clock), "to_timestamp": float(clock := clock + one.length / fps)}
                fields = {"chunk_index": 0, "file_index": file, **times}
                listed[number] |= {f"videos/{camera}/{key}": value for key, value in fields.items()}
                if not codec:
                    rows[number][camera] = _pngs(one.images[:-1, position])
            if codec:
                frames = (frame for one in group for frame in one.images[:-1, position])
                write_video(root / f"videos/{camera}/chunk-000/file-{file:03d}.mp4", frames, fps, codec)
    for file, first in enumerate(range(0, len(takes), 2)):
        group = rows[first : first + 2]
        columns = {key: [value for table in group for value in table[key]] for key in group[0]}
        write_parquet(root / f"data/chunk-000/file-{file:03d}.parquet", columns)
        for entry in listed[first : first + 2]:
            entry |= {"data/chunk_index": 0, "data/file_index": file}
    _info(root, "v3.0", cameras, "video" if codec else "image", fps)
    write_parquet(
        root / "meta/tasks.parquet", {"task_index": range(len(tasks))[::-1], "__index_level_0__": tasks[::-1]}
    )
    write_parquet(root / "meta/episodes/chunk-000/file-000.parquet", {k: [e[k] for e in listed] for k in listed[0]})
    return root


GALAXEA_TEXTS = ["null", "qualified", "拿起杯子@pick up the cup", "unqualified", "clean the sink", "放下"]


def galaxea(root, takes, year=2026, labels=None):
    """`labels` gives index columns by name, as positions in GALAXEA_TEXTS. The right head camera shows blue."""
    names = ("head_rgb", "head_right_rgb", "left_wrist_rgb", "right_wrist_rgb")
    cameras = [f"observation.images.{name}" for name in names]
    four = [Take(one.images[:, [0, 2, 1, 2]], one.joints) for one in takes]
    lerobot_v2(root, four, cameras=cameras, fps=15)
    _info(root, "v2.1", cameras, "video", 15, robot="r1lite")
    write_lines(root / "meta/tasks.jsonl", [{"task_index": n, "task": text} for n, text in enumerate(GALAXEA_TEXTS)])
    widths = {"observation.state.torso": 4, "observation.state.chassis": 10, "action.chassis.velocities": 3}
    if year == 2026:
        widths |= {"observation.state.chassis": 3, "observation.state.chassis.imu": 10}
        widths |= {"action.torso.velocities": 6, "action.chassis.velocities": 6}
    for number, one in enumerate(takes):
        columns = {key: np.full((one.length, width), float(width)) for key, width in widths.items()}
        for kind, joints in (("observation.state", one.joints[:-1]), ("action", one.joints[1:])):
            for side, is_arm, values in _limbs(joints.astype(np.float64)):
                if is_arm and kind != "action" and year == 2025:
                    values = np.pad(values, ((0, 0), (0, 1)), constant_values=-9)
                columns[f"{kind}.{side}_{'arm' if is_arm else 'gripper'}"] = values if is_arm else values[:, 0]
        indices = {"task_index": 2, "coarse_task_index": 4, "quality_index": 1, "coarse_quality_index": 1}
        columns |= {key: np.resize(value, one.length) for key, value in (indices | (labels or {})).items()}
        edit_parquet(data_file(root, number), **{"observation.state": None, "action": None}, **columns)
    return root


def described(root, **names):
    """Names the dimensions of the `state` or the `action` of a LeRobot dataset."""

    def change(info):
        for role, given in names.items():
            info["features"][{"state": "observation.state"}.get(role, role)] |= {"names": given, "shape": [len(given)]}

    edit_json(root / "meta/info.json", change)
    return root


def with_values(root, *episodes, fps=30):
    """A LeRobot dataset with one camera, from a (state, action) pair of arrays for each episode."""
    takes = [take(len(state), 100 * number, cameras=1) for number, (state, _) in enumerate(episodes)]
    lerobot_v2(root, takes, fps=fps)
    for number, (state, action) in enumerate(episodes):
        edit_parquet(data_file(root, number), **{"observation.state": state, "action": action})
    return described(
        root,
        state=[f"state_{n}" for n in range(state.shape[1])],
        action=[f"action_{n}" for n in range(action.shape[1])],
    )


def smooth(rows, width, seed=0):
    """Curves like a robot's: a few slow waves about a pose."""
    rng, time = np.random.default_rng(seed), np.arange(rows)[:, None, None]
    waves = np.sin(time * rng.uniform(0.02, 0.25, (width, 3)) + rng.uniform(0, 7, (width, 3)))
    return rng.uniform(-1, 1, width) + 0.2 * waves.sum(axis=2)


def spoil_a_jpeg(path):
    """In a classic RoboTwin file, so that only decoding shows it."""
    with h5py.File(path, "r+") as file:
        file["observation/left_camera/rgb"][3] = file["observation/left_camera/rgb"][3][:640]
