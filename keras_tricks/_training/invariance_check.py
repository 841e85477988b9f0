"""Statistical tests of whether a transform is label-preserving, on a model that was not trained with it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_tricks.data.dataset import ImageDataset

FLIP_NAME = "mirroring"  # A key of `Run.left_out` and of stored resume states.
VALIDATION_SAMPLE_SIZE, TRAINING_SAMPLE_SIZE = 1000, 120  # Images in a check.
MIN_IMAGES_PER_CLASS = 4  # In those samples.
MIN_Z_SCORE = 3  # Standard errors for a significant result.
# Fractions of the correct predictions. Any unseen transform costs a few, and any border holds some information.
MIN_CLASS_DROP, MIN_OVERALL_DROP, MIN_BORDER_DROP = 0.2, 0.1, 0.15
MIN_ZOOM_CONVERSION = 1 / 3  # Of a class's images, when their correct predictions move to one other class.
MIN_ACCURACY_ABOVE_CHANCE = 0.1  # Of balanced accuracy. Below it, the model can prove nothing.
MIN_AUC = 0.65  # Below this area under the ROC curve, two classes count as not separated.
MIN_RARE_AUC = 0.75  # The same for two rare classes.
RARE_CLASS_SIZE, RARE_CLASS_RATIO = 10, 3  # A rare class has fewer validation images, and the largest this many times.
NEAR_CHANCE_REASON = "the model is too close to chance to test whether it preserves the labels"


class PairedPredictions(NamedTuple):
    """A model's probabilities for some images, before and after a transform."""

    labels: np.ndarray
    original: np.ndarray
    transformed: np.ndarray

    def compute_correctness(self) -> tuple[np.ndarray, np.ndarray]:
        """Return whether each prediction is correct before the transform, and after it."""
        return self.original.argmax(axis=1) == self.labels, self.transformed.argmax(axis=1) == self.labels


class InvarianceResult(NamedTuple):
    """`is_invariant` is None while the model has not learned enough to decide."""

    is_invariant: bool | None
    reason: str = ""


def select_samples(validation: ImageDataset, training: ImageDataset) -> list[ImageDataset]:
    """Return the validation images and the training images of a check."""
    return [_sample_balanced(validation, VALIDATION_SAMPLE_SIZE), _sample_balanced(training, TRAINING_SAMPLE_SIZE)]


def remove_class_priors(probabilities: np.ndarray, class_counts: np.ndarray) -> np.ndarray:
    """Return probabilities under equal class priors. Otherwise a rare class would never be predicted."""
    odds = probabilities / np.where(class_counts, class_counts, class_counts.max())
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def check_invariance(
    validation: PairedPredictions, training: PairedPredictions, class_names: Sequence[str]
) -> InvarianceResult:
    """Return whether the labels are invariant under the transform."""
    combined = _concatenate_predictions(validation, training)
    for reason in (
        *_find_swapped_classes(combined, class_names),
        *_find_reversed_rankings(combined, class_names),
        *_find_accuracy_drops(validation, class_names),
    ):
        return InvarianceResult(False, reason)
    return _check_conclusiveness(validation, combined, class_names)


def check_crop_invariance(
    validation: PairedPredictions, training: PairedPredictions, class_names: Sequence[str]
) -> InvarianceResult:
    """Return whether the classes stay distinguishable under a transform that erases the images' border."""
    combined = _concatenate_predictions(validation, training)
    for reason in _find_pairwise_drops(combined, len(validation.labels), class_names):
        return InvarianceResult(False, reason)
    return _check_conclusiveness(validation, combined, class_names)


