"""What the world looks like from the head and from the two wrists."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from jaxtyping import Float

from evoscene_demo.arm import HAND, LINK, SHOULDER_HEIGHT, Arm, Joints, Point, Pose, moved
from evoscene_demo.painter import Camera, Faces, Picture
from evoscene_demo.world import ARMS, BLOCK, GRIP, Colour, World

WIDTH = 112  # Of what is recorded, and of what a policy is shown.
FLOOR, SHELL, JOINT, FINGER = (72, 80, 94), (240, 241, 244), (66, 72, 84), (44, 47, 55)
TABLE_X, TABLE_Y = 0.56, (-0.25, 0.52)
PLANK_SHADES = np.array([1.0, 0.96, 1.02, 0.98, 1.03, 0.95, 1.01])
SHADOW = 0.86

_SQUARE = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
# The unit cube's faces, [face, corner, xyz], and the outward direction of each.
_CUBE = np.array([np.insert(_SQUARE, axis, sign, axis=1) for axis in range(3) for sign in (-1, 1)]) / 2
_NORMALS = 2 * _CUBE.mean(axis=1)
_PLANKS = np.array(
    [
        [(-TABLE_X, near, 0), (TABLE_X, near, 0), (TABLE_X, far, 0), (-TABLE_X, far, 0)]
        for near, far in pairwise(np.linspace(*TABLE_Y, len(PLANK_SHADES) + 1))
    ]
)

Box = tuple[Pose, tuple[float, float, float], Colour]  # Its centre, its size and its colour.


def cameras(world: World, width: int = WIDTH) -> dict[str, Camera]:
    """By RoboTwin's names."""
    head = Camera.looking(np.array([-0.02, -0.2, 0.7]), np.array([0.12, 0.17, 0]), np.eye(3)[2], 1.2, width)
    found = {"head_camera": head}
    for name, arm, joints in zip(("left_camera", "right_camera"), ARMS, world.joints, strict=True):
        hand = arm.links(joints)[2]
        eye, target = (hand @ moved(0.01, 0, 0.07))[:3, 3], (hand @ moved(HAND + 0.06, 0, 0.07))[:3, 3]
        found[name] = Camera.looking(eye, target, hand[:3, 2], 0.5, width)
    return found


def render(world: World, width: int = WIDTH) -> dict[str, Picture]:
    boxes: list[Box] = [(moved(*thing.centre), thing.size, thing.colour) for thing in world.things()]
    for arm, joints in zip(ARMS, world.joints, strict=True):
        boxes += _arm_boxes(arm, joints)
    poses, sizes, paints = (np.array(part) for part in zip(*boxes, strict=True))
    turns = poses[:, :3, :3].swapaxes(1, 2)
    faces = ((_CUBE.reshape(-1, 3) * sizes[:, None]) @ turns + poses[:, None, :3, 3]).reshape(-1, 4, 3)
    normals = (_NORMALS @ turns).reshape(-1, 3)
    lit = normals @ world.light / np.linalg.norm(world.light)
    colours = _shaded(paints.repeat(6, axis=0), 0.76 + 0.26 * lit)

    flat = np.concatenate([_PLANKS, _cast(faces[lit > 0], world.light)])
    shades = np.pad(PLANK_SHADES, (0, len(flat) - len(_PLANKS)), constant_values=SHADOW)
    flat_colours = _shaded(np.array([world.table_colour]), shades)

    pictures = {}
    for name, camera in cameras(world, width).items():
        rays = faces.mean(axis=1) - camera.eye
        far_first = np.argsort(-np.linalg.norm(rays, axis=1), kind="stable")
        shown = far_first[(rays * normals).sum(axis=1)[far_first] < 0]
        painted = flat_colours + [colours[face] for face in shown]
        pictures[name] = camera.paint(np.concatenate([flat, faces[shown]]), painted, FLOOR)
    return pictures


def _arm_boxes(arm: Arm, joints: Joints) -> Iterator[Box]:
    upper, fore, hand = arm.links(joints)
    yield moved(arm.x, arm.y, SHOULDER_HEIGHT / 3), (0.08, 0.08, SHOULDER_HEIGHT * 2 / 3), JOINT
    for link, thickness in ((upper, 0.034), (fore, 0.028)):
        yield link, (0.044, 0.044, 0.044), JOINT
        yield link @ moved(LINK / 2), (LINK - 0.044, thickness, thickness), SHELL
    yield hand @ moved(0.015), (0.07, 0.036, 0.036), JOINT
    yield hand @ moved(0.06), (0.02, 0.1, 0.03), SHELL
    # The fingers stop at a block's width, whether or not one is there.
    gap = np.interp(joints[6], [GRIP, 1], [BLOCK, 0.09])
    for side in (-1, 1):
        yield hand @ moved(0.105, side * (gap / 2 + 0.004)), (0.07, 0.008, 0.018), FINGER


def _cast(faces: Faces, light: Point) -> Faces:
    """Where the faces' shadows fall on the table."""
    return np.clip(faces - faces[..., 2:] * light / light[2], [-TABLE_X, TABLE_Y[0], 0], [TABLE_X, TABLE_Y[1], 0])


def _shaded(colours: Float[np.ndarray, "#face 3"], brightness: Float[np.ndarray, " face"]) -> list[Colour]:
    shaded = (colours * brightness[:, None]).round().clip(max=255).astype(int)
    return [(red, green, blue) for red, green, blue in shaded.tolist()]
