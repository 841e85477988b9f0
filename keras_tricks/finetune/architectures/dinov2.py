"""DINOv2's vision transformer (arXiv:2304.07193), from the checkpoints of timm or transformers."""

import math
from collections.abc import Mapping

import numpy as np
from keras import KerasTensor, layers
from PIL import Image

from keras_tricks.finetune.architectures.checkpoint import Checkpoint

PATCH_SIZE, HEAD_WIDTH = 14, 64
PROJECTIONS = ("query", "key", "value")
# From parts of transformers' names to timm's.
RENAMINGS = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer": "blocks",
    "attention.attention": "attn",
    "attention.output.dense": "attn.proj",
    "layer_scale": "ls",
    "lambda1": "gamma",
    "layernorm": "norm",
}


def build_dinov2(images: KerasTensor, checkpoint: Checkpoint) -> KerasTensor:
    """Return the class token."""
    checkpoint = Checkpoint(_unify_names(checkpoint.tensors), checkpoint.prefix)
    x = _embed_patches(images, checkpoint)
    paths = list(checkpoint.iter_children("blocks"))
    for path in paths:
        queries = context = checkpoint.apply_layer_norm(x, f"{path}.norm1")
        if path == paths[-1]:  # Nothing reads the last block's other tokens.
            cropping = 0, x.shape[1] - 1
            queries = checkpoint.apply_layer(layers.Cropping1D, "class_query", context, cropping=cropping)
            x = checkpoint.apply_layer(layers.Cropping1D, "class_token", x, cropping=cropping)
        branch = _apply_attention(queries, context, checkpoint, f"{path}.attn")
        x = checkpoint.add_residual(x, branch, f"{path}.attn", f"{path}.ls1.gamma")
        branch = checkpoint.apply_dense(checkpoint.apply_layer_norm(x, f"{path}.norm2"), f"{path}.mlp.fc1", "gelu")
        branch = checkpoint.apply_dense(branch, f"{path}.mlp.fc2")
        x = checkpoint.add_residual(x, branch, f"{path}.mlp", f"{path}.ls2.gamma")
    return checkpoint.apply_layer(layers.Flatten, "features", checkpoint.apply_layer_norm(x, "norm"))


def _unify_names(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return timm's names, but with separate query, key and value projections."""
    unified: dict[str, np.ndarray] = {}
    for key, tensor in tensors.items():
        for old, new in RENAMINGS.items():
            key = key.replace(old, new)
        parts = zip(PROJECTIONS, np.split(tensor, 3), strict=True) if ".qkv." in key else [("", tensor)]
        unified |= {key.replace("qkv", projection): part for projection, part in parts}
    return unified


def _embed_patches(images: KerasTensor, checkpoint: Checkpoint) -> KerasTensor:
    patches = checkpoint.apply_convolution(images, "patch_embed.proj", stride=PATCH_SIZE, padded=False)
    _, row_count, column_count, width = patches.shape
    x = checkpoint.apply_layer(layers.Reshape, "tokens", patches, target_shape=(row_count * column_count, width))
    x = checkpoint.apply_layer(layers.ZeroPadding1D, "class_slot", x, padding=(1, 0))
    class_position, positions = np.split(checkpoint.tensors["pos_embed"][0], [1])
    side = math.isqrt(len(positions))
    row_weights, column_weights = (_compute_resizing_matrix(side, count) for count in (row_count, column_count))
    positions = column_weights @ np.tensordot(row_weights, positions.reshape(side, side, width), 1)
    offsets = np.concatenate([checkpoint.tensors["cls_token"][0] + class_position, positions.reshape(-1, width)])
    # The only built-in layer that adds a stored value to each element.
    layer = layers.Normalization(axis=(1, 2), name=checkpoint.create_name("position_embedding"))
    x = layer(x)
    layer.set_weights([-offsets, np.ones_like(offsets), np.array(0)])
    layer.finalize_state()
    return x


def _compute_resizing_matrix(old_length: int, new_length: int) -> np.ndarray:
    """Antialiased bicubic interpolation, as in timm."""
    identity = Image.fromarray(np.eye(old_length, dtype="float32"))
    return np.asarray(identity.resize((old_length, new_length), Image.Resampling.BICUBIC))


def _apply_attention(queries: KerasTensor, context: KerasTensor, checkpoint: Checkpoint, path: str) -> KerasTensor:
    keys = [f"{path}.{module}.{name}" for module in (*PROJECTIONS, "proj") for name in ("weight", "bias")]
    return checkpoint.apply_layer(
        layers.MultiHeadAttention,
        path,
        queries,
        context,
        weights=[checkpoint.tensors[key].T for key in keys],
        num_heads=context.shape[-1] // HEAD_WIDTH,
        key_dim=HEAD_WIDTH,
        kernel_initializer="zeros",
    )
