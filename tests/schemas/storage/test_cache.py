import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from evoscene_schemas import Cache, EvoSceneError, open_store
from evoscene_schemas.storage.folder import Folder
from testkit.stores import random_episode, write_store


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("cached") / "store"
    write_store(path, [random_episode(3, seed=seed) for seed in range(6)])
    return open_store(path)


def cached(store, folder, tars):
    return open_store(
        store.folder.root, cache=Cache(folder, (tars + 0.1) * store.manifest.shards[0].tars["pi3"].size / 1e9)
    )


def held(store, folder):
    names = {path.name for path in folder.glob("tars/*")}
    return [shard.number for shard in store.manifest.shards if shard.tars["pi3"].sha256 in names]


def test_the_least_recently_used_tar_goes_first_and_other_files_stay(store, tmp_path):
    (tmp_path / "tars").mkdir()
    (tmp_path / "tars" / "mine.txt").write_text("kept")
    reader = cached(store, tmp_path, 3)
    for number in (0, 1, 2, 0, 3):
        reader.features("pi3", f"fake/episode{number}", 0)
    assert held(store, tmp_path) == [0, 2, 3] and (tmp_path / "tars" / "mine.txt").exists()


def test_many_readers_share_a_cache_of_one_tar(store, tmp_path):
    def check(turn):
        name = f"fake/episode{turn % 6}"
        return torch.equal(cached(store, tmp_path, 1).features("pi3", name, 1), store.features("pi3", name, 1))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(check, range(24)))
    assert len(held(store, tmp_path)) == 1


def test_a_spoiled_copy_is_fetched_again(store, tmp_path):
    reader = cached(store, tmp_path, 2)
    reader.features("pi3", "fake/episode0", 0)
    os.truncate(next(tmp_path.glob("tars/*")), 1000)
    assert torch.equal(reader.features("pi3", "fake/episode0", 0), store.features("pi3", "fake/episode0", 0))


def test_a_killed_download_continues_and_does_not_hold_the_room(store, tmp_path, monkeypatch):
    def killed(folder, path, into):
        (into / path.rpartition("/")[2]).write_bytes(folder.read(path)[:5000])
        raise KeyboardInterrupt

    reader = cached(store, tmp_path, 1)
    for interrupted, wanted in ((0, 0), (1, 2)):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Folder, "download", killed)
            reader.features("pi3", f"fake/episode{interrupted}", 0)
        reader.features("pi3", f"fake/episode{wanted}", 0)
        assert held(store, tmp_path) == [wanted] and not list(tmp_path.glob("partial/*"))


def test_a_cache_too_small_for_one_tar_says_so(store, tmp_path):
    with pytest.raises(EvoSceneError, match="Enlarge it"):
        cached(store, tmp_path, 0).features("pi3", "fake/episode0", 0)


def test_a_copy_that_vanishes_is_fetched_again_and_the_store_is_not_blamed(store, tmp_path, monkeypatch):
    download, fates = Folder.download, iter([True, False, True, True, True])

    def cleared(folder, path, into):
        copy = download(folder, path, into)
        if next(fates):
            shutil.rmtree(into)
        return copy

    monkeypatch.setattr(Folder, "download", cleared)
    reader = cached(store, tmp_path, 2)
    assert torch.equal(reader.features("pi3", "fake/episode0", 0), store.features("pi3", "fake/episode0", 0))
    with pytest.raises(EvoSceneError, match="keeps vanishing from the cache"):
        reader.features("pi3", "fake/episode1", 0)
