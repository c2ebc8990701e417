from pathlib import Path

import numpy as np
import pytest

from evoscene_pipeline.sources.lerobot.clips import Clip
from evoscene_pipeline.sources.lerobot.pairing import pair
from evoscene_pipeline.sources.lerobot.timing import RowTimes
from evoscene_pipeline.sources.recording import BadInput


@pytest.mark.parametrize(
    ("clip", "frames", "rows", "cause"),
    [
        (Clip(Path("a.mp4"), start=0, stop=0.1, next_start=0.1, file_stop=0.5), 1, 1, "several episodes"),
        (Clip(Path("a.mp4"), rows_before=4, rows_in_file=6), 6, 3, "gives no start times"),
    ],
)
def test_a_shared_video_that_is_too_short_is_refused(clip, frames, rows, cause):
    with pytest.raises(BadInput, match=cause):
        pair("head", clip, np.arange(frames) / 10, RowTimes(np.arange(rows) / 10))
