"""Overwrite rules for an output directory, including one that version 1 wrote."""

import errno
import json
import os
import runpy
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

from keras_tricks import export
from keras_tricks.export import formats
from tests.support.arrays import create_random_images
from tests.support.exporting import load_exported_model
from tests.support.models import create_tiny_model

pytestmark = pytest.mark.any_backend

STORED_EXPORT = Path(__file__).parents[1] / "stored/v1/export"
IMAGES = create_random_images((4, 6, 8, 3))


def create_model(offset=0.0):
    """The model of the stored export, with `offset` added to the bias of its first class."""
    model = create_tiny_model((6, 8, 3), 3)
    kernel, bias = np.load(STORED_EXPORT / "weights.npz").values()
    model.set_weights([kernel, bias + np.array([offset, 0, 0])])
    return model


def write_export(model, path, **arguments):
    return export.write(model, path, IMAGES, class_names=["a", "b", "c"], **{"fit": "crop"} | arguments)


def read_files(directory):
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture
def stored_export(tmp_path):
    return shutil.copytree(STORED_EXPORT / "served", tmp_path / "served")


def test_stored_script_output_is_unchanged(monkeypatch, capsys):
    monkeypatch.chdir(STORED_EXPORT)
    runpy.run_path("served/predict.py")["main"](["image.png"])
    assert capsys.readouterr().out == (STORED_EXPORT / "expected.csv").read_text()


def test_stored_export_accepts_only_same_model(stored_export):
    files = read_files(stored_export)
    for model, name in ((create_model(), "model.tflite"), (create_model(0.02), "other_model.tflite")):
        with pytest.raises(FileExistsError, match="--overwrite"):
            write_export(model, stored_export / name)
    assert read_files(stored_export) == files
    write_export(create_model(), stored_export, format="onnx")
    assert (stored_export / "model.tflite").read_bytes() == files[Path("model.tflite")]


def test_overwrite_replaces_stored_export(stored_export):
    result = write_export(model := create_model(3), stored_export / "model.tflite", overwrite=True, finished=False)
    np.testing.assert_allclose(
        load_exported_model(result.model)(images=IMAGES.astype("float32"))["probabilities"], model(IMAGES), atol=1e-5
    )
    assert json.loads(result.description.read_text())["finished"] is False


def test_different_model_with_same_classes_is_rejected(tmp_path):
    model = create_model()
    write_export(model, tmp_path / "model.tflite")
    files = read_files(tmp_path)
    same_weights_model = keras.Sequential([keras.Input((6, 8, 3)), keras.layers.Rescaling(-1), model])
    for other_model in (create_model(1e-6), same_weights_model):
        with pytest.raises(FileExistsError, match="--overwrite"):
            write_export(other_model, tmp_path / "other_model.tflite")
    assert read_files(tmp_path) == files


def raise_no_space(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(("module", "name"), [(shutil, "copyfile"), (os, "fsync")])
def test_full_disk_preserves_existing_export(stored_export, monkeypatch, module, name):
    files = read_files(stored_export)
    monkeypatch.setattr(module, name, raise_no_space)
    with pytest.raises(OSError, match="No space") as raised:
        write_export(create_model(1), stored_export / "model.tflite", overwrite=True)
    assert str(raised.value) == f"Cannot write the export to {stored_export}: No space left on device"
    assert read_files(stored_export) == files


def test_error_names_full_temporary_directory(tmp_path, monkeypatch):
    def write(*_):
        raise RuntimeError("{{function_node SaveV2}} variables_temp/part-0; No space left on device [Op:SaveV2]\nname:")

    monkeypatch.setitem(formats.FORMATS, "tflite", formats.FORMATS["tflite"]._replace(write=write))
    with pytest.raises(OSError, match=r"^Cannot write .* temporary directory .*: No space left on device$"):
        write_export(create_model(), tmp_path / "model.tflite")
    assert not list(tmp_path.iterdir())
