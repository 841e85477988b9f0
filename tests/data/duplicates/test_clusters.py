import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from keras_tricks.data import DataWarning, fit_folds, fold_indices, load_sample, split, split_indices
from keras_tricks.data.dataset import ImageDataset
from keras_tricks.recipes.splitting import create_folds
from tests.support.compression import compress_as_jpeg
from tests.support.recipes import create_setup

pytestmark = pytest.mark.any_backend

STORED_SPLITS = Path(__file__).parents[2] / "stored" / "v1" / "splits"


def resize_like(image, reference):
    return np.asarray(Image.fromarray(image).resize(reference.shape[1::-1], Image.Resampling.BILINEAR))


ALTERATIONS = [
    compress_as_jpeg,
    np.fliplr,
    lambda image: resize_like(resize_like(image, image[:24, :30]), image),
    lambda image: resize_like(image[3:, 4:], image),
    lambda image: (image * 1.2).clip(0, 255).astype("uint8"),
    lambda image: compress_as_jpeg(resize_like(np.fliplr(image)[2:-2, 2:-2], image)),
]


@pytest.fixture(scope="module")
def altered_dataset(scenes):
    """Return the images, their labels and their scene indices. Some copies have another label than their original."""
    scene_indices = np.concatenate([np.arange(120), np.arange(10 * len(ALTERATIONS)) % 20])
    x = np.stack(
        [
            *scenes[:120],
            *(alter(scenes[i]) for alter, i in zip(np.repeat(ALTERATIONS, 10), scene_indices[120:], strict=True)),
        ]
    )
    return x, (scene_indices + (np.arange(len(x)) > 170)) % 2, scene_indices


def create_recipe_folds(x, y, groups, **options):
    folds, _ = create_folds(ImageDataset.from_arrays(x, y, groups=groups), y, 0, **options)
    return [(training.indices, validation.indices) for training, validation in folds]


def split_with_indices(x, y, groups, **options):
    index_by_pixels = {image.tobytes(): index for index, image in enumerate(x)}
    parts = split(x, y, 0.3, groups, 0, **options)
    return [[[index_by_pixels[image.tobytes()] for image in images] for images, _ in parts]]


SPLITTERS = {
    "split": split_with_indices,
    "split_indices": lambda x, y, groups, **options: [split_indices(x, y, 0.3, groups, 0, **options)],
    "fold_indices": lambda x, y, groups, **options: fold_indices(x, y, 3, groups, 0, **options),
    "fit_folds": lambda x, y, groups, **options: fit_folds.create_folds({"x": x, "y": y}, 3, groups, 0, **options),
    "recipe": create_recipe_folds,
}


@pytest.mark.filterwarnings("error::keras_tricks.data.DataWarning")
@pytest.mark.parametrize("has_groups", [False, True])
@pytest.mark.parametrize("name", SPLITTERS)
def test_near_duplicates_are_not_divided(altered_dataset, name, has_groups):
    x, y, scene_indices = altered_dataset
    groups = np.arange(len(x)) % 130 if has_groups else None
    for training, validation in SPLITTERS[name](x, y, groups):
        assert not set(scene_indices[training]) & set(scene_indices[validation])
        assert groups is None or not set(groups[training]) & set(groups[validation])
        assert set(y[training]) == set(y[validation]) == {0, 1}


@pytest.mark.parametrize("name", SPLITTERS)
def test_splits_without_near_duplicate_grouping_match_stored_runs(name):
    stored = json.loads((STORED_SPLITS / "expected.json").read_text())
    with np.load(STORED_SPLITS / "data.npz") as arrays:
        x, y, groups = arrays["x"], arrays["y"], arrays["groups"]
    for key, case_groups in ((name, None), (f"{name} with groups", groups)):
        folds = SPLITTERS[name](x, y, case_groups, group_near_duplicates=False)
        assert [list(validation) for _, validation in folds] == stored[key]
    assert [list(validation) for _, validation in SPLITTERS[name](x, y, None)] != stored[name]


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.transpose(0, 3, 1, 2),
        lambda x: x / np.float32(255),
        lambda x: x.mean(axis=3) - 128,
        lambda x: {"age": np.arange(len(x))[:, None], "image": x},
    ],
    ids=["channels first", "unit range", "centered grayscale", "second input"],
)
def test_near_duplicates_are_found_in_any_input_format(altered_dataset, convert):
    x, y, scene_indices = altered_dataset
    for training, validation in fit_folds.create_folds({"x": convert(x), "y": y}, 3, None, 0):
        assert not set(scene_indices[training]) & set(scene_indices[validation])


