import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evoscene_schemas.format.chunks import (
    action_chunks,
    default_key_frames,
    has_loss,
    target_rows,
    teacher_frames,
    usable_starts,
)
from evoscene_schemas.format.robot import Dimension


@pytest.mark.parametrize(
    ("stride", "expected"), [(1, (15, 35, 50)), (5, (15, 35, 50)), (10, (20, 40, 50)), (25, (25, 50)), (50, (50,))]
)
def test_default_key_frames(stride, expected):
    assert default_key_frames(stride) == expected


def test_past_the_end_the_robot_stays_put():
    actions = np.array([[1, 10], [2, 20], [3, 30], [99, 99]], np.float32)
    dimensions = [Dimension(name="arm", kind="unknown"), Dimension(name="base", kind="velocity")]
    chunks = action_chunks(actions, np.array([0, 2]), np.array([2, 2]), 4, dimensions)
    assert has_loss(1, 2, 4, dimensions).T.tolist() == [[True, True, False, False], [True] * 4]
    assert chunks.tolist() == [[[1, 10], [2, 20], [3, 30], [3, 0]], [[3, 30], [3, 0], [3, 0], [3, 0]]]
    assert chunks.dtype == np.float32
    assert target_rows(np.array([0, 5]), np.array([20, 9]), (3, 6)).tolist() == [[0, 3, 6], [5, 8, 9]]


@given(st.lists(st.sampled_from([True] * 5 + [False]), min_size=1, max_size=60), st.integers(1, 4), st.integers(1, 4))
def test_starts_and_teacher_frames_match_a_plain_loop(flags, stride, steps):
    horizon, last = stride * steps, len(flags) - 1
    starts = [all(flags[t : t + horizon]) for t in range(len(flags))]
    needed = {
        min(t + ahead, last)
        for t in range(0, len(flags), stride)
        if starts[t]
        for ahead in range(0, horizon + 1, stride)
    }
    assert usable_starts(np.array(flags), horizon).tolist() == starts
    assert set(np.flatnonzero(teacher_frames(np.array(flags), stride, horizon))) == needed
