import tracemalloc

import numpy as np
import pytest
from PIL import Image

from keras_tricks.data import duplicates, load_sample
from tests.support.compression import compress_as_jpeg

pytestmark = pytest.mark.any_backend


@pytest.mark.parametrize(
    "alter_image",
    [
        compress_as_jpeg,
        lambda image: np.asarray(Image.fromarray(image).resize((60, 48))),
        lambda image: image * 0.8 + 30,
        lambda image: np.pad(image, [(0, 0), (1, 0), (0, 0)], "edge")[:, :-1],
        lambda image: np.asarray(Image.fromarray(image).convert("L")),
        np.fliplr,
        np.rot90,
        lambda image: image[3:, 4:],
    ],
    ids=["compressed", "resized", "low contrast", "shifted", "grayscale", "flipped", "rotated", "cropped"],
)
def test_near_finds_altered_copies_only(scenes, alter_image):
    altered = np.stack([alter_image(image) for image in scenes[180:]])
    copies, originals = duplicates.near(scenes, np.arange(200)[::-1], altered, np.arange(5, 120))
    assert (copies.tolist(), originals.tolist()) == (list(range(5, 20)), list(range(185, 200)))


def test_near_rarely_matches_lookalikes():
    (x, _), (x_val, _) = load_sample()
    assert len(duplicates.near(x, None, x_val, None)[0]) <= 10
    assert len(duplicates.near(x, None, np.concatenate([x_val, x[:100] * 0.9]), None)[0]) >= 95


def test_constant_nan_and_tiny_images_match_nothing(scenes):
    degenerate_images = np.concatenate([np.full((2, 32, 40, 3), value) for value in (0, 77, np.nan)])
    for x in (degenerate_images, scenes[:, :8, :8], scenes[:, 0, 0], scenes[:0]):
        assert not len(duplicates.near(x, None, x, None)[0])


def test_memory_map_is_not_copied(tmp_path, scenes, monkeypatch):
    monkeypatch.setattr("keras_tricks._core.parallel.get_cpu_count", lambda: 2)  # Each thread holds a chunk.
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "uint8", (600, 128, 160, 3))
    x[:300] = x[300:] = scenes.repeat(4, axis=1).repeat(4, axis=2)
    tracemalloc.start()
    copies, _ = duplicates.near(x, np.arange(300), x, np.arange(300, 600))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(copies), peak < x.nbytes / 8) == (300, True)