def _sample_balanced(dataset: ImageDataset, image_count: int) -> ImageDataset:
    """Select about `image_count` evenly spaced images, with the same number from each class that has enough."""
    labels = dataset.selected_targets
    _, class_sizes = np.unique(labels, return_counts=True)
    positions_by_class = np.split(np.argsort(labels, kind="stable"), np.cumsum(class_sizes)[:-1])
    quota = max(image_count // len(positions_by_class), MIN_IMAGES_PER_CLASS)
    selected = [positions[:: max(len(positions) // quota, 1)][:quota] for positions in positions_by_class]
    return dataset.select_positions(np.concatenate(selected))


def check_zoom_invariance(
    validation: PairedPredictions, training: PairedPredictions, class_names: Sequence[str]
) -> InvarianceResult:
    """Return whether a strong zoom turns no class into another, as it would a small object or a local defect.

    Scattered errors do not count, since a model that has seen only one scale makes many on any images.
    """
    combined = _concatenate_predictions(validation, training)
    for reason in _find_converted_classes(combined, class_names):
        return InvarianceResult(False, reason)
    return _check_conclusiveness(validation, combined, class_names)


def _concatenate_predictions(first: PairedPredictions, second: PairedPredictions) -> PairedPredictions:
    return PairedPredictions(*map(np.concatenate, zip(first, second, strict=True)))


def _check_conclusiveness(
    validation: PairedPredictions, combined: PairedPredictions, class_names: Sequence[str]
) -> InvarianceResult:
    for reason in (
        *_find_unlearned_classes(validation, class_names),
        *_find_confused_rare_classes(validation.labels, combined, class_names),
    ):
        return InvarianceResult(None, reason)
    return InvarianceResult(True)


def _find_swapped_classes(predictions: PairedPredictions, class_names: Sequence[str]) -> Iterator[str]:
    """Training images count too, which covers rare classes. A model that only memorized them swaps nothing."""
    labels, transformed_classes = predictions.labels, predictions.transformed.argmax(axis=1)
    was_correct, _ = predictions.compute_correctness()
    majority_class_by_label = {}
    for label in np.unique(labels[was_correct]):
        counts = np.bincount(transformed_classes[was_correct & (labels == label)])
        if counts.max() > max(counts.sum() / 2, 2):
            majority_class_by_label[label] = int(counts.argmax())
    for label, other in majority_class_by_label.items():
        if label < other and majority_class_by_label.get(other) == label:
            yield _describe_swap(class_names[label], class_names[other])


def _find_converted_classes(predictions: PairedPredictions, class_names: Sequence[str]) -> Iterator[str]:
    """Unlike a swap, a conversion has one direction. A count above `MIN_Z_SCORE**2` passes the sign test.

    A weak model's predictions shift for any reason, so the converted fraction must also exceed its error rate.
    """
    labels, transformed_classes = predictions.labels, predictions.transformed.argmax(axis=1)
    was_correct, is_correct = predictions.compute_correctness()
    min_fraction = max(MIN_ZOOM_CONVERSION, 1 - was_correct.mean())
    for label in np.unique(labels[was_correct & ~is_correct]):
        mask = labels == label
        counts = np.bincount(transformed_classes[mask & was_correct & ~is_correct])
        if counts.max() > max(MIN_Z_SCORE**2, min_fraction * mask.sum()):
            yield _describe_swap(class_names[label], class_names[int(counts.argmax())])


def _find_reversed_rankings(predictions: PairedPredictions, class_names: Sequence[str]) -> Iterator[str]:
    """A model ranks two classes correctly long before it classifies them correctly, so this finds a swap sooner."""
    labels, original, transformed = predictions
    counts, probability_shifts = np.bincount(labels, minlength=len(class_names)), transformed - original
    for label in np.flatnonzero(counts).tolist():
        other = int(probability_shifts[labels == label].sum(axis=0).argmax())
        if other != label and counts[other]:
            standard_error = np.sqrt((counts[label] + counts[other] + 1) / (12 * counts[label] * counts[other]))
            is_reversed = _compute_auc(labels, transformed, label, other) < 0.5 - MIN_Z_SCORE * standard_error
            if is_reversed and _compute_auc(labels, original, label, other) >= MIN_AUC:
                yield _describe_swap(class_names[label], class_names[other])


def _find_accuracy_drops(predictions: PairedPredictions, class_names: Sequence[str]) -> Iterator[str]:
    """Apply the sign test to each class, and to all classes."""
    was_correct, is_correct = predictions.compute_correctness()
    for label in np.unique(predictions.labels):
        mask = predictions.labels == label
        yield from _run_sign_test(repr(class_names[label]), was_correct[mask], is_correct[mask], MIN_CLASS_DROP)
    yield from _run_sign_test("the classes", was_correct, is_correct, MIN_OVERALL_DROP)


def _find_pairwise_drops(
    predictions: PairedPredictions, validation_count: int, class_names: Sequence[str]
) -> Iterator[str]:
    """Apply the sign test to each class together with the class that takes its predictions, and to all classes.

    Within a pair, the losses and gains from a shifted decision boundary cancel. Training images add statistical power,
    but they may be memorized, so the first `validation_count` images must show the drop too.
    """
    labels, transformed_classes = predictions.labels, predictions.transformed.argmax(axis=1)
    was_correct, is_correct = predictions.compute_correctness()
    is_new_error, mask_by_pair = was_correct & ~is_correct, {}
    for label in np.unique(labels[is_new_error]):
        other = int(np.bincount(transformed_classes[is_new_error & (labels == label)]).argmax())
        mask_by_pair[f"{class_names[label]!r} from {class_names[other]!r}"] = np.isin(labels, [label, other])
    mask_by_pair["the classes"] = np.ones(len(labels), bool)
    for pair, mask in mask_by_pair.items():
        subject, validation_mask = f"what distinguishes {pair}", mask & (np.arange(len(mask)) < validation_count)
        yield from _run_sign_test(subject, was_correct[validation_mask], is_correct[validation_mask], MIN_BORDER_DROP)
        if is_correct[validation_mask].sum() <= (1 - MIN_BORDER_DROP) * was_correct[validation_mask].sum():
            yield from _run_sign_test(subject, was_correct[mask], is_correct[mask], MIN_BORDER_DROP)


def _run_sign_test(subject: str, was_correct: np.ndarray, is_correct: np.ndarray, min_drop: float) -> Iterator[str]:
    """Yield a reason if significantly fewer predictions are correct after a transform than before it."""
    count_before, count_after = was_correct.sum(), is_correct.sum()
    standard_error = np.sqrt(np.sum(was_correct != is_correct))
    if count_before - count_after > max(MIN_Z_SCORE * standard_error, min_drop * count_before):
        yield f"it hides {subject} (correct predictions fall from {count_before:,} to {count_after:,})"


def _find_unlearned_classes(predictions: PairedPredictions, class_names: Sequence[str]) -> Iterator[str]:
    """Two classes that the model confuses may differ in exactly what the transform would remove."""
    labels, predicted_classes = predictions.labels, predictions.original.argmax(axis=1)
    present_classes = np.unique(labels)
    balanced_accuracy = np.mean([np.mean(predicted_classes[labels == label] == label) for label in present_classes])
    if balanced_accuracy < 1 / len(class_names) + MIN_ACCURACY_ABOVE_CHANCE:
        yield NEAR_CHANCE_REASON
    for label in present_classes:
        confusion = predictions.original[labels == label].sum(axis=0)
        confusion[label] = -1
        other = confusion.argmax()
        is_confused_pair = other in present_classes and all(
            np.isin(predicted_classes[labels == member], [label, other]).mean() >= 0.5 for member in (label, other)
        )
        if is_confused_pair and _compute_auc(labels, predictions.original, label, other) < MIN_AUC:
            yield _describe_confusion(class_names[label], class_names[other])


def _find_confused_rare_classes(
    validation_labels: np.ndarray, predictions: PairedPredictions, class_names: Sequence[str]
) -> Iterator[str]:
    """Few images cannot prove harm, so two similar rare classes must be shown to stay separated."""
    labels, _, transformed = predictions
    counts = np.bincount(validation_labels, minlength=len(class_names))
    rare_classes = np.flatnonzero((counts < RARE_CLASS_SIZE) & (RARE_CLASS_RATIO * counts <= counts.max()))
    top_classes_by_label = {
        label: np.argsort(transformed[labels == label].sum(axis=0))[-3:]
        for label in np.intersect1d(rare_classes, labels)
    }
    for label, top_classes in top_classes_by_label.items():
        for other in top_classes:
            is_mutual = label < other and label in top_classes_by_label.get(other, ())
            if is_mutual and _compute_auc(labels, transformed, label, other) < MIN_RARE_AUC:
                yield _describe_confusion(class_names[label], class_names[other])


def _describe_swap(class_name: str, other_name: str) -> str:
    return f"it turns {class_name!r} into {other_name!r}"


def _describe_confusion(class_name: str, other_name: str) -> str:
    return f"it might remove what distinguishes {class_name!r} from {other_name!r}"


def _compute_auc(labels: np.ndarray, probabilities: np.ndarray, positive_class: int, negative_class: int) -> float:
    """Return the area under the ROC curve of the two classes' log-odds."""
    log_odds = np.subtract(*np.log(probabilities[:, [positive_class, negative_class]].clip(1e-30)).T)
    return float(np.mean(log_odds[labels == positive_class, None] > log_odds[labels == negative_class]))
