import pytest

from benchmarks.trainer_startup import main


@pytest.mark.slow
def test_an_index_of_four_million_frames_adds_under_1500_mb():
    small, large = main(4000), main(4_000_000)  # What PyTorch itself takes differs between its builds.
    assert all(large[start].gigabytes - small[start].gigabytes < 1.5 for start in large)
