"""Records the expert in RoboTwin 2.0's classic layout.

Each episode is two files: data/episodeN.hdf5 and instructions/episodeN.json.
"""

import io
import json
from pathlib import Path

import h5py
import numpy as np
from jaxtyping import Float
from PIL import Image

from evoscene_demo.world.arm import GRIPPER, Pose, position
from evoscene_demo.world.expert import demonstrate
from evoscene_demo.world.painter import Picture
from evoscene_demo.world.tabletop import ARMS, World
from evoscene_demo.world.views import cameras, render

OPENCV_TO_OPENGL = np.diag([1, -1, -1, 1])


def record(folder: Path, number: int, world: World, rounds: int = 1, disturbed: bool = False) -> None:
    """Lets the expert solve the task, and writes that as one episode.

    Row t + 1 of the joints is the action taken at row t. A `disturbed` expert has to recover once.
    """
    rows = [_observe(world)]
    disturbed_step = world.random.choice(world.disturbed_steps) if disturbed else None
    for step, action in enumerate(demonstrate(world, rounds), 1):
        world.step(action)
        if step == disturbed_step:
            world.disturb(step)
        rows.append(_observe(world))

    for name in ("data", "instructions"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    with h5py.File(folder / "data" / f"episode{number}.hdf5", "w") as file:
        for key in rows[0]:
            # NumPy pads JPEGs with zeros, to the longest.
            file[key] = np.array([row[key] for row in rows])
    instructions = {"seen": [world.instruction], "unseen": [world.instruction]}
    (folder / "instructions" / f"episode{number}.json").write_text(json.dumps(instructions))


def _observe(world: World) -> dict[str, object]:
    """Returns one row of every dataset in the HDF5 file, by the dataset's path."""
    row: dict[str, object] = {}
    pictures = render(world)
    for name, camera in cameras(world).items():
        row[f"observation/{name}/rgb"] = _jpeg(pictures[name])
        row[f"observation/{name}/intrinsic_cv"] = camera.intrinsics
        row[f"observation/{name}/extrinsic_cv"] = np.linalg.inv(camera.pose)[:3]
        row[f"observation/{name}/cam2world_gl"] = camera.pose @ OPENCV_TO_OPENGL
    row["joint_action/vector"] = world.joint_vector
    for side, arm, joints in zip(("left", "right"), ARMS, world.joints.copy(), strict=True):
        row[f"joint_action/{side}_arm"] = joints[:GRIPPER]
        row[f"joint_action/{side}_gripper"] = joints[GRIPPER]
        row[f"endpose/{side}_endpose"] = _position_and_quaternion(arm.tip(joints))
        row[f"endpose/{side}_gripper"] = joints[GRIPPER]
    row["pointcloud"] = np.empty(0)
    return row


def _jpeg(picture: Picture) -> bytes:
    """Encodes a picture with red and blue exchanged.

    RoboTwin's files are like that, because it gives RGB to an encoder that expects BGR.
    """
    buffer = io.BytesIO()
    Image.fromarray(picture[..., ::-1]).save(buffer, "JPEG", quality=95)
    return buffer.getvalue()


def _position_and_quaternion(pose: Pose) -> Float[np.ndarray, "7"]:
    """Returns x, y and z, followed by the rotation as a quaternion (w, x, y, z)."""
    rotation = pose[:3, :3]
    trace = np.trace(rotation)
    skew = rotation - rotation.T
    axis = np.array([skew[2, 1], skew[0, 2], skew[1, 0]])
    symmetric = rotation + rotation.T + (1 - trace) * np.eye(3)
    # Every row is a multiple of the quaternion, and the one with the largest diagonal is never zero.
    rows = np.block([[1 + trace, axis], [axis[:, None], symmetric]])
    quaternion = rows[rows.diagonal().argmax()]
    return np.concatenate([position(pose), quaternion / np.linalg.norm(quaternion)])
