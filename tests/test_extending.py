"""Follows docs/extending.md on a copy of the packages."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from testkit.paths import REPOSITORY

PACKAGES = ("schemas", "teachers", "pipeline")
REGISTRIES = {
    "pipeline/evoscene_pipeline/sources/__init__.py": "FORMATS: tuple[Find, ...] = (\n",
    "teachers/evoscene_teachers/builtin/__init__.py": "BUILT_IN = {\n",
    "schemas/evoscene_schemas/format/packing.py": "CODECS = {\n",
}
BUILD_AND_READ = """
import numpy as np
from evoscene_pipeline.cli import app
from evoscene_schemas import open_store

flags = "--teacher tinted --weights tinted=gain.safetensors --codec fp16 --key-frames 1,2 --image-size 32 --no-ray"
app(["build-teachers", "wave_hand.zip", "--out", "store", *flags.split()], standalone_mode=False)
store = open_store("store")
name = store.episodes[1].name
sample = store.sample(name, 3)
np.savez("read", features=store.features("tinted", name, 3), state=sample.state, instruction=sample.instruction)
"""


@pytest.mark.integration
def test_a_format_a_teacher_and_a_codec_are_each_one_file_and_one_line(tmp_path):
    for package in PACKAGES:
        shutil.copytree(REPOSITORY / package, tmp_path / package)
    blocks = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/extending.md").read_text(), re.DOTALL)
    for module, line, (registry, opening) in zip(blocks[::2], blocks[1::2], REGISTRIES.items(), strict=True):
        (tmp_path / module.partition("\n")[0].removeprefix("# ")).write_text(module)
        text = (tmp_path / registry).read_text()
        (tmp_path / registry).write_text(text.replace(opening, opening + line))

    folder = tmp_path / "wave_hand"
    folder.mkdir()
    for number in range(2):
        images = np.broadcast_to(np.arange(5, dtype=np.uint8)[:, None, None, None] * 17, (5, 32, 32, 3))
        joints = np.arange(10, dtype=np.float32).reshape(5, 2) / 10 + number
        np.savez(folder / f"episode{number}", images=images, state=joints, action=joints + 0.2)
    shutil.make_archive(folder, "zip", tmp_path, folder.name)
    shutil.rmtree(folder)
    save_file({"gain": torch.tensor([1.0, 2.0, 3.0])}, tmp_path / "gain.safetensors")

    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(tmp_path / package) for package in PACKAGES)}
    subprocess.run([sys.executable, "-c", BUILD_AND_READ], cwd=tmp_path, env=environment, check=True)
    read = np.load(tmp_path / "read.npz")
    np.testing.assert_allclose(read["features"], np.broadcast_to([0.2, 0.4, 0.6], (1, 16, 3)), rtol=1e-3)
    np.testing.assert_allclose(read["state"], [1.6, 1.7], rtol=1e-6)
    assert read["instruction"] == "wave hand"
