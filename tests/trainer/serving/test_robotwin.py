"""RoboTwin cannot run here. These tests follow the call order of its `script/eval_policy.py` with a stand-in task."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import evoscene_client as plug_in
from testkit.serving import observation

FOLDER = Path(plug_in.__file__).parent
ARMS = {"left_arm_dim": 6, "right_arm_dim": 6}


class Task:
    step_lim = 10

    def __init__(self):
        self.taken = []

    def get_obs(self):
        images, state, _ = observation(len(self.taken))
        views = {
            "front_camera": "head",
            "head_camera": "head",
            "left_camera": "left_wrist",
            "right_camera": "right_wrist",
        }
        cameras = {camera: {"rgb": images[view]} for camera, view in views.items()}
        return {"observation": cameras, "joint_action": {"vector": state}}

    def get_instruction(self):
        return np.str_("stack the bowls")  # RoboTwin draws it with `np.random.choice`.

    def take_action(self, action):
        if len(self.taken) < self.step_lim:
            self.taken.append(action)


def test_two_episodes_in_robotwins_order(port, policy):
    settings = yaml.safe_load((FOLDER / "deploy_policy.yml").read_text()) | {"port": port} | ARMS
    assert settings["policy_name"] == FOLDER.name
    with plug_in.get_model(settings) as model:
        for _ in range(2):
            task = Task()
            plug_in.reset_model(model)
            while len(task.taken) < task.step_lim:
                plug_in.eval(task, model, task.get_obs())
            policy.reset()
            assert np.array_equal(task.taken, np.concatenate([policy.act(*observation(t)) for t in (0, 4, 8)])[:10])


def test_another_embodiment_is_refused(port):
    with pytest.raises(plug_in.PolicyError, match="14 action dimensions and this embodiment has 16"):
        plug_in.get_model({"port": port, "left_arm_dim": 7, "right_arm_dim": 7})


def test_a_copy_of_the_folder_stands_alone(port, tmp_path):
    shutil.copytree(FOLDER, tmp_path / "copied")
    code = (
        f"import sys, copied; copied.get_model({ {'port': port} | ARMS }).close(); "
        "print([name for name in sys.modules if name.startswith(('torch', 'evoscene', 'jaxtyping', 'PIL'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip() == "[]"
    for file in FOLDER.glob("*.py"):
        ast.parse(file.read_text(), feature_version=(3, 10))
