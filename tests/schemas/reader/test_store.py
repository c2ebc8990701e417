import json
import pickle
import shutil
import tarfile

import numpy as np
import pytest
import torch
import webdataset as wds

from evoscene_schemas import EvoSceneError, open_store, to_samples
from testkit.stores import TEACHERS, random_episode, stand_in_features, write_store

KEY_FRAMES = (2, 6, 10)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    path = tmp_path_factory.mktemp("a store 数据") / "store"
    spoiled = np.r_[np.ones(14, bool), np.zeros(15, bool), np.ones(4, bool)]
    episodes = [
        random_episode(38, instruction="first wording\x1fsecond wording"),
        random_episode(1, seed=1, instruction='叠碗 "<b>"\n'),
        random_episode(33, seed=2, usable=spoiled),
    ]
    return path, write_store(path, episodes, stride=2, key_frames=KEY_FRAMES, piece_frames=16, kinds={1: "velocity"})


@pytest.fixture
def copy(built, tmp_path):
    return shutil.copytree(built[0], tmp_path / "copy")


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 4
    path.write_bytes(data)


def stream(store):
    return wds.WebDataset(store.urls(), shardshuffle=False).compose(to_samples(store))


def test_every_sample_holds_what_was_written(built):
    store, name = open_store(built[0]), "fake/episode0"
    written = built[1][name]
    assert [(episode.number, episode.length) for episode in store.episodes] == [(0, 38), (1, 1), (2, 33)]
    for t in range(38):
        sample = store.sample(name, t)
        assert np.array_equal(sample.images.permute(0, 2, 3, 1), written.images[t])
        assert np.array_equal(sample.state, written.state[t])
        assert sample.instruction == "first wording"
        for ahead, action in enumerate(sample.actions.numpy()):
            expected = written.action[min(t + ahead, 37)].copy()
            expected[1] *= t + ahead <= 37
            assert np.array_equal(action, expected)
        assert bool(sample.targets) == (t % 2 == 0 or t == 37)
        for teacher in TEACHERS if sample.targets else ():
            direct = torch.stack([stand_in_features(teacher, written.images[min(t + k, 37)]) for k in (0, *KEY_FRAMES)])
            assert (sample.targets[teacher.name] - direct).norm() < 0.012 * direct.norm()
            assert torch.equal(store.features(teacher.name, name, t), sample.targets[teacher.name][0])


def test_teachers_skip_frames_that_no_usable_chunk_needs(built):
    store = open_store(built[0])
    rows = store.index.rows_of(store.episodes[2])
    assert np.flatnonzero(store.index.starts(10)[rows]).tolist() == [0, 1, 2, 3, 4, 29, 30, 31, 32]
    assert np.flatnonzero(store.index.has_features("pi3")[rows]).tolist() == [0, 2, 4, 6, 8, 10, 12, 14, 30, 32]


def test_stock_webdataset_yields_the_same_samples(built):
    store = open_store(built[0])
    samples = list(stream(store))
    assert len({(sample.episode, sample.frame) for sample in samples}) == len(samples) == 38 + 1 + 9
    for streamed in samples:
        read = store.sample(streamed.episode, streamed.frame)
        assert streamed.instruction == read.instruction
        for name in ("images", "state", "actions", "targets"):
            torch.testing.assert_close(getattr(streamed, name), getattr(read, name), rtol=0, atol=0)


def test_columns_have_the_same_keys_and_fixed_metadata(built):
    store = open_store(built[0])
    keys = [
        [record["__key__"] for record in wds.WebDataset(store.urls(column), shardshuffle=False)]
        for column in ("frames", "pi3", "lingbot-depth")
    ]
    assert keys[0] == keys[1] == keys[2]
    assert len(set(keys[0])) == (26 + 22 + 6) + 1 + (26 + 17 + 1)
    with tarfile.open(store.urls()[0]) as tar:
        assert {(member.mtime, member.uid, member.uname) for member in tar} == {(0, 0, "")}


class Lookup(torch.utils.data.Dataset):
    def __init__(self, store):
        self.store = store

    def __len__(self):
        return 6

    def __getitem__(self, position):
        return self.store.features("pi3", "fake/episode0", 2 * position)


