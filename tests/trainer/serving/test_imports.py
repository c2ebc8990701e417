"""A robot's computer needs none of the training code."""

import subprocess
import sys

import pytest

# Opens an export, builds its server and answers one request. Then it lists the modules that were loaded.
SERVE_ONE_REQUEST = """
import sys

import numpy as np

import evoscene_trainer.policy_cli
from evoscene_client.wire import pack
from evoscene_trainer.serving.connection import Connection
from evoscene_trainer.serving.loading import open_policy
from evoscene_trainer.serving.options import ServerOptions
from evoscene_trainer.serving.server import Server

policy = open_policy(sys.argv[1], "cpu")
Server(policy, ServerOptions())
images = dict.fromkeys(policy.spec.views, np.ones((48, 64, 3), np.uint8))
request = {"images": images, "state": np.zeros(14), "prompt": "go", "episode_step": 0}
Connection(policy, ServerOptions()).answer(pack(request))
print(*sys.modules)
"""


@pytest.mark.integration
def test_serving_an_export_imports_no_training_code(exported):
    modules = subprocess.check_output([sys.executable, "-c", SERVE_ONE_REQUEST, exported], text=True).split()
    assert "evoscene_trainer.policy.network" in modules
    for package in ("training", "objective", "weights"):
        assert f"evoscene_trainer.{package}" not in modules
