import numpy as np
import pytest

from keras_tricks.data import Batches
from keras_tricks.data.dataset import ImageDataset
from keras_tricks.finetune import default_policy
from keras_tricks.tasks import Classification

pytestmark = pytest.mark.any_backend


@pytest.mark.parametrize("image_shape", [(6, 8), (6, 8, 1), (1, 6, 8)])
@pytest.mark.parametrize(
    ("class_names", "expected"),
    [(["top", "bottom"], (True, "")), (["left", "right"], (False, "it turns 'left' into 'right'"))],
)
def test_flips_are_used_only_if_label_preserving(image_shape, class_names, expected):
    templates = np.zeros((2, 6, 8))
    (templates[0, :3] if class_names[0] == "top" else templates[0, :, :4])[...] = 1
    templates[1] = 1 - templates[0]
    labels = np.arange(40) % 2
    dataset = ImageDataset.from_arrays(templates[labels].reshape(40, *image_shape), labels)

    def match_templates(images):
        return [1 + images.reshape(len(images), -1) @ templates.reshape(2, -1).T]

    assert (
        default_policy.check_flip_invariance(match_templates, dataset, dataset, Classification(class_names), 16)
        == expected
    )


def test_two_epochs_show_both_orientations():
    image = np.arange(-32, 32, dtype="float32").reshape(1, 8, 8, 1)  # Too small to be shifted.
    batches = Batches(image, np.zeros(1), 1, default_policy.create_epoch_policies((8, 8, 1), uses_flips=True))
    np.testing.assert_allclose([batches.batch(0, epoch, 0)[0] for epoch in (1, 2)], [image, image[:, :, ::-1]])
