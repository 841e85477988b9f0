"""From trained models to a `Run`: calibration, scores and findings."""

import dataclasses
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_tricks.augment import Augment
from keras_tricks.augment.visualization import create_preview_grid
from keras_tricks.data.dataset import ImageDataset
from keras_tricks.diagnostics import Finding, Findings, diagnose, read_history
from keras_tricks.diagnostics.curves import generalization_rules
from keras_tricks.diagnostics.curves.training_curves import TrainingCurves
from keras_tricks.diagnostics.findings import merge_findings
from keras_tricks.diagnostics.reporting import Evaluation, Section
from keras_tricks.ensemble import Ensemble
from keras_tricks.metrics.scores import Score
from keras_tricks.recipes.cross_validation import CrossValidationResult
from keras_tricks.recipes.run import Run
from keras_tricks.recipes.trainer import FitResult, TrainingSetup
from keras_tricks.tasks import imbalance

PREVIEW_IMAGE_COUNT, PREVIEW_DRAW_COUNT = 6, 9  # Rows and columns of the report's augmentation preview.
MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE = 4, 32  # Images that a run stores for verifying exports.
MAX_SAMPLE_VALUES = 1 << 21  # Keeps `sample.npz` under 2 MB, unless `MIN_SAMPLE_SIZE` images are larger.

# The advice of `diagnose` concerns the optimizer and callbacks, which a recipe's user does not control. Findings with
# other codes concern the schedule and the batch size, which the recipe sets deliberately, so they are dropped.
ADVICE_BY_CODE = {
    **dict.fromkeys(("too_short", "still_improving", "underfitting"), "Give it more time or more epochs."),
    **dict.fromkeys(("diverged", "lr_too_high", "lr_too_low"), "`tune` searches for a better learning rate."),
    "overfitting": "Add images, or start from a pretrained backbone.",
    **dict.fromkeys(
        ("bad_init", "not_learning"),
        "Check that the labels belong to the images. If they do, try more time or a pretrained backbone.",
    ),
}


def calibrate_and_evaluate(
    setup: TrainingSetup,
    result: CrossValidationResult,
    recipe_settings: Mapping[str, Any],
    sections: Sequence[Section] = (),
) -> Run:
    """Calibrate the members of `result` in place, score their mean prediction, and return the run.

    Args:
        setup: The data and the task.
        result: The trained models. The run gets the first fold's curves, and the first member's settings.
        recipe_settings: Additional entries of `Run.settings`.
        sections: Additional sections of the report.
    """
    task, first_member = setup.task, result.members[0]
    models = [member.model for member in result.members]
    temperature = task.calibrate_models(models, result.validation.selected_targets, result.predictions)
    datasets = {"validation": result.validation}
    predictions = {"validation": [task.apply_temperature(member, temperature) for member in result.predictions]}
    if setup.test:
        datasets["test"] = setup.test
        predictions["test"] = [member.predict(setup.test) for member in result.members]

    def compute_scores(metric: str, member_slice: slice = slice(None)) -> dict[str, Score]:
        return {
            name: task.compute_score(
                dataset.selected_targets,
                np.mean(predictions[name][member_slice], axis=0),
                metric=metric,
                groups=dataset.selected_groups,
                used_for_selection=name == "validation" and result.first_fit.used_validation,
                fold_count=result.fold_count if name == "validation" else 1,
            )
            for name, dataset in datasets.items()
        }

    member_indices = range(len(models)) if len(models) > 1 else ()
    evaluation = _analyze_errors(result, np.mean(predictions["validation"], axis=0), task.class_names)
    settings = _collect_settings(setup, result, recipe_settings)
    imbalance_summary = None
    if task.is_imbalanced:
        # `targets`, not `selected_targets`: the counts describe the user's training data before the split.
        class_counts = np.bincount(setup.training.targets)
        imbalance_summary = imbalance.summarize_imbalance(class_counts) | {"accuracy": compute_scores("accuracy")}
    return Run(
        model=_create_serving_model(models),
        history=result.first_fit.history,
        class_names=task.class_names,
        scores=compute_scores(task.metric),
        scored=_describe_scored_model(setup, result, settings["training_images"]),
        member_scores=[compute_scores(task.metric, slice(index, index + 1)) for index in member_indices],
        findings=collect_findings(result.first_fit, evaluation),
        evaluation=evaluation,
        settings=settings,
        temperature=temperature,
        priors=task.compute_assumed_priors(result.training.selected_targets).tolist(),
        augmented_batch=first_member.policy and _preview_augmentation(first_member.policy, setup),
        sample=_select_export_sample(result.validation),
        finished=all(member.finished for member in result.members),
        warnings=setup.warnings,
        left_out=first_member.excluded_augmentations,
        imbalance=imbalance_summary,
        sections=sections,
        preparation=setup.preparation,
        seconds=time.monotonic() - result.start_time,
    )


