import numpy as np
import pytest

from evoscene_pipeline.sources import recording
from evoscene_pipeline.sources.media import video
from testkit import sources


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("closed.mp4", "libx264", {"bf": "3"}),
        ("open.mp4", "libx264", {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0", "g": "10"}),
        ("open.mkv", "libx264", {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0", "g": "10"}),
        ("hevc.mp4", "libx265", {"x265-params": "keyint=10:scenecut=0:b-adapt=0:log-level=none"}),
        ("part2.mp4", "mpeg4", {"bf": "2", "g": "10", "sc_threshold": "1000000000"}),
        ("av1.mp4", "libsvtav1", {"g": "16"}),
    ],
)
def test_decoding_can_start_at_any_frame(name, codec, options, tmp_path):
    sources.write_video(tmp_path / name, map(sources.numbered_frame, range(45)), codec=codec, options=options)
    assert len(video.read_timeline(tmp_path / name, exact=False).ticks) == 45
    for start in range(44):
        frames = video.decode(tmp_path / name, np.array([start, start, start + 1]), "rgb24")
        square = (frame.transpose(2, 0, 1)[:, :, np.arange(48) * 4 // 3] for frame in frames)
        assert list(map(sources.frame_number, square)) == [start, start, start + 1]


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "mpeg4"), ("a.avi", "mpeg4"), ("a.mp4", "libx264"), ("a.mp4", "libsvtav1")]
)
def test_too_large_a_video_is_refused_before_any_frame_is_decoded(name, codec, tmp_path, monkeypatch):
    sources.write_video(tmp_path / name, map(sources.numbered_frame, range(3)), codec=codec)
    monkeypatch.setattr(recording, "MAX_PIXELS", 1000)
    with pytest.raises(recording.BadInput, match="has images of 64x48"):
        video.read_timeline(tmp_path / name, exact=False)
