import itertools
import os
import time
from types import SimpleNamespace

import h5py
import pytest
from pyarrow import fs

from evoscene_pipeline.output import lock
from evoscene_schemas.storage import folder as folders
from testkit import sources
from testkit.commands import build, contents, pipeline, refused
from testkit.s3 import fake_s3
from tests.pipeline.executors.test_s3 import TAKES, objects

OTHER = ("--teacher", "testkit.toy_teachers:Other")


@pytest.fixture
def source(tmp_path):
    return sources.robotwin_classic(tmp_path / "data", TAKES)


@pytest.fixture
def s3(tmp_path, monkeypatch, short_pauses):
    """Arrow's own tries are turned off, so every fault reaches EvoScene."""

    def from_uri(address):
        options = {"endpoint_override": os.environ["AWS_ENDPOINT_URL"], "region": "us-east-1"}
        return fs.S3FileSystem(**options, retry_strategy=fs.AwsStandardS3RetryStrategy(1)), address.partition("//")[2]

    monkeypatch.setattr(fs, "FileSystem", SimpleNamespace(from_uri=from_uri))
    monkeypatch.setattr(lock, "RENEW_SECONDS", 600)  # Its requests would take faults that are meant for others.
    server = SimpleNamespace(fault=lambda request: False)
    with fake_s3(tmp_path, lambda request: server.fault(request)) as bucket:
        server.out = f"{bucket}/store"
        yield server


@pytest.mark.parametrize("period", [7, 11, 13])
@pytest.mark.integration
def test_a_store_is_built_copied_and_verified_through_faults(period, s3, source, tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_BLOCK", 4096)  # So that faults also fall in the middle of a tar.
    build(source, tmp_path / "local")
    build(tmp_path / "local", tmp_path / "grown", *OTHER)
    count = itertools.count()
    s3.fault = lambda _: next(count) % period == 0
    build(source, s3.out)
    build(s3.out, f"{s3.out}-grown", *OTHER)
    assert "is whole" in pipeline("verify", f"{s3.out}-grown")
    assert objects(s3.out) == contents(tmp_path / "local")
    assert objects(f"{s3.out}-grown") == contents(tmp_path / "grown")


def test_a_lasting_outage_is_waited_for_once_and_the_build_then_continues(s3, source, tmp_path):
    build(source, tmp_path / "local")
    is_down = []

    def from_the_first_features_on(request):
        is_down.extend([True] * (request.method == "PUT" and "/store/toy/" in request.path))
        return bool(is_down)

    s3.fault = from_the_first_features_on
    message = refused(source, s3.out)
    assert message.count("trying again") == 9 and "run the command again" in message
    s3.fault = lambda _: False
    folders.Folder(s3.out).remove_tree(lock.LOCK)  # Or the next build would wait for its lease.
    build(source, s3.out)
    assert objects(s3.out) == contents(tmp_path / "local")


def test_a_damaged_episode_is_not_taken_for_a_fault_of_s3(s3, source):
    with h5py.File(source / "data/episode1.hdf5", "r+") as file:
        images = file["observation/head_camera/rgb"]
        images[2] = bytes(images[2])[:200]
    message = refused(source, s3.out)
    assert "episode1" in message and "trying again" not in message


@pytest.mark.slow
def test_a_build_outlasts_a_minute_of_slow_down(source, tmp_path):
    build(source, tmp_path / "local")
    ends = []

    def from_the_first_features_on(request):
        if not ends and request.method == "PUT" and "/store/toy/" in request.path:
            ends.append(time.monotonic() + 60)
        return bool(ends) and time.monotonic() < ends[0]

    with fake_s3(tmp_path, from_the_first_features_on) as bucket:
        build(source, f"{bucket}/store")
        assert ends and objects(f"{bucket}/store") == contents(tmp_path / "local")
