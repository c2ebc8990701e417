"""Xet's own tries are turned off here, so every fault of the stand-in Hub reaches EvoScene."""

import errno
import itertools
import os
import re

import pytest

from evoscene_schemas import EvoSceneError, open_store
from evoscene_schemas.storage.hub import ask_hub
from evoscene_teachers.builtin.pi3 import Pi3Teacher
from evoscene_teachers.weights.location import WeightsLocation
from testkit import sources
from testkit.commands import build, pipeline
from tests.pipeline.checks import assert_holds

TAKES = [sources.take(4)]
REPO, URL = "lab/store", "hf://datasets/lab/store"
UPLOAD_ROUTES = ["/xet-write-token/", "/xet/v1/xorbs/", "/xet/v1/shards"]
DOWNLOAD_ROUTES = ["/xet-read-token/", "/xet/v1/reconstructions/", "/xet/chunks/"]
PASSING = [503, 429, "drop", "cut"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    build(sources.robotwin_classic(folder / "data", TAKES), folder / "store")
    return folder / "store"


def fail(hub, route, fault, times=None):
    """Gives the faults that are still to come."""
    coming = itertools.repeat(fault, times) if times else itertools.repeat(fault)
    hub.fault = lambda _, path: next(coming, None) if route in path else None
    return coming


@pytest.mark.parametrize("fault", PASSING)
@pytest.mark.parametrize("route", UPLOAD_ROUTES + DOWNLOAD_ROUTES)
@pytest.mark.integration
def test_a_passing_fault_of_xet_is_outlasted(route, fault, hub, store):
    coming = fail(hub, route, fault, times=7)
    pipeline("publish", store, REPO)
    assert_holds(open_store(URL), TAKES)
    assert not list(coming) and not hub.blobs


@pytest.mark.parametrize("route", ["/xet/v1/reconstructions/", "/xet/chunks/"])
def test_a_rate_limit_of_xet_is_waited_out_for_longer_than_an_outage(route, hub, store):
    pipeline("publish", store, REPO)
    fail(hub, route, 429, times=30)
    assert_holds(open_store(URL), TAKES)


@pytest.mark.parametrize(("status", "tries"), [(403, 1), (503, 10)])
@pytest.mark.parametrize("route", UPLOAD_ROUTES + DOWNLOAD_ROUTES)
@pytest.mark.integration
def test_a_lasting_fault_of_xet_is_reported_with_its_status(route, status, tries, hub, store):
    if route in DOWNLOAD_ROUTES:
        pipeline("publish", store, REPO)
    fail(hub, route, status)
    command = (
        ("publish", store, REPO) if route in UPLOAD_ROUTES else ("inspect", URL, "--html", store.parent / "x.html")
    )
    *pauses, last = pipeline(*command, fails=True).strip().splitlines()
    assert re.match(rf"error: The Hub refused .*{status}.*run the command again", last)
    assert sum("trying again" in line for line in pauses) == tries - 1


def test_a_teachers_weights_outlast_a_fault(hub, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.safetensors").write_bytes(b"weights")
    hub.add("models/lab/pi3", tmp_path / "model")
    coming = fail(hub, "/xet/chunks/", 503, times=7)
    official = Pi3Teacher.official_weights["pi3"]
    assert WeightsLocation("pi3", official, "lab/pi3").fetch().read_bytes() == b"weights"
    assert not list(coming)
    with pytest.raises(EvoSceneError, match="Cannot get the pi3 weights"):
        WeightsLocation("pi3", official, "lab/typo").fetch()


def test_a_full_disk_is_not_blamed_on_the_hub():
    calls = []

    def download():
        calls.append(None)
        raise RuntimeError(f"I/O error: {os.strerror(errno.ENOSPC)} (os error {errno.ENOSPC})")

    with pytest.raises(OSError, match=r"on this machine.*No space left"):
        ask_hub("a.tar", download)
    assert len(calls) == 1


@pytest.mark.parametrize("suffix", [".tar", ".parquet"])
def test_verify_does_not_take_an_outage_for_damage(suffix, hub, store):
    pipeline("publish", store, REPO)
    hub.fault = lambda _, path: 403 if path.endswith(suffix) else None
    message = pipeline("verify", URL, fails=True)
    assert "The Hub refused" in message and "damaged" not in message


def test_only_a_file_that_the_hub_lacks_is_called_missing(hub, store):
    pipeline("publish", store, REPO)
    del hub.repos[f"datasets/{REPO}"].files["toy/000/000000.tar"]
    with pytest.raises(EvoSceneError, match=r"toy/000/000000\.tar is missing"):
        assert_holds(open_store(URL), TAKES)


def test_a_commit_whose_reply_is_lost_is_not_spoiled_by_its_repeat(hub, store):
    pipeline("publish", store, REPO)
    repo = hub.repos[f"datasets/{REPO}"]
    repo.commit(repo.files | {"toy/000/000009.tar": b"of an earlier version"})
    fail(hub, "/commit/", "cut", times=1)
    pipeline("publish", store, REPO)
    assert "toy/000/000009.tar" not in repo.files
    assert_holds(open_store(URL), TAKES)
