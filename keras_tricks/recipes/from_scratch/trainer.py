"""Trains a new network for each fold and ensemble member, with a single compilation."""

import dataclasses
import math
import time
from typing import Any

import keras
import numpy as np

from keras_tricks._core.backend import Tensor
from keras_tricks._core.fit.learning_rates import get_leaf_optimizers
from keras_tricks._core.model.state import assign_variables, snapshot_variables
from keras_tricks._training import fit
from keras_tricks._training.fit import FitSummary
from keras_tricks._training.prediction import create_forward_function
from keras_tricks.augment import Augment, RandomCrop, RandomFlip, Resize
from keras_tricks.callbacks import HardExamples, LearningRateSchedule
from keras_tricks.data import Batches
from keras_tricks.data.dataset import ImageDataset
from keras_tricks.optimizers import Muon
from keras_tricks.recipes.cross_validation import compute_fold_time_fractions
from keras_tricks.recipes.from_scratch import augmentation_gate as gate
from keras_tricks.recipes.from_scratch import auto_config, downscaling, hardware, model
from keras_tricks.recipes.from_scratch.auto_config import AutoConfig, HyperparameterOverrides
from keras_tricks.recipes.trainer import FitConfig, FitResult, TrainingSetup

UNLIMITED_EPOCHS = 1_000_000  # The time budget ends such a run.
MUON_MOMENTUM, MUON_ADAM_FRACTION = 0.5, 0.25
COMPILE_SECONDS = 1.5  # An estimate, for the first config.
FIT_OVERHEAD_SECONDS, EVALUATION_OVERHEAD_SECONDS = 0.5, 0.3  # Estimates, for each network.
WHITENING_SAMPLE_PIXELS, MIN_WHITENING_IMAGES = 1 << 17, 16  # The sample from which the stem is initialized.
MAX_VALIDATION_BATCH_SIZE = 256
WARMUP_SAMPLE_SIZE = 32  # Distinct images in the steps that are only timed.


