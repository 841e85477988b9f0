"""`backbone="auto"`."""

import json

import keras
import numpy as np
import pytest

from keras_tricks import data, recipes
from keras_tricks.recipes import backbone_selection, cross_validation
from keras_tricks.recipes.backbone_selection import Workload, select_backbone
from tests.support.arrays import create_random_images
from tests.support.checkpoints import install_repositories
from tests.support.recipes import StubTraining, read_metadata, run_command

pytestmark = pytest.mark.any_backend
BEST_BACKBONE, PHOTOGRAPH_SHAPE = "dinov2-small+efficientnet-b0", (224, 224, 3)


@pytest.fixture
def photographs():
    """Red and blue images."""
    y = np.arange(36) % 2
    return (create_random_images((36, 32, 32, 3)) // 2 + 120 * np.eye(3)[2 * y, None, None]).astype("uint8"), y


@pytest.fixture
def _install_repositories(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_TRICKS_CACHE", str(tmp_path / "cache"))
    install_repositories(monkeypatch, tmp_path / "hub")


@pytest.mark.parametrize(
    ("workload", "expected"),
    [
        (Workload((28, 28, 1), [600] * 10), (None, None)),
        (Workload((32, 32, 3), [5000] * 10, seconds=90), (None, None)),
        (Workload((32, 32, 3), [500] * 100), (None, None)),
        (Workload((224, 224, 4), [20] * 10), (None, None)),
        (Workload((32, 32, 3), [50] * 10), (BEST_BACKBONE, 128)),
        (Workload(PHOTOGRAPH_SHAPE, [20] * 37, evaluation_count=100_000), (BEST_BACKBONE, 224)),
        (Workload(PHOTOGRAPH_SHAPE, [20] * 37, resolution=320), (BEST_BACKBONE, 320)),
        (Workload(PHOTOGRAPH_SHAPE, [5000] * 10), ("efficientnet-b0", 224)),
    ],
)
def test_choice_follows_data(workload, expected):
    choice = select_backbone(workload)
    assert (choice.name, choice.resolution) == expected


@pytest.mark.parametrize(
    ("speed", "seconds", "expected"),
    [
        (1, 1, ("mobilenetv3-large", "probe")),
        (1, 20, ("efficientnet-b0", "probe")),
        (10, 20, (BEST_BACKBONE, "probe")),
        (1, 3000, (BEST_BACKBONE, "top")),
    ],
)
def test_choice_follows_budget_and_speed(speed, seconds, expected, monkeypatch):
    monkeypatch.setattr(backbone_selection, "measure_relative_speed", lambda: speed)
    choice = select_backbone(Workload(PHOTOGRAPH_SHAPE, [20] * 37, seconds=seconds))
    assert (choice.name, choice.strategy) == expected


@pytest.mark.usefixtures("_install_repositories")
def test_default_computes_features_once(photographs, predicted_counts, capsys):
    x, y = photographs
    run = recipes.train(x[:30], y[:30], test_data=(x[30:], y[30:]), seed=0)
    assert f"{BEST_BACKBONE} at 128 px" in capsys.readouterr().out
    assert (run.settings["backbone"], run.settings["folds"], run.scores["test"].value) == (BEST_BACKBONE, 3, 1)
    assert sum(predicted_counts) == 36
    assert (np.argmax(keras.ops.convert_to_numpy(run.model(x)), axis=1) == y).all()
    assert all(type(layer).__module__.startswith("keras.") for layer in run.model.layers)
    recipes.train(x, y, verbose=False)
    assert sum(predicted_counts) == 36


def test_failed_download_trains_from_scratch(photographs, monkeypatch, tmp_path):
    install_repositories(monkeypatch, tmp_path, names=())
    StubTraining(monkeypatch)
    with pytest.warns(data.DataWarning, match="download, which failed, and training from scratch"):
        run = recipes.train(*photographs, verbose=False)
    assert run.settings["backbone"] is None
    assert "could not be downloaded" in run.warnings[-1]


def test_failed_download_uses_cached_backbone(photographs, monkeypatch, tmp_path):
    install_repositories(monkeypatch, tmp_path, names=["timm/mobilenetv3_large_100.ra_in1k"])
    with pytest.warns(data.DataWarning, match="mobilenetv3-large is used instead"):
        assert recipes.train(*photographs, verbose=False).settings["backbone"] == "mobilenetv3-large"


@pytest.mark.usefixtures("_install_repositories")
def test_resumed_run_keeps_choice(photographs, monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    arguments = {"seconds": 60, "resume_directory": tmp_path / "state", "verbose": False}
    with monkeypatch.context() as patch:
        patch.setattr(backbone_selection, "measure_relative_speed", lambda: 1e-6)
        patch.setattr(cross_validation, "fit_folds", interrupt)
        with pytest.raises(KeyboardInterrupt):
            recipes.train(*photographs, **arguments)
    assert recipes.train(*photographs, **arguments).settings["backbone"] == "mobilenetv3-large"


@pytest.mark.usefixtures("_install_repositories")
def test_run_from_before_auto_resumes_from_scratch(photographs, monkeypatch, tmp_path):
    StubTraining(monkeypatch)
    recipes.train(*photographs, backbone=None, resume_directory=tmp_path, verbose=False)
    request = json.loads((tmp_path / "request.json").read_text())
    del request["request"]["backbone_choice"], request["request"]["strategy"]
    (tmp_path / "request.json").write_text(json.dumps(request))
    assert recipes.train(*photographs, resume_directory=tmp_path, verbose=False).settings["backbone"] is None


@pytest.mark.usefixtures("_install_repositories")
def test_size_and_strategy_reach_backbone(write_image_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image_directory(tmp_path / "photos/train", subset=slice(24))
    write_image_directory(tmp_path / "photos/val", subset=slice(24, 32))
    assert run_command("train photos --backbone efficientnet-b0 --size 70 --strategy top --epochs 1 --out out") == 0
    assert "Tuned the top layers" in read_metadata()["settings"]["reason"]
    assert keras.saving.load_model("out/model.keras").get_layer("efficientnet_b0_conv_stem").output.shape[1] == 35


@pytest.mark.usefixtures("_install_repositories")
def test_search_starts_from_default_probe(photographs, predicted_counts):
    run = recipes.tune(*photographs, trials=1, verbose=False)
    assert (run.settings["backbone"], run.trials[0].values["strategy"]) == (BEST_BACKBONE, "probe")
    assert sum(predicted_counts) == 36


@pytest.mark.usefixtures("_install_repositories")
def test_impossible_budget_warns(photographs):
    with pytest.warns(data.DataWarning, match="a budget of 0.001 s is too short"):
        recipes.train(*photographs, seconds=0.001, verbose=False)


def test_strategy_without_backbone_raises(photographs):
    with pytest.raises(ValueError, match="strategy='top', backbone=None"):
        recipes.train(*photographs, backbone=None, strategy="top")


@pytest.mark.slow
@pytest.mark.usefixtures("_install_repositories")
@pytest.mark.parametrize("format", ["savedmodel", "tflite", "onnx"])
def test_default_model_exports(format, photographs, tmp_path):
    run = recipes.train(*photographs, verbose=False)
    assert recipes.export_run(run, tmp_path / "export", format).largest_difference < 1e-3