@pytest.mark.integration
def test_features_work_in_dataloader_workers(built):
    store = open_store(built[0])
    loaded = torch.cat(list(torch.utils.data.DataLoader(Lookup(store), num_workers=2)))
    assert torch.equal(loaded, torch.stack([Lookup(pickle.loads(pickle.dumps(store)))[i] for i in range(6)]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("pi3", "fake/episode0", 3), "frame 3.*stride"),
        (("pi3", "fake/episode0", 38), "from 0 to 37"),
        (("pi3", "fake/episode0", -1), "from 0 to 37"),
        (("pi3", "episode0", 0), "such as 'fake/episode0'"),
        (("pi4", "fake/episode0", 0), "It has pi3, lingbot-depth"),
    ],
)
def test_a_wrong_request_is_explained(built, arguments, message):
    with pytest.raises(EvoSceneError, match=message):
        open_store(built[0]).features(*arguments)


@pytest.mark.parametrize(("column", "position"), [("frames", 2100), ("pi3", 2100)])
def test_a_flipped_bit_never_reaches_a_sample(copy, column, position):
    flip(copy / column / "000" / "000000.tar", position)
    with pytest.raises(EvoSceneError, match=f"{column}/000/000000.tar is damaged at episode 'fake/episode0', frame 0"):
        open_store(copy).sample("fake/episode0", 0)
    with pytest.raises(EvoSceneError, match="damaged at record 0"):
        list(stream(open_store(copy)))


def test_a_tar_cut_at_a_record_is_not_taken_for_a_short_one(copy):
    path = copy / "pi3" / "000" / "000000.tar"
    with tarfile.open(path) as tar:
        cut = tar.getmembers()[20].offset
    path.write_bytes(path.read_bytes()[:cut])
    with pytest.raises(EvoSceneError, match="damaged at record 20"):
        list(stream(open_store(copy)))
    with pytest.raises(EvoSceneError, match="should have"):
        open_store(copy).check_present(["pi3"])


def test_a_changed_index_or_manifest_is_refused(copy):
    flip(next((copy / "index" / "pi3").iterdir()), 100)
    with pytest.raises(EvoSceneError, match="does not match its checksum"):
        open_store(copy).features("pi3", "fake/episode0", 0)
    manifest = copy / "manifest.json"
    manifest.write_bytes(manifest.read_bytes().replace(b'"stride":2', b'"stride":1'))
    with pytest.raises(EvoSceneError, match="checksum does not match"):
        open_store(copy)


def test_a_reformatted_manifest_opens_and_a_newer_one_is_refused(copy):
    manifest = copy / "manifest.json"
    body = json.loads(manifest.read_bytes())
    manifest.write_text(json.dumps(body, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert len(open_store(copy).episodes) == 3
    manifest.write_text(json.dumps(body | {"format_version": 99}))
    with pytest.raises(EvoSceneError, match=r"format version 99.*Upgrade"):
        open_store(copy)


def test_a_partial_download_reads_its_own_columns(copy):
    shutil.rmtree(copy / "pi3")
    assert list(open_store(copy, ["lingbot-depth"]).sample("fake/episode0", 0).targets) == ["lingbot-depth"]
    with pytest.raises(EvoSceneError, match="is missing"):
        open_store(copy).sample("fake/episode0", 0)


@pytest.mark.parametrize("name", ["{a,b}", "{0..3}", "{", "[1]", "${HOME}", "a::b", "run #1", "why?", "a;b", "5%20'x"])
def test_stock_webdataset_takes_any_path_literally(name, built, tmp_path, monkeypatch):
    monkeypatch.setenv("EVOSCENE_CACHE", str(tmp_path / "cache"))
    store = open_store(shutil.copytree(built[0], tmp_path / name))
    assert [sample.frame for sample in stream(store)] == [sample.frame for sample in stream(open_store(built[0]))]
    one = wds.WebDataset(store.urls()[0], shardshuffle=False)
    resampled = wds.WebDataset(store.urls(), shardshuffle=False, resampled=True)
    assert all("json" in next(iter(records)) for records in (one, resampled))
