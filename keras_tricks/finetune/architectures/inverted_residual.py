"""MobileNetV3 (arXiv:1905.02244) and EfficientNet (arXiv:1905.11946), from timm's checkpoints."""

from collections.abc import Sequence

from keras import KerasTensor, layers

from keras_tricks.finetune.architectures.checkpoint import Checkpoint

STAGE_STRIDES = (1, 2, 2, 2, 1, 2, 1)  # Of the first block of each stage, in both networks.


def build_mobilenetv3(images: KerasTensor, checkpoint: Checkpoint) -> KerasTensor:
    x = _apply_stem(images, checkpoint, "hard_silu")
    x = _apply_stages(x, checkpoint, ["relu"] * 3 + ["hard_silu"] * 3, ("relu", "hard_sigmoid"))
    x = checkpoint.apply_batch_norm(checkpoint.apply_convolution(x, "blocks.6.0.conv"), "blocks.6.0.bn1", "hard_silu")
    x = checkpoint.apply_layer(layers.GlobalAveragePooling2D, "pooling", x, keepdims=True)
    x = checkpoint.apply_convolution(x, "conv_head", activation="hard_silu")
    return checkpoint.apply_layer(layers.Flatten, "features", x)


def build_efficientnet(images: KerasTensor, checkpoint: Checkpoint) -> KerasTensor:
    x = _apply_stem(images, checkpoint, "silu")
    x = _apply_stages(x, checkpoint, ["silu"] * 7, ("silu", "sigmoid"))
    x = checkpoint.apply_batch_norm(checkpoint.apply_convolution(x, "conv_head"), "bn2", "silu")
    return checkpoint.apply_layer(layers.GlobalAveragePooling2D, "features", x)


def _apply_stem(images: KerasTensor, checkpoint: Checkpoint, activation: str) -> KerasTensor:
    return checkpoint.apply_batch_norm(checkpoint.apply_convolution(images, "conv_stem", stride=2), "bn1", activation)


def _apply_stages(
    x: KerasTensor, checkpoint: Checkpoint, stage_activations: Sequence[str], gate_activations: tuple[str, str]
) -> KerasTensor:
    for stage, activation in enumerate(stage_activations):
        for index, path in enumerate(checkpoint.iter_children(f"blocks.{stage}")):
            stride = STAGE_STRIDES[stage] if index == 0 else 1
            x = _apply_block(x, checkpoint, path, stride, activation, gate_activations)
    return x


def _apply_block(
    inputs: KerasTensor,
    checkpoint: Checkpoint,
    path: str,
    stride: int,
    activation: str,
    gate_activations: tuple[str, str],
) -> KerasTensor:
    """Expansion, depthwise convolution, squeeze-and-excitation and projection. The first and third are optional."""
    x, norm_paths = inputs, (f"{path}.bn{number}" for number in (1, 2, 3))
    has_expansion = checkpoint.has_module(f"{path}.conv_pwl")
    if has_expansion:
        x = checkpoint.apply_batch_norm(
            checkpoint.apply_convolution(x, f"{path}.conv_pw"), next(norm_paths), activation
        )
    x = checkpoint.apply_convolution(x, f"{path}.conv_dw", stride)
    x = checkpoint.apply_batch_norm(x, next(norm_paths), activation)
    if checkpoint.has_module(f"{path}.se"):
        gate = checkpoint.apply_layer(layers.GlobalAveragePooling2D, f"{path}.se.pooling", x, keepdims=True)
        for name, gate_activation in zip(("conv_reduce", "conv_expand"), gate_activations, strict=True):
            gate = checkpoint.apply_convolution(gate, f"{path}.se.{name}", activation=gate_activation)
        x = checkpoint.apply_layer(layers.Multiply, f"{path}.se", [x, gate])
    x = checkpoint.apply_convolution(x, f"{path}.conv_pwl" if has_expansion else f"{path}.conv_pw")
    x = checkpoint.apply_batch_norm(x, next(norm_paths))
    return checkpoint.add_residual(inputs, x, path) if stride == 1 and x.shape[-1] == inputs.shape[-1] else x
