import numpy as np
import pytest

from keras_tricks import recipes
from keras_tricks.recipes.from_scratch import auto_config

pytestmark = pytest.mark.any_backend
CLASS_NAMES = ["left", "right", "up", "down"]


@pytest.fixture(autouse=True)
def _use_narrow_network(monkeypatch):
    monkeypatch.setattr(auto_config, "WIDTHS", (24,))
    monkeypatch.setattr(auto_config, "RESOLUTION_GROWTH_WIDTH", 24)


def create_arrows(count, directions, seed=0):
    """Return small arrows at random positions on noise, and their labels."""
    generator = np.random.default_rng(seed)
    arrow = np.abs(np.arange(9) - 4)[:, None] <= np.arange(9) // 2
    shapes = [arrow, arrow[:, ::-1], arrow.T, arrow.T[::-1]]
    x, y = generator.integers(0, 80, (count, 24, 24, 1), "uint8"), np.arange(count) % len(directions)
    for image, label, (top, left) in zip(x, y, generator.integers(2, 13, (count, 2)), strict=True):
        image[top : top + 9, left : left + 9][shapes[directions[label]]] = 220
    return x, y


def run_recipe(x, y, epochs, class_names):
    return recipes.train(
        x[60:], y[60:], epochs=epochs, validation_data=(x[:60], y[:60]), class_names=class_names, backbone=None, seed=0
    )


def test_flip_is_excluded_for_left_and_right_arrows(tmp_path):
    run, (x, y) = (
        run_recipe(*create_arrows(400, [0, 1, 2, 3]), 6, CLASS_NAMES),
        create_arrows(100, [0, 1, 2, 3], seed=1),
    )
    assert np.mean(np.argmax(run.model(x), axis=1) == y) > 0.95
    assert run.left_out == {"mirroring": "it turns 'left' into 'right'"}
    assert not run.settings["averages_mirror_image"]
    assert "Excluded mirroring" in (run.save(tmp_path) / "report.html").read_text()


def test_label_preserving_flip_is_enabled():
    run = run_recipe(*create_arrows(260, [2, 3]), 5, CLASS_NAMES[2:])
    assert (run.left_out, run.settings["averages_mirror_image"]) == ({}, True)
    assert [transform.partition("(")[0] for transform in run.settings["augmentation"]] == ["RandomCrop", "RandomFlip"]


@pytest.mark.slow
def test_color_jitter_is_excluded_for_faint_tint():
    generator, y = np.random.default_rng(0), np.arange(200) % 2
    colors = np.array([[190, 110, 60], [190, 116, 60]])[y, None, None]
    x = (colors + generator.integers(-2, 3, (200, 6, 6, 3))).astype("uint8")
    run = run_recipe(x, y, 30, ["ripe", "unripe"])
    assert run.scores["validation"].value == 1
    assert list(run.left_out) == ["colour jitter"]


def create_border_images(count, side, region, seed=0):
    """Noise. Class 1 is white in `region`."""
    x, y = np.random.default_rng(seed).integers(0, 160, (count, side, side, 1), "uint8"), np.arange(count) % 2
    x[1::2, *region] = 255
    return x, y


@pytest.mark.parametrize(
    ("side", "region", "epochs"),
    [(24, np.s_[:2, -2:], 6), (23, np.s_[-1:, :], 4)],
    ids=["corner", "last_row_of_an_odd_size_in_a_short_run"],
)
def test_crop_is_excluded_for_class_in_border(side, region, epochs):
    run = run_recipe(*create_border_images(360, side, region), epochs, ["plain", "marked"])
    x, y = create_border_images(100, side, region, seed=1)
    assert np.mean(np.argmax(run.model(x), axis=1) == y) > 0.95
    assert run.history["val_accuracy"][-1] > 0.95
    assert "it hides what distinguishes" in run.left_out["cropping"]
    assert not any("RandomCrop" in transform for transform in run.settings["augmentation"])


def test_cutout_is_excluded_if_it_imitates_a_class(monkeypatch):
    monkeypatch.setattr(auto_config, "MIN_EPOCHS_FOR_STRONG_AUGMENTATION", 6)
    generator, y = np.random.default_rng(0), np.arange(260) % 2
    x = (generator.integers(0, 5, (260, 8, 8, 1)) + np.repeat([0, 250], 4)[:, None, None]).astype("uint8")
    for image, (top, left) in zip(x[1::2], generator.integers(0, 7, (130, 2)), strict=True):
        image[top : top + 2, left : left + 2] = 127  # Cutout's size, and about its fill value.
    run = run_recipe(x, y, 6, ["intact", "punctured"])
    assert run.scores["validation"].value > 0.95
    assert "cutout" in run.left_out


@pytest.mark.parametrize(
    ("sides", "brightnesses", "is_label_preserving"),
    [pytest.param((20, 26), (220, 220), False, marks=pytest.mark.slow), ((26, 26), (130, 220), True)],
    ids=["classes_differ_in_size", "classes_differ_in_brightness"],
)
def test_resized_crops_of_downscaled_images(sides, brightnesses, is_label_preserving, monkeypatch):
    monkeypatch.setattr(auto_config, "MAX_SIDE", 24)
    monkeypatch.setattr(auto_config, "MIN_SIDE_FOR_RESIZED_CROPS", 24)
    monkeypatch.setattr(auto_config, "MIN_EPOCHS_FOR_RESIZED_CROPS", 6)
    generator, y = np.random.default_rng(0), np.arange(260) % 2
    x = generator.integers(0, 60, (260, 48, 48, 1), "uint8")
    for image, label, (top, left) in zip(x, y, generator.integers(8, 15, (260, 2)), strict=True):
        image[top : top + sides[label], left : left + sides[label]] = brightnesses[label]
    run = run_recipe(x, y, 6, ["first", "second"])
    assert run.scores["validation"].value > 0.95
    assert (run.model.input_shape[1:], run.settings["resolution"]) == ((48, 48, 1), [24, 24])
    assert any("RandomResizedCrop" in item for item in run.settings["augmentation"]) == is_label_preserving
    assert ("resized cropping" in run.left_out) != is_label_preserving
