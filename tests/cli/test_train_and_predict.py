import csv
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import balanced_accuracy_score

from keras_tricks._core.inference.predictors import OnnxPredictor
from keras_tricks.recipes.run_directory import RUN_FILES
from tests.support.recipes import StubTraining, read_metadata, run_command

pytestmark = pytest.mark.slow

MODULE_COMMAND = [sys.executable, "-m", "keras_tricks_cli"]


@pytest.fixture(scope="module")
def root(tmp_path_factory, write_image_directory):
    """A working directory with `photos/`, which has one unreadable file."""
    directory = tmp_path_factory.mktemp("work")
    write_image_directory(directory / "photos", ("=flat()", "standing"))
    (directory / "photos/standing/broken.jpg").write_text("not an image")
    return directory


@pytest.fixture(scope="module")
def train_process(root):
    """The completed process of the installed command, which has written `runs/photos/`."""
    arguments = [Path(sys.executable).with_name("keras-tricks"), "train", "photos", "--epochs", "3", "--seed", "0"]
    return subprocess.run(arguments, cwd=root, capture_output=True, text=True, check=True)


@pytest.fixture(scope="module")
def run_directory(root, train_process):
    return root / "runs/photos"


@pytest.fixture(scope="module")
def invalid_inputs(root, run_directory):
    (root / "empty").mkdir()
    for source, destination in [
        ("photos/=flat()", "single/flat"),
        ("photos", "wrapped/set"),
        ("runs/photos", "damaged"),
    ]:
        shutil.copytree(root / source, root / destination)
    shutil.copy(shutil.make_archive(root / "other", "zip", root / "single"), root / "damaged/model.keras")


def test_train_prints_progress_and_only_skipped_files_on_stderr(train_process):
    stdout = train_process.stdout
    assert """120 images of 12×12×3 in 2 classes: '=flat()' 60, 'standing' 60""" in stdout
    assert stdout.count("\nepoch ") == 3
    assert (
        "accuracy: 100.0% (95% interval 93.3\N{EN DASH}100.0%; 120 of 120 images; used for model selection)" in stdout
    )
    (line,) = train_process.stderr.splitlines()
    assert "skipped photos/standing/broken.jpg" in line


def test_predict_writes_csv_and_escapes_formulas(root, run_directory, monkeypatch, tmp_path):
    shutil.copy(root / "photos/standing/001.png", tmp_path / "@home.png")
    monkeypatch.chdir(tmp_path)
    assert run_command("predict", run_directory, "@home.png", root / "photos/=flat()", "--csv", "out.csv") == 0
    header, first_row, *other_rows = csv.reader(Path("out.csv").read_text().splitlines())
    assert (header, first_row[:2]) == (["path", "label", "probability"], ["./@home.png", "standing"])
    assert [row[1] for row in other_rows] == ["'=flat()"] * 60
    assert all(0.5 < float(row[2]) <= 1 for row in other_rows)


def test_predict_continues_after_unreadable_image(root, run_directory, capsys):
    assert run_command("predict", run_directory, root / "photos/standing") == 1
    stdout, stderr = capsys.readouterr()
    assert (stdout.count(",standing,"), stderr.count("\n")) == (60, 1)
    assert "broken.jpg" in stderr


@pytest.mark.any_backend
def test_second_run_gets_new_directory_and_stops_at_time_budget(root, tmp_path, monkeypatch, stripes):
    monkeypatch.chdir(tmp_path)
    Path("runs/data").mkdir(parents=True)
    np.savez("data.npz", x=stripes[0][..., 0], y=stripes[1])
    assert run_command("train data.npz --minutes 0.001 --size 8") == 0
    settings = read_metadata("runs/data-2")["settings"]
    assert (settings["image_shape"], settings["epochs"]) == ([8, 8, 1], 1)
    assert run_command("predict runs/data-2", root / "photos/standing/001.png") == 0


@pytest.mark.any_backend
@pytest.mark.usefixtures("invalid_inputs")
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train nowhere", "nowhere does not exist"),
        ("train empty", "no subdirectories with images"),
        ("train single", "at least two classes"),
        ("train photos/standing/001.png", "neither a directory nor an .npz"),
        ("train photos --out runs/photos", "already holds model.keras"),
        ("train photos --out photos/standing/001.png", "Cannot write"),
        ("train photos --backbone resnet5 --out new", "Did you mean ResNet50"),
        ("predict empty photos", "not a finished run"),
        ("predict runs/photos nowhere", "nowhere does not exist"),
        ("predict runs/photos empty", "contains no images"),
        ("predict runs/photos photos/standing/broken.jpg", "broken.jpg"),
        ("predict runs/photos photos --csv runs/photos/history.csv", "holds no predictions"),
        ("predict runs/photos --csv photos/standing/001.png photos", "holds no predictions"),
        ("predict damaged photos", "damaged"),
        ("train wrapped", "Did you mean wrapped/set?"),
    ],
)
def test_invalid_input_prints_one_line_and_changes_no_file(root, monkeypatch, capsys, command, message):
    def read_tree():
        return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}

    monkeypatch.chdir(root)
    expected_tree = read_tree()
    assert run_command(command) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert read_tree() == expected_tree


