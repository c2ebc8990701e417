"""What the world looks like from the head and from the two wrists."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from evoscene_demo.arm import HAND, LINK, SHOULDER_HEIGHT, Arm, Joints, Point, Pose, moved
from evoscene_demo.painter import Camera, Corners, Picture, Polygon
from evoscene_demo.world import ARMS, BLOCK, BLOCK_COLOURS, GRIP, PLATE_RADIUS, Colour, World

FLOOR, SHELL, JOINT, FINGER, CHINA = (72, 80, 94), (240, 241, 244), (66, 72, 84), (44, 47, 55), (250, 250, 247)
TABLE_X, TABLE_Y = 0.56, (-0.25, 0.52)
PLANK_SHADES = (1.0, 0.96, 1.02, 0.98, 1.03, 0.95, 1.01, 0.97, 1.0, 1.03, 0.97)

_SQUARE = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
# The unit cube's faces, [face, corner, xyz], and the outward direction of each.
_CUBE = np.array([np.insert(_SQUARE, axis, sign, axis=1) for axis in range(3) for sign in (-1, 1)]) / 2
_NORMALS = 2 * _CUBE.mean(axis=1)

Box = tuple[Pose, tuple[float, float, float], Colour]  # Its centre, its size and its colour.


def cameras(world: World) -> dict[str, Camera]:
    """By RoboTwin's names."""
    found = {"head_camera": Camera.looking(np.array([0, -0.25, 0.98]), np.array([0, 0.13, 0]), np.eye(3)[2], 340)}
    for name, arm, joints in zip(("left_camera", "right_camera"), ARMS, world.joints, strict=True):
        hand = arm.links(joints)[2]
        eye, target = (hand @ moved(0.02, 0, 0.06))[:3, 3], (hand @ moved(HAND + 0.06, 0, 0.03))[:3, 3]
        found[name] = Camera.looking(eye, target, hand[:3, 2], 190)
    return found


def render(world: World) -> dict[str, Picture]:
    boxes: list[Box] = [(block.pose, (BLOCK, BLOCK, BLOCK), BLOCK_COLOURS[block.colour]) for block in world.blocks]
    for arm, joints in zip(ARMS, world.joints, strict=True):
        boxes += _arm_boxes(arm, joints)
    faces = np.concatenate([(_CUBE * size) @ pose[:3, :3].T + pose[:3, 3] for pose, size, _ in boxes])
    normals = np.concatenate([_NORMALS @ pose[:3, :3].T for pose, _, _ in boxes])
    lit = normals @ world.light / np.linalg.norm(world.light)
    colours = [_shaded(boxes[face // 6][2], 0.76 + 0.26 * light) for face, light in enumerate(lit)]

    shadow = _shaded(world.table_colour, 0.84)
    flat = [*_table(world.table_colour), *((corners, shadow) for corners in _cast(faces[lit > 0], world.light))]
    flat += _plate(world.plate)

    pictures = {}
    for name, camera in cameras(world).items():
        rays = faces.mean(axis=1) - camera.eye
        far_first = np.argsort(-np.linalg.norm(rays, axis=1), kind="stable")
        facing = (rays * normals).sum(axis=1) < 0
        pictures[name] = camera.paint([*flat, *((faces[i], colours[i]) for i in far_first if facing[i])], FLOOR)
    return pictures


def _arm_boxes(arm: Arm, joints: Joints) -> Iterator[Box]:
    upper, fore, hand = arm.links(joints)
    yield moved(arm.x, arm.y, SHOULDER_HEIGHT / 3), (0.08, 0.08, SHOULDER_HEIGHT * 2 / 3), JOINT
    for link, thickness in ((upper, 0.04), (fore, 0.032)):
        yield link, (0.05, 0.05, 0.05), JOINT
        yield link @ moved(LINK / 2), (LINK - 0.05, thickness, thickness), SHELL
    yield hand @ moved(0.015), (0.07, 0.04, 0.04), JOINT
    yield hand @ moved(0.06), (0.02, 0.09, 0.03), SHELL
    # The fingers stop at a block's width, whether or not one is there.
    gap = np.interp(joints[6], [GRIP, 1], [BLOCK, 0.074])
    for side in (-1, 1):
        yield hand @ moved(0.105, side * (gap / 2 + 0.004)), (0.07, 0.008, 0.018), FINGER


def _table(colour: Colour) -> Iterator[Polygon]:
    edges = np.linspace(*TABLE_Y, len(PLANK_SHADES) + 1)
    for near, far, shade in zip(edges, edges[1:], PLANK_SHADES, strict=False):
        corners = [(-TABLE_X, near, 0), (TABLE_X, near, 0), (TABLE_X, far, 0), (-TABLE_X, far, 0)]
        yield np.array(corners), _shaded(colour, shade)


def _plate(centre: Point) -> Iterator[Polygon]:
    angles = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    circle: Corners = np.stack([np.cos(angles), np.sin(angles), 0 * angles], axis=1)
    for share, shade in ((1.04, 0.68), (1, 1), (0.76, 0.86), (0.72, 0.95)):
        yield centre + share * PLATE_RADIUS * circle, _shaded(CHINA, shade)


def _cast(faces: Float[np.ndarray, "face 4 3"], light: Point) -> Float[np.ndarray, "face 4 3"]:
    """Where the faces' shadows fall on the table."""
    return np.clip(faces - faces[..., 2:] * light / light[2], [-TABLE_X, TABLE_Y[0], 0], [TABLE_X, TABLE_Y[1], 0])


def _shaded(colour: Colour, brightness: float) -> Colour:
    red, green, blue = (min(255, round(channel * brightness)) for channel in colour)
    return red, green, blue
