"""Through the real `huggingface_hub` client, against a stand-in."""

import itertools
import os
import shutil
import subprocess
import sys

import pytest
import torch
import yaml
from huggingface_hub import HfApi, constants

from evoscene_pipeline.tools import publish
from evoscene_schemas import open_store
from evoscene_schemas.format.manifest import Manifest
from evoscene_schemas.storage.hub import HubPath
from testkit import sources, toy_teachers
from testkit.commands import TOY, build, contents, flip_bit, pipeline, refused, try_build
from testkit.hub import TOKEN, sha256
from testkit.sources import take
from tests.pipeline.checks import assert_holds

OTHER = "testkit.toy_teachers:Other"
TAKES = [take(4, 10 * number) for number in range(5)]
FLAGS = ("--teacher", TOY, "--teacher", OTHER, "--stride", 2, "--key-frames", "2,4", "--shard-size", 0.04)
REPO, URL = "lab/store", "hf://datasets/lab/store"
NASTY = "<img src=x> | [link](javascript:x) `q`"


@pytest.fixture
def source(tmp_path):
    return sources.robotwin_classic(tmp_path / "alice" / NASTY, TAKES)


@pytest.fixture
def store(source, tmp_path, monkeypatch):
    monkeypatch.setenv("USER", "alice")
    (source / "data/episode9.hdf5").write_bytes(b"not HDF5")
    build(source, tmp_path / "store", *FLAGS, "--episodes", "0-3,9", "--skip-bad-episodes")
    return tmp_path / "store"


def assert_every_commit_is_whole(repo):
    for files in repo.commits.values():
        if "manifest.json" in files:
            for path, file in Manifest.from_bytes(files["manifest.json"], "").files():
                assert sha256(files[path]) == file.sha256


def test_publishing_outlasts_rate_limits_and_dropped_connections(hub, store, monkeypatch):
    monkeypatch.setattr(publish, "FILES_PER_COMMIT", 8)
    faults = {}

    def twice_each(method, path):
        if "xet" in path:  # Its routes have a test of their own.
            return None
        return next(faults.setdefault((method, path), itertools.cycle([429, "drop", None, None, None, 503, None])))

    hub.fault = twice_each
    assert "privately" in pipeline("publish", store, REPO)
    repo = hub.repos[f"datasets/{REPO}"]
    assert repo.private
    assert ["manifest.json" in files for files in repo.commits.values()] == [False, False, False, True]
    local = {path: digest for path, digest in contents(store).items() if path != "index/manifest.json"}
    assert local.items() <= {path: sha256(data) for path, data in repo.files.items()}.items()
    assert_holds(open_store(URL), TAKES[:4])
    assert "is whole" in pipeline("verify", URL)


def test_the_card_describes_the_store_and_nothing_private_is_published(hub, store, tmp_path):
    pipeline("publish", store, REPO, "--public", "--source-licence", "CC BY 4.0")
    repo = hub.repos[f"datasets/{REPO}"]
    assert not repo.private
    for data in repo.files.values():
        assert not any(secret.encode() in data for secret in (str(tmp_path), "alice", TOKEN))
    _, header, body = repo.files["README.md"].decode().split("---", 2)
    assert [config["config_name"] for config in yaml.safe_load(header)["configs"]] == ["frames", "toy", "other"]
    assert f"{open_store(store).manifest.codec_error('toy'):.2%}" in body
    assert all(
        text in body for text in ("CC BY 4.0", "MIT", "preview.jpg", URL, "&#60;img src=x&#62; &#124; &#91;link")
    )
    assert "<img" not in body and "non-commercial" not in body
    assert "is public" in pipeline("publish", store, REPO, fails=True)


def test_a_pi3_column_brings_its_terms(hub, source, tiny_weights, tmp_path):
    build(source, tmp_path / "store", "--teacher", "pi3", "--weights", f"pi3={tiny_weights['pi3']}", "--episodes", 0)
    pipeline("publish", tmp_path / "store", REPO)
    assert "for non-commercial use only" in hub.repos[f"datasets/{REPO}"].files["README.md"].decode()


@pytest.mark.parametrize(
    ("licence", "warns"),
    [("CC BY-NC-SA 4.0", True), ("For non-commercial research", True), ("Acme Inc. licence", False)],
)
def test_the_non_commercial_notice_goes_by_licence_and_not_by_name(licence, warns, hub, source, tmp_path, monkeypatch):
    monkeypatch.setattr(toy_teachers.Toy, "licence", licence)
    build(source, tmp_path / "store", "--episodes", 0)
    pipeline("publish", tmp_path / "store", REPO)
    assert ("non-commercial use only" in hub.repos[f"datasets/{REPO}"].files["README.md"].decode()) == warns