@pytest.mark.any_backend
def test_run_is_written_after_stdout_is_closed(write_image_directory, tmp_path):
    write_image_directory(tmp_path / "photos/train", subset=slice(8))
    write_image_directory(tmp_path / "photos/val", subset=slice(8, 12))
    arguments = [*MODULE_COMMAND, "train", "photos", "--epochs", "1", "--out", "out"]
    with subprocess.Popen(arguments, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert (process.returncode, (tmp_path / "out/run.json").exists()) == (0, True)


@pytest.mark.any_backend
def test_command_resumes_after_sigint_and_sigkill(root, tmp_path, monkeypatch, capsys):
    arguments = ["train", root / "photos", "--epochs", "8"]

    def run_until(line_prefix, signal_number):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen([*MODULE_COMMAND, *arguments], text=True, **pipes) as process:
            next(line for line in process.stdout if line.startswith(line_prefix))
            process.send_signal(signal_number)
            return process.communicate()[1], process.returncode

    monkeypatch.chdir(tmp_path)
    stderr, exit_status = run_until("epoch   2", signal.SIGINT)
    assert (exit_status, "same command again" in stderr) == (130, True)
    assert run_command("predict runs/photos", root / "photos/standing/001.png") == 0
    assert read_metadata("runs/photos")["finished"] is False
    run_until("Fold 3", signal.SIGKILL)

    assert run_command("train --epochs 1 --out runs/photos", root / "photos") == 1
    assert "epochs=8, and this one has 1" in capsys.readouterr().err
    assert run_command(*arguments) == 0
    assert "Resuming after epoch" in capsys.readouterr().out
    assert sorted(path.name for path in Path("runs").rglob("*")) == sorted(["photos", *RUN_FILES])
    assert len(Path("runs/photos/history.csv").read_text().splitlines()) == 1 + 8


@pytest.mark.any_backend
def test_faulty_label_file_warns_and_predict_uses_stored_fit(tmp_path, monkeypatch, capsys, stripes):
    StubTraining(monkeypatch)
    monkeypatch.chdir(tmp_path)
    Path("img").mkdir()
    wide_images = stripes[0][:12, :6]
    for index, image in enumerate([*wide_images, wide_images[0]]):
        Image.fromarray(image).save(f"img/{index}.png")
    rows = [f"{index}.png;{'ab'[index % 2]};train" for index in range(11)] + ["11.png;rare;train", "12.png;a;test"]
    rows += [f"missing{index}.png;a;train" for index in range(25)]
    Path("labels.csv").write_text("\n".join(["File;Kind;Split", *rows]))
    assert run_command("train img --labels labels.csv --size 12 --fit pad --out out") == 0
    stderr, metadata = capsys.readouterr().err, read_metadata()
    assert "img/12.png = img/0.png" in stderr
    assert "hold one out: 'rare'" in stderr
    assert "no test images: 'b', 'rare'" in stderr
    assert "skipped 25 in total" in stderr
    assert (metadata["settings"]["fit"], len(metadata["warnings"]), len(metadata["skipped"])) == ("pad", 3, 25)

    batches = []
    monkeypatch.setattr(OnnxPredictor, "__call__", lambda _, images: batches.append(images) or [np.eye(3)[:1]])
    assert run_command("predict out img/0.png") == 0
    np.testing.assert_array_equal(batches, [[np.pad(wide_images[0], [(3, 3), (0, 0), (0, 0)])]])


@pytest.mark.any_backend
def test_imbalanced_classes_report_balanced_accuracy_of_saved_model(stripes, tmp_path, capsys):
    x, y = stripes[0], (np.arange(120) % 6 == 1).astype(int)
    for split_name, indices in {"train": range(60), "val": range(60, 84), "test": range(84, 120)}.items():
        for index in indices:
            class_directory = tmp_path / "photos" / split_name / str(y[index])
            class_directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(x[index]).save(class_directory / f"{index}.png")
    assert run_command("train --epochs 3", tmp_path / "photos", "--out", tmp_path / "run") == 0
    predicted = keras.saving.load_model(tmp_path / "run/model.keras").predict(x[84:], verbose=0).argmax(axis=1)
    expected, stdout = f"{balanced_accuracy_score(y[84:], predicted):.1%}", capsys.readouterr().out
    assert re.search(rf"Test balanced accuracy: {expected} \([^;]*; 36 images, by class \d+/30, \d+/6\)", stdout)
    assert re.search(rf"Test accuracy: .*; {(predicted == y[84:]).sum()} of 36 images\)", stdout)
    assert re.search(f"{expected}.{{,60}}test balanced", (tmp_path / "run/report.html").read_text(), re.S)


@pytest.mark.any_backend
def test_run_works_as_backbone(root, train_process, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(root)
    assert "Training from scratch, because images of 12×12 px are too small" in train_process.stdout
    assert run_command("train photos --backbone runs/photos/model.keras --ensemble 2 --out", tmp_path) == 0
    stdout = capsys.readouterr().out
    assert "Validation accuracy: 100.0%" in stdout
    assert "only one ensemble member" in stdout
    assert read_metadata(tmp_path)["settings"]["strategy"] == "probe"
    assert run_command("predict", tmp_path, "photos/standing/001.png") == 0
    assert ",standing," in capsys.readouterr().out
