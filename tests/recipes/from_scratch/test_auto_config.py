import dataclasses
import json

import numpy as np
import pytest

from keras_tricks.recipes.from_scratch import auto_config, hardware
from keras_tricks.recipes.from_scratch.hardware import HardwareProfile, StepTiming
from keras_tricks.recipes.from_scratch.trainer import FromScratchTrainer
from tests.support.recipes import create_setup

pytestmark = pytest.mark.any_backend


@pytest.fixture
def create_trainer(monkeypatch):
    """Return a function that creates a trainer whose steps appear to take `step_seconds`."""

    def create(setup, budget_seconds, step_seconds):
        monkeypatch.setattr(hardware, "measure_step_time", lambda *_: StepTiming(step_seconds, total_seconds=1))
        return FromScratchTrainer(setup, None, None, budget_seconds)

    monkeypatch.setattr(HardwareProfile, "measure_flops", lambda _: 1e11)
    return create


@pytest.mark.parametrize(("shape", "image_count"), [((32, 32, 3), 50_000), ((224, 160, 3), 3000), ((28, 28, 1), 500)])
def test_network_cost_grows_with_budget(shape, image_count):
    configs = [auto_config.configure_for_flops(shape, 10, image_count, flops) for flops in 10 ** np.arange(9, 16, 0.5)]
    costs = [config.create_network_spec(shape, 10).flops_per_image for config in configs]
    assert costs == sorted(costs)
    assert costs[-1] > 20 * costs[0]
    assert (configs[0].shrink, configs[-1].shrink) == (min(shape[:2]) // 28, 1)


@pytest.mark.parametrize(
    ("speed_ratio", "budget_seconds", "expected"), [(1.3, 100, False), (2, 100, True), (0.5, 100, True), (2, 10, False)]
)
def test_reconfiguration_needs_speed_error_and_time(speed_ratio, budget_seconds, expected):
    assert hardware.should_reconfigure(StepTiming(0.1, total_seconds=2), speed_ratio, budget_seconds) == expected


def test_tiny_budget_is_configured_for_three_epochs(stripes, create_trainer):
    trainer = create_trainer(create_setup(*stripes), budget_seconds=0.01, step_seconds=0.01)
    assert trainer.config.expected_epochs >= 3
    assert trainer.estimate_min_seconds(120) == pytest.approx(0.5 + 40 * 0.01)


def test_measured_speed_overrides_estimate_unless_resuming(stripes, tmp_path, create_trainer):
    setup = create_setup(*stripes, resume_directory=tmp_path)
    assert create_trainer(setup, 100, step_seconds=1000).config.width == 16
    assert create_trainer(setup, 100, step_seconds=1e-3).config.width == 16
    (tmp_path / "plan.json").unlink()
    assert create_trainer(setup, 100, step_seconds=0.05).config.width > 16


@pytest.mark.parametrize(("class_count", "expected_feature_count"), [(10, 128), (64, 128), (65, 512), (100, 512)])
def test_features_are_expanded_below_two_per_class(class_count, expected_feature_count):
    config = auto_config.configure_for_epochs((32, 32, 3), class_count, 50_000, epochs=3)
    spec = config.create_network_spec((32, 32, 3), class_count)
    assert (config.width, spec.feature_count) == (64, expected_feature_count)


def test_ten_classes_of_small_images_keep_released_config():
    for flops in 10 ** np.arange(9, 16, 0.5):
        config = auto_config.configure_for_flops((32, 32, 3), 10, 50_000, flops)
        assert config == auto_config.AutoConfig(*dataclasses.astuple(config)[:5], aligns_crop=True)


def test_resolution_and_augmentation_grow_with_epochs():
    configs = [auto_config.configure_for_epochs((224, 224, 3), 10, 3000, epochs) for epochs in (5, 40, 400)]
    assert [config.create_network_spec((224, 224, 3), 10).resolution[0] for config in configs] == [75, 112, 224]
    assert [config.checks_resized_crops for config in configs] == [False, True, True]


def test_fine_texture_keeps_resolution(create_trainer):
    noise, y = np.random.default_rng(0).integers(0, 256, (8, 128, 128, 1), "uint8"), np.arange(8) % 2
    blocks = noise[:, :8, :8].repeat(16, axis=1).repeat(16, axis=2)
    trainers = [create_trainer(create_setup(x, y, validation_data=(~x, y)), None, 1) for x in (noise, blocks)]
    assert [trainer.spec.resolution for trainer in trainers] == [(128, 128), (64, 64)]


def test_stored_config_without_new_keys_pools_inside_network(tmp_path):
    stored = {"width": 48, "shrink": 2, "batch_size": 32, "peak_learning_rate": 0.05, "expected_epochs": 20.0}
    (tmp_path / "plan.json").write_text(json.dumps(stored))
    spec = auto_config.load_config(tmp_path).create_network_spec((64, 64, 3), 100)
    assert (spec.crop_size, spec.downscale_factor, spec.stages) == ((60, 60), 2, [(48, 2), (128, 2)])
