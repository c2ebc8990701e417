"""The table of built-in teachers, and what it takes to add one."""

import subprocess
import sys
from typing import ClassVar

import pytest
import torch
from safetensors.torch import save_file

from evoscene_schemas.errors import EvoSceneError
from evoscene_teachers import describe, load, outline
from evoscene_teachers.builtin import BUILT_IN
from evoscene_teachers.builtin.base import BuiltInTeacher
from evoscene_teachers.catalogue import built_in_networks
from evoscene_teachers.weights.location import HubFile


class Tinted(BuiltInTeacher):
    """Gives each pixel's colour times a stored gain."""

    name = "tinted"
    official_weights: ClassVar = {"tint": HubFile("lab/tint", "gain.safetensors")}
    input_size = 2
    grid = (2, 2)
    width = 3
    licence = "MIT"

    def __init__(self, locations, speed):
        super().__init__(locations, speed)
        self.gain = torch.nn.Buffer(locations["tint"].open().take("gain", 3))

    def encode(self, images):
        return images.flatten(3).mT * self.gain


def test_one_class_and_one_line_make_a_new_teacher(monkeypatch, tmp_path, offline_cache):
    monkeypatch.setitem(BUILT_IN, "tinted", f"{__name__}:Tinted")
    save_file({"gain": torch.tensor([1.0, 2.0, 3.0])}, tmp_path / "gain.safetensors")

    assert outline("tinted").networks == ("tint",)
    assert "tint" in built_in_networks()
    with pytest.raises(EvoSceneError, match="hf download lab/tint"):
        load("tinted")

    description = describe("tinted", {"tint": tmp_path})
    assert list(description.card.weights) == ["tint"]
    white = torch.full((1, 1, 3, 2, 2), 255, dtype=torch.uint8)
    features = load("tinted", description.weights)(white)
    assert features[0, 0].tolist() == [[1, 2, 3]] * 4


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_teacher_is_registered_under_the_name_of_its_column(name, offline_cache):
    assert outline(name).name == name


def test_the_table_can_be_read_without_torch():
    code = "import sys, evoscene_teachers.builtin; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
