"""Time and peak memory of `build-teachers` on an input and on one ten times as large: `python -m benchmarks.scale`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.support import sources
from tests.support.commands import REPOSITORY, TOY, command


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


def measure(*arguments):
    """CPU seconds, of the command and its children, and the peak of the largest process."""
    process = subprocess.Popen(
        [command("evoscene-pipeline"), *map(str, arguments)], cwd=REPOSITORY, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def main():
    cases = [
        ("plan {:,} episodes", many_episodes, 2_000, ["--dry-run"]),
        ("build a 720p episode of {:,} frames", long_episode, 1_000, ["--teacher", TOY, "--no-ray"]),
    ]
    for name, write, small, flags in cases:
        seconds = []
        for size in (small, 10 * small):
            with tempfile.TemporaryDirectory() as folder:
                cpu, peak = measure(
                    "build-teachers", write(Path(folder, "data"), size), "--out", f"{folder}/store", *flags
                )
            seconds.append(cpu)
            print(f"{name.format(size)}: {cpu:.1f} CPU-s ({cpu / seconds[0]:.1f}x), {peak:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
