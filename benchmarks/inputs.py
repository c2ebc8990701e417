"""Sources of any size, for timing the commands."""

import shutil
from functools import partial

import numpy as np

from benchmarks.rig import panning
from testkit import sources

EPISODE_FRAMES = 50


def many_episodes(root, count):
    """Links to one episode of 200 rows and three cameras. Each is still opened and checked on its own."""
    sources.lerobot_v2(root, [sources.take(200)])
    for number in range(1, count):
        for file in (
            sources.data_file,
            *(lambda r, n, c=c: sources.video_file(r, n, c) for c in sources.LEROBOT_CAMERAS),
        ):
            file(root, number).parent.mkdir(parents=True, exist_ok=True)
            file(root, number).hardlink_to(file(root, 0))
    sources.write_lines(root / "meta/episodes.jsonl", [{"episode_index": n, "length": 200} for n in range(count)])
    return root


def long_episode(root, frames):
    """One camera at 1280x720 in H.264, panning over a smooth texture."""
    sources.lerobot_v2(root, [sources.take(frames, cameras=1)], fps=15)
    y, x = np.mgrid[:720, :1780]
    texture = np.stack([127 + 120 * np.sin(x / period) * np.cos(y / 31) for period in (17, 43, 71)], -1).astype(
        np.uint8
    )
    pictures = (texture[:, frame % 500 :][:, :1280] for frame in range(frames))
    sources.write_video(sources.video_file(root, 0), pictures, 15, options={"preset": "ultrafast", "crf": "30"})
    return root


def episodes(write, root, frames):
    """Three cameras of real pictures."""
    take = sources.Take(panning(EPISODE_FRAMES + 1), sources.take(EPISODE_FRAMES).joints)
    return write(root, [take] * (frames // EPISODE_FRAMES))


def galaxea_archive(root, takes):
    return shutil.make_archive(root, "gztar", root.parent, sources.galaxea(root, takes).name)


FORMATS = {
    "RoboTwin HDF5": sources.robotwin_classic,
    "RoboTwin zarr, one camera": sources.robotwin_zarr,
    "LeRobot v2.1, H.264": sources.lerobot_v2,
    "LeRobot v3.0, AV1": partial(sources.lerobot_v3, codec="libsvtav1"),
    "Galaxea tar.gz": galaxea_archive,
}
