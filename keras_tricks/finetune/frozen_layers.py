"""Runs a model's frozen first layers outside the training step, in ONNX Runtime, and caches their output."""

import math
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import KerasTensor, layers

from keras_tricks._core.inference import Predictor, create_predictor
from keras_tricks._core.inference.predictors import OnnxPredictor
from keras_tricks._core.model.graph import replay_graph
from keras_tricks._training.single_stream import SingleStreamModel
from keras_tricks.data import Batches
from keras_tricks.data.images.memory_limits import get_memory_limit
from keras_tricks.finetune.graph import FlatGraph

MAX_MEMORY_FRACTION = 0.25  # Of the machine's memory. Features beyond it are computed again in each epoch.
MAX_SIZE_RATIO = 2  # Of the cached tensor to the smallest candidate. The inside of a block is up to six times wider.
MAX_RECOMPUTED_FRACTION = 0.1  # Of the frozen nodes, in order to cache a smaller tensor.
BATCH_ORDER_STREAM = 3  # It follows the random streams of `data.samplers`.


class ActivationCache:
    """Computes the output of the frozen layers, and keeps it as far as the memory limit allows."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._batch_by_key: dict[Hashable, tuple[Any, ...]] = {}
        self._free_bytes = MAX_MEMORY_FRACTION * get_memory_limit()

    def get_batch(self, key: Hashable | None, read_batch: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
        """Return the result of `read_batch`, with features in place of its images. The key None is not cached."""
        if key in self._batch_by_key:
            return self._batch_by_key[key]
        images, *labels = read_batch()
        batch = (_pack_features(self._predictor(images)), *labels)
        if key is not None and batch[0].nbytes <= self._free_bytes:
            self._batch_by_key[key] = batch
            self._free_bytes -= batch[0].nbytes
        return batch


class SplitModel(NamedTuple):
    """A model in two parts. `top` shares its layers with the whole model, and takes the features of `cache`."""

    cache: ActivationCache
    top: keras.Model


class FeatureBatches(Batches):
    """Serves the frozen layers' features of augmented images. A batch is computed when it is first requested.

    Args:
        cache: Computes the features.
        view_count: After this many epochs, their batches are repeated in a new order. None augments each epoch anew.
        *args: For `Batches`.
        **kwargs: For `Batches`.
    """

    def __init__(self, cache: ActivationCache, view_count: int | None, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._cache, self._view_count = cache, view_count

    def batch(self, seed: int, epoch: int, index: int, pad_to_multiple: int = 1) -> tuple[Any, ...]:
        key, compute_batch = None, super().batch
        if self._view_count is not None:
            if index < len(self) - 1:  # The last batch may be smaller, and stays last.
                index = int(np.random.default_rng([seed, BATCH_ORDER_STREAM, epoch]).permutation(len(self) - 1)[index])
            epoch %= self._view_count
            key = seed, epoch, index, pad_to_multiple
        return self._cache.get_batch(key, lambda: compute_batch(seed, epoch, index, pad_to_multiple))


def split_model(model: keras.Model, graph: FlatGraph) -> SplitModel | None:
    """Split `model`, which consists of nodes of `graph` and a head, below its trainable layers.

    Returns None if no frozen layer can be split off, or if ONNX Runtime would not run them, as with an accelerator.
    """
    boundary = find_boundary(graph, model.layers[-1].input)
    if not boundary:
        return None
    predictor = create_predictor(graph.create_model(boundary))
    if not isinstance(predictor, OnnxPredictor):  # Keras's backends must not be called from the input pipeline.
        return None
    inputs, parts = _create_packed_input(boundary)
    outputs = replay_graph(keras.Model(boundary, model.output), parts, operator.call)
    return SplitModel(ActivationCache(predictor), SingleStreamModel(inputs, outputs))


def find_boundary(graph: FlatGraph, output: KerasTensor) -> list[KerasTensor]:
    """Return small, frozen tensors from which `output` can be computed: usually one for each parallel branch.

    The list is empty if there are none, or if a trainable layer has no frozen weights below it.
    """
    nodes = graph.find_ancestors(output)
    trainable_ids: set[int] = set()  # Of the tensors that depend on a trainable weight.
    frontier: list[KerasTensor] = []
    for node in nodes:
        if getattr(node.operation, "trainable_weights", None) or not trainable_ids.isdisjoint(map(id, node.inputs)):
            frontier += [tensor for tensor in node.inputs if id(tensor) not in trainable_ids]
            trainable_ids.update(map(id, node.outputs))
    dominators = [_find_small_dominator(graph, tensor) for tensor in frontier]
    if any(tensor is None for tensor in dominators):
        return []
    dominator_ids = set(map(id, dominators))
    boundary: list[KerasTensor] = []
    computable_ids: set[int] = set()
    for node in nodes:
        if computable_ids.issuperset(map(id, node.inputs)):
            computable_ids.update(map(id, node.outputs))
        else:
            boundary += [tensor for tensor in node.outputs if id(tensor) in dominator_ids]
            computable_ids.update(map(id, boundary))
    return boundary


def _find_small_dominator(graph: FlatGraph, tensor: KerasTensor) -> KerasTensor | None:
    """Return `tensor`, or a much smaller one close below it that all its paths cross. Weights must lie below that."""
    nodes = graph.find_ancestors(tensor)
    last_consumer_index = {id(item): index for index, node in enumerate(nodes) for item in node.inputs}
    max_consumer_index, has_seen_weights = last_consumer_index.get(id(graph.inputs), 0), False
    size_by_index: dict[int, int] = {}
    for index, node in enumerate(nodes):
        has_seen_weights |= node.has_weights
        shape = node.outputs[0].shape[1:]
        if has_seen_weights and max_consumer_index <= index and len(node.outputs) == 1 and None not in shape:
            size_by_index[index] = math.prod(shape)
        max_consumer_index = max(max_consumer_index, *(last_consumer_index.get(id(item), 0) for item in node.outputs))
    if not size_by_index:
        return None
    min_index = (1 - MAX_RECOMPUTED_FRACTION) * max(size_by_index)
    max_size = MAX_SIZE_RATIO * min(size for index, size in size_by_index.items() if index >= min_index)
    return nodes[max(index for index, size in size_by_index.items() if size <= max_size)].outputs[0]


def _create_packed_input(boundary: list[KerasTensor]) -> tuple[KerasTensor, list[KerasTensor]]:
    """Return an input for the result of `_pack_features`, and its part for each tensor. Predictors take one input."""
    offsets = np.cumsum([0, *(math.prod(tensor.shape[1:]) for tensor in boundary)]).tolist()
    inputs, parts = keras.Input((offsets[-1], 1), name="frozen_features"), []
    for index, tensor in enumerate(boundary):
        cropping = offsets[index], offsets[-1] - offsets[index + 1]
        part = layers.Cropping1D(cropping, name=f"frozen_features_slice_{index}")(inputs)
        parts.append(layers.Reshape(tensor.shape[1:], name=f"frozen_features_{index}")(part))
    return inputs, parts


def _pack_features(features: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.reshape(len(array), -1, 1) for array in features], axis=1)
