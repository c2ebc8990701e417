"""Renders the world as the head camera and the two wrist cameras see it.

Everything above the table is made of boxes. The table and the shadows are painted first, and then
the boxes' faces from far to near.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from evoscene_demo.world.arm import (
    GRIPPER,
    HAND_LENGTH,
    LINK_LENGTH,
    SHOULDER_HEIGHT,
    Arm,
    Joints,
    Point,
    Pose,
    position,
    translation,
)
from evoscene_demo.world.painter import Camera, Faces, Picture
from evoscene_demo.world.tabletop import ARMS, BLOCK_SIDE, GRIP_THRESHOLD, LEFT, RIGHT, Colour, World

WIDTH = 112  # Of the pictures that are recorded, and of those that a policy is shown.

FLOOR_COLOUR = (72, 80, 94)
SHELL_COLOUR = (240, 241, 244)
JOINT_COLOUR = (66, 72, 84)
FINGER_COLOUR = (44, 47, 55)

TABLE_LEFT = -0.56
TABLE_RIGHT = 0.56
TABLE_NEAR = -0.25
TABLE_FAR = 0.52
PLANK_BRIGHTNESS = np.array([1.0, 0.96, 1.02, 0.98, 1.03, 0.95, 1.01])
SHADOW_BRIGHTNESS = 0.86

Normals = Float[np.ndarray, "face 3"]


class Box(NamedTuple):
    """A box to paint. Its pose is that of its centre."""

    pose: Pose
    size: tuple[float, float, float]
    colour: Colour


def _unit_cube() -> Faces:
    square = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
    faces = []
    for axis in range(3):
        for sign in (-1, 1):
            faces.append(np.insert(square, axis, sign, axis=1))
    return np.array(faces) / 2


def _table_planks() -> Faces:
    edges = np.linspace(TABLE_NEAR, TABLE_FAR, len(PLANK_BRIGHTNESS) + 1)
    planks = []
    for near, far in pairwise(edges):
        near_edge = [(TABLE_LEFT, near, 0), (TABLE_RIGHT, near, 0)]
        far_edge = [(TABLE_RIGHT, far, 0), (TABLE_LEFT, far, 0)]
        planks.append(near_edge + far_edge)
    return np.array(planks)


_CUBE = _unit_cube()
_CUBE_NORMALS = 2 * _CUBE.mean(axis=1)  # The outward direction of each face.
_PLANKS = _table_planks()


def cameras(world: World, width: int = WIDTH) -> dict[str, Camera]:
    """Returns the three cameras where they are now, by RoboTwin's names."""
    head_camera = Camera.look_at(
        eye=np.array([-0.02, -0.2, 0.7]),
        target=np.array([0.12, 0.17, 0]),
        up=np.array([0, 0, 1.0]),
        focal=1.2,
        width=width,
    )
    return {
        "head_camera": head_camera,
        "left_camera": _wrist_camera(ARMS[LEFT], world.joints[LEFT], width),
        "right_camera": _wrist_camera(ARMS[RIGHT], world.joints[RIGHT], width),
    }


def render(world: World, width: int = WIDTH) -> dict[str, Picture]:
    """Returns each camera's picture of the world."""
    boxes = _boxes(world)
    faces, normals = _faces_and_normals(boxes)
    towards_light = normals @ world.light / np.linalg.norm(world.light)  # A cosine for each face.
    box_colours = np.array([box.colour for box in boxes])
    colours = _shade(box_colours.repeat(len(_CUBE), axis=0), 0.76 + 0.26 * towards_light)

    shadows = _shadows(faces[towards_light > 0], world.light)
    table_faces = np.concatenate([_PLANKS, shadows])
    table_brightness = np.concatenate([PLANK_BRIGHTNESS, np.full(len(shadows), SHADOW_BRIGHTNESS)])
    table_colours = _shade(np.array([world.table_colour]), table_brightness)

    pictures = {}
    for name, camera in cameras(world, width).items():
        order = _painting_order(faces, normals, camera)
        all_faces = np.concatenate([table_faces, faces[order]])
        all_colours = table_colours + [colours[face] for face in order]
        pictures[name] = camera.paint(all_faces, all_colours, FLOOR_COLOUR)
    return pictures


