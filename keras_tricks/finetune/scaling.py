"""Input scalings, and their selection by linear probes for a backbone that does not declare one."""

import functools
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import layers

from keras_tricks._core import backend, value_ranges
from keras_tricks.augment import Augment
from keras_tricks.data.dataset import ImageDataset
from keras_tricks.finetune.features import FeatureExtractor, find_top_endpoints, interleave_strata
from keras_tricks.finetune.graph import FlatGraph, Node
from keras_tricks.finetune.linear_probe import LinearProbe
from keras_tricks.metrics.scores import compute_accuracy
from keras_tricks.tasks import Task

MAX_SAMPLE_COUNT = 320  # Images on which the scalings are compared.
MAX_CLASS_COUNT = 10  # With more classes, each would have too few samples for a probe.
MIN_SAMPLES_PER_CLASS = 4  # Their features are computed even after the deadline.
MIN_LOG_LIKELIHOOD_GAIN = 0.01  # Per image. A scale-invariant network gains less, from rounding alone.
NORMALIZED_STD_RANGE = (0.02, 8.0)  # Of the input of a first layer with weights, after any usual normalization.
RANGE_SAMPLE_COUNT = 32  # Images from which the value range is inferred.
RAW_RANGE = (0.0, 255.0)
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Scaling(NamedTuple):
    """`pixels * scale + offset`, after `is_bgr` has reversed the channels. A sequence has a value for each channel."""

    scale: float | Sequence[float] = 1.0
    offset: float | Sequence[float] = 0.0
    is_bgr: bool = False

    @classmethod
    def from_statistics(cls, mean: Sequence[float] | float, std: Sequence[float] | float) -> Scaling:
        """Return `(pixels / 255 - mean) / std`."""
        return cls((1 / 255 / np.asarray(std)).tolist(), (-np.asarray(mean) / std).tolist())

    @property
    def is_identity(self) -> bool:
        return not self.is_bgr and np.allclose(self.scale, 1) and np.allclose(self.offset, 0)

    def scale_images(self, images: np.ndarray) -> np.ndarray:
        images = images[..., ::-1] if self.is_bgr else images
        return np.asarray(images * np.asarray(self.scale, "float32") + np.asarray(self.offset, "float32"))

    def create_model(self, image_shape: Sequence[int | None]) -> keras.Model:
        """Return `scale_images` as built-in layers."""
        images = keras.Input(image_shape)
        x = keras.ops.flip(images, axis=-1) if self.is_bgr else images
        return keras.Model(images, x if self.is_identity else layers.Rescaling(self.scale, self.offset)(x))

    def average_channels(self) -> Scaling:
        """Return the equivalent for images that are not RGB."""
        return Scaling(float(np.mean(self.scale)), float(np.mean(self.offset)))

    def adapt_to_range(self, low: float, high: float) -> Scaling:
        """Return the equivalent for images from `low` to `high`, in place of 0 to 255."""
        scale = np.multiply(self.scale, 255 / (high - low))
        return Scaling(scale.tolist(), np.subtract(self.offset, low * scale).tolist(), self.is_bgr)


# From 0-255 pixels to what a network expects.
SCALINGS = {
    "0..255": Scaling(),
    "0..1": Scaling(1 / 255),
    "-1..1": Scaling(1 / 127.5, -1.0),
    "imagenet": Scaling.from_statistics(IMAGENET_MEAN, IMAGENET_STD),
    "caffe": Scaling(1.0, [-103.939, -116.779, -123.68], is_bgr=True),
}


class ScalingSelection(NamedTuple):
    """A key of `SCALINGS` or `"none"`, and the evidence for it if scalings were compared."""

    name: str
    reason: str = ""


