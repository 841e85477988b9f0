import numpy as np
import pytest
from PIL import Image

from keras_tricks.data.duplicates.alignment import Thumbnails

pytestmark = pytest.mark.any_backend


@pytest.mark.parametrize("shape", [(224, 224, 3), (101, 150, 1), (17, 200, 3)])
def test_thumbnails_of_large_images_match_pillow(shape):
    images = np.random.default_rng(0).integers(256, size=(9, *shape), dtype="uint8")
    subset = np.arange(9)[:0:-1]
    for image, thumbnail in zip(images[subset], Thumbnails(images, subset)[:], strict=True):
        expected = np.asarray(Image.fromarray(image.sum(axis=2, dtype="float32")).resize((32, 32), Image.BILINEAR))
        np.testing.assert_allclose(thumbnail, 255 * (expected - expected.min()) / np.ptp(expected), atol=0.55)