def collect_findings(fit_result: FitResult, evaluation: Evaluation) -> Findings:
    """Return the findings from the curves of `fit_result` and from the validation predictions."""
    findings = _diagnose_curves(fit_result, len(evaluation.class_names))
    if fit_result.finished and (chance_finding := evaluation.detect_chance_accuracy()):
        findings.append(chance_finding)
    return Findings(merge_findings([*findings, *evaluation.findings]))


def describe_policy(policy: Augment | None) -> list[str] | None:
    """Return the JSON form of `policy` that `run.json` and `request.json` store."""
    return None if policy is None else [repr(transform) for transform in policy.transforms]


def _diagnose_curves(fit_result: FitResult, class_count: int) -> list[Finding]:
    if not (fit_result.finished and fit_result.history):
        return []
    if "strategy" in fit_result.settings:
        # Fine-tuning starts from a fitted head and restores its best epoch, so the curves' shapes indicate no fault.
        gap_finding = generalization_rules.detect_accuracy_gap(
            TrainingCurves(read_history(fit_result.history), class_count)
        )
        return [dataclasses.replace(gap_finding, advice="Add images or augmentation.")] if gap_finding else []
    return [
        dataclasses.replace(finding, advice=ADVICE_BY_CODE[finding.code])
        for finding in diagnose(fit_result.history, num_classes=class_count)
        if finding.code in ADVICE_BY_CODE
    ]


def _analyze_errors(result: CrossValidationResult, probabilities: np.ndarray, class_names: list[str]) -> Evaluation:
    """Analyze only the validation set: errors on the test set must not influence the next run."""
    dataset = result.validation
    return Evaluation.from_predictions(
        dataset.selected_targets,
        probabilities,
        dataset.read_images,
        class_names=class_names,
        files=dataset.selected_paths,
        split_name="validation" if result.fold_count == 1 else "out-of-fold",
        groups=dataset.selected_groups,
        chosen=result.first_fit.used_validation,
    )


def _collect_settings(
    setup: TrainingSetup, result: CrossValidationResult, recipe_settings: Mapping[str, Any]
) -> dict[str, Any]:
    member = result.members[0]
    return {
        "image_shape": list(setup.image_shape),
        "fit": setup.preparation.fit,
        "training_images": len(result.training),  # A trainer that had no time for all of them overrides this.
        "folds": result.fold_count,
        "refitted": result.is_refitted,
        "epochs": len(member.history.get("loss", [])),
        **recipe_settings,
        **member.settings,
        "augmentation": describe_policy(member.policy),
        "seed": setup.seed,
    }


def _describe_scored_model(setup: TrainingSetup, result: CrossValidationResult, used_image_count: int) -> str:
    if not result.is_refitted:
        return "The scores are those of the saved model."
    source = "that of an earlier model"
    if result.fold_count > 1:
        source = f"out of fold, from {result.fold_count} models that each excluded one fold"
    images = f"all {len(result.training):,} images"
    if used_image_count != len(result.training):
        images = f"the {used_image_count:,} of {len(result.training):,} images that there was time for"
    test_clause = ", and the test score is its own" if setup.test else ""
    return f"The validation score is {source}. The saved model was then trained on {images}{test_clause}."


def _preview_augmentation(policy: Augment, setup: TrainingSetup) -> np.ndarray:
    images = setup.training.sample_images(PREVIEW_IMAGE_COUNT)
    return create_preview_grid(policy, images, rows=PREVIEW_IMAGE_COUNT, draws=PREVIEW_DRAW_COUNT, seed=setup.seed)


def _select_export_sample(dataset: ImageDataset) -> np.ndarray:
    count = min(max(MAX_SAMPLE_VALUES // math.prod(dataset.image_shape), MIN_SAMPLE_SIZE), MAX_SAMPLE_SIZE)
    return dataset.sample_images(count)[:count]


def _create_serving_model(models: Sequence[keras.Model]) -> keras.Model:
    """Return the mean of `models` as an uncompiled `keras.Model`, which loads without this package."""
    plain_models = [keras.Model(model.input, model.output, name=model.name) for model in models]
    if len(plain_models) == 1:
        return plain_models[0]
    ensemble = Ensemble(plain_models)
    return keras.Model(ensemble.input, ensemble.output, name="ensemble")
