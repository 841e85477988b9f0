"""Stored files are versioned data: loading one never executes code, and the first release's runs still work."""

import csv
import json
import os
import re
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

from keras_tricks import ensemble, finetune, recipes
from keras_tricks.data import loading
from keras_tricks.recipes import resume_state, run_directory
from keras_tricks.resume import storage
from keras_tricks_cli.main import main
from tests.support.models import create_tiny_model
from tests.support.processes import ROOT, run_python

pytestmark = pytest.mark.any_backend


class CreatesMarkerOnUnpickling:
    def __reduce__(self):
        return os.mkdir, ("marker",)


def create_object_array():
    return np.array([CreatesMarkerOnUnpickling()], object)


def write_run(model, version=1):
    model.save("model.keras")
    metadata = {"format_version": version, "classes": list("abcd"), "settings": {"fit": "crop"}}
    Path("run.json").write_text(json.dumps(metadata))


@pytest.fixture(autouse=True)
def _assert_no_code_ran(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    "load",
    [
        lambda: run_directory.load_run(Path()),
        lambda: ensemble.from_checkpoints(["model.keras"]),
        lambda: finetune.load_backbone("model.keras", (12, 16, 3)),
    ],
    ids=["run", "checkpoint", "backbone"],
)
def test_model_with_code_is_rejected(load):
    write_run(create_tiny_model(front=[keras.layers.Lambda(lambda x: (open("marker", "w").close(), x)[1])]))
    Path("marker").unlink()  # Building the model created it, as loading would.
    with pytest.raises(ValueError, match=r"Python code|Lambda"):
        load()


def test_pickled_arrays_are_rejected():
    write_run(create_tiny_model())
    for name in run_directory.SAMPLE_FILE, storage.STATE_FILENAME, "data.npz":
        np.savez(name, x=create_object_array(), y=create_object_array(), json=create_object_array())
    with pytest.raises(ValueError, match=r"sample\.npz is damaged"):
        recipes.export_run(".", "served")
    with pytest.raises(ValueError, match=r"state\.npz is damaged"):
        storage.read_state(Path())
    with pytest.raises(ValueError, match=r"data\.npz"):
        loading.load_data(Path("data.npz"), None)


def test_newer_format_versions_are_rejected():
    write_run(create_tiny_model(), version=99)
    storage.write_state(Path(), {"format_version": 99})
    request = resume_state.Request({}, 0, {}, format_version=99)
    resume_state.write_request(Path(), request)
    for read in (
        run_directory.load_run,
        storage.read_state,
        lambda directory: resume_state.read_matching_request(directory, request),
    ):
        with pytest.raises(ValueError, match="format version 99"):
            read(Path())


@pytest.fixture
def version_1_results(tmp_path):
    """Extract the runs of `write_runs.py` into the working directory, and return their commands and predictions."""
    shutil.unpack_archive(ROOT / "tests/stored/v1/runs/runs.tar.xz", tmp_path)
    return json.loads((tmp_path / "expected.json").read_text())


@pytest.mark.parametrize("name", ["finished", "tuned", "unfinished"])
def test_version_1_run_predicts_the_same(version_1_results, capsys, name):
    assert main(["predict", name, "probes", "--all"]) == 0
    stdout, stderr = capsys.readouterr()
    assert ("is unfinished" in stderr) == (name == "unfinished")
    probabilities = {row[0]: list(map(float, row[3:])) for row in list(csv.reader(stdout.splitlines()))[1:]}
    expected = version_1_results[name]["probabilities"]
    assert probabilities == {path: pytest.approx(row, abs=1e-5) for path, row in expected.items()}


def test_version_1_run_exports_with_its_image_preparation(version_1_results):
    exported = recipes.export_run("finished", "served/model.tflite")
    rows = list(csv.reader(run_python(exported.script, "probes").splitlines()))[1:]
    expected = version_1_results["finished"]["probabilities"]
    assert {row[0]: float(row[2]) for row in rows} == {
        path: pytest.approx(max(row), abs=2e-4) for path, row in expected.items()
    }


def test_version_1_unfinished_run_resumes_and_finishes(version_1_results, capsys):
    Path("runs").mkdir()
    directory = Path("unfinished").rename("runs/photos")
    completed_epochs = list(csv.DictReader((directory / "history.csv").read_text().splitlines()))
    assert main(version_1_results["unfinished"]["command"].split()) == 0
    assert "after epoch 2" in capsys.readouterr().out
    history = list(csv.DictReader((directory / "history.csv").read_text().splitlines()))
    assert (history[:2], len(history)) == (completed_epochs, 3)
    metadata = json.loads((directory / "run.json").read_text())
    assert (metadata["finished"], metadata["preparation"]["version"]) == (True, 1)
    assert metadata["preparation"]["fit"] == "crop"  # The default of that release.
    assert list(Path("runs").iterdir()) == [directory]


@pytest.mark.slow
def test_version_1_unfinished_search_resumes_and_finishes(version_1_results):
    path = Path("unfinished_search/run.json")
    (completed_trial,) = json.loads(path.read_text())["trials"]
    assert main([*version_1_results["unfinished_search"]["command"].split(), "--out", "unfinished_search"]) == 0
    metadata = json.loads(path.read_text())
    assert (metadata["finished"], len(metadata["trials"])) == (True, 3)
    assert completed_trial["seconds"] == next(row["seconds"] for row in metadata["trials"] if row["trial"] == "0")


def test_only_allowlisted_modules_deserialize_code():
    """They exchange it with child processes, by pipe or private temporary directory, and never with stored files."""
    unsafe_pattern = re.compile(
        r"import (cloud)?pickle|from (cloud)?pickle|joblib|marshal|allow_pickle=True|safe_mode=False|unsafe_deser"
        r"|torch\.load|(?<![.\w])(eval|exec)\("
    )
    files = [path for package in ROOT.glob("keras_tricks*") for path in package.rglob("*.py")]
    assert {path.relative_to(ROOT).as_posix() for path in files if unsafe_pattern.search(path.read_text("utf-8"))} == {
        "keras_tricks/_core/model/clone.py",  # From a live layer's config.
        "keras_tricks/augment/transforms/albumentations.py",  # Only `dumps`, to compare generator states.
        "keras_tricks/export/conversion.py",
        "keras_tricks/tuning/workers/process_pool.py",
    }
