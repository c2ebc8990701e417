"""Films an episode as an animated WebP, which Pillow writes and every browser plays."""

import io
import math
from collections.abc import Iterable

import numpy as np
from PIL import Image

from evoscene_trainer.rollout.contract import Picture

SUFFIX = ".webp"
HEIGHT = 224  # In pixels.
HIGHEST_RATE = 16  # Frames for each simulated second.
ASSUMED_FPS = 10  # For an environment and a policy that both state no rate.
MOST_FRAMES = 400  # They are held in memory until the episode's outcome is known.
PAUSE_MS = 700  # On the first frame and on the last.


class Film:
    """Collects one episode's frames, each with the policy's views side by side."""

    def __init__(self, fps: float | None) -> None:
        self._fps = fps or ASSUMED_FPS
        self._stride = math.ceil(self._fps / HIGHEST_RATE)
        self._frames: dict[int, Image.Image] = {}  # By step.

    def wants(self, step: int) -> bool:
        """Says whether the moment after this many steps is due for a frame."""
        return step % self._stride == 0

    def add(self, step: int, images: Iterable[Picture]) -> None:
        """Adds a frame. In a long episode, it first drops every other one."""
        if len(self._frames) >= MOST_FRAMES:
            self._stride *= 2
            self._frames = {earlier: frame for earlier, frame in self._frames.items() if self.wants(earlier)}
        self._frames[step] = Image.fromarray(np.hstack([_fit(image) for image in images]))

    def encode(self) -> bytes:
        """Returns the file's contents. It plays in simulated time."""
        steps = list(self._frames)
        first, *others = self._frames.values()
        durations = [*np.diff(steps) * 1000 / self._fps, 0]
        durations[0] += PAUSE_MS
        durations[-1] += PAUSE_MS
        milliseconds = [round(duration) for duration in durations]
        buffer = io.BytesIO()
        first.save(buffer, "WEBP", save_all=True, append_images=others, duration=milliseconds, loop=0, quality=80)
        return buffer.getvalue()


def _fit(image: Picture) -> Picture:
    height, width, _ = image.shape
    size = (max(1, round(width * HEIGHT / height)), HEIGHT)
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR))
