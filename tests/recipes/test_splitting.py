import numpy as np
import pytest

from keras_tricks import augment, recipes
from keras_tricks.data import DataWarning
from keras_tricks.recipes import splitting
from tests.support.arrays import create_random_images
from tests.support.recipes import create_setup

pytestmark = pytest.mark.any_backend


@pytest.mark.parametrize(
    ("image_count", "has_backbone", "seconds", "expected"),
    [
        (2000, False, None, 5),
        (2001, False, None, 3),
        (100, True, None, 3),
        (100, False, 30, 5),
        (100, False, 29, 3),
        (100, False, 11, 2),
    ],
)
def test_fold_count_matches_documented_thresholds(image_count, has_backbone, seconds, expected):
    assert splitting.select_fold_count(image_count, has_backbone, seconds) == expected


def test_text_labels_and_test_data_do_not_change_the_folds():
    x, y, class_names = create_random_images((50, 4, 4, 1)), np.arange(50) % 2, ["cat", "dog"]
    expected = create_setup(x[:40], y[:40], test_data=(x[40:], y[40:]))
    setup = create_setup(x[:40], np.array(class_names)[y[:40]])
    assert setup.task.class_names == class_names
    np.testing.assert_array_equal(setup.training.targets, expected.training.targets)
    for (training, _), (expected_training, _) in zip(setup.folds, expected.folds, strict=True):
        np.testing.assert_array_equal(training.indices, expected_training.indices)


@pytest.mark.parametrize(("class_size", "expected_sizes"), [(80, [20]), (93, [20]), (75, [30] * 5)])
def test_holdout_grows_to_avoid_cross_validation(class_size, expected_sizes):
    setup = create_setup(create_random_images((2 * class_size, 4, 4, 1)), np.arange(2 * class_size) % 2)
    assert [len(validation) for _, validation in setup.folds] == expected_sizes


def test_group_shared_by_user_splits_warns():
    x, y = create_random_images((40, 4, 4, 1)), np.arange(40) % 2
    groups = {"train": np.arange(20), "validation": np.arange(19, 39)}
    with pytest.warns(DataWarning, match="groups have both train and validation images.*'19'"):
        create_setup(x[:20], y[:20], validation_data=(x[20:], y[20:]), groups=groups)


@pytest.mark.parametrize(
    ("create_arguments", "message"),
    [
        (lambda x, y: {"x": x / 255}, "value_range"),
        (lambda x, y: {"x": np.where(x == 7, np.nan, x)}, "NaN"),
        (lambda x, y: {"x": np.moveaxis(x, -1, 1)}, "channels last"),
        (lambda x, y: {"y": 0 * y}, "two classes"),
        (lambda x, y: {"y": y - 1}, "integer|whole number"),
        (lambda x, y: {"y": y / 2}, "integer|whole number"),
        (lambda x, y: {"y": y[:50]}, "120 images, 50 labels"),
        (lambda x, y: {"y": np.ones((120, 3))}, "one-hot"),
        (lambda x, y: {"validation_data": (x, y + 1)}, "label 2"),
        (lambda x, y: {"validation_data": (x[:, :8], y)}, "shape"),
        (lambda x, y: {"epochs": 1, "seconds": 1}, "not both"),
        (lambda x, y: {"epochs": 0}, "epochs=0"),
        (lambda x, y: {"groups": y[:7]}, "120 images, 7 groups"),
        (lambda x, y: {"augment": augment.Augment([augment.RandomCrop(8)])}, "keep the size"),
    ],
)
def test_invalid_input_raises_before_training(stripes, create_arguments, message):
    x, y = stripes
    with pytest.raises(ValueError, match=message):
        recipes.train(**{"x": x, "y": y} | create_arguments(x, y))
