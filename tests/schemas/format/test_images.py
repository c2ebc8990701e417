import numpy as np

from evoscene_schemas.format.images import (
    decode_depth,
    decode_image,
    encode_depth,
    encode_image,
    resize_depth,
    resize_image,
)


def test_images_are_lossless():
    image = np.random.default_rng(0).integers(0, 256, (50, 50, 3), np.uint8)
    assert np.array_equal(decode_image(encode_image(image), 50), image)


def test_stretch_fills_the_square_and_pad_centres_on_black():
    image = np.full((240, 320, 3), (200, 100, 50), np.uint8)
    assert (resize_image(image, 224, "stretch") == (200, 100, 50)).all()
    padded = resize_image(image, 224, "pad")
    assert (padded[28:196] == (200, 100, 50)).all()
    assert not padded[:28].any() and not padded[196:].any()


def test_depth_keeps_millimetres_and_holes():
    metres = np.array([[0.5004, np.nan, 0], [-1, np.inf, 70], [1.2345, 65, 0.001]], np.float32)
    expected = np.array([[0.5, 0, 0], [0, 0, 0], [1.2345, 65, 0.001]])
    assert np.allclose(decode_depth(encode_depth(metres), 3), expected, atol=5.1e-4)
    assert set(np.unique(resize_depth(np.array([[0, 2], [2, 4.0]]), 7, "stretch"))) == {0, 2, 4}
