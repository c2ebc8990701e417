import pytest

from benchmarks.trainer_startup import main


@pytest.mark.slow
def test_starting_on_four_million_frames_takes_under_2_gb():
    assert all(gigabytes < 2 for *_, gigabytes in main(4_000_000).values())
