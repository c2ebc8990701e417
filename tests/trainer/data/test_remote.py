"""Training through the cache gives the losses of training from a disk."""

import itertools
import os
import shutil
import threading
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch.testing import assert_close

from evoscene_schemas import EvoSceneError, open_store
from evoscene_schemas.storage import retry
from evoscene_schemas.storage.folder import Folder
from evoscene_trainer.data import prefetch
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.target_statistics import measure_targets
from evoscene_trainer.runs.folder import RunFolder
from testkit import sources
from testkit.commands import build, pipeline
from testkit.hub import fake_hub
from testkit.s3 import fake_s3
from testkit.training import losses, metrics, run, tiny
from tests.trainer.processes import launch

URL, STEPS, SHARDS = "hf://datasets/lab/store", 24, 16
COMMON = {"data.held_out": 0, "runtime.readers": 3}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("remote")
    source = sources.robotwin_classic(folder / "data", [sources.take(10, 20 * n, cameras=2) for n in range(SHARDS)])
    store = build(source, folder / "store", "--key-frames", "1,2", "--image-size", 28, "--shard-size", 0.04)
    assert len(store.manifest.shards) == SHARDS
    return folder / "store"


@pytest.fixture(scope="module")
def from_disk(built, tmp_path_factory):
    return losses(run([built], tmp_path_factory.mktemp("disk") / "run", STEPS, COMMON | {"data.window": 2}))


@pytest.fixture
def quarter(built, tmp_path, monkeypatch):
    """A cache of a quarter of the store, whose size is checked each time a tar arrives."""
    limit, sizes, rename = sum(tar.stat().st_size for tar in built.rglob("*.tar")) / 4 + 100, [], os.rename
    tars = tmp_path / "cache" / "tars"

    def watched(*paths):
        rename(*paths)
        # The Hub's client renames too, outside the cache's lock, when a tar may be evicted at any moment.
        if Path(paths[1]).parent == tars:
            sizes.append(sum(tar.stat().st_size for tar in tars.iterdir()))

    monkeypatch.setattr(os, "rename", watched)
    yield COMMON | {"cache.folder": str(tmp_path / "cache"), "cache.gigabytes": limit / 1e9}
    assert limit / 2 < max(sizes) <= limit


@pytest.mark.integration
def test_from_the_hub_through_faults_with_a_resume_and_a_later_upload(hub, built, from_disk, quarter, tmp_path, capsys):
    pipeline("publish", built, "lab/store")
    # Each request fails the first time. A fixed rhythm could meet every try of a download, which makes several.
    faults, seen = itertools.cycle([429, "drop", "cut", 502]), len(hub.requests)
    hub.fault = lambda *request: next(faults) if hub.requests[seen:].count(request) == 1 else None
    run([URL], tmp_path / "run", 10, quarter)
    assert "data.window=2" in (printed := capsys.readouterr().out) and "a full shuffle would give" in printed
    assert len({path for path in hub.downloads() if path.startswith("frames")}) < SHARDS

    repo = hub.repos["datasets/lab/store"]
    assert RunFolder(tmp_path / "run").read().stores[0].location == f"{URL}@{repo.head}"
    repo.commit({"manifest.json": b"something else"})
    assert losses(run([URL], tmp_path / "run", STEPS, quarter)) == from_disk


def test_fetching_ahead_ends_with_the_run_even_in_an_outage(built, tmp_path, monkeypatch):
    fetchers = set()

    def unanswered():
        fetchers.add(threading.current_thread())
        raise ConnectionResetError

    monkeypatch.setattr(retry, "FIRST_PAUSE", 60)
    monkeypatch.setattr(prefetch, "_fetch", lambda _: retry.retrying("a tar", unanswered))
    # With a window, the start-up leaves the tars of later steps to be fetched.
    settings = {"cache.local_stores": True, "cache.folder": str(tmp_path / "cache"), "data.window": 2}
    run([built], tmp_path / "run", 6, settings)
    for thread in fetchers:
        thread.join(30)
    assert fetchers and not any(thread.is_alive() for thread in fetchers)