@pytest.mark.filterwarnings("error::keras_tricks.data.DataWarning")
def test_dominant_cluster_of_copies_is_not_divided(scenes):
    noise = np.random.default_rng(0).normal(0, 3, (80, *scenes.shape[1:]))
    x, y = np.concatenate([scenes[0] + noise, scenes[1:61]]), np.repeat([0, 1], [100, 40])
    assert sorted(np.sum(validation < 80) for _, validation in fold_indices(x, y, 3, seed=0)) == [0, 0, 80]


def test_near_duplicates_cannot_link_all_groups_into_one(scenes):
    # Each of 20 patients has a copy of an image of the next.
    x, y = np.concatenate([scenes[:80], 0.9 * scenes[:80:4]]), np.arange(100) % 2
    groups = np.concatenate([np.arange(80) // 4, np.arange(1, 21) % 20])
    with pytest.warns(DataWarning, match="link most of the groups"):
        folds = fold_indices(x, y, 4, groups, seed=0)
    for training, validation in folds:
        assert 15 <= len(validation) <= 35
        assert not set(groups[training]) & set(groups[validation])


def create_panning_frames(scenes):
    """Return video frames that move by two pixels across a panorama."""
    panorama = np.concatenate(scenes, axis=1)
    return np.stack([panorama[:, left : left + 40] for left in range(0, panorama.shape[1] - 40, 2)])


@pytest.mark.filterwarnings("error::keras_tricks.data.DataWarning")
def test_each_video_stays_in_one_fold(scenes):
    x = np.concatenate([create_panning_frames(scenes[start : start + 2]) for start in range(0, 16, 2)])
    videos = np.arange(len(x)) // 20
    for training, validation in fold_indices(x, videos % 2, 4, seed=0):
        assert (len(validation), set(videos[training]) & set(videos[validation])) == (40, set())


def test_video_that_fills_class_is_divided_between_least_similar_frames(scenes):
    frames = np.concatenate([create_panning_frames(scenes[:4]), create_panning_frames(scenes[4:8])])
    x, y = np.concatenate([frames, 0.9 * frames]), np.arange(240) % 120 // 60
    with pytest.warns(DataWarning, match="240 images form sequences of near-duplicates"):
        training, validation = split_indices(x, y, 0.2, seed=0)
    assert np.bincount(y[validation]) == pytest.approx([24, 24], abs=4)
    assert not set(training % 120) & set(validation % 120)
    with pytest.warns(DataWarning, match="sequences of near-duplicates"):
        assert len(create_setup(x, y).warnings) == 1


@pytest.mark.filterwarnings("error::keras_tricks.data.DataWarning")
def test_lookalikes_give_balanced_folds():
    x, y = (array[:1500] for array in load_sample()[0])
    for _, validation in fold_indices(x, y, 5, seed=0):
        assert np.bincount(y[validation]) == pytest.approx(np.bincount(y) / 5, abs=3)


@pytest.mark.filterwarnings("error::keras_tricks.data.DataWarning")
@pytest.mark.parametrize(("image_count", "seed"), [(200, 2), (300, 1), (300, 2)])
def test_chain_of_lookalikes_is_divided_without_a_warning(image_count, seed):
    indices = np.random.default_rng(seed).permutation(6000)[:image_count]  # Most of one class forms a chain.
    x, y = (array[indices] for array in load_sample()[0])
    for _, validation in fold_indices(x, y, 3, seed=0):
        assert set(y[validation]) == set(range(10))


def test_constant_and_nan_images_are_split_normally(scenes):
    x = np.concatenate([np.ones((20, 32, 40, 3)) * np.arange(20)[:, None, None, None], scenes[:20]])
    x[-1, 0, 0], x[-2, 0, 0] = np.nan, np.inf
    for subset in (slice(20), slice(None), slice(20, 22)):
        assert len(split_indices(x[subset], np.zeros(40, int)[subset], 0.5, seed=0)[1]) == len(x[subset]) / 2