def _wrist_camera(arm: Arm, joints: Joints, width: int) -> Camera:
    _, _, hand = arm.links(joints)
    eye = position(hand @ translation(0.01, 0, 0.07))
    target = position(hand @ translation(HAND_LENGTH + 0.06, 0, 0.07))
    return Camera.look_at(eye, target, up=hand[:3, 2], focal=0.5, width=width)


def _boxes(world: World) -> list[Box]:
    boxes = []
    for scene_object in world.objects():
        boxes.append(Box(translation(*scene_object.centre), scene_object.size, scene_object.colour))
    for arm, joints in zip(ARMS, world.joints, strict=True):
        boxes.extend(_arm_boxes(arm, joints))
    return boxes


def _arm_boxes(arm: Arm, joints: Joints) -> Iterator[Box]:
    upper_arm, forearm, hand = arm.links(joints)
    base = translation(arm.x, arm.y, SHOULDER_HEIGHT / 3)
    yield Box(base, (0.08, 0.08, SHOULDER_HEIGHT * 2 / 3), JOINT_COLOUR)
    for link, thickness in ((upper_arm, 0.034), (forearm, 0.028)):
        yield Box(link, (0.044, 0.044, 0.044), JOINT_COLOUR)
        middle = link @ translation(LINK_LENGTH / 2)
        yield Box(middle, (LINK_LENGTH - 0.044, thickness, thickness), SHELL_COLOUR)
    yield Box(hand @ translation(0.015), (0.07, 0.036, 0.036), JOINT_COLOUR)
    yield Box(hand @ translation(0.06), (0.02, 0.1, 0.03), SHELL_COLOUR)
    # The fingers stop at a block's width, whether or not one is there.
    gap = np.interp(joints[GRIPPER], [GRIP_THRESHOLD, 1], [BLOCK_SIDE, 0.09])
    for side in (-1, 1):
        finger = hand @ translation(0.105, side * (gap / 2 + 0.004))
        yield Box(finger, (0.07, 0.008, 0.018), FINGER_COLOUR)


def _faces_and_normals(boxes: list[Box]) -> tuple[Faces, Normals]:
    """Returns the six faces of every box in the world's frame, and the outward direction of each."""
    poses = np.array([box.pose for box in boxes])
    sizes = np.array([box.size for box in boxes])
    rotations = poses[:, :3, :3].swapaxes(1, 2)  # Transposed, because the points are rows.
    centres = poses[:, None, :3, 3]
    local_corners = _CUBE.reshape(-1, 3) * sizes[:, None]  # [box, 24, xyz]
    corners = local_corners @ rotations + centres
    normals = _CUBE_NORMALS @ rotations
    return corners.reshape(-1, 4, 3), normals.reshape(-1, 3)


def _painting_order(faces: Faces, normals: Normals, camera: Camera) -> np.ndarray:
    """Returns the indices of the faces that are turned to the camera, the farthest first."""
    rays = faces.mean(axis=1) - camera.eye
    far_first = np.argsort(-np.linalg.norm(rays, axis=1), kind="stable")
    faces_camera = (rays * normals).sum(axis=1) < 0
    return far_first[faces_camera[far_first]]


def _shadows(faces: Faces, light: Point) -> Faces:
    """Returns where the faces' shadows fall on the table."""
    heights = faces[..., 2:]
    on_table_plane = faces - heights * light / light[2]
    return np.clip(on_table_plane, [TABLE_LEFT, TABLE_NEAR, 0], [TABLE_RIGHT, TABLE_FAR, 0])


def _shade(colours: Float[np.ndarray, "#face 3"], brightness: Float[np.ndarray, " face"]) -> list[Colour]:
    shaded = (colours * brightness[:, None]).round().clip(max=255).astype(int)
    return [(red, green, blue) for red, green, blue in shaded.tolist()]
