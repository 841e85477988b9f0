"""Finds the feature endpoints of a network, and computes their values for a data set."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import KerasTensor, layers, tree

from keras_tricks._core import backend, console
from keras_tricks._core.inference import Predictor, create_predictor
from keras_tricks._core.model.outputs import get_final_activation
from keras_tricks.augment import Augment
from keras_tricks.data.dataset import ImageDataset
from keras_tricks.finetune.graph import FlatGraph, Node

PROBABILITY_ACTIVATIONS = ("softmax", "sigmoid", "log_softmax")
GLOBAL_POOLING_BY_RANK = {
    3: layers.GlobalAveragePooling1D,
    4: layers.GlobalAveragePooling2D,
    5: layers.GlobalAveragePooling3D,
}
MAX_INTERMEDIATE_ENDPOINTS = 2  # Each one costs a linear probe.
MAX_GRID_FEATURES, MAX_GRID_SIZE = 1200, 4  # Bounds on the pooling grid of an intermediate endpoint.
MAX_BATCH_VALUES = 1 << 23  # In the largest feature map of a batch, so that it stays in a CPU's cache.
MIN_BATCH_SIZE, MAX_BATCH_SIZE = 16, 256
MIN_ACCELERATOR_BATCH_SIZE = 64  # With fewer images, launching the kernels dominates.
ASSUMED_VALUES_PER_INPUT_VALUE = 16  # For a feature map of unknown size.


class FeatureEndpoint(NamedTuple):
    """A tensor with one feature vector for each image.

    Attributes:
        name: That of the layer that it is read from.
        vector: The tensor.
        block_widths: If it concatenates several vectors, their lengths.
    """

    name: str
    vector: KerasTensor
    block_widths: tuple[int, ...] = ()


def find_classifier_heads(graph: FlatGraph) -> tuple[list[Node], bool]:
    """Return the final linear layers (an ensemble has several), and whether the network outputs probabilities."""
    heads: dict[int, Node] = {}
    activations: set[str | None] = set()
    required_ids = set(map(id, _get_outputs(graph)))
    for node in reversed(graph.nodes):
        if required_ids.intersection(map(id, node.outputs)):
            activations.add(get_final_activation(node.operation))
            if node.has_weights:
                heads[id(node.operation)] = node  # Of a head that is called on several views, the first call remains.
            else:
                required_ids.update(map(id, node.inputs))
    if not all(map(_is_classifier_head, heads.values())):
        return [], False
    return list(heads.values())[::-1], not activations.isdisjoint(PROBABILITY_ACTIVATIONS)


def find_top_endpoints(graph: FlatGraph) -> list[FeatureEndpoint]:
    """Return the last features. A final linear layer may give an embedding or logits: return its output, then input."""
    heads, outputs_probabilities = find_classifier_heads(graph)
    head_inputs = [head.inputs[0] for head in heads]
    if outputs_probabilities:
        return [_create_endpoint(graph, head_inputs)]
    has_weights_below_head = any(node.has_weights for node in graph.find_ancestors(head_inputs))
    candidates = [_get_outputs(graph), head_inputs] if has_weights_below_head else [_get_outputs(graph)]
    return [_create_endpoint(graph, tensors) for tensors in candidates]


def find_intermediate_endpoints(graph: FlatGraph, top: FeatureEndpoint) -> list[FeatureEndpoint]:
    """Return the outputs of the stages before the last, deepest first."""
    nodes = graph.find_ancestors(top.vector)
    weighted_indices = [index for index, node in enumerate(nodes) if node.has_weights] or [0]
    last_consumer_index = {id(tensor): index for index, node in enumerate(nodes) for tensor in node.inputs}
    last_node_by_stage, max_consumer_index = {}, last_consumer_index.get(id(graph.inputs), 0)
    for index, node in enumerate(nodes[: weighted_indices[-1]]):
        is_cut_vertex = max_consumer_index <= index and len(node.outputs) == 1  # No skip connection bypasses it.
        for tensor in node.outputs:
            max_consumer_index = max(max_consumer_index, last_consumer_index.get(id(tensor), 0))
        if is_cut_vertex and index >= weighted_indices[0] and not isinstance(node.operation, layers.ZeroPadding2D):
            last_node_by_stage[_get_stage_key(node.outputs[0])] = node
    if nodes:
        last_node_by_stage.pop(_get_stage_key(nodes[weighted_indices[-1]].outputs[0]), None)
    poolable = [
        node for node in last_node_by_stage.values() if 2 <= len(node.outputs[0].shape) <= max(GLOBAL_POOLING_BY_RANK)
    ]
    return [
        FeatureEndpoint(node.operation.name, _add_grid_pooling(graph, node.outputs[0]))
        for node in poolable[::-1][:MAX_INTERMEDIATE_ENDPOINTS]
    ]


def add_global_pooling(graph: FlatGraph, tensor: KerasTensor) -> KerasTensor:
    """Average a feature map or a token sequence to one vector for each image."""
    rank = len(tensor.shape)
    if rank == 2:
        return tensor
    if rank not in GLOBAL_POOLING_BY_RANK:
        raise ValueError(
            f"The backbone must output vectors or feature maps. Received: an output of shape {tensor.shape}"
        )
    data_format = "channels_last" if rank == 3 else _infer_data_format(graph, tensor)  # Rank 3 is a token sequence.
    return graph.add_call(GLOBAL_POOLING_BY_RANK[rank](data_format=data_format), tensor)


def _add_grid_pooling(graph: FlatGraph, tensor: KerasTensor) -> KerasTensor:
    """Average within the cells of a grid. Low-level features are informative only with their location."""
    if len(tensor.shape) != 4 or None in tensor.shape[1:] or _infer_data_format(graph, tensor) != "channels_last":
        return add_global_pooling(graph, tensor)
    *map_size, channel_count = tensor.shape[1:]
    grid_size = max(min(math.isqrt(MAX_GRID_FEATURES // channel_count), MAX_GRID_SIZE, *map_size), 1)
    strides = [length // grid_size for length in map_size]
    pool_size = [length - (grid_size - 1) * stride for length, stride in zip(map_size, strides, strict=True)]
    grid = graph.add_call(layers.AveragePooling2D(pool_size, strides, data_format="channels_last"), tensor)
    return graph.add_call(layers.Flatten(data_format="channels_last"), grid)


def _get_outputs(graph: FlatGraph) -> list[KerasTensor]:
    if isinstance(graph.outputs, dict) and "pooled_output" in graph.outputs:
        return [graph.outputs["pooled_output"]]
    return [tensor for tensor in tree.flatten(graph.outputs) if tensor is not None]


def _is_classifier_head(node: Node) -> bool:
    layer, output_shape = node.operation, node.outputs[0].shape[1:]
    is_linear = isinstance(layer, layers.Dense) or (isinstance(layer, layers.Conv2D) and layer.kernel_size == (1, 1))
    outputs_vector = None not in output_shape and sum(length > 1 for length in output_shape) <= 1
    return is_linear and outputs_vector and get_final_activation(layer) in ("linear", *PROBABILITY_ACTIVATIONS)


def _create_endpoint(graph: FlatGraph, tensors: list[KerasTensor]) -> FeatureEndpoint:
    producers = map(graph.get_producer, tensors)
    name = " and ".join(node.operation.name if node else "the input" for node in producers)
    vectors = [add_global_pooling(graph, tensor) for tensor in tensors]
    vector = vectors[0] if len(vectors) == 1 else graph.add_call(layers.Concatenate(), vectors)
    if (node := graph.get_producer(vector)) and isinstance(node.operation, layers.Concatenate):
        return FeatureEndpoint(name, vector, tuple(block.shape[-1] for block in node.inputs))
    return FeatureEndpoint(name, vector)


def _get_stage_key(tensor: KerasTensor) -> tuple[int | None, ...]:
    """Feature maps of one resolution form a stage. If the resolution is dynamic, those of one width do."""
    shape = tuple(tensor.shape[1:])
    return shape[1:2] if len(shape) == 3 and None not in shape else shape


def _infer_data_format(graph: FlatGraph, tensor: KerasTensor) -> str:
    formats = (getattr(node.operation, "data_format", None) for node in reversed(graph.find_ancestors(tensor)))
    return next(filter(None, formats), str(keras.config.image_data_format()))


class FeatureExtractor:
    """Runs a model on a data set, until a deadline.

    Args:
        model: A flat functional model whose outputs are vectors.
        policy: Its evaluation transforms are applied first.
        verbose: Whether to show a progress bar.

    Attributes:
        seconds_per_image: Measured in the latest `extract_features`, without compilation if it had several batches.
            None before the first.
    """

    def __init__(self, model: keras.Model, policy: Augment | None = None, verbose: bool = False) -> None:
        self._model, self._policy, self._verbose = model, policy, verbose
        self._batch_size = 0
        self._predictor: Predictor | None = None
        self.seconds_per_image: float | None = None

    def extract_features(
        self,
        dataset: ImageDataset,
        deadline: float = math.inf,
        min_image_count: int = 1,
        preprocess: Callable[[np.ndarray], np.ndarray] = np.asarray,
        on_progress: Callable[[int], None] = lambda image_count: None,
    ) -> list[np.ndarray]:
        """Return a float32 matrix for each output, with a row for each image that was reached before `deadline`.

        Args:
            dataset: The images, which are read in order.
            deadline: A `time.monotonic()`.
            min_image_count: This many images are processed even after `deadline`.
            preprocess: Applied to each batch, after the policy.
            on_progress: Called after each batch.
        """
        batch_size = self._batch_size = self._batch_size or self._select_batch_size(dataset)
        self._predictor = self._predictor or create_predictor(self._model)
        matrices: list[np.ndarray] = []
        done_count, durations = 0, [0.0]
        with console.show_progress_bar("Computing features", len(dataset), self._verbose) as advance_bar:
            while done_count < len(dataset) and (
                done_count < min_image_count or time.monotonic() + min(durations[-2:]) < deadline
            ):
                start_time, indices = time.monotonic(), dataset.indices[done_count : done_count + batch_size]
                images = dataset.images[indices]
                images = images if self._policy is None else self._policy.on_host(images, training=False)
                outputs = self._predict_batch(preprocess(images))
                matrices = matrices or [np.empty((len(dataset), output.shape[1]), "float32") for output in outputs]
                for matrix, output in zip(matrices, outputs, strict=True):
                    matrix[done_count : done_count + len(indices)] = output
                done_count += len(indices)
                durations.append(time.monotonic() - start_time)
                advance_bar(len(indices))
                on_progress(len(indices))
        if done_count >= 2 * batch_size:
            self.seconds_per_image = float(np.median(durations[2 : 1 + done_count // batch_size])) / batch_size
        elif done_count and self.seconds_per_image is None:
            self.seconds_per_image = sum(durations) / done_count
        return [matrix[:done_count] for matrix in matrices]

    def _predict_batch(self, images: np.ndarray) -> list[np.ndarray]:
        assert self._predictor is not None
        return self._predictor(images)

    def _select_batch_size(self, dataset: ImageDataset) -> int:
        shapes = [tensor.shape[1:] for layer in self._model.layers for tensor in tree.flatten(layer.output)]
        fallback_value_count = ASSUMED_VALUES_PER_INPUT_VALUE * math.prod(dataset.image_shape)
        max_value_count = max(fallback_value_count if None in shape else math.prod(shape) for shape in shapes)
        min_batch_size = MIN_ACCELERATOR_BATCH_SIZE if backend.has_accelerator() else MIN_BATCH_SIZE
        return int(min(max(MAX_BATCH_VALUES // max_value_count, min_batch_size), MAX_BATCH_SIZE))


def interleave_strata(dataset: ImageDataset, strata: np.ndarray, seed: int) -> ImageDataset:
    """Shuffle so that any prefix is stratified, after two images of each stratum, since a deadline may cut it off."""
    order = np.random.default_rng(seed).permutation(len(dataset))
    order = order[np.argsort(strata[order], kind="stable")]
    sorted_strata = strata[order]
    ranks = np.arange(len(order)) - np.searchsorted(sorted_strata, sorted_strata)
    priorities = np.where(ranks < 2, ranks - 2, ranks / np.bincount(sorted_strata)[sorted_strata])
    return dataset.select_positions(order[np.argsort(priorities, kind="stable")])


def validate_finite_features(matrices: list[np.ndarray]) -> None:
    if not all(np.isfinite(matrix).all() for matrix in matrices):
        raise ValueError("The features contain NaN or infinite values. Check the images and the backbone's weights.")
