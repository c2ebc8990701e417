"""`inspect` and `export-zarr`."""

import base64
import io
import json
from html.parser import HTMLParser

import numpy as np
import pytest
import zarr
from PIL import Image

from evoscene_schemas import open_store
from testkit import sources
from testkit.commands import build, pipeline

NASTY = "</q><script>alert(1)</script> & {{ 7 * 7 }} 叠碗"
TAKES = [sources.take(7, text=NASTY), sources.take(4, 100), sources.take(9, 200, text="wipe")]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    dark = sources.take(4, 100)
    dark.images[:, 2] = 0
    source = sources.lerobot_v2(folder / "<b>data", [TAKES[0], dark, TAKES[2]], codec=None)
    build(source, folder / "store", "--stride", 2, "--key-frames", "2,4")
    return folder / "store"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_escapes_text_and_shows_true_colours(path, tmp_path):
    pipeline("inspect", path, "--html", tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert NASTY in page.text and "<b>data/episode0" in page.text
    assert [tag for tag, _ in page.tags].count("script") == 1
    links = [value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")]
    assert links and all(link.startswith("data:image/") for link in links)
    assert "right_wrist is black or blank in <b>data/episode1" in page.text

    cameras = [attributes["src"] for tag, attributes in page.tags if attributes.get("alt") == "head"]
    images = (Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))) for source in cameras)
    pictures = [np.asarray(image).transpose(2, 0, 1) for image in images]
    assert [sources.frame_number(picture) for picture in pictures[:3]] == [0, 2, 4]
    assert {sources.band_colour(picture) for picture in pictures} == {0}


def test_inspect_as_json(path):
    facts = json.loads(pipeline("inspect", path, "--json"))
    assert (facts["episodes"], facts["frames"], facts["key_frames"], facts["missing_files"]) == (3, 20, [2, 4], [])
    assert facts["columns"]["toy"]["bytes"] == sum(tar.stat().st_size for tar in path.glob("toy/*/*.tar"))


def test_export_zarr_gives_dense_arrays_of_the_chosen_episodes(path, tmp_path):
    pipeline("export-zarr", path, tmp_path / "out", "--episodes", "0,2")
    group, store = zarr.open_group(tmp_path / "out", mode="r"), open_store(path)
    assert group["episode_ends"][:].tolist() == [7, 16]
    assert np.array_equal(group["action"][:], np.concatenate([TAKES[0].joints[1:], TAKES[2].joints[1:]]))
    shown = [sources.frame_number(image.transpose(2, 0, 1)) for image in group["images"][:, 0]]
    assert shown == [*range(7), *range(200, 209)]
    assert group["toy/rows"][:].tolist() == [0, 2, 4, 6, 7, 9, 11, 13, 15]
    assert np.array_equal(group["toy/features"][5], store.features("toy", store.episodes[2].name, 2))
    assert group.attrs["instructions"][group["instruction"][7]] == ["wipe"]

    assert "exists already" in pipeline("export-zarr", path, tmp_path / "out", fails=True)
    pipeline("export-zarr", path, tmp_path / "features", "--column", "toy")
    assert "images" not in zarr.open_group(tmp_path / "features", mode="r")
