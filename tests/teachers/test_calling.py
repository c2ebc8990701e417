"""What `teacher(images)` accepts and refuses."""

import numpy as np
import pytest
import torch
from PIL import Image

from evoscene_schemas.errors import EvoSceneError
from evoscene_teachers import Teacher, load
from testkit.teachers import seeded_weights, write_checkpoint
from tests.teachers.goldens import DEPTH, IMAGES


class PixelsAsTokens(Teacher):
    name, input_size, grid, width, licence = "pixels", 96, (96, 96), 3, "MIT"

    def encode(self, images):
        return images.flatten(3).mT


def test_other_sizes_are_stretched_as_pillow_does():
    frame = IMAGES[0, 0, :, :160]
    expected = np.asarray(Image.fromarray(frame.permute(1, 2, 0).numpy()).resize((96, 96), Image.Resampling.BILINEAR))
    tokens = PixelsAsTokens()(frame[None, None])
    assert np.abs(tokens.view(96, 96, 3).numpy() * 255 - expected).max() <= 1


@pytest.mark.parametrize(
    "images",
    [IMAGES / 255, IMAGES[0], IMAGES.permute(0, 1, 3, 4, 2), IMAGES[:0], IMAGES.numpy()],
    ids=["float", "no batch", "channels last", "empty", "numpy"],
)
def test_wrong_images(images):
    with pytest.raises(EvoSceneError, match=r"uint8 tensor \[batch, view, 3, height, width\]"):
        PixelsAsTokens()(images)


@pytest.mark.parametrize("name", ["pi3", "lingbot-depth", "dinov2"])
def test_features_are_plain_float32_as_declared(tiny, name):
    teacher = load(name, tiny)
    features = teacher(IMAGES[:, :1, :, :100, :60])
    assert features.shape == (1, 1, teacher.grid[0] * teacher.grid[1], teacher.width)
    assert features.dtype == torch.float32
    assert not features.requires_grad
    assert not features.is_inference()  # It can serve as a target in a loss.


def test_sensor_depth_needs_no_moge_and_must_be_given(tiny, offline_cache):
    teacher = load("lingbot-depth", {"lingbot-depth": tiny["lingbot-depth"]}, sensor_depth=True)
    assert teacher.uses_sensor_depth
    with pytest.raises(EvoSceneError, match="loaded for sensor depth"):
        teacher(IMAGES)


def test_depth_of_another_size_is_resized_by_nearest(tiny):
    teacher = load("lingbot-depth", tiny, sensor_depth=True)
    small = DEPTH[:, :1, :100, :150]
    rows, columns = torch.arange(224) * 100 // 224, torch.arange(224) * 150 // 224
    expected = teacher(IMAGES[:, :1], depth=small[:, :, rows][..., columns])
    assert torch.equal(teacher(IMAGES[:, :1], depth=small), expected)


def test_a_depth_map_that_is_all_holes_is_not_looked_at(tiny):
    teacher = load("lingbot-depth", tiny, sensor_depth=True)
    holes = torch.zeros(1, 1, 8, 8)
    before = teacher(IMAGES[:, :1], depth=holes)
    teacher.network.embed_depth.bias.normal_()
    assert torch.equal(teacher(IMAGES[:, :1], depth=holes), before)


@pytest.mark.parametrize("depth", [torch.ones(1, 3, 8, 8, dtype=torch.int32), DEPTH[:, :2], DEPTH[0]])
def test_wrong_depth(tiny, depth):
    with pytest.raises(EvoSceneError, match="metres as a float tensor"):
        load("lingbot-depth", tiny, sensor_depth=True)(IMAGES, depth=depth)


def test_other_teachers_ignore_the_flag_but_refuse_depth(tiny):
    teacher = load("pi3", tiny, sensor_depth=True)
    assert not teacher.uses_sensor_depth
    with pytest.raises(EvoSceneError, match="takes no depth"):
        teacher(IMAGES, depth=DEPTH)


def test_a_failure_in_moge_is_not_hidden_as_holes(tiny, tmp_path):
    tensors = seeded_weights("moge") | {"scale_head.4.bias": torch.tensor([torch.nan])}
    teacher = load("lingbot-depth", tiny | {"moge": write_checkpoint(tmp_path, "moge", tensors=tensors)})
    assert teacher(IMAGES[:, :1]).isnan().all()
