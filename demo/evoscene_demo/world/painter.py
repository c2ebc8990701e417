"""A pinhole camera that paints flat four-cornered faces, in the order given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image, ImageDraw

from evoscene_demo.world.arm import Point, Pose, position
from evoscene_demo.world.tabletop import Colour

OVERSAMPLING = 2  # Pillow does not smooth a polygon's edges, so we paint larger and then shrink.
NEAR = 0.01  # Nothing nearer to the lens than this is painted.

Faces = Float[np.ndarray, "face 4 3"]
Picture = UInt8[np.ndarray, "height width 3"]  # RGB.


@dataclass(frozen=True)
class Camera:
    """A pinhole camera that takes 4:3 pictures."""

    pose: Pose  # In OpenCV's convention: x right, y down, z forward.
    focal: float  # In picture widths.
    width: int  # In pixels.

    @classmethod
    def look_at(cls, eye: Point, target: Point, up: Point, focal: float, width: int) -> Self:
        """Places a camera at `eye`, with `target` in the middle of its picture."""
        forward = target - eye
        right = np.cross(forward, up)
        down = np.cross(forward, right)
        axes = np.stack([right, down, forward], axis=1)
        pose = np.eye(4)
        pose[:3, :3] = axes / np.linalg.norm(axes, axis=0)
        pose[:3, 3] = eye
        return cls(pose, focal, width)

    @property
    def eye(self) -> Point:
        """Where the camera is."""
        return position(self.pose)

    @property
    def height(self) -> int:
        """The picture's height in pixels."""
        return self.width * 3 // 4

    @property
    def intrinsics(self) -> Float[np.ndarray, "3 3"]:
        """The matrix from the camera's frame to homogeneous pixel coordinates."""
        focal = self.focal * self.width
        return np.array([[focal, 0, self.width / 2], [0, focal, self.height / 2], [0, 0, 1]])

    def paint(self, faces: Faces, colours: Sequence[Colour], background: Colour) -> Picture:
        """Paints the faces, whose corners are in the world's frame. Later faces cover earlier ones."""
        canvas = Image.new("RGB", (self.width * OVERSAMPLING, self.height * OVERSAMPLING), background)
        draw = ImageDraw.Draw(canvas)

        # Homogeneous pixel coordinates, whose third entry is the depth.
        projected = (faces - self.eye) @ (self.pose[:3, :3] @ self.intrinsics.T)
        corners_in_front = (projected[..., 2] >= NEAR).sum(axis=1).tolist()
        outlines = _to_canvas(projected).reshape(len(faces), -1).tolist()
        for face, outline in enumerate(outlines):
            if corners_in_front[face] == 4:
                draw.polygon(outline, fill=colours[face])
            elif corners_in_front[face] > 0:
                clipped = _to_canvas(_clip_to_near_plane(projected[face]))
                draw.polygon(clipped.ravel().tolist(), fill=colours[face])
        return np.asarray(canvas.reduce(OVERSAMPLING))


def _to_canvas(projected: Float[np.ndarray, "*corner 3"]) -> Float[np.ndarray, "*corner 2"]:
    return OVERSAMPLING * projected[..., :2] / projected[..., 2:].clip(min=NEAR)


def _clip_to_near_plane(corners: Float[np.ndarray, "4 3"]) -> Float[np.ndarray, "corner 3"]:
    """Cuts off the part of a face that lies behind the lens."""
    kept = []
    next_corners = corners[[1, 2, 3, 0]]
    for start, end in zip(corners, next_corners, strict=True):
        start_in_front = start[2] >= NEAR
        end_in_front = end[2] >= NEAR
        if start_in_front:
            kept.append(start)
        if start_in_front != end_in_front:
            crossing = start + (end - start) * (NEAR - start[2]) / (end[2] - start[2])
            kept.append(crossing)
    return np.array(kept)
