"""Stored targets are the teachers' own outputs on the stored frames."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import webdataset as wds

import evoscene_teachers
from evoscene_pipeline.stages import features
from evoscene_schemas import to_samples
from evoscene_schemas.format.images import resize_depth
from testkit import sources
from testkit.commands import TOY, build, refused, weight_flags
from testkit.paths import SHARED
from testkit.sources import take
from testkit.teachers import write_checkpoints
from tests.marks import needs_shared

BOTH = ("--teacher", "pi3", "--teacher", "lingbot-depth", "--image-size", 224)


def error(stored, direct):
    return ((stored - direct).norm() / (direct - direct.mean(-2, keepdim=True)).norm()).item()


def assert_targets_match(store, column, teacher, bound):
    """For every sample on the stride, each target against a direct call on that frame alone."""
    for episode in store.episodes:
        last = episode.length - 1
        frames = {*range(0, last, store.settings.stride), last}
        direct = {t: teacher(store.sample(episode.name, t).images[None])[0] for t in frames}
        for t in frames:
            targets = store.sample(episode.name, t).targets[column]
            for stored, ahead in zip(targets, (0, *store.settings.key_frames), strict=True):
                assert error(stored, direct[min(t + ahead, last)]) <= bound, (episode.name, t, ahead)


def test_targets_match_direct_calls_at_the_end_and_across_a_cut(tiny_weights, tmp_path):
    source = sources.robotwin_classic(tmp_path / "data", [take(14, cameras=2), take(2, 500, cameras=2)])
    flags = (*BOTH, *weight_flags(tiny_weights), "--stride", 2, "--key-frames", "2,4", "--shard-size", 0.75)
    store = build(source, tmp_path / "store", *flags)
    assert [piece.start for shard in store.manifest.shards for piece in shard.pieces] == [0, 4, 8, 12, 0]
    for column in ("pi3", "lingbot-depth"):
        assert_targets_match(store, column, evoscene_teachers.load(column, tiny_weights), 0.012)
        assert 0.001 < store.manifest.codec_error(column) < 0.012

    streamed = list(wds.WebDataset(store.urls(), shardshuffle=False).compose(to_samples(store)))
    assert len(streamed) == 16
    for sample in streamed:
        read = store.sample(sample.episode, sample.frame)
        torch.testing.assert_close((sample.images, sample.actions), (read.images, read.actions), rtol=0, atol=0)
        # A repeated frame goes through the teacher twice, in other batches, and may round to the next level.
        assert sample.targets.keys() == read.targets.keys()
        assert all(error(sample.targets[column], read.targets[column]) < 1e-3 for column in read.targets)


@pytest.mark.parametrize("teacher", ["Together", "Hooked"])
def test_batches_run_at_once_only_for_a_teacher_that_allows_it(teacher, tmp_path, monkeypatch):
    monkeypatch.setattr(features, "cpu_batches", lambda cores: 4)
    monkeypatch.setattr(features, "torch_threads", lambda count, cores: ThreadPoolExecutor(count))
    reference = TOY.replace(":Toy", f":{teacher}")
    store = build(sources.lerobot_v2(tmp_path / "data", [take(21)]), tmp_path / "store", "--teacher", reference)
    assert_targets_match(store, teacher.lower(), evoscene_teachers.load(reference), 0.012)


@pytest.mark.parametrize(("cores", "batches", "each"), [(1, 1, 1), (6, 6, 1), (12, 6, 2), (64, 8, 8)])
def test_batches_share_out_the_cores(cores, batches, each):
    before = torch.get_num_threads()
    assert features.cpu_batches(cores) == batches
    with features.torch_threads(batches, cores) as threads, features.torch_threads(1, 3) as other:
        assert [pool.submit(torch.get_num_threads).result() for pool in (threads, other, threads)] == [each, 3, each]
    torch.set_num_threads(before)


@pytest.mark.parametrize(("codec", "bound"), [("int8", 0.012), ("int4", 0.11), ("bf16", 0.005), ("fp32", 1e-6)])
def test_each_codec_holds_an_own_teachers_features(codec, bound, tmp_path):
    store = build(sources.lerobot_v2(tmp_path / "data", [take(9)]), tmp_path / "store", "--codec", codec, "--stride", 5)
    assert_targets_match(store, "toy", evoscene_teachers.load(TOY), bound)
    assert store.manifest.codec_error("toy") <= bound


def test_a_non_finite_feature_stops_the_build_and_names_the_frame(tmp_path):
    takes = [take(5), take(9)]
    takes[1].images[7] = 255
    source = sources.robotwin_classic(tmp_path / "task" / "demo", takes)
    message = refused(source, tmp_path / "store", "--teacher", "testkit.toy_teachers:NotFinite")
    assert "non-finite feature for episode task/demo/episode1, frame 7" in message
    assert not (tmp_path / "store" / "manifest.json").exists() and not (tmp_path / "store" / "not-finite").exists()


def test_running_out_of_device_memory_lowers_the_batch_size(tmp_path):
    source = sources.lerobot_v2(tmp_path / "data", [take(9)])
    store = build(source, tmp_path / "store", "--teacher", "testkit.toy_teachers:Greedy")
    assert_targets_match(store, "greedy", evoscene_teachers.load(TOY), 0.012)


def with_depth(one):
    metres = np.random.default_rng(0).uniform(0.3, 2.5, (*one.images.shape[:2], 6, 8)).repeat(8, 2).repeat(8, 3)
    metres[..., :16, :24] = 0
    one.depth = metres.round(3).astype(np.float32)
    return one


def lerobot_depth_images(root, takes, unit):
    sources.lerobot_v2(root, takes)
    scaled = takes[0].depth[:-1, 0] if unit == "m" else np.rint(takes[0].depth[:-1, 0] * 1000).astype(np.uint16)
    cells = [{"bytes": sources.encoded(image, "TIFF"), "path": None} for image in scaled]
    sources.edit_parquet(sources.data_file(root, 0), **{"observation.range": cells})
    feature = {"dtype": "image", "info": {"is_depth_map": True, "depth_unit": unit}}
    sources.edit_json(root / "meta/info.json", lambda info: info["features"].update({"observation.range": feature}))
    return root


def lerobot_depth_videos(root, takes):
    sources.lerobot_v3(root, takes, per_file=(9, 9, 9))
    for position, camera in enumerate(sources.LEROBOT_CAMERAS):
        share = np.log((takes[0].depth[:-1, position] + 3.5) / 3.51) / np.log(13.5 / 3.51)
        codes, key = np.rint(share * 4095).clip(0, 4095).astype(np.uint16), f"{camera}_depth"
        # With B-frames, x265 leaves the timestamps of so short a clip unset.
        lossless = {"x265-params": "lossless=1:bframes=0:log-level=none"}
        path = root / f"videos/{key}/chunk-000/file-000.mp4"
        sources.write_video(path, codes, codec="libx265", source="gray12le", pixels="gray12le", options=lossless)
        feature = {key: {"dtype": "video", "info": {"video.is_depth_map": True}}}
        sources.edit_json(root / "meta/info.json", lambda info, feature=feature: info["features"].update(feature))
    return root


@pytest.mark.parametrize(
    ("write", "views"),
    [
        (sources.robotwin_classic, 3),
        (sources.robotwin_2026, 3),
        (lambda root, takes: lerobot_depth_images(root, takes, "mm"), 1),
        (lambda root, takes: lerobot_depth_images(root, takes, "m"), 1),
        (lerobot_depth_videos, 3),
    ],
    ids=["classic", "2026", "tiff-mm", "tiff-m", "hevc"],
)
def test_sensor_depth_replaces_moge_in_metres_and_with_its_holes(write, views, tiny_weights, tmp_path):
    one, weights = with_depth(take(2, cameras=views)), {"lingbot-depth": tiny_weights["lingbot-depth"]}
    source = write(tmp_path / "data", [one])
    flags = ("--teacher", "lingbot-depth", *weight_flags(weights), "--image-size", 224, "--sensor-depth")
    store = build(source, tmp_path / "store", *flags)
    assert len(store.views) == views and store.settings.sensor_depth
    assert list(store.manifest.columns["lingbot-depth"].teacher.weights) == ["lingbot-depth"]

    sample, teacher = (
        store.sample(store.episodes[0].name, 1),
        evoscene_teachers.load("lingbot-depth", weights, sensor_depth=True),
    )
    depth = torch.from_numpy(np.stack([resize_depth(metres, 224, "stretch") for metres in one.depth[1]]))[None]
    assert error(sample.targets["lingbot-depth"][0], teacher(sample.images[None], depth)[0]) < 0.012
    for wrong in (depth * 1000, depth.where(depth > 0, 0.011)):
        assert error(sample.targets["lingbot-depth"][0], teacher(sample.images[None], wrong)[0]) > 0.03
    assert len(build(source, tmp_path / "plain").views) == views  # Depth is never taken for a camera.


def test_memory_does_not_grow_with_an_episodes_length(tmp_path):
    peaks = {}
    for length in (20, 60, 360):  # The first also pays for imports.
        one = take(length, cameras=1)
        one.images[:] = np.random.default_rng(0).integers(0, 256, one.images.shape)
        source = sources.lerobot_v2(tmp_path / f"data{length}", [one])
        tracemalloc.start()
        build(source, tmp_path / f"store{length}", "--image-size", 128)
        peaks[length] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peaks[360] - peaks[60] < 300 * 128 * 128 * 3 / 10


@pytest.mark.slow
@needs_shared
def test_full_size_teachers_through_the_same_command(tmp_path):
    weights = write_checkpoints(tmp_path, "full")
    flags = (*BOTH, *weight_flags(weights), "--episodes", 0, "--stride", 120, "--key-frames", "120,240")
    store = build(SHARED / "datasets/lerobot-v21-bimanual-3cam", tmp_path / "store", *flags)
    for column, width in (("pi3", 2048), ("lingbot-depth", 1024)):
        assert store.features(column, store.episodes[0].name, 240).shape == (3, 256, width)
        assert_targets_match(store, column, evoscene_teachers.load(column, weights), 0.012)
