"""Selects the layers that a strategy trains, and their learning rates."""

import collections
import math
import re
from typing import NamedTuple

import keras
import numpy as np

from keras_tricks._core import backend
from keras_tricks._core.model.hooks import get_all_layers
from keras_tricks.finetune.graph import Node

TOP_DEPTH_FRACTION = 0.25  # The part of the network's depth that the strategy "top" trains.
RELATIVE_LEARNING_RATE = 0.01  # Adam's learning rate in the last layer, as a fraction of the weights' RMS.
INPUT_LEARNING_RATE_FACTOR = 0.2  # The layer-wise decay, from the last layer to the first.
MIN_WEIGHT_RMS, MAX_WEIGHT_RMS = 0.01, 0.3  # The RMS is clipped, since a layer may be all zeros or all ones.


class LayerDepth(NamedTuple):
    """A layer, and its depth from 0 at the input to 1 at the output."""

    layer: keras.Layer
    depth: float


def unfreeze_layers(nodes: list[Node], strategy: str) -> list[LayerDepth]:
    """Set the `trainable` flags for the strategy "top" or "all", and return the layers that will be trained.

    Batch normalization is frozen. So are the layers that the caller froze, unless those are all layers.
    """
    unique_layers = list({id(entry.layer): entry for entry in _compute_depths(nodes)}.values())
    candidates = [entry for entry in unique_layers if entry.layer.trainable_weights] or unique_layers
    min_top_depth = max((entry.depth for entry in candidates), default=0) - TOP_DEPTH_FRACTION
    selected = [entry for entry in candidates if strategy == "all" or entry.depth > min_top_depth]
    selected_ids = {id(entry.layer) for entry in selected}
    for node in nodes:
        nested_layers = get_all_layers(node.operation)
        flags = [any(id(sublayer) in selected_ids for sublayer in get_all_layers(layer)) for layer in nested_layers]
        # A layer's flag overwrites those of its sublayers, so freezing comes last.
        for layer, is_trainable in sorted(zip(nested_layers, flags, strict=True), key=lambda pair: not pair[1]):
            layer.trainable = is_trainable
    return [entry for entry in selected if entry.layer.trainable_weights]


def create_optimizer(trainable_layers: list[LayerDepth], rate_factor: float) -> keras.Optimizer:
    """Return Adam with layer-wise learning rate decay.

    Adam moves every weight by about its learning rate, and the weights' RMS differs tenfold between checkpoints of
    one architecture. So each learning rate is proportional to that RMS, and rounded to a power of two so that few
    optimizers are needed.
    """
    exponent_by_path: dict[str, int] = {}
    for layer, depth in trainable_layers:
        largest_weight = backend.to_numpy(max(layer.weights, key=lambda weight: math.prod(weight.shape)).value)
        rms = np.clip(np.sqrt(np.mean(np.square(largest_weight, dtype="float32"))), MIN_WEIGHT_RMS, MAX_WEIGHT_RMS)
        exponent = round(math.log2(RELATIVE_LEARNING_RATE * rms * INPUT_LEARNING_RATE_FACTOR ** (1 - depth)))
        exponent_by_path |= {weight.path: exponent for weight in layer.trainable_weights}
    patterns_by_exponent = collections.defaultdict(list)
    for path, exponent in exponent_by_path.items():
        patterns_by_exponent[exponent].append(re.escape(path))
    optimizers = {
        "|".join(patterns): keras.optimizers.Adam(rate_factor * 2.0**exponent)
        for exponent, patterns in patterns_by_exponent.items()
    }
    default_optimizer = optimizers.pop(next(iter(optimizers)))
    if not optimizers:
        return default_optimizer
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(default_optimizer, optimizers))


def _compute_depths(nodes: list[Node]) -> list[LayerDepth]:
    """Measure depth along the longest path through each layer, so that each parallel branch has top layers."""
    layers_by_node = [_list_tunable_layers(node.operation) for node in nodes]
    distance_from_input: dict[int, int] = collections.defaultdict(int)
    for node, node_layers in zip(nodes, layers_by_node, strict=True):
        distance = max((distance_from_input[id(tensor)] for tensor in node.inputs), default=0) + len(node_layers)
        distance_from_input |= dict.fromkeys(map(id, node.outputs), distance)
    distance_to_output: dict[int, int] = collections.defaultdict(int)
    depths = []
    for node, node_layers in zip(nodes[::-1], layers_by_node[::-1], strict=True):
        count_below = distance_from_input[id(node.outputs[0])]
        count_above = max(distance_to_output[id(tensor)] for tensor in node.outputs)
        for tensor in node.inputs:
            distance_to_output[id(tensor)] = max(distance_to_output[id(tensor)], count_above + len(node_layers))
        depths += [
            LayerDepth(layer, (count_below - index) / (count_below + count_above))
            for index, layer in enumerate(node_layers[::-1])
        ]
    return depths[::-1]


def _list_tunable_layers(operation: keras.Operation) -> list[keras.Layer]:
    statistics_layers = (keras.layers.BatchNormalization, keras.layers.Normalization)
    return [
        layer
        for layer in get_all_layers(operation)
        if _has_own_weights(layer) and not isinstance(layer, statistics_layers)
    ]


def _has_own_weights(layer: keras.Layer) -> bool:
    sublayer_weight_ids = {id(weight) for sublayer in get_all_layers(layer)[1:] for weight in sublayer.weights}
    return any(id(weight) not in sublayer_weight_ids for weight in layer.weights)
