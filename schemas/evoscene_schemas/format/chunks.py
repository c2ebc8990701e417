"""Which frames make up a chunk: the rules that the builder, the reader and the trainer all follow.

A chunk that starts at frame t has the actions t .. t + horizon - 1, and targets at t and at t + each key frame.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from evoscene_schemas.format.robot import Dimension

DEFAULT_HORIZON = 50


def default_key_frames(stride: int, horizon: int = DEFAULT_HORIZON) -> tuple[int, ...]:
    """The multiples of the stride nearest to 0.3, 0.7 and 1 times the horizon, without repeats."""
    multiples = {max(1, (tenths * horizon + 5 * stride) // (10 * stride)) for tenths in (3, 7, 10)}
    return tuple(stride * multiple for multiple in sorted(multiples))


def target_rows(
    start: Int[np.ndarray, "*batch"] | int, last: Int[np.ndarray, "*batch"] | int, key_frames: Sequence[int]
) -> Int[np.ndarray, "*batch 1+keys"]:
    """Now, then each key frame. One past the episode's `last` row is that row."""
    return np.minimum(np.expand_dims(start, -1) + np.array([0, *key_frames]), np.expand_dims(last, -1))


def action_chunks(
    actions: Float[np.ndarray, "rows action"],
    start: Int[np.ndarray, "*batch"] | int,
    last: Int[np.ndarray, "*batch"] | int,
    horizon: int,
    dimensions: Sequence[Dimension],
) -> Float[np.ndarray, "*batch horizon action"]:
    """Past the episode's `last` row the robot stays put: velocities are zero, and all else repeats."""
    is_velocity = np.array([dimension.kind == "velocity" for dimension in dimensions])
    rows, end = np.expand_dims(start, -1) + np.arange(horizon), np.expand_dims(last, -1)
    return np.where((rows > end)[..., None] & is_velocity, 0, actions[np.minimum(rows, end)])


def has_loss(
    start: Int[np.ndarray, "*batch"] | int,
    last: Int[np.ndarray, "*batch"] | int,
    horizon: int,
    dimensions: Sequence[Dimension],
) -> Bool[np.ndarray, "*batch horizon action"]:
    """False past the episode's end for a dimension of unknown kind, where nobody can tell what staying put is."""
    is_known = np.array([dimension.kind != "unknown" for dimension in dimensions])
    return (np.arange(horizon) <= np.expand_dims(last - start, -1))[..., None] | is_known


def usable_starts(usable: Bool[np.ndarray, " frames"], horizon: int) -> Bool[np.ndarray, " frames"]:
    """The frames of one episode from which every action of a chunk is usable."""
    unusable_before = np.concatenate([[0], np.cumsum(~usable)])
    ends = np.minimum(np.arange(len(usable)) + horizon, len(usable))
    return unusable_before[ends] == unusable_before[:-1]


def teacher_frames(usable: Bool[np.ndarray, " frames"], stride: int, horizon: int) -> Bool[np.ndarray, " frames"]:
    """The frames of one episode that a usable chunk on the stride could take as a target."""
    starts = np.flatnonzero(usable_starts(usable, horizon)[::stride]) * stride
    needed = np.zeros(len(usable), bool)
    needed[target_rows(starts, len(usable) - 1, range(stride, horizon + 1, stride))] = True
    return needed
