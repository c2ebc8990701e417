"""A pinhole camera that paints flat four-cornered faces, in the order given."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image, ImageDraw

from evoscene_demo.arm import Point, Pose
from evoscene_demo.world import Colour

OVERSAMPLING = 2  # Pillow does not smooth a polygon's edges.
NEAR = 0.01

Faces = Float[np.ndarray, "face 4 3"]
Picture = UInt8[np.ndarray, "height width 3"]  # RGB.


@dataclass(frozen=True)
class Camera:
    pose: Pose  # In OpenCV's convention: x right, y down, z forward.
    focal: float  # In picture widths.
    width: int

    @classmethod
    def looking(cls, eye: Point, target: Point, up: Point, focal: float, width: int) -> "Camera":
        forward = target - eye
        right = np.cross(forward, up)
        axes = np.stack([right, np.cross(forward, right), forward], axis=1)
        pose = np.eye(4)
        pose[:3, :3], pose[:3, 3] = axes / np.linalg.norm(axes, axis=0), eye
        return cls(pose, focal, width)

    @property
    def eye(self) -> Point:
        return self.pose[:3, 3]

    @property
    def height(self) -> int:
        return self.width * 3 // 4

    @property
    def intrinsics(self) -> Float[np.ndarray, "3 3"]:
        focal = self.focal * self.width
        return np.array([[focal, 0, self.width / 2], [0, focal, self.height / 2], [0, 0, 1]])

    def paint(self, faces: Faces, colours: Sequence[Colour], background: Colour) -> Picture:
        canvas = Image.new("RGB", (self.width * OVERSAMPLING, self.height * OVERSAMPLING), background)
        draw = ImageDraw.Draw(canvas)
        seen = (faces - self.eye) @ (self.pose[:3, :3] @ self.intrinsics.T)
        corners_in_front = (seen[..., 2] >= NEAR).sum(axis=1).tolist()
        for face, outline in enumerate(_on_canvas(seen).reshape(len(seen), -1).tolist()):
            if corners_in_front[face] == 4:
                draw.polygon(outline, fill=colours[face])
            elif corners_in_front[face]:
                draw.polygon(_on_canvas(_in_front(seen[face])).ravel().tolist(), fill=colours[face])
        return np.asarray(canvas.reduce(OVERSAMPLING))


def _on_canvas(seen: Float[np.ndarray, "*corner 3"]) -> Float[np.ndarray, "*corner 2"]:
    return OVERSAMPLING * seen[..., :2] / seen[..., 2:].clip(min=NEAR)


def _in_front(corners: Float[np.ndarray, "4 3"]) -> Float[np.ndarray, "corner 3"]:
    """Cuts off the part of a face that lies behind the lens."""
    kept = []
    for start, end in zip(corners, corners[[1, 2, 3, 0]], strict=True):
        if start[2] >= NEAR:
            kept.append(start)
        if (start[2] >= NEAR) != (end[2] >= NEAR):
            kept.append(start + (end - start) * (NEAR - start[2]) / (end[2] - start[2]))
    return np.array(kept)
