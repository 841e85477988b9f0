import numpy as np
import pytest

from keras_tricks._training.invariance_check import (
    PairedPredictions,
    check_crop_invariance,
    check_invariance,
    check_zoom_invariance,
)

pytestmark = pytest.mark.any_backend
CLASS_NAMES = ["left", "right", "up", "down"]


def create_probabilities(classes, confidence=0.97):
    return (
        np.eye(4)[classes] * confidence
        + (1 - confidence) / 4
        + np.random.default_rng(0).random((len(classes), 4)) / 1000
    )


LABELS = np.repeat(np.arange(4), 30)
ALL_CORRECT = PairedPredictions(LABELS, create_probabilities(LABELS), create_probabilities(LABELS))


def test_confused_classes_are_undecided():
    original = create_probabilities(LABELS)
    original[:60, :2] = 0.49 + np.random.default_rng(1).random((60, 2)) / 100
    result = check_invariance(PairedPredictions(LABELS, original, original), ALL_CORRECT, CLASS_NAMES)
    assert result == (None, "it might remove what distinguishes 'left' from 'right'")


def test_rare_swap_is_found_in_training_images():
    common = PairedPredictions(*(array[60:] for array in ALL_CORRECT))
    rare = np.repeat([0, 1], 4)
    assert (
        check_invariance(
            common, PairedPredictions(rare, create_probabilities(rare), create_probabilities(1 - rare)), CLASS_NAMES
        ).is_invariant
        is False
    )


def test_reversed_ranking_is_a_swap():
    original, transformed = create_probabilities(LABELS), create_probabilities(LABELS)
    original[:30, :2] = transformed[30:60, :2] = 0.8, 0.18
    original[30:60, :2] = transformed[:30, :2] = 0.6, 0.38
    predictions = PairedPredictions(LABELS, original, transformed)
    assert check_invariance(predictions, predictions, CLASS_NAMES) == (False, "it turns 'left' into 'right'")


@pytest.mark.parametrize(("stays_separated", "is_invariant"), [(True, True), (False, None)])
def test_similar_rare_classes_must_stay_separated(stays_separated, is_invariant):
    rare = np.repeat([0, 1], 6)
    original = create_probabilities(rare) / 2 + [0.25, 0.25, 0, 0]
    transformed = original if stays_separated else original[np.arange(12).reshape(2, 6).T.ravel()]
    assert (
        check_invariance(
            PairedPredictions(*(array[60:] for array in ALL_CORRECT)),
            PairedPredictions(rare, original, transformed),
            CLASS_NAMES,
        ).is_invariant
        is is_invariant
    )


def test_drop_on_memorized_images_is_ignored():
    random_classes = np.random.default_rng(0).integers(4, size=120)
    assert check_invariance(
        ALL_CORRECT,
        PairedPredictions(LABELS, create_probabilities(LABELS), create_probabilities(random_classes)),
        CLASS_NAMES,
    ).is_invariant


def test_border_drop_on_memorized_images_is_ignored():
    random_classes = np.random.default_rng(0).integers(4, size=120)
    assert check_crop_invariance(
        ALL_CORRECT,
        PairedPredictions(LABELS, create_probabilities(LABELS), create_probabilities(random_classes)),
        CLASS_NAMES,
    ).is_invariant


def test_memorized_images_do_not_mask_border_class():
    validation = PairedPredictions(
        LABELS, create_probabilities(LABELS), create_probabilities(np.where(np.arange(120) // 12 == 3, 0, LABELS))
    )
    memorized = PairedPredictions(*(np.concatenate([array] * 4) for array in ALL_CORRECT))
    assert check_crop_invariance(validation, memorized, CLASS_NAMES).is_invariant is False


def test_shifted_decision_boundary_allows_crops():
    """Class 1 loses 20 of its 30 correct predictions to class 0, which gains as many."""
    before, after = LABELS.copy(), LABELS.copy()
    before[:20], after[30:50] = 1, 0
    predictions = PairedPredictions(LABELS, create_probabilities(before), create_probabilities(after))
    assert check_crop_invariance(predictions, predictions, CLASS_NAMES).is_invariant is not False


@pytest.mark.parametrize(("error_offsets", "expected"), [([1], False), ([1, 2, 3], True)], ids=["one_way", "scattered"])
def test_zoom_is_excluded_only_if_errors_go_to_one_class(error_offsets, expected):
    labels = np.repeat(np.arange(4), 60)
    zoomed_classes = labels.copy()
    zoomed_classes[:30] = np.resize(error_offsets, 30)
    predictions = PairedPredictions(labels, np.eye(4)[labels] * 0.96 + 0.01, np.eye(4)[zoomed_classes] * 0.96 + 0.01)
    assert check_zoom_invariance(predictions, predictions, list("abcd")).is_invariant == expected


def test_weak_model_does_not_exclude_zoom():
    labels, classes = np.repeat(np.arange(4), 60), np.arange(240) % 4
    classes[:30] = 0  # 37 of the 60 images of class 0 are correct, and 34% of all images.
    zoomed_classes = np.where(np.arange(240) < 30, 1, classes)
    predictions = PairedPredictions(labels, np.eye(4)[classes] * 0.96 + 0.01, np.eye(4)[zoomed_classes] * 0.96 + 0.01)
    assert check_zoom_invariance(predictions, predictions, list("abcd")).is_invariant is not False
