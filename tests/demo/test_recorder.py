import io
import json

import h5py
import numpy as np
import pytest
from PIL import Image

from evoscene_demo.world.recorder import record
from evoscene_demo.world.tasks import GoAround

SEED = 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("episodes")
    record(folder, 10, GoAround(SEED))
    return folder


@pytest.fixture
def episode(folder):
    with h5py.File(folder / "data" / "episode10.hdf5") as file:
        yield file


def test_the_classic_layout(episode):
    rows = len(episode["joint_action/vector"])
    assert set(episode) == {"observation", "joint_action", "endpose", "pointcloud"}
    assert set(episode["observation"]) == {"head_camera", "left_camera", "right_camera"}
    assert episode["pointcloud"].shape == (rows, 0)
    parts = [episode[f"joint_action/{name}"][:] for name in ("left_arm", "left_gripper", "right_arm", "right_gripper")]
    assert [part.shape for part in parts] == [(rows, 6), (rows,)] * 2
    assert np.array_equal(np.column_stack(parts), episode["joint_action/vector"])
    for camera in episode["observation"].values():
        jpegs = camera["rgb"]
        assert (jpegs.shape, jpegs.dtype) == ((rows,), f"S{max(map(len, jpegs))}")
        assert Image.open(io.BytesIO(jpegs[-1])).size == (112, 84)


def test_a_red_block_is_stored_blue_where_the_calibration_puts_it(episode):
    block, head = GoAround(SEED).block, episode["observation/head_camera"]
    assert block.colour[0] > block.colour[2] + 80
    x, y, z = head["intrinsic_cv"][0] @ head["extrinsic_cv"][0] @ [*block.centre[:2], 0.05, 1]
    pixel = Image.open(io.BytesIO(head["rgb"][0])).getpixel((int(x / z), int(y / z)))
    assert pixel == pytest.approx(block.colour[::-1], abs=25)


def test_the_next_row_is_the_action(episode):
    world, vector = GoAround(SEED), episode["joint_action/vector"][:]
    assert np.array_equal(world.joint_vector, vector[0])
    for action in vector[1:]:
        world.step(action)
    assert world.succeeded


def test_end_poses_point_the_hand_down(episode):
    w, x, y, z = episode["endpose/right_endpose"][:, 3:].T
    assert 2 * (x * z - w * y) == pytest.approx(-np.ones(len(w)))  # The height of the rotated x axis.


def test_the_instruction_is_recorded(folder):
    assert json.loads((folder / "instructions" / "episode10.json").read_text())["seen"] == ["go around"]
