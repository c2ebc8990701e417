"""A user's own teacher, outside our tree."""

import re
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from evoscene_schemas.errors import EvoSceneError
from evoscene_teachers import describe, load, outline
from testkit.paths import REPOSITORY
from tests.teachers.goldens import IMAGES

DOCS = REPOSITORY / "docs" / "teachers.md"
DECLARED = 'input_size = 8; grid = (2, 2); width = 3; licence = "MIT"\n'
ENCODE = "def encode(self, images): return images[..., :2, :2].flatten(3).mT\n"
INIT = "def __init__(self): super().__init__(); {}\n"

pytestmark = pytest.mark.usefixtures("working_folder")


def write(body=DECLARED + ENCODE):
    header = "import numpy, torch\nfrom evoscene_teachers import Teacher\nclass MyOwn(Teacher):\n"
    Path("own.py").write_text(header + textwrap.indent(body, "    "))
    return "own.py:MyOwn"


@pytest.mark.parametrize("reference", ["my_teacher:Patches", "my_teacher.py:Patches"])
def test_the_example_in_the_docs(working_folder, reference):
    Path("my_teacher.py").write_text(re.search(r"```python\n(# my_teacher.py.*?)```", DOCS.read_text(), re.S)[1])
    means = {"weight": torch.full((48, 3, 16, 16), 1 / (3 * 16 * 16)), "bias": torch.arange(48.0)}
    save_file(means, "patches.safetensors")
    weights = {"patches": "patches.safetensors", "pi3": "for/another/teacher"}
    try:
        assert outline(reference, weights).networks == ("patches",)
        description = describe(reference, weights)
        teacher = load(reference, description.weights)
    finally:
        sys.modules.pop("my_teacher", None)
    assert description.weights == {"patches": str(working_folder / "patches.safetensors")}
    assert (description.card.name, description.card.tokens, description.card.width) == ("patches", 64, 48)
    images = torch.zeros(1, 2, 3, 128, 128, dtype=torch.uint8)
    images[0, 1, :, 16:32, 32:48] = 255  # Row 1, column 2: token 10.
    expected = torch.arange(48.0).repeat(1, 2, 64, 1)
    expected[0, 1, 10] += 1
    assert torch.allclose(teacher(images), expected, atol=1e-3)


def test_the_name_comes_from_the_class():
    assert (outline(write()).name, outline(write()).networks) == ("my-own", ())


def test_sizes_may_be_set_in_init():
    reference = write('input_size = 8; grid = (2, 2); licence = "MIT"\n' + INIT.format("self.width = 3") + ENCODE)
    assert outline(reference).width == 3


@pytest.mark.parametrize(
    "holder",
    [
        "self.w = torch.nn.Parameter(torch.tensor(numpy.load('w.npy')))",
        "self.w = torch.nn.Buffer(torch.tensor(numpy.load('w.npy')).bfloat16()[0], persistent=False)",
        "self.w = torch.tensor(numpy.load('w.npy'))",
        "self.w = {'layers': [numpy.load('w.npy')]}",
    ],
)
def test_the_card_follows_weights_that_the_teacher_loads_by_itself(holder):
    reference, cards = write(DECLARED + INIT.format(holder) + ENCODE), []
    for value in (1.0, 1.0, 2.0):
        np.save("w.npy", [value])
        cards.append(describe(reference).card)
    assert cards[0] == cards[1] != cards[2]


def test_the_card_follows_a_given_file_that_is_not_read_into_arrays():
    reference, cards = write(DECLARED + "def __init__(self, weights): super().__init__()\n" + ENCODE), []
    for content in ("one", "two"):
        Path("model.onnx").write_text(content)
        cards.append(describe(reference, {"my-own": "model.onnx"}).card)
    assert cards[0] != cards[1]


def test_the_card_follows_the_code_but_not_its_comments():
    card = describe(write()).card
    assert describe(write("# A remark.\n" + DECLARED + ENCODE)).card == card
    assert describe(write(DECLARED + ENCODE.replace("return ", "return 2 * "))).card != card


def test_initial_values_are_the_same_in_every_worker():
    reference = write(DECLARED + INIT.format("self.mix = torch.nn.Linear(3, 3)") + ENCODE)
    first = load(reference).mix.weight
    torch.rand(1)
    state = torch.get_rng_state()
    assert torch.equal(load(reference).mix.weight, first)
    assert torch.equal(torch.get_rng_state(), state)


def test_an_output_that_is_not_as_declared():
    with pytest.raises(EvoSceneError, match=r"returned a float32 tensor \[1, 3, 4, 3\].*\[1, 3, 4, 5\]"):
        load(write(DECLARED + "width = 5\n" + ENCODE))(IMAGES)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("input_size = 8; width = 3\n" + ENCODE, "does not declare grid, licence"),
        (DECLARED + "grid = 4\n" + ENCODE, r"wrong declaration \(grid"),
        (DECLARED + "name = 'a/b'\n" + ENCODE, r"wrong declaration \(name"),
        (DECLARED + "role = 'normals'\n" + ENCODE, r"wrong declaration \(role"),
        (DECLARED + ENCODE.replace("encode", "forward"), "must define encode"),
        (DECLARED + "def __init__(self): pass\n" + ENCODE, r"super\(\).__init__\(\)"),
        (DECLARED + "def __init__(self, weights): pass\n" + ENCODE, "Pass --weights my-own=WHERE"),
        (DECLARED + "def __init__(self, layers): pass\n" + ENCODE, "layers.*a default"),
        ("import not_installed_anywhere\n", "No module named 'not_installed_anywhere'"),
    ],
)
def test_a_faulty_class(body, message):
    with pytest.raises(EvoSceneError, match=message):
        describe(write(body))


def test_weights_for_a_teacher_that_takes_none():
    with pytest.raises(EvoSceneError, match="takes no weights"):
        load(write(), {"my-own": "own.py"})


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("absent.py:MyOwn", "there is no file"),
        ("absent_module:MyOwn", "Run from the folder"),
        (":MyOwn", "no module name"),
        ("own.py:Other", "no subclass"),
        ("torch.nn:Linear", "no subclass"),
    ],
)
def test_a_reference_to_nothing(reference, message):
    write()
    with pytest.raises(EvoSceneError, match=message):
        outline(reference)


def test_an_annotation_may_use_a_name_that_only_type_checkers_import():
    reference = write(DECLARED + ENCODE + "def __init__(self, weights: Unimported | None = None): super().__init__()\n")
    assert outline(reference).networks == ("my-own",)
    assert load(reference)(IMAGES).shape[2:] == (4, 3)
