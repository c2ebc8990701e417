"""The rules for which frames make up a chunk. The builder, the reader and the trainer all follow them.

A chunk that starts at frame t has the actions t .. t + horizon - 1, and targets at t and at t + each key frame.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from evoscene_schemas.format.robot import Dimension

DEFAULT_HORIZON = 50


def default_key_frames(stride: int, horizon: int = DEFAULT_HORIZON) -> tuple[int, ...]:
    """Returns the multiples of the stride nearest to 0.3, 0.7 and 1 times the horizon, without repeats."""
    key_frames = set()
    for tenths in (3, 7, 10):
        # This is tenths / 10 * horizon / stride, with halves rounded up, in exact whole numbers.
        strides = (tenths * horizon + 5 * stride) // (10 * stride)
        key_frames.add(stride * max(1, strides))
    return tuple(sorted(key_frames))


def target_rows(
    start: Int[np.ndarray, "*batch"] | int,
    last: Int[np.ndarray, "*batch"] | int,
    key_frames: Sequence[int],
) -> Int[np.ndarray, "*batch 1+keys"]:
    """Returns the rows of a chunk's targets: its start, then each key frame.

    A key frame past the episode's `last` row is moved back to that row.
    """
    rows = np.expand_dims(start, -1) + np.array([0, *key_frames])
    return np.minimum(rows, np.expand_dims(last, -1))


def action_chunks(
    actions: Float[np.ndarray, "rows action"],
    start: Int[np.ndarray, "*batch"] | int,
    last: Int[np.ndarray, "*batch"] | int,
    horizon: int,
    dimensions: Sequence[Dimension],
) -> Float[np.ndarray, "*batch horizon action"]:
    """Returns the actions of the chunk that begins at each `start` row.

    Past the episode's `last` row the robot stays put: velocities are zero, and all else repeats.
    """
    is_velocity = np.array([dimension.kind == "velocity" for dimension in dimensions])
    rows = np.expand_dims(start, -1) + np.arange(horizon)
    last_row = np.expand_dims(last, -1)
    is_padding = (rows > last_row)[..., None]
    chunks = actions[np.minimum(rows, last_row)]
    return np.where(is_padding & is_velocity, 0, chunks)


def has_loss(
    start: Int[np.ndarray, "*batch"] | int,
    last: Int[np.ndarray, "*batch"] | int,
    horizon: int,
    dimensions: Sequence[Dimension],
) -> Bool[np.ndarray, "*batch horizon action"]:
    """Marks the values of `action_chunks` that may be trained on.

    It is False past the episode's end for a dimension of unknown kind, where nobody can tell what staying put is.
    """
    is_known = np.array([dimension.kind != "unknown" for dimension in dimensions])
    is_in_episode = np.arange(horizon) <= np.expand_dims(last - start, -1)
    return is_in_episode[..., None] | is_known


def usable_starts(usable: Bool[np.ndarray, " frames"], horizon: int) -> Bool[np.ndarray, " frames"]:
    """Marks the frames of one episode from which every action of a chunk is usable."""
    unusable_before = np.concatenate([[0], np.cumsum(~usable)])
    chunk_ends = np.minimum(np.arange(len(usable)) + horizon, len(usable))
    # A chunk is usable if the count of unusable frames does not grow between its start and its end.
    return unusable_before[chunk_ends] == unusable_before[:-1]


def teacher_frames(usable: Bool[np.ndarray, " frames"], stride: int, horizon: int) -> Bool[np.ndarray, " frames"]:
    """Marks the frames of one episode that a usable chunk on the stride could take as a target."""
    is_start = usable_starts(usable, horizon)
    starts = np.flatnonzero(is_start[::stride]) * stride
    possible_key_frames = range(stride, horizon + 1, stride)
    needed = np.zeros(len(usable), bool)
    needed[target_rows(starts, len(usable) - 1, possible_key_frames)] = True
    return needed
