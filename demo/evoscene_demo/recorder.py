"""Records the expert in RoboTwin 2.0's classic layout: data/episodeN.hdf5 and instructions/episodeN.json."""

import io
import json
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
from jaxtyping import Float
from PIL import Image

from evoscene_demo.arm import Pose
from evoscene_demo.expert import demonstrate
from evoscene_demo.painter import Picture
from evoscene_demo.views import cameras, render
from evoscene_demo.world import ARMS, World

OPENCV_TO_OPENGL = np.diag([1, -1, -1, 1])


def record(folder: Path, number: int, world: World, rounds: int = 1) -> None:
    """Writes one episode. Row t + 1 of the joints is the action taken at row t."""
    rows = [dict(_row(world))]
    for action in demonstrate(world, rounds):
        world.step(action)
        rows.append(dict(_row(world)))

    for name in ("data", "instructions"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    with h5py.File(folder / "data" / f"episode{number}.hdf5", "w") as file:
        for key in rows[0]:
            file[key] = np.array([row[key] for row in rows])  # NumPy pads JPEGs with zeros, to the longest.
    wordings = {"seen": [world.instruction], "unseen": [world.instruction]}
    (folder / "instructions" / f"episode{number}.json").write_text(json.dumps(wordings))


def _row(world: World) -> Iterator[tuple[str, object]]:
    pictures = render(world)
    for name, camera in cameras(world).items():
        yield f"observation/{name}/rgb", _jpeg(pictures[name])
        yield f"observation/{name}/intrinsic_cv", camera.intrinsics
        yield f"observation/{name}/extrinsic_cv", np.linalg.inv(camera.pose)[:3]
        yield f"observation/{name}/cam2world_gl", camera.pose @ OPENCV_TO_OPENGL
    yield "joint_action/vector", world.joint_vector
    for side, arm, joints in zip(("left", "right"), ARMS, world.joints.copy(), strict=True):
        yield f"joint_action/{side}_arm", joints[:6]
        yield f"joint_action/{side}_gripper", joints[6]
        yield f"endpose/{side}_endpose", _position_and_quaternion(arm.tip(joints))
        yield f"endpose/{side}_gripper", joints[6]
    yield "pointcloud", np.empty(0)


def _jpeg(picture: Picture) -> bytes:
    """RoboTwin gives RGB to an encoder that expects BGR, so its files have red and blue exchanged."""
    buffer = io.BytesIO()
    Image.fromarray(picture[..., ::-1]).save(buffer, "JPEG", quality=95)
    return buffer.getvalue()


def _position_and_quaternion(pose: Pose) -> Float[np.ndarray, "7"]:
    """The quaternion is (w, x, y, z)."""
    rotation = pose[:3, :3]
    trace, axis = np.trace(rotation), (rotation - rotation.T)[[2, 0, 1], [1, 2, 0]]
    # Every row is a multiple of the quaternion, and the one with the largest diagonal is never zero.
    rows = np.block([[1 + trace, axis], [axis[:, None], rotation + rotation.T + (1 - trace) * np.eye(3)]])
    quaternion = rows[rows.diagonal().argmax()]
    return np.concatenate([pose[:3, 3], quaternion / np.linalg.norm(quaternion)])