@pytest.mark.slow
@pytest.mark.parametrize("statuses", [(503,), (503, 429)], ids=str)
def test_publishing_and_training_each_outlast_a_minute_of_refusals(statuses, built, from_disk, quarter, tmp_path):
    """With real pauses. The whole Hub fails, from the middle of a transfer by Xet."""

    def outage(route, after):
        transfers, faults = itertools.count(), itertools.cycle(statuses)

        def fault(_, path):
            if route in path and next(transfers) == after:
                ends.append(time.monotonic() + 60)
            return next(faults) if ends and time.monotonic() < ends[-1] else None

        return fault

    ends = []
    with fake_hub(tmp_path) as hub:
        hub.fault = outage("/xet/v1/xorbs/", 1)
        pipeline("publish", built, "lab/store")
        hub.fault = outage("/xet/chunks/", 14)
        assert losses(run([URL], tmp_path / "run", STEPS, quarter)) == from_disk
    assert len(ends) == 2 and not hub.blobs


@pytest.mark.integration
def test_from_s3(built, from_disk, quarter, tmp_path):
    with fake_s3(tmp_path) as bucket:
        for path in filter(lambda path: path.is_file(), built.rglob("*")):
            Folder(f"{bucket}/store").write(str(path.relative_to(built)), path.read_bytes())
        assert losses(run([f"{bucket}/store"], tmp_path / "run", STEPS, quarter)) == from_disk


def test_a_slow_folder_fetches_each_tar_about_once_an_epoch(built, from_disk, quarter, tmp_path, monkeypatch):
    fetched, download = [], Folder.download
    monkeypatch.setattr(Folder, "download", lambda *call: (fetched.append(call[1]), download(*call))[1])
    assert losses(run([built], tmp_path / "run", STEPS, quarter | {"cache.local_stores": True})) == from_disk
    assert 2 * SHARDS <= len(fetched) <= 2 * (STEPS * 8 / 10 + 4)


@pytest.mark.parametrize("window", [None, 2])
def test_the_teachers_statistics_depend_on_neither_the_cache_nor_the_ranks(built, tmp_path, window):
    def measured(settings, ranks):
        config = tiny(COMMON | {"data.window": window} | settings)
        main = SimpleNamespace(is_main=True, world_size=ranks, sync_errors=nullcontext, from_main=lambda value: value)
        return measure_targets(Corpus([str(built)], config), config, main)

    cached = {"cache.local_stores": True, "cache.folder": str(tmp_path / "cache")}
    for ranks in (1, 4):
        assert_close(measured(cached, ranks), measured({}, 1), rtol=0, atol=0)


@pytest.mark.integration
def test_each_rank_fetches_only_its_own_lanes_shards(built, tmp_path):
    settings = COMMON | {"data.window": 2, "cache.local_stores": True}
    os.environ["EVOSCENE_CACHE"] = str(tmp_path / "first")
    try:
        seen = launch([built], tmp_path / "run", 3, settings, ranks=2, EVOSCENE_CACHE=str(tmp_path / "second"))
    finally:
        del os.environ["EVOSCENE_CACHE"]
    shards = open_store(built).manifest.shards
    read = [{tar.sha256 for _, row in rank["rows"] for tar in shards[row // 10].tars.values()} for rank in seen]
    first, second = ({path.name for path in (tmp_path / node / "tars").iterdir()} for node in ("first", "second"))
    assert second == read[1] and max(map(len, read)) <= 4
    # The main rank also measures the teacher, on the features of the whole first step.
    features = {shard.tars["toy"].sha256 for shard in shards}
    assert read[0] <= first <= read[0] | (read[1] & features)
    assert len(metrics(tmp_path / "run")) == 3


def test_a_damaged_remote_tar_never_reaches_a_step(built, tmp_path):
    store = shutil.copytree(built, tmp_path / "store")
    for tar in store.glob("toy/*/*"):
        tar.write_bytes(tar.read_bytes()[:-1] + b"x")
    with pytest.raises(EvoSceneError, match=r"toy/000/\d+.tar does not match its checksum"):
        run([store], tmp_path / "run", 2, {"cache.local_stores": True, "cache.folder": str(tmp_path / "cache")})
    assert not (tmp_path / "run/metrics.jsonl").exists()