@pytest.mark.parametrize("exists", [False, True])
def test_a_public_store_never_counts_against_the_private_quota(exists, hub, store):
    if exists:
        HfApi().create_repo(REPO, repo_type="dataset", private=True)
    was_private = []
    hub.fault = lambda _, path: was_private.append(hub.repos[f"datasets/{REPO}"].private) if "/xet/" in path else None
    assert "in 15 files to lab/store, publicly" in pipeline("publish", store, REPO, "--public")
    assert was_private and not any(was_private)


def test_a_dataset_that_is_refused_stays_private(hub, source, store):
    hub.add("datasets/lab/raw", source)
    hub.repos["datasets/lab/raw"].private = True
    assert "holds other files" in pipeline("publish", store, "lab/raw", "--public", fails=True)
    assert hub.repos["datasets/lab/raw"].private


def test_the_private_quota_is_named_when_a_store_exceeds_it(hub, store, monkeypatch):
    assert "quota" not in pipeline("publish", store, REPO)
    monkeypatch.setattr(publish, "FREE_PRIVATE_BYTES", 1000)
    assert "quota" in pipeline("publish", store, REPO)
    assert "quota" not in pipeline("publish", store, REPO, "--public")


def test_a_client_without_xet_publishes_and_reads(hub, store, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    pipeline("publish", store, REPO)
    assert_holds(open_store(URL), TAKES[:4])
    assert hub.blobs and not any("xet" in path for _, path in hub.requests)


@pytest.mark.parametrize("version", [1, 2])
def test_an_interrupted_upload_resumes_and_a_grown_store_sends_only_what_is_new(
    version, hub, source, store, monkeypatch
):
    hub.version = version
    monkeypatch.setattr(publish, "FILES_PER_COMMIT", 4)
    hub.fault = lambda method, path: 403 if "/commit/" in path and hub.uploads() > 8 else None
    assert "run the command again" in pipeline("publish", store, REPO, fails=True)
    assert "is not a store" in pipeline("inspect", URL, fails=True)
    hub.fault = lambda *_: None
    pipeline("publish", store, REPO)
    # The store, its preview, and again the files of the refused commit. Before its first manifest, a repository of
    # version 2 cannot say what the two earlier commits hold.
    assert hub.uploads() <= 15 + 1 + {1: 4, 2: 12}[version]
    pinned, sent, commits = open_store(URL), hub.uploads(), len(hub.repos[f"datasets/{REPO}"].commits)
    assert "0 of 15 files were new" in pipeline("publish", store, REPO)
    assert hub.uploads() <= sent + 1  # The preview.
    assert len(hub.repos[f"datasets/{REPO}"].commits) == commits

    build(source, store, *FLAGS, "--episodes", 4)
    assert "6 of 21 files were new" in pipeline("publish", store, REPO)
    assert_every_commit_is_whole(hub.repos[f"datasets/{REPO}"])
    assert_holds(pinned, TAKES[:4])
    assert_holds(open_store(URL), TAKES)


def test_chosen_columns_make_a_whole_store_that_can_feed_a_new_teacher(hub, store, tmp_path):
    pipeline("publish", store, REPO, "--column", "toy")
    assert not any("other" in path for path in hub.repos[f"datasets/{REPO}"].files)
    assert open_store(URL).columns == ("toy",)
    grown, name = build(URL, tmp_path / "grown", "--teacher", OTHER), open_store(store).episodes[1].name
    torch.testing.assert_close(grown.sample(name, 0).targets, open_store(store).sample(name, 0).targets, rtol=0, atol=0)
    assert "would lose its toy" in pipeline("publish", store, REPO, "--column", "other", fails=True)


def test_damage_and_other_peoples_data_are_never_uploaded_or_replaced(hub, source, store):
    hub.add("datasets/lab/raw", source)
    hub.repos["datasets/lab/raw"].private = True
    assert "holds other files" in pipeline("publish", store, "lab/raw", fails=True)
    flip_bit(store / "toy/000/000000.tar", -1)
    assert "toy/000/000000.tar does not match" in pipeline("publish", store, REPO, fails=True)
    assert "manifest.json" not in hub.repos[f"datasets/{REPO}"].files


@pytest.mark.integration
def test_datasets_opens_the_published_layout(hub, store, tmp_path):
    pipeline("publish", store, REPO)
    for path, data in hub.repos[f"datasets/{REPO}"].files.items():
        (tmp_path / "clone" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "clone" / path).write_bytes(data)
    program = """
import datasets, safetensors.numpy, sys
frames, toy = (datasets.load_dataset(sys.argv[1], name, split="train") for name in (None, "toy"))
assert len(frames) == 16 and list(frames["__key__"]) == list(toy["__key__"])
assert frames[5]["json"]["frame"] == 1 and frames[5]["head.webp"].size == (48, 48)
assert [name for name, _ in sorted(safetensors.deserialize(toy[0]["toy.safetensors"]))][0] == "codes"
"""
    subprocess.run(
        [sys.executable, "-c", program, tmp_path / "clone"], check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (sources.lerobot_v2, ["episode_000003.mp4"] * 3 + ["episode_000003.parquet"]),
        (sources.lerobot_v3, ["file-000.mp4", "file-001.mp4", "file-001.parquet", "file-003.mp4"]),
        (sources.robotwin_classic, ["episode3.hdf5", "episode3.json"]),
    ],
)
def test_a_hub_source_fetches_only_the_episodes_asked_for(write, expected, hub, tmp_path):
    folder = write(tmp_path / "upload", TAKES)
    (folder / "README.md").write_text("---\nlicense: cc-by-nc-sa-4.0\n---\n")
    hub.add("datasets/lab/raw", folder)
    store = build("lab/raw", tmp_path / "store", "--episodes", 3)
    assert_holds(store, TAKES[3:4])
    assert (store.manifest.sources[0].hub_id, store.manifest.sources[0].licence) == ("lab/raw", "cc-by-nc-sa-4.0")
    assert (
        sorted(path.rpartition("/")[2] for path in hub.downloads() if not path.startswith(("meta", "README")))
        == expected
    )


