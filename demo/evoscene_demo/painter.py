"""A pinhole camera that paints flat polygons, in the order given."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image, ImageDraw

from evoscene_demo.arm import Point, Pose
from evoscene_demo.world import Colour

WIDTH, HEIGHT = 320, 240  # RoboTwin's default.
OVERSAMPLING = 2  # Pillow does not smooth a polygon's edges.
NEAR = 0.01

Corners = Float[np.ndarray, "corner 3"]
Polygon = tuple[Corners, Colour]
Picture = UInt8[np.ndarray, "240 320 3"]  # RGB.


@dataclass(frozen=True)
class Camera:
    pose: Pose  # In OpenCV's convention: x right, y down, z forward.
    focal: float  # In pixels.

    @classmethod
    def looking(cls, eye: Point, target: Point, up: Point, focal: float) -> "Camera":
        forward = target - eye
        right = np.cross(forward, up)
        axes = np.stack([right, np.cross(forward, right), forward], axis=1)
        pose = np.eye(4)
        pose[:3, :3], pose[:3, 3] = axes / np.linalg.norm(axes, axis=0), eye
        return cls(pose, focal)

    @property
    def eye(self) -> Point:
        return self.pose[:3, 3]

    @property
    def intrinsics(self) -> Float[np.ndarray, "3 3"]:
        return np.array([[self.focal, 0, WIDTH / 2], [0, self.focal, HEIGHT / 2], [0, 0, 1]])

    def paint(self, polygons: Iterable[Polygon], background: Colour) -> Picture:
        canvas = Image.new("RGB", (WIDTH * OVERSAMPLING, HEIGHT * OVERSAMPLING), background)
        draw = ImageDraw.Draw(canvas)
        projection = self.pose[:3, :3] @ self.intrinsics.T
        for corners, colour in polygons:
            seen = _in_front((corners - self.eye) @ projection)
            if len(seen) >= 3:
                draw.polygon((OVERSAMPLING * seen[:, :2] / seen[:, 2:]).ravel().tolist(), fill=colour)
        return np.asarray(canvas.reduce(OVERSAMPLING))


def _in_front(corners: Corners) -> Corners:
    """Cuts off the part of a polygon that lies behind the lens."""
    if corners[:, 2].min() >= NEAR:
        return corners
    kept = []
    for start, end in zip(corners, np.roll(corners, -1, axis=0), strict=True):
        if start[2] >= NEAR:
            kept.append(start)
        if (start[2] >= NEAR) != (end[2] >= NEAR):
            kept.append(start + (end - start) * (NEAR - start[2]) / (end[2] - start[2]))
    return np.array(kept)