class FromScratchTrainer:
    """The `Trainer` without a backbone. Construction configures and compiles the network.

    With neither `epochs` nor `seconds`, it uses the default number of epochs.

    Args:
        setup: The data and the task.
        policy: Replaces the recipe's augmentation. It sees the full-size images, and the crop to the network's input
            size follows it. Without it, large images are downscaled once, to the working resolution.
        epochs: Of each network.
        seconds: The time budget for all folds of one ensemble member.
        **fixed_settings: The fields of an `AutoConfig` that all trials of a search share. It is then not selected.

    Attributes:
        config: The selected hyperparameters.
        spec: The dimensions of the network.
    """

    def __init__(
        self,
        setup: TrainingSetup,
        policy: Augment | None,
        epochs: int | None,
        seconds: float | None,
        **fixed_settings: Any,
    ) -> None:
        keras.utils.set_random_seed(setup.seed % 2**32)  # Only once: it makes TensorFlow optimize every graph again.
        self._setup, self._hardware = setup, hardware.HardwareProfile.detect()
        default_epochs = UNLIMITED_EPOCHS if seconds else auto_config.compute_default_epochs(len(setup.training))
        self._epochs, self._overrides = epochs or default_epochs, HyperparameterOverrides()
        self._invariance_results: gate.InvarianceResults = {}
        self._has_custom_policy = policy is not None
        self._policy = Augment([], data_format="channels_last") if policy is None else policy
        self._flops_per_second = math.inf if seconds is None else self._hardware.measure_flops()

        stored_config = auto_config.load_config(setup.resume_directory)
        self._build_model(stored_config or self._select_config(seconds, fixed_settings))
        timing = self._run_warmup_steps(seconds)
        if seconds is not None:
            estimated_flops = self._flops_per_second
            self._flops_per_second = self.spec.estimate_step_flops(self.config.batch_size) / timing.step_seconds
            speed_ratio = self._flops_per_second / estimated_flops
            if not stored_config and hardware.should_reconfigure(timing, speed_ratio, seconds):
                self._build_model(self._select_config(seconds - timing.total_seconds, fixed_settings))
                self._run_warmup_steps(None)
        if setup.resume_directory and not stored_config:
            auto_config.save_config(self.config, setup.resume_directory)
        self._downscaler = downscaling.DatasetDownscaler(self.spec.image_shape)
        for dataset in filter(None, [*setup.folds[0], setup.refit_dataset]):  # Now, so that all models share the time.
            self._downscaler.downscale_dataset(dataset)

    def set_overrides(self, overrides: HyperparameterOverrides, epochs: int | None = None) -> None:
        """Apply `overrides` to later networks. The invariance results are reset, so that trials are comparable."""
        self._overrides, self._epochs = overrides, epochs or self._epochs
        self._invariance_results = dict.fromkeys(self._invariance_results, gate.UNDECIDED)

    def estimate_evaluation_seconds(self, image_count: int) -> float:
        """Four forward passes in float32 cost about as much as training on two images."""
        downscaled_values = math.prod(self._setup.image_shape) if self.config.downscales_once else 0
        flops_per_image = 2 * self.spec.flops_per_image + downscaled_values * model.FLOPS_PER_VALUE
        return EVALUATION_OVERHEAD_SECONDS + image_count * flops_per_image / self._flops_per_second

    def estimate_min_seconds(self, image_count: int) -> float:
        batch_size = self.config.batch_size
        step_count = auto_config.compute_min_images_seen(image_count, batch_size) / batch_size
        return FIT_OVERHEAD_SECONDS + step_count * self.spec.estimate_step_flops(batch_size) / self._flops_per_second

    def fit(self, training: ImageDataset, validation: ImageDataset | None, config: FitConfig) -> FitResult:
        start_time = time.monotonic()
        training = self._downscaler.downscale_dataset(training)
        validation = validation and self._downscaler.downscale_dataset(validation)
        batches, validation_batches = self._create_training_batches(training, config.seed), None
        if validation and config.is_first_fold:  # Only the first fold's curves are reported.
            batch_count = math.ceil(len(validation) / MAX_VALIDATION_BATCH_SIZE)
            validation_batches = validation.create_evaluation_batches(math.ceil(len(validation) / batch_count))
        augmentation_gate = gate.AugmentationGate(
            self._forward,
            self._create_policy_builder(),
            self._invariance_results,
            self._setup.task,
            training=training,
            validation=validation,
            training_batches=batches,
            validation_batches=validation_batches,
        )
        if self._hard_examples:
            self._hard_examples.set_batches(batches)
        self._reset_training_state(training, config.seed)
        reserved_seconds = time.monotonic() - start_time + self._estimate_check_seconds(validation)
        summary = fit.fit_model(
            self._compiled_model,
            {"x": batches, "validation_data": validation_batches, "shuffle": False},
            epochs=self._epochs,
            schedule=LearningRateSchedule("linear"),
            seconds=config.seconds - reserved_seconds if config.seconds else None,
            callbacks=[*filter(None, [self._hard_examples]), augmentation_gate],
            resume_directory=config.resume_directory,
            handles_interrupt=True,
            start_time=start_time,
            verbose=self._setup.verbose,
            logs_epochs=config.is_first_fold,
        )
        # The next network starts from them.
        self._invariance_results = augmentation_gate.results | augmentation_gate.deferred_results
        return self._create_result(summary, augmentation_gate.results)

    def _select_config(self, seconds: float | None, fixed_settings: dict[str, Any]) -> AutoConfig:
        setup = self._setup
        config = AutoConfig(**fixed_settings) if fixed_settings else self._configure_for_budget(seconds)
        spec = config.create_network_spec(setup.image_shape, setup.task.output_count)
        sample_factor = config.shrink**2 if config.downscales_once else config.shrink
        images = downscaling.downscale_images(_sample_for_whitening(setup.training, sample_factor), spec.image_shape)
        return dataclasses.replace(
            config,
            batch_size=min(config.batch_size, *(len(training) for training, _ in setup.folds)),
            is_smooth=model.has_smooth_patches(images, spec.downscale_factor),
        )

    def _configure_for_budget(self, seconds: float | None) -> AutoConfig:
        setup, downscales_once = self._setup, not self._has_custom_policy
        image_shape, output_count = setup.image_shape, setup.task.output_count
        if seconds is None:
            has_fine_texture = not model.has_smooth_patches(_sample_for_whitening(setup.training, 1), 1)
            return auto_config.configure_for_epochs(
                image_shape,
                output_count,
                len(setup.training),
                self._epochs,
                downscales_once=downscales_once,
                keeps_resolution=has_fine_texture,
            )
        time_fractions = compute_fold_time_fractions(setup)
        overhead_seconds = COMPILE_SECONDS + FIT_OVERHEAD_SECONDS * len(time_fractions)
        flops = max(seconds - overhead_seconds, seconds / 4) * time_fractions[-1] * self._flops_per_second
        image_count = len(setup.refit_dataset or setup.training)
        # A member with less time is not trained: `cross_validation` reduces the size of the ensemble.
        min_images_seen = auto_config.compute_min_images_seen(image_count)
        return auto_config.configure_for_flops(
            image_shape, output_count, image_count, flops, min_images_seen, downscales_once=downscales_once
        )

    def _build_model(self, config: AutoConfig) -> None:
        setup, task, precision = self._setup, self._setup.task, self._hardware.precision
        self.config, self.spec = config, config.create_network_spec(setup.image_shape, task.output_count)
        gated_names = [gate.CROP] if any(self.spec.crop_margin) else []
        if not self._has_custom_policy:
            gated_names += [gate.RESIZED_CROP] * config.checks_resized_crops
            gated_names += [gate.FLIP, *([gate.COLOR_JITTER, gate.CUTOUT] if config.uses_strong_augmentation else [])]
        self._invariance_results = dict.fromkeys(gated_names, gate.UNDECIDED)
        # The host crops, so that the gate can change the view. A policy that sets a size must precede the crop.
        needs_host = any(transform.host_only or transform.output_size for transform in self._policy.transforms)
        self._augments_in_step = self._hardware.augments_in_step and not needs_host

        self._network = model.build_training_model(self.spec, task, precision)
        self._forward = create_forward_function(self._network)
        self._smoothing = _SmoothingState()
        loss = task.create_smoothed_loss(setup.training.selected_targets, self._smoothing.variable)
        self._hard_examples: HardExamples | None = None
        if config.mines_hard_examples:
            max_image_count = len(setup.refit_dataset or max((training for training, _ in setup.folds), key=len))
            self._hard_examples = HardExamples(self._create_sample_batches(max_image_count), loss)
        self._compiled_model = fit.compile_model(
            self._network,
            task,
            Muon(config.peak_learning_rate, MUON_MOMENTUM, MUON_ADAM_FRACTION),
            loss=loss,
            extra_metrics=[self._smoothing, *([self._hard_examples.metric] if self._hard_examples else [])],
            precision=precision,
            in_step_policy=self._policy if self._augments_in_step else None,
        )
        self._compiled_model.optimizer.build(self._compiled_model.trainable_variables)
        self._initial_optimizer_state = snapshot_variables(self._compiled_model.optimizer.variables)

    def _run_warmup_steps(self, seconds: float | None) -> hardware.StepTiming:
        batches = self._create_sample_batches(hardware.MAX_WARMUP_STEPS * self.config.batch_size)
        return hardware.measure_step_time(self._compiled_model, batches, seconds)

    def _create_sample_batches(self, image_count: int) -> Batches:
        """Return batches that repeat a few images. Downscaling them all must wait until the config is final."""
        sample = self._setup.training.select_positions(slice(WARMUP_SAMPLE_SIZE))
        images = downscaling.downscale_images(sample.read_images(slice(None)), self.spec.image_shape)
        dataset = ImageDataset(images, sample.selected_targets, np.arange(image_count) % len(images))
        return self._create_training_batches(dataset, seed=0)

    def _reset_training_state(self, training: ImageDataset, seed: int) -> None:
        config, optimizer = self._overrides.override_config(self.config), self._compiled_model.optimizer
        head_bias = self._setup.task.compute_initial_bias(training.selected_targets)
        sample_images = _sample_for_whitening(training, self.spec.downscale_factor)
        model.reinitialize_weights(self._network, sample_images, head_bias, seed)
        assign_variables(optimizer.variables, self._initial_optimizer_state)
        get_leaf_optimizers(optimizer)[0].learning_rate = config.peak_learning_rate
        self._smoothing.variable.assign(config.label_smoothing)

    def _create_policy_builder(self) -> gate.PolicyBuilder:
        crop = RandomCrop(self.spec.crop_size) if self._has_custom_policy else self.config.create_crop(self.spec)
        host_transforms = [] if self._augments_in_step else self._policy.transforms
        first_transforms = [*self._overrides.create_transforms(), *host_transforms]
        value_range = self._policy.pipeline.value_range
        return gate.PolicyBuilder(self.spec, crop, self.config.starts_with_crops, first_transforms, value_range)

    def _create_training_batches(self, dataset: ImageDataset, seed: int) -> Batches:
        return Batches(
            dataset.images,
            dataset.targets,
            self.config.batch_size,
            self._create_policy_builder().create_training_policies(self._invariance_results),
            seed=seed,
            subset=dataset.indices,
            drop_remainder=True,
        )

    def _estimate_check_seconds(self, validation: ImageDataset | None) -> float:
        """The gate may run a check after the last step. A forward pass costs about half as much as training."""
        image_count = gate.count_check_predictions(self._invariance_results, validation)
        return image_count * self.spec.flops_per_image / 2 / self._flops_per_second

    def _create_result(self, summary: FitSummary, results: gate.InvarianceResults) -> FitResult:
        builder, uses_flips = self._create_policy_builder(), gate.is_enabled(results, gate.FLIP)
        source_size = builder.compute_view_source_size(results)
        in_step_transforms = self._policy.transforms if self._augments_in_step else []
        resizes = [Resize(self.spec.image_shape[:2])] * self.config.downscales_once
        transforms = [*resizes, *builder.list_transforms(results), *[RandomFlip()] * uses_flips, *in_step_transforms]
        settings = dataclasses.asdict(self._overrides.override_config(self.config)) | self._hardware._asdict()
        return FitResult(
            model=model.build_inference_model(
                self._network, self.spec, self._setup.task, uses_flips, source_size, self._setup.image_shape
            ),
            history=summary.history,
            settings=settings | {"resolution": list(self.spec.resolution), "averages_mirror_image": uses_flips},
            policy=Augment(transforms, data_format="channels_last"),
            excluded_augmentations=builder.get_exclusion_reasons(results),
            used_validation=bool(results),
            resumed_seconds=summary.resumed_seconds,
            finished=not summary.was_interrupted,
        )


class _SmoothingState(keras.metrics.Metric):
    """Holds the label smoothing and logs nothing. On JAX, only a metric's variable reaches both loss and metrics."""

    def __init__(self) -> None:
        super().__init__(name="smoothing", dtype="float32")
        self.variable = self.add_variable((), "zeros", name="label_smoothing")

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        """Leave the variable unchanged."""

    def reset_state(self) -> None:
        """Leave the variable unchanged."""

    def result(self) -> dict[str, Tensor]:
        return {}


def _sample_for_whitening(dataset: ImageDataset, sample_factor: int) -> np.ndarray:
    """`sample_factor` multiplies the number of pixels, for images that will be downscaled."""
    image_count = WHITENING_SAMPLE_PIXELS * sample_factor // math.prod(dataset.image_shape[:2])
    return dataset.sample_images(max(image_count, MIN_WHITENING_IMAGES))
