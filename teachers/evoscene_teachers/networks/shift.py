"""Finds the depth offset of MoGe-2's point maps, for a whole batch and without waiting for the device.

With p = xy / (z + shift) and the best focal length f for that shift, it minimises the sum of
(f p - uv)^2.

Upstream hands each view to MINPACK's Levenberg-Marquardt. Where a view is nearly flat, as a wrist
camera's view of a table is, the cost hardly depends on the shift, and the answer is decided by where
the solver stops. So this follows the same trust region and stopping rule, which are short for one
unknown, and views that have stopped stay put. The bare numbers below are MINPACK's.
"""

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

STEPS = 12  # On synthetic maps from flat to steep, MINPACK takes at most 7.
FIRST_RADIUS = 100.0
TOLERANCE = 1e-3  # A view stops when a step removes less than this share of its cost.

PerImage = Float[Tensor, "image"]
Flags = Bool[Tensor, "image"]
Plane = Float[Tensor, "image 2 sample"]
Depths = Float[Tensor, "image 1 sample"]


class ShiftSolver(nn.Module):
    """Runs a fixed number of trust-region steps, so that no value is read back from the device."""

    def __init__(self) -> None:
        super().__init__()
        self.step = TrustRegionStep()

    def forward(
        self,
        points: Float[Tensor, "image 3 sample"],
        uv: Float[Tensor, "2 sample"],
        mask: Bool[Tensor, "image sample"],
    ) -> PerImage:
        """Returns each image's shift in z, from the samples where `mask` is True."""
        # A masked-out sample lies on the axis at infinity, where it adds nothing to any sum.
        inside = mask[:, None]
        xy = torch.where(inside, points[:, :2], 0)
        uv = torch.where(inside, uv, 0)
        z = torch.where(inside, points[:, 2:], torch.inf)

        shift = points.new_zeros(len(points))
        radius = torch.full_like(shift, FIRST_RADIUS)
        stopped = mask.sum(dim=1) < 2
        for _ in range(STEPS):
            shift, radius, stopped = self.step(xy, z, uv, shift, radius, stopped)
        return shift


class TrustRegionStep(nn.Module):
    """One step of the solver. It is a module, so that it is compiled once and not once for each step."""

    def forward(
        self, xy: Plane, z: Depths, uv: Plane, shift: PerImage, radius: PerImage, stopped: Flags
    ) -> tuple[PerImage, PerImage, Flags]:
        """Returns the next shift, the next radius of the trust region, and which views have stopped."""
        # Propose the Gauss-Newton step, cut to the trust region.
        residual, derivative = _linearise(xy, z, uv, shift)
        cost = _dot(residual, residual)
        slope = _dot(derivative, residual)
        curvature = _dot(derivative, derivative)
        newton = -slope / curvature
        within_reach = newton.abs() <= 1.1 * radius
        step = torch.where(within_reach, newton, newton.clamp(-radius, radius))
        radius = torch.where(radius == FIRST_RADIUS, step.abs(), radius)

        # Compare the share of the cost that the step removes with the share that was expected.
        trial, _ = _linearise(xy, z, uv, shift + step)
        gain = _dot(residual - trial, residual + trial) / cost  # Two nearly equal costs would cancel in float32.
        blew_up = ~(gain > -99)  # True for NaN too.
        gain = torch.where(blew_up, -1, gain)
        descent = slope * step / cost
        expected_gain = -2 * descent - curvature * step**2 / cost
        agreement = gain / expected_gain

        # The region shrinks where the two agree badly, and may grow where they agree well.
        shrink = torch.where(gain >= 0, 0.5, descent / (2 * descent + gain))
        shrink = torch.where(blew_up, 0.1, shrink.clamp(min=0.1))
        shrunk = shrink * torch.minimum(radius, 10 * step.abs())
        grown = torch.where(within_reach | (agreement >= 0.75), 2 * step.abs(), radius)

        converged = (gain.abs() <= TOLERANCE) & (expected_gain <= TOLERANCE) & (agreement <= 2)
        accepted = ~stopped & (agreement >= 1e-4)  # False for NaN, so the shift stays finite.
        next_shift = torch.where(accepted, shift + step, shift)
        next_radius = torch.where(agreement > 0.25, grown, shrunk)
        return next_shift, next_radius, stopped | converged


def _linearise(xy: Plane, z: Depths, uv: Plane, shift: PerImage) -> tuple[Plane, Plane]:
    """Returns the residual f p - uv, and its derivative by the shift, through both p and f."""
    distance = z + shift[:, None, None]
    p = xy / distance
    d_p = -p / distance
    norm = _dot(p, p)
    focal = _dot(p, uv) / norm
    d_focal = (_dot(d_p, uv) - 2 * focal * _dot(p, d_p)) / norm
    focal = focal[:, None, None]
    d_focal = d_focal[:, None, None]
    residual = focal * p - uv
    derivative = focal * d_p + d_focal * p
    return residual, derivative


def _dot(a: Plane, b: Plane) -> PerImage:
    return (a * b).sum(dim=(1, 2))
