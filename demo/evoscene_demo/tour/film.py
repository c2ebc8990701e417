"""Films roll-outs as a GIF: the head camera, with the two wrist cameras beside it."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from evoscene_client import Client
from evoscene_demo.rollout import play
from evoscene_demo.world.tabletop import World
from evoscene_demo.world.views import render

HEAD_WIDTH = 400  # In pixels. The policy itself sees smaller pictures.
STEP_MS = 160
PAUSE_MS = 900  # At the end of each roll-out.


def film(client: Client, worlds: Iterable[World], path: Path, first_seed: int) -> None:
    """Plays the policy in one world after another, and saves all roll-outs as one GIF."""
    frames = []
    durations = []
    for seed, world in enumerate(worlds, first_seed):
        frames.append(_frame(world))
        for _ in play(client, world, seed):
            durations.append(STEP_MS)
            frames.append(_frame(world))
        durations.append(PAUSE_MS)
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=durations, loop=0)


def _frame(world: World) -> Image.Image:
    pictures = render(world, HEAD_WIDTH)
    wrists = np.vstack([pictures["left_camera"], pictures["right_camera"]])
    small_wrists = np.asarray(Image.fromarray(wrists).reduce(2))
    return Image.fromarray(np.hstack([pictures["head_camera"], small_wrists]))
