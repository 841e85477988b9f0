"""Pretrained networks as flat graphs of built-in Keras layers, built directly from their checkpoints.

keras-hub's versions have custom layers, so a model made from them would not load in plain Keras. Those of
`keras.applications` pad differently, or have a custom layer too.
"""

from collections.abc import Callable
from typing import NamedTuple

from keras import KerasTensor

from keras_tricks.finetune.architectures import convnext, dinov2, inverted_residual
from keras_tricks.finetune.architectures.checkpoint import Checkpoint


class Architecture(NamedTuple):
    """How to build a network.

    Attributes:
        build: Maps normalized RGB images to the vectors that the pretraining classifier read.
        size_multiple: The height and width must be multiples of it.
    """

    build: Callable[[KerasTensor, Checkpoint], KerasTensor]
    size_multiple: int = 1


# By `architecture` in timm's config.json, or `model_type` in that of transformers.
ARCHITECTURES = {
    "convnext_tiny": Architecture(convnext.build_convnext),
    "dinov2": Architecture(dinov2.build_dinov2, dinov2.PATCH_SIZE),
    "efficientnet_b0": Architecture(inverted_residual.build_efficientnet),
    "mobilenetv3_large_100": Architecture(inverted_residual.build_mobilenetv3),
    "vit_small_patch14_dinov2": Architecture(dinov2.build_dinov2, dinov2.PATCH_SIZE),
}
