"""The backbones with short names, and other repositories of the Hugging Face Hub."""

import numpy as np
import pytest
from sklearn.datasets import load_sample_image

from keras_tricks import finetune
from keras_tricks._core.inference import create_onnx_predictor, create_predictor
from keras_tricks.finetune import repositories
from tests.support.arrays import create_random_images, to_numpy
from tests.support.checkpoints import MEAN, STD, install_repositories

# From timm 1.1.0: the length, the first values and the norm of the features of the image below.
DINOV2 = 384, [4.5801, -0.1049, 0.7625, -2.8664, 1.742], 49.1289
TIMM_FEATURES_BY_NAME = {
    "dinov2-small": DINOV2,
    "timm/vit_small_patch14_dinov2.lvd142m": DINOV2,
    "convnext-tiny": (768, [0.382, 0.5561, -0.6816, -0.0018, -0.2196], 17.7437),
    "efficientnet-b0": (1280, [-0.1864, -0.1268, -0.1525, 0.5493, -0.1585], 15.0598),
    "mobilenetv3-large": (1280, [-0.3362, 0.5237, -0.3668, -0.0745, -0.375], 17.686),
}


@pytest.mark.pretrained
@pytest.mark.parametrize("name", TIMM_FEATURES_BY_NAME)
def test_features_match_timm(name):
    images = load_sample_image("flower.jpg")[None, 100:240, 200:396]
    backbone = finetune.load_backbone(name, images.shape[1:], resolution=images.shape[1:3])
    length, first_values, norm = TIMM_FEATURES_BY_NAME[name]
    for (features,) in (create_onnx_predictor(backbone)(images)[0], to_numpy(backbone(images))):
        assert features.shape == (length,)
        np.testing.assert_allclose([*features[:5], np.linalg.norm(features)], [*first_values, norm], atol=2e-3)


def test_joined_backbones_run_alike_in_keras(monkeypatch, tmp_path):
    install_repositories(monkeypatch, tmp_path)
    images = create_random_images((2, 20, 30, 1))
    backbone = finetune.load_backbone("DINOv2-small+efficientnet-b0", (20, 30, 1), resolution=40)
    assert backbone.get_layer("dinov2_tokens").output.shape[1] == (42 // 14) ** 2
    np.testing.assert_allclose(create_predictor(backbone)(images)[0], to_numpy(backbone(images)), atol=1e-3)


@pytest.mark.any_backend
@pytest.mark.parametrize(("arguments", "mean", "std"), [({}, MEAN, STD), ({"mean": 0.25, "std": 0.5}, 0.25, 0.5)])
def test_scaling_follows_config_or_arguments(arguments, mean, std, monkeypatch, tmp_path):
    install_repositories(monkeypatch, tmp_path)
    images = create_random_images((1, 32, 32, 3))
    backbone = finetune.load_backbone("timm/efficientnet_b0.ra_in1k", (32, 32, 3), 32, **arguments)
    np.testing.assert_allclose(to_numpy(backbone.layers[1](images)), (images / 255 - mean) / std, atol=1e-5)


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"mean": 0.5}, "std=None"), ({"mean": 127.5, "std": 127.5}, "from 0 to 1"), ({"mean": 0, "std": 0}, "std=0")],
)
def test_invalid_statistics_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        finetune.load_backbone("dinov2-small", (32, 32, 3), **arguments)


@pytest.mark.any_backend
def test_failed_download_names_repository():
    with pytest.raises(OSError, match="facebook/dinov2-small could not be downloaded"):
        finetune.load_backbone("dinov2-small", (32, 32, 3))


@pytest.mark.pretrained
def test_download_is_announced_once(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for _ in range(2):
        repositories.download_file("timm/efficientnet_b0.ra_in1k", repositories.WEIGHTS_FILE)
    assert capsys.readouterr().err.count("(21 MB, license: apache-2.0)") == 1