class InputScaler:
    """Compares the scalings of `SCALINGS` for a backbone, and inserts one into its graph.

    Args:
        graph: The backbone.
        dataset: The training images.
        policy: Its evaluation transforms are applied first.
    """

    def __init__(self, graph: FlatGraph, dataset: ImageDataset, policy: Augment | None) -> None:
        self._graph, self._dataset, self._policy = graph, dataset, policy
        self._pixels = _find_pixel_tensor(graph)
        self._is_rgb = self._pixels.shape[-1] == 3 and keras.config.image_data_format() == "channels_last"
        self._images = dataset.sample_images(RANGE_SAMPLE_COUNT)
        self._value_range = _infer_value_range(self._images)

    def select_scaling(self, task: Task, seed: int, deadline: float, verbose: bool) -> ScalingSelection:
        """Return "none" unless another scaling gives a significantly higher cross-validated log-likelihood."""
        if not self._needs_comparison():
            return ScalingSelection("none")
        probes, sample_count = self._fit_probes(task, seed, deadline, verbose)
        if not probes:
            return ScalingSelection("none")
        best_name = max(probes, key=lambda name: probes[name].log_likelihood)
        # A caller who has scaled the images has made a choice, which takes stronger evidence to override.
        standard_errors = 1 if self._value_range == RAW_RANGE else 2
        if "none" in probes and not probes[best_name].is_significantly_better(
            probes["none"], standard_errors, MIN_LOG_LIKELIHOOD_GAIN
        ):
            best_name = "none"
        accuracies = ", ".join(f"{name} {probe.compute_score(compute_accuracy):.0%}" for name, probe in probes.items())
        outcome = (
            "The images are not rescaled" if best_name == "none" else f"The model applies the scaling {best_name!r}"
        )
        return ScalingSelection(
            best_name, f"{outcome}. Probe accuracy on {sample_count:,} images, by input scaling: {accuracies}."
        )

    def insert_scaling(self, name: str) -> FlatGraph:
        """Return a graph of the same layers, with this scaling as built-in layers before the backbone's own."""
        if name == "none":
            return self._graph
        if self._value_range is None or not self._takes_float_images():
            raise ValueError(
                f"scaling={name!r} needs images in 0-255, 0-1 or -1..1, and a backbone with a float input. Received: "
                f"images of shape {self._images.shape[1:]} with values from {self._images.min():g} to "
                f"{self._images.max():g}, and an input of dtype {self._pixels.dtype}"
            )
        inputs = self._graph.inputs
        graph = FlatGraph(
            self._graph.create_model(self._pixels), keras.Input(inputs.shape[1:], None, inputs.dtype, name=inputs.name)
        )
        network = keras.Model(self._pixels, self._graph.outputs)
        graph.outputs = graph.add_call(self._adapt_scaling(name).create_model(self._pixels.shape[1:]), graph.outputs)
        graph.outputs = graph.add_call(network, graph.outputs)
        return graph

    def _takes_float_images(self) -> bool:
        return len(self._pixels.shape) in (3, 4) and keras.backend.is_float_dtype(self._pixels.dtype)

    def _needs_comparison(self) -> bool:
        """False if the backbone has no weights, or if its first layers measurably normalize these images."""
        first_node = next(filter(_has_learned_weights, self._graph.nodes), None)
        if first_node is None or self._value_range is None or not self._takes_float_images():
            return False
        if first_node.inputs[0] is self._pixels:
            return True
        images = self._images[:: max(len(self._images) // 8, 1)]
        images = images if self._policy is None else self._policy.on_host(images, training=False)
        std = _call_eagerly(self._graph.create_model(first_node.inputs[0]), images).std()
        is_rescaled = not math.isclose(std, images.std(), rel_tol=0.4)
        return not (is_rescaled and NORMALIZED_STD_RANGE[0] < std < NORMALIZED_STD_RANGE[1])

    def _adapt_scaling(self, name: str) -> Scaling:
        assert self._value_range is not None
        scaling = SCALINGS[name] if self._is_rgb else SCALINGS[name].average_channels()
        return scaling.adapt_to_range(*self._value_range)

    def _fit_probes(self, task: Task, seed: int, deadline: float, verbose: bool) -> tuple[dict[str, LinearProbe], int]:
        """Return a probe for each scaling that gives finite features, and the number of images that they share."""
        strata = task.get_strata(self._dataset.selected_targets)
        largest_strata = np.argsort(-np.bincount(strata), kind="stable")[:MAX_CLASS_COUNT]
        is_included = np.isin(strata, largest_strata)
        sample = interleave_strata(self._dataset.select_positions(is_included), strata[is_included], seed)
        sample = sample.select_positions(slice(MAX_SAMPLE_COUNT))

        adapted = {name: self._adapt_scaling(name) for name in SCALINGS}
        candidates = {"none": Scaling()} | {
            name: scaling for name, scaling in adapted.items() if not scaling.is_identity
        }
        input_model = self._graph.create_model(self._pixels)
        network = keras.Model(self._pixels, find_top_endpoints(self._graph)[-1].vector)
        extractor = FeatureExtractor(network, self._policy, verbose)
        first_deadline = time.monotonic() + (deadline - time.monotonic()) / len(candidates)
        probes: dict[str, LinearProbe] = {}
        for name, scaling in candidates.items():
            # The first candidate determines how many images the time allows.
            min_image_count = MIN_SAMPLES_PER_CLASS * len(largest_strata) if name == "none" else len(sample)
            preprocess = functools.partial(_preprocess_images, input_model, scaling)
            (features,) = extractor.extract_features(sample, first_deadline, min_image_count, preprocess)
            sample = sample.select_positions(slice(len(features)))
            if np.isfinite(features).all():
                probe = LinearProbe(features, sample, task.output_count, seed)
                probes |= {name: probe} if probe.is_validated else {}
        return probes, len(sample)


def _find_pixel_tensor(graph: FlatGraph) -> keras.KerasTensor:
    """Return the input, or the RGB images into which `load_backbone` has converted grayscale ones."""
    pixels = graph.inputs
    for node in graph.nodes:
        if len(node.inputs) != 1 or node.inputs[0] is not pixels:
            break
        pixels = node.outputs[0]
        if type(node.operation).__name__ == "Repeat" and pixels.shape[-1] == 3:
            is_only_path = all(tensor is not graph.inputs for other in graph.nodes[1:] for tensor in other.inputs)
            return pixels if is_only_path else graph.inputs
        if not isinstance(node.operation, (layers.Reshape, layers.Resizing)):
            break
    return graph.inputs


def _infer_value_range(images: np.ndarray) -> value_ranges.ValueRange | None:
    """Return None for values that fit no usual range, such as standardized ones."""
    try:
        value_range = value_ranges.infer_value_range(images)
    except ValueError:
        return None
    return None if value_range[1] > RAW_RANGE[1] and images.min() < 0 else value_range


def _has_learned_weights(node: Node) -> bool:
    return node.has_weights and not isinstance(node.operation, layers.Normalization)


def _preprocess_images(input_model: keras.Model, scaling: Scaling, images: np.ndarray) -> np.ndarray:
    return scaling.scale_images(_call_eagerly(input_model, images))


def _call_eagerly(model: keras.Model, images: np.ndarray) -> np.ndarray:
    images = images.reshape(*images.shape, *[1] * (len(model.input_shape) - images.ndim))
    with backend.disable_gradients():
        return backend.to_numpy(backend.upcast_to_float32(model(images.astype("float32"), training=False)))
