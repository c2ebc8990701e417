import os
import subprocess
from contextlib import contextmanager

import numpy as np
from typer.testing import CliRunner

from evoscene_trainer.policy_cli import app
from testkit.commands import command

CAMERAS = {"head": "cam_high", "left_wrist": "cam_left_wrist", "right_wrist": "cam_right_wrist"}
KEY = "a-key-for-this-test"


def policy_command(*arguments, fails=False):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == int(fails), result.output
    return result.output


@contextmanager
def serving(policy, *options):
    """The real command, on a free loopback port. It must stop cleanly when asked to."""
    words = [command("evoscene-policy"), "serve", policy, "--port", 0, "--device", "cpu", *options]
    environment = {key: value for key, value in os.environ.items() if key != "EVOSCENE_API_KEY"}
    environment["OMP_NUM_THREADS"] = "1"
    with subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            address = server.stdout.readline()
            assert "ws://127.0.0.1:" in address
            yield int(address.rpartition(":")[2])
        finally:
            server.terminate()
    assert server.returncode == 0


def observation(seed):
    """The arguments of `act`."""
    random = np.random.default_rng(seed)
    images = {view: random.integers(1, 256, (48, 64, 3), np.uint8) for view in CAMERAS}
    return images, random.normal(0, 0.2, 14), "stack the bowls"


def as_lingbot(seed):
    images, state, text = observation(seed)
    cameras = {f"observation.images.{CAMERAS[view]}": image for view, image in images.items()}
    return {**cameras, "observation.state": state, "task": text}


def as_openpi(seed):
    images, state, text = observation(seed)
    cameras = {CAMERAS[view]: image.transpose(2, 0, 1) for view, image in images.items()}
    return {"images": cameras, "state": state, "prompt": text}
