"""A roll-out as a GIF: the head camera, with the two wrist cameras beside it."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from evoscene_client import Client
from evoscene_demo.rollout import play
from evoscene_demo.views import render
from evoscene_demo.world import World

HEAD_WIDTH = 400
STEP_MS, PAUSE_MS = 160, 900


def film(client: Client, worlds: Iterable[World], path: Path, first_seed: int) -> None:
    """One roll-out after another. The policy itself sees smaller pictures than these."""
    frames, durations = [], []
    for seed, world in enumerate(worlds, first_seed):
        shots = [_frame(world), *(_frame(world) for _ in play(client, world, seed))]
        frames += shots
        durations += [STEP_MS] * (len(shots) - 1) + [PAUSE_MS]
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=durations, loop=0)


def _frame(world: World) -> Image.Image:
    head, *wrists = render(world, HEAD_WIDTH).values()
    side = Image.fromarray(np.vstack(wrists)).reduce(2)
    return Image.fromarray(np.hstack([head, np.asarray(side)]))
