"""Tiny random checkpoints in place of the repositories that `backbone="auto"` downloads."""

import json

import numpy as np
from safetensors.numpy import save_file

from keras_tricks.finetune import repositories

MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.25, 0.3]
WIDTH = 64


def _create_convolutional_shapes(modules, norms):
    shapes = {f"{path}.weight": shape for path, shape in modules.items()}
    names = ("weight", "bias", "running_mean", "running_var")
    return shapes | {f"{path}.{name}": (8,) for path in norms for name in names}


def _create_transformer_shapes():
    shapes = {"cls_token": (1, 1, WIDTH), "pos_embed": (1, 17, WIDTH)}
    weights = {"patch_embed.proj": (WIDTH, 3, 14, 14), "norm": (WIDTH,)}
    for block in ("blocks.0", "blocks.1"):
        shapes |= {f"{block}.ls{number}.gamma": (WIDTH,) for number in (1, 2)}
        weights |= {f"{block}.norm{number}": (WIDTH,) for number in (1, 2)} | {f"{block}.attn.qkv": (3 * WIDTH, WIDTH)}
        weights |= {f"{block}.{path}": (WIDTH, WIDTH) for path in ("attn.proj", "mlp.fc1", "mlp.fc2")}
    for path, shape in weights.items():
        shapes |= {f"{path}.weight": shape, f"{path}.bias": shape[:1]}
    return shapes


STEM_AND_HEAD = {"conv_stem": (8, 3, 3, 3), "conv_head": (8, 8, 1, 1)}
SPEC_BY_REPOSITORY = {
    "facebook/dinov2-small": ("dinov2", _create_transformer_shapes()),
    "timm/efficientnet_b0.ra_in1k": ("efficientnet_b0", _create_convolutional_shapes(STEM_AND_HEAD, ["bn1", "bn2"])),
    "timm/mobilenetv3_large_100.ra_in1k": (
        "mobilenetv3_large_100",
        _create_convolutional_shapes(STEM_AND_HEAD | {"blocks.6.0.conv": (8, 8, 1, 1)}, ["bn1", "blocks.6.0.bn1"]),
    ),
}


def install_repositories(monkeypatch, directory, names=tuple(SPEC_BY_REPOSITORY)):
    """Serve the repositories in `names` from `directory`. Any other fails to download."""
    generator = np.random.default_rng(0)
    for name in names:
        architecture, shapes = SPEC_BY_REPOSITORY[name]
        tensors = {
            key: generator.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
            if len(shape) > 1
            else generator.uniform(0.5, 1, shape)
            for key, shape in shapes.items()
        }
        (directory / name).mkdir(parents=True)
        save_file(
            {key: tensor.astype("float32") for key, tensor in tensors.items()}, directory / name / "model.safetensors"
        )
        config = {
            "architecture": architecture,
            "pretrained_cfg": {"input_size": [3, 224, 224], "mean": MEAN, "std": STD},
        }
        (directory / name / "config.json").write_text(json.dumps(config))

    def download_file(repository, filename):
        if repository not in names:
            raise OSError(f"{repository} could not be downloaded.")
        return directory / repository / filename

    monkeypatch.setattr(repositories, "download_file", download_file)