def test_a_glob_picks_archives_of_a_hub_dataset(hub, tmp_path):
    for (task, robot), one in zip(itertools.product(("lift", "push"), ("piper", "ur5")), TAKES, strict=False):
        folder = sources.robotwin_classic(tmp_path / "raw" / f"{robot}_clean_50", [one])
        shutil.make_archive(tmp_path / "upload/dataset" / task / folder.name, "zip", folder.parent, folder.name)
    hub.add("datasets/lab/raw", tmp_path / "upload")
    store = build("hf://datasets/lab/raw/dataset/*/ur5_*.zip", tmp_path / "store")
    assert [episode.name for episode in store.episodes] == [f"{t}/ur5_clean_50/episode0" for t in ("lift", "push")]
    assert {path.rpartition("/")[2] for path in hub.downloads()} == {"ur5_clean_50.zip"}
    assert "the robot is ur5, not piper" in refused("lab/raw", tmp_path / "mixed")
    assert "has no dataset" in refused("lab/typo", tmp_path / "none")


def test_a_lerobot_dataset_is_read_at_its_tag_and_then_offline(hub, tmp_path, monkeypatch):
    for takes in (TAKES[:2], TAKES[:3]):
        hub.add("datasets/lab/raw", sources.lerobot_v2(tmp_path / "upload", takes))
    repo = hub.repos["datasets/lab/raw"]
    repo.tags["v2.1"] = tagged = next(iter(repo.commits))
    assert "read at its tag v2.1" in try_build("lab/raw", tmp_path / "a")
    assert_holds(open_store(tmp_path / "a"), TAKES[:2])
    assert_holds(build("hf://datasets/lab/raw@main", tmp_path / "b"), TAKES[:3])

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert_holds(build(f"hf://datasets/lab/raw@{tagged}", tmp_path / "c"), TAKES[:2])
    assert tagged in refused("lab/raw", tmp_path / "d")
    assert not hub.requests


def test_a_pull_requests_revision_stays_whole():
    assert HubPath.parse("hf://datasets/a/b@refs/pr/3/data") == HubPath("a/b", "refs/pr/3", "data")


def test_a_refused_file_is_reported_with_its_status(hub, tmp_path):
    hub.add("datasets/lab/raw", sources.lerobot_v2(tmp_path / "upload", TAKES[:1]))
    hub.fault = lambda _, path: 403 if path.endswith(".mp4") else None
    assert "403" in refused("lab/raw", tmp_path / "store")


def test_a_corrected_store_is_published_again_without_its_tars(hub, store):
    pipeline("publish", store, REPO)
    pipeline("build-teachers", store, "--out", store, "--instruction", "unseen_task", "--fps", 20)
    sent = hub.uploads()
    pipeline("publish", store, REPO)
    assert open_store(URL).manifest == open_store(store).manifest
    assert hub.uploads() <= sent + 1  # The preview.
