"""`train`: from labeled images to a trained, calibrated and evaluated model."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from keras_tricks.augment import Augment
from keras_tricks.data.images.preparation import Preparation
from keras_tricks.recipes import cross_validation, evaluation, run_directory, splitting
from keras_tricks.recipes.backbone_loading import load_backbone
from keras_tricks.recipes.config import AUTO_BACKBONE, Backbone, TrainConfig
from keras_tricks.recipes.from_scratch.trainer import FromScratchTrainer
from keras_tricks.recipes.pretrained import PretrainedTrainer
from keras_tricks.recipes.run import Interrupted, Run
from keras_tricks.recipes.trainer import Trainer


def train(
    x: Any,
    y: Any,
    *,
    epochs: int | None = None,
    seconds: float | None = None,
    validation_data: tuple[Any, Any] | None = None,
    test_data: tuple[Any, Any] | None = None,
    class_names: Sequence[str] | None = None,
    backbone: Backbone = AUTO_BACKBONE,
    strategy: str = "auto",
    resolution: int | None = None,
    ensemble: int = 1,
    augment: Augment | None = None,
    groups: Any = None,
    refit: bool = False,
    seed: int | None = None,
    verbose: bool = True,
    resume_directory: str | os.PathLike[str] | None = None,
    fit: str | Preparation | None = None,
    files: Mapping[str, Sequence[str]] | None = None,
    cache: bool = True,
) -> Run:
    """Train an image classifier on a pretrained backbone or from scratch, then calibrate and evaluate it.

    A network from scratch is sized for the data and the budget. The model is that of the last step.

    Args:
        x: Raw 0-255 images, channels last. A memory map is not copied.
        y: A class index, a class name or a one-hot vector for each image.
        epochs: The epochs of each model. By default 6 to 24, more for fewer images.
        seconds: A time budget, instead of `epochs`. It covers the whole call, except for downloads.
        validation_data: `(x_val, y_val)`. By default about 10% of each class is held out, or about 2,000 images if that
            is fewer. If a class would then have fewer than ten validation images, the scores come from
            cross-validation, and the final model is trained on all images.
        test_data: `(x_test, y_test)`. It is scored once, at the end, and selects nothing.
        class_names: The name of each class, in the order of the class indices.
        backbone: `"auto"` chooses from the data, the budget and the machine's speed, and states why in
            `settings["backbone_reason"]`. For photographs it downloads pretrained weights once, and without a
            connection it warns and trains from scratch. None always trains from scratch. Anything else is a name, a
            file or a model for `finetune.load_backbone`.
        strategy: What is trained on a backbone, as in `finetune.fine_tune`. `epochs` has no effect on a linear probe.
        resolution: The height and width at which a backbone runs, up to four times the images' own. A network with a
            fixed input size keeps that.
        ensemble: The number of models to train and average, at most 100. They share `seconds`, and fewer are
            trained, with a warning, if it is too short. A linear probe is deterministic, so it is trained once.
        augment: A policy to use unchanged, instead of the default one. It must preserve the image size.
        groups: One value for each image, such as its patient. No split divides a group. A dict holds the groups
            of several splits, under `"train"`, `"validation"` and `"test"`.
        refit: Whether to train a final model on the training and validation images. Both models share `seconds`.
        seed: Makes a run with a fixed number of epochs reproducible. It is also set as Keras's global seed.
        verbose: Whether to print progress.
        resume_directory: Where to store checkpoints, so that the same call resumes after an interruption.
        fit: How `keras-tricks predict` and exports prepare image files: `"crop"`, `"pad"`, `"stretch"` or a
            `Folder.preparation`. By default as `data.load_folder` prepared `x`, and `"stretch"` for other arrays.
        files: The file names of the images under `"train"`, `"validation"` and `"test"`, for warnings and the
            report. Absolute paths are made relative to their common directory.
        cache: Whether a backbone's features are stored in the user's cache directory, for later runs.

    Returns:
        The model with its scores, curves and settings. `Run.save` writes it to a directory.

    Raises:
        ValueError: If an argument is invalid, or training diverges.
        Interrupted: After Ctrl-C. It is a `KeyboardInterrupt` whose `run` is the result so far.
        resume.OtherRunError: If `resume_directory` is in use, or holds a run with other arguments or data.

    Examples:
        >>> x, y = np.random.default_rng(0).integers(0, 256, (24, 8, 8, 3), "uint8"), ["cat", "dog"] * 12
        >>> run = recipes.train(x[:16], y[:16], epochs=1, validation_data=(x[16:], y[16:]), verbose=False)
        >>> run.class_names, run.model.output_shape
        (['cat', 'dog'], (None, 2))
    """
    if epochs is not None and seconds is not None:
        raise ValueError(f"Pass `epochs` or `seconds`, not both. Received: epochs={epochs}, seconds={seconds}")
    config = TrainConfig(
        epochs=epochs,
        seconds=seconds,
        class_names=class_names,
        backbone=backbone,
        strategy=strategy,
        resolution=resolution,
        cache=cache,
        ensemble=ensemble,
        augment=augment,
        refit=refit,
        seed=seed,
        verbose=verbose,
        resume_directory=resume_directory,
        fit=fit,
    )
    splits = splitting.create_splits(
        x, y, validation_data=validation_data, test_data=test_data, groups=groups, files=files
    )
    return run_training(splits, config)


def run_training(splits: splitting.Splits, config: TrainConfig) -> Run:
    """Run every stage of training. `train` and the `keras-tricks train` command both call this."""
    start_time = config.compute_start_time()

    # 1. Load: validate the images and encode the targets.
    task, splits = splitting.encode_splits(splits, config)
    config.validate_augmentation(splits["train"].image_shape[:2])
    with run_directory.acquire_lock(config.resume_directory):
        backbone = load_backbone(
            splits, task, config, config.seconds and config.compute_deadline(start_time) - time.monotonic()
        )
        start_time += backbone.download_seconds

        # 2. Split: one holdout set, or cross-validation folds.
        recipe_arguments = {
            "recipe": "train",
            "epochs": config.epochs,
            "seconds": config.seconds,
            **backbone.request_arguments,
            "ensemble": config.ensemble,
            "augment": evaluation.describe_policy(config.augment),
        }
        setup = splitting.prepare_splits(splits, task, config, recipe_arguments)
        if config.verbose:
            splitting.log_data_summary(setup)
        backbone.announce(setup)

        # 3. Fit each fold, then the final model.
        if backbone.shared is None:
            trainer: Trainer = FromScratchTrainer(setup, config.augment, config.epochs, config.seconds_per_member)
        else:
            setup = backbone.shared.compute_features(setup, config.compute_deadline(start_time))
            trainer = PretrainedTrainer(setup, backbone.shared, config.augment, config.epochs)
        result = cross_validation.fit_folds(setup, trainer, config.ensemble, config.seconds, start_time)
        backbone.check_budget(setup, config.seconds, result.start_time)

        # 4. Evaluate. The caller writes the result, with `Run.save` or through a `Workflow`.
        recipe_settings = {"budget_seconds": config.seconds, **backbone.settings}
        run = evaluation.calibrate_and_evaluate(setup, result, recipe_settings)
    if not run.finished:
        raise Interrupted(run)
    return run
