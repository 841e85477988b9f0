"""Validates a recipe's data, and splits it into a holdout set or cross-validation folds."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_tricks._core import console, seeding
from keras_tricks.data import data_warning, duplicates
from keras_tricks.data.dataset import ImageDataset, concatenate_datasets, validate_raw_images
from keras_tricks.data.duplicates.clusters import find_clusters
from keras_tricks.data.images.prepared_images import resolve_preparation
from keras_tricks.data.splitting import create_cluster_folds, split_clusters
from keras_tricks.recipes import leakage, relative_paths, resume_state
from keras_tricks.recipes.config import TrainConfig
from keras_tricks.recipes.trainer import MAX_FOLD_COUNT, Fold, TrainingSetup
from keras_tricks.tasks import Classification

type Splits = Mapping[str, ImageDataset]  # "train", and optionally "validation" and "test", in that order.

VALIDATION_FRACTION = 0.1
MAX_VALIDATION_FRACTION = 0.125  # Up to this is held out if it avoids cross-validation, which costs half the time.
SUFFICIENT_VALIDATION_SIZE = 2000  # Images. More would narrow the confidence interval only slightly.
MIN_VALIDATION_CLASS_SIZE = 10  # Images. With fewer in a class, model selection is dominated by noise.
MAX_IMAGES_FOR_FIVE_FOLDS = 2000  # With more, time limits a model, and three folds are accurate enough.
MIN_SECONDS_FOR_THREE_FOLDS = 12  # With a smaller budget, each model would get too few steps.
MIN_SECONDS_FOR_FIVE_FOLDS = 30  # Likewise.
MAX_LISTED_CLASSES = 12  # Keeps the summary of the data on about one line.


def create_splits(
    x: Any,
    y: Any,
    *,
    validation_data: tuple[Any, Any] | None = None,
    test_data: tuple[Any, Any] | None = None,
    groups: Any = None,
    files: Mapping[str, Sequence[str]] | None = None,
) -> Splits:
    """Wrap the data arguments of `train` in one `ImageDataset` per split, without copying the images."""
    groups_by_split = groups if isinstance(groups, Mapping) else {"train": groups}
    splits = {}
    for name, arrays in {"train": (x, y), "validation": validation_data, "test": test_data}.items():
        if arrays:
            images, labels = arrays
            dataset = ImageDataset.from_arrays(images, labels, paths=(files or {}).get(name))
            splits[name] = dataclasses.replace(dataset, groups=_flatten_groups(groups_by_split.get(name), len(dataset)))
    return splits


def encode_splits(splits: Splits, config: TrainConfig) -> tuple[Classification, Splits]:
    """Infer the task, and return it with `splits` in the form that trainers take.

    That form has validated channels-last images, encoded targets, string groups, relative paths and a preparation.
    """
    training = splits["train"]
    task = Classification.from_labels(training.targets, config.class_names)
    images = {"train": validate_raw_images(training.images)}
    image_shape = images["train"].shape[1:]
    others = {name: dataset.images for name, dataset in splits.items() if name != "train"}
    images |= {name: validate_raw_images(array, image_shape) for name, array in others.items()}
    arguments_by_name = {f"{name}_data": array for name, array in others.items()}
    preparation = resolve_preparation(training.images, config.fit, image_shape, **arguments_by_name)
    paths = relative_paths.make_files_relative(
        {name: dataset.paths for name, dataset in splits.items() if dataset.paths is not None}
    )
    return task, {
        name: ImageDataset.from_arrays(
            images[name],
            task.encode_targets(dataset.targets),
            groups=_flatten_groups(dataset.groups, len(dataset)),
            paths=paths.get(name),
            preparation=preparation,
        )
        for name, dataset in splits.items()
    }


def prepare_splits(
    splits: Splits, task: Classification, config: TrainConfig, recipe_arguments: Mapping[str, Any]
) -> TrainingSetup:
    """Create the folds, warn about data leakage, and start or resume the run in `config.resume_directory`.

    Args:
        splits: The result of `encode_splits`.
        task: The result of `encode_splits`.
        config: The run's arguments.
        recipe_arguments: JSON values that must be equal for a run to be resumed. `"backbone"` is its name or None.
    """
    training, preparation = splits["train"], splits["train"].preparation
    assert preparation is not None
    resume_directory = None if config.resume_directory is None else Path(config.resume_directory)
    request_arguments = {
        **recipe_arguments,
        "seed": config.seed,
        "fit": preparation.fit,
        "image_shape": list(training.image_shape),
        "classes": task.class_names,
        "refit": config.refit,
        "preparation_version": preparation.version,
    }
    fingerprints = resume_state.compute_fingerprints(splits) if resume_directory else {}
    request = resume_state.Request(request_arguments, seeding.resolve_seed(config.seed), fingerprints)
    stored_request = resume_state.read_matching_request(resume_directory, request) if resume_directory else None
    request = stored_request or request

    if "validation" in splits:
        folds, split_warning = [(training, splits["validation"])], None
        refit_dataset = concatenate_datasets(*folds[0]) if config.refit else None
    else:
        folds, split_warning = create_folds(
            training,
            task.get_strata(training.targets),
            request.seed,
            select_fold_count(len(training), recipe_arguments.get("backbone") is not None, config.seconds_per_member),
            group_near_duplicates=request.format_version > 1,
        )
        is_probe = recipe_arguments.get("strategy") == "probe"  # Its refit needs no further features.
        refit_dataset = training if config.refit or len(folds) > 1 or is_probe else None

    warnings = [
        *leakage.check_data_leakage(splits),
        *([split_warning] if split_warning else []),
        *leakage.check_class_coverage(splits, folds, task.class_names),
    ]
    for message in warnings:
        data_warning.issue_warning(message)
    if resume_directory and stored_request is None:
        resume_state.write_request(resume_directory, request)
    return TrainingSetup(
        folds=folds,
        refit_dataset=refit_dataset,
        test=splits.get("test"),
        task=task,
        seed=request.seed,
        preparation=preparation,
        warnings=warnings,
        verbose=config.verbose,
        resume_directory=resume_directory,
    )


def select_fold_count(image_count: int, has_backbone: bool, seconds: float | None) -> int:
    """Return the number of folds to use if cross-validation is needed: fewer where each one is expensive."""
    if seconds is not None and seconds < MIN_SECONDS_FOR_THREE_FOLDS:
        return 2
    is_short_budget = seconds is not None and seconds < MIN_SECONDS_FOR_FIVE_FOLDS
    return 3 if is_short_budget or has_backbone or image_count > MAX_IMAGES_FOR_FIVE_FOLDS else MAX_FOLD_COUNT


def create_folds(
    dataset: ImageDataset,
    strata: np.ndarray,
    seed: int,
    max_fold_count: int = MAX_FOLD_COUNT,
    *,
    group_near_duplicates: bool = True,
) -> tuple[list[Fold], str | None]:
    """Create one holdout split if it has enough validation images in each stratum, and otherwise several folds.

    Args:
        dataset: It must select all of its rows.
        strata: The stratum of each image, such as its class.
        seed: The seed of the split.
        max_fold_count: Fewer folds are used if there are too few distinct images or groups.
        group_near_duplicates: False gives the folds of runs that the first release stored.

    Returns:
        The folds, and a warning if they had to separate near-duplicates.
    """
    stratum_sizes = np.bincount(strata)
    min_size = stratum_sizes[stratum_sizes > 0].min()
    sufficient_fraction = max(SUFFICIENT_VALIDATION_SIZE / len(strata), 2 * MIN_VALIDATION_CLASS_SIZE / min_size)
    fraction = min(VALIDATION_FRACTION, sufficient_fraction)
    clusters, warning = duplicates.exact.find_first_occurrences(dataset.images), None
    if group_near_duplicates:
        clusters, warning = find_clusters(dataset.images, strata, clusters, groups=dataset.groups)
        if fraction < (required_fraction := MIN_VALIDATION_CLASS_SIZE / min_size) <= MAX_VALIDATION_FRACTION:
            fraction = required_fraction
    holdout = split_clusters(clusters, strata, fraction, dataset.groups, seed)
    index_pairs = [holdout]
    if _needs_cross_validation(strata, dataset.groups, holdout[1]):
        index_pairs = _create_fold_indices(clusters, strata, dataset.groups, max_fold_count, seed) or index_pairs
    dataset = dataclasses.replace(dataset, clusters=clusters)
    folds = [(dataset.with_indices(training), dataset.with_indices(validation)) for training, validation in index_pairs]
    return folds, warning


def log_data_summary(setup: TrainingSetup) -> None:
    """Print the classes and their sizes, which shows early if the wrong directories were read as classes."""
    dataset, class_names = setup.refit_dataset or setup.training, setup.task.class_names
    counts = setup.task.count_classes(dataset.selected_targets)
    entries = [f"{name!r} {count:,}" for name, count in zip(class_names[:MAX_LISTED_CLASSES], counts, strict=False)]
    console.log_info(
        f"Training on {len(dataset):,} images of {'×'.join(map(str, setup.image_shape))} in {len(class_names):,} "
        f"classes: {', '.join(entries)}{', ...' if len(entries) < len(class_names) else ''}"
    )
    if len(setup.folds) > 1:
        console.log_info(
            f"A validation split would have fewer than {MIN_VALIDATION_CLASS_SIZE} images of a class, "
            f"so the scores come from {len(setup.folds)}-fold cross-validation."
        )


def _flatten_groups(groups: Any, image_count: int) -> np.ndarray | None:
    if groups is None:
        return None
    if np.size(groups) != image_count:
        raise ValueError(
            f"There must be one group for each image. Received: {image_count} images, {np.size(groups)} groups"
        )
    return np.ravel(groups).astype(str)


def _needs_cross_validation(strata: np.ndarray, groups: np.ndarray | None, validation_indices: np.ndarray) -> bool:
    validation_sizes = np.bincount(strata[validation_indices], minlength=strata.max() + 1)
    if validation_sizes[validation_sizes > 0].min() < MIN_VALIDATION_CLASS_SIZE:
        return True
    # Folds help a stratum without validation images only if it has several groups.
    absent_strata = np.flatnonzero(validation_sizes == 0)
    return groups is not None and any(len(np.unique(groups[strata == stratum])) > 1 for stratum in absent_strata)


def _create_fold_indices(
    clusters: np.ndarray, strata: np.ndarray, groups: np.ndarray | None, max_fold_count: int, seed: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the training and validation indices of as many folds as possible, or [] if two are impossible."""
    for fold_count in range(max_fold_count, 1, -1):
        try:
            candidates = create_cluster_folds(clusters, strata, fold_count, groups, seed)
        except ValueError:  # Fewer distinct images or groups than folds.
            continue
        index_pairs = []
        for training, validation in candidates:
            # A stratum that has no training image moves to the training set, along with its groups.
            stays = np.isin(strata[validation], strata[training])
            if groups is not None:
                stays &= ~np.isin(groups[validation], groups[validation[~stays]])
            if stays.any():
                index_pairs.append((np.setdiff1d(np.arange(len(strata)), validation[stays]), validation[stays]))
        return index_pairs
    return []
