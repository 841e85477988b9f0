"""ConvNeXt (arXiv:2201.03545), from timm's checkpoints."""

from keras import KerasTensor, layers

from keras_tricks.finetune.architectures.checkpoint import Checkpoint


def build_convnext(images: KerasTensor, checkpoint: Checkpoint) -> KerasTensor:
    x = checkpoint.apply_convolution(images, "stem.0", stride=4, padded=False)
    x = checkpoint.apply_layer_norm(x, "stem.1")
    for stage in checkpoint.iter_children("stages"):
        if checkpoint.has_module(f"{stage}.downsample"):
            x = checkpoint.apply_layer_norm(x, f"{stage}.downsample.0")
            x = checkpoint.apply_convolution(x, f"{stage}.downsample.1", stride=2, padded=False)
        for path in checkpoint.iter_children(f"{stage}.blocks"):
            branch = checkpoint.apply_layer_norm(checkpoint.apply_convolution(x, f"{path}.conv_dw"), f"{path}.norm")
            branch = checkpoint.apply_dense(
                checkpoint.apply_dense(branch, f"{path}.mlp.fc1", "gelu"), f"{path}.mlp.fc2"
            )
            x = checkpoint.add_residual(x, branch, path, f"{path}.gamma")
    return checkpoint.apply_layer_norm(checkpoint.apply_layer(layers.GlobalAveragePooling2D, "pooling", x), "head.norm")
