"""A backbone with its input scaling, feature endpoints and cached features, which many linear probes can share."""

import math
import time

import keras
import numpy as np

from keras_tricks._core.model.clone import copy_model
from keras_tricks._core.model.hooks import get_all_layers
from keras_tricks.data.dataset import ImageDataset
from keras_tricks.finetune import features
from keras_tricks.finetune.backbones import convert_hub_task, raise_if_scaled
from keras_tricks.finetune.feature_cache import FeatureCache
from keras_tricks.finetune.graph import FlatGraph, create_model_input
from keras_tricks.finetune.logistic_regression import LinearWeights
from keras_tricks.finetune.saving import use_builtin_initializers
from keras_tricks.finetune.scaling import RANGE_SAMPLE_COUNT, InputScaler
from keras_tricks.finetune.trainer import FineTuningConfig
from keras_tricks.tasks import Task

MAX_SCALING_TIME_FRACTION = 0.2  # Of a time budget, for comparing input scalings.
MIN_IMAGES_PER_STRATUM = 2  # Their features are computed even after the deadline.
TIMED_IMAGE_COUNT = 48  # Several batches, so that one is timed without compilation.


class FrozenBackbone:
    """Its weights never change: tuning works on the result of `copy_graph`.

    Args:
        backbone: Any model with one input.
        training: The images on which the input scaling is selected.
        task: For that selection, and for the heads.
        config: Provides the scaling, the policy whose evaluation transforms apply, and the deadline. With the
            strategy "auto", intermediate endpoints are added.
        is_owned: Whether the layers of `backbone` may be frozen and shared. Otherwise it is copied.
        uses_disk_cache: Whether features are also cached on disk.

    Attributes:
        graph: The backbone, with its input scaling.
        scaling: The name of that scaling.
        endpoints: The top endpoints, followed by any intermediate ones.
        top_endpoint_count: The number of the former.
        notes: Sentences for `FineTuned.reason`.
    """

    def __init__(
        self,
        backbone: keras.Model,
        training: ImageDataset,
        task: Task,
        config: FineTuningConfig,
        *,
        is_owned: bool = False,
        uses_disk_cache: bool = False,
    ) -> None:
        self._task, self._training, self._seed = task, training, config.seed
        self.scaling = config.scaling
        self.notes: list[str] = []
        backbone = convert_hub_task(backbone, training.image_shape)
        if self.scaling in ("auto", "none") and getattr(backbone, "scales_raw_images", False):
            raise_if_scaled(training.read_images(slice(RANGE_SAMPLE_COUNT)))
            self.scaling = "none"

        sample = training.images[:1]
        sample = sample if config.policy is None else config.policy.on_host(sample, training=False)
        inputs = create_model_input(backbone, sample.shape[1:])
        self.graph = FlatGraph(_freeze_batch_normalization(backbone if is_owned else copy_model(backbone)), inputs)
        if self.scaling != "none":
            self._insert_scaling(config)

        self.endpoints = features.find_top_endpoints(self.graph)
        self.top_endpoint_count = len(self.endpoints)
        if config.strategy == "auto":
            self.endpoints += features.find_intermediate_endpoints(self.graph, self.endpoints[-1])
        self._feature_model = self.graph.create_model([endpoint.vector for endpoint in self.endpoints])
        self._cache = FeatureCache(self._feature_model, config.policy, uses_disk_cache, config.verbose)

    def estimate_prediction_seconds(self, image_count: int) -> float:
        """Return the time that the features of `image_count` uncached images take."""
        extractor = self._cache.extractor
        if image_count and extractor.seconds_per_image is None:  # All features so far came from the disk.
            extractor.extract_features(self._training.select_positions(slice(TIMED_IMAGE_COUNT)))
        return (extractor.seconds_per_image or 0.0) * image_count

    def get_features(self, dataset: ImageDataset, deadline: float = math.inf) -> tuple[ImageDataset, list[np.ndarray]]:
        """Return a shuffled, stratified selection, as large as `deadline` allows, and each endpoint's features."""
        strata = self._task.get_strata(dataset.selected_targets)
        shuffled = features.interleave_strata(dataset, strata, self._seed)
        min_image_count = MIN_IMAGES_PER_STRATUM * len(np.unique(strata))
        selection, matrices = self._cache.get_features(shuffled, deadline, min_image_count)
        features.validate_finite_features(matrices)
        return selection, matrices

    def predict(self, head: keras.Layer, endpoint_index: int, dataset: ImageDataset) -> np.ndarray:
        """Return the predictions of a model from `create_model`, whose last layer is `head`, from cached features."""
        _, matrices = self._cache.get_features(dataset)
        return LinearWeights(*head.get_weights()).predict_probabilities(matrices[endpoint_index])

    def find_endpoint_index(self, name: str) -> int:
        return [endpoint.name for endpoint in self.endpoints].index(name)

    def copy_graph(self) -> tuple[FlatGraph, list[features.FeatureEndpoint]]:
        """Return a graph with its own weights, and the counterparts of `endpoints` in it."""
        copy = copy_model(self._feature_model)
        graph = FlatGraph(copy, create_model_input(copy, self.graph.inputs.shape[1:]))
        vectors = keras.tree.flatten(graph.outputs)
        return graph, [
            endpoint._replace(vector=vector) for endpoint, vector in zip(self.endpoints, vectors, strict=True)
        ]

    def _insert_scaling(self, config: FineTuningConfig) -> None:
        start_time, scaler = time.monotonic(), InputScaler(self.graph, self._training, config.policy)
        if self.scaling == "auto":
            deadline = start_time + MAX_SCALING_TIME_FRACTION * (config.deadline - start_time)
            self.scaling, reason = scaler.select_scaling(self._task, config.seed, deadline, config.verbose)
            self.notes += [reason] if reason else []
        self.graph = scaler.insert_scaling(self.scaling)


def attach_head(graph: FlatGraph, vector: keras.KerasTensor, task: Task, weights: LinearWeights) -> keras.Model:
    """Return the layers of `graph` up to `vector`, followed by a new head with `weights`."""
    head = task.create_head([node.operation.name for node in graph.find_ancestors(vector)])
    outputs = head(vector)
    head.set_weights(weights)
    return graph.create_model(outputs, "fine_tuned")


def _freeze_batch_normalization(backbone: keras.Model) -> keras.Model:
    """It then uses its moving statistics, even where a layer's `call` forces `training=True`."""
    for layer in get_all_layers(use_builtin_initializers(backbone)):
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.trainable = False
    return backbone
