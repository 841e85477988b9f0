"""The arguments and help text of each command."""

import argparse
import contextlib
import math
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from keras_tricks_cli import commands, terminal

MAX_IMAGE_SIZE = 2048  # Pixels. A larger --size is more likely a typing error than a request.
MAX_WORKER_COUNT = 256  # Each worker is a process that imports Keras.


class _OneLineErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        terminal.log_error(f"error: {message}. See `{self.prog} --help`.")
        self.exit(2)


def create_parser() -> argparse.ArgumentParser:
    """Return the parser. Its result has the function to call under `command`, and that function's keywords."""
    parser = _OneLineErrorParser(prog="keras-tricks", description="Train, tune, run and export image classifiers.")
    parser.add_argument("--version", action="version", version=metadata.version("keras-tricks"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary, run_command, add_arguments in (
        ("train", "train a model on labeled images, or resume training", commands.run_train, _add_train_arguments),
        ("tune", "search the hyperparameters of `train`, or resume a search", commands.run_tune, _add_tune_arguments),
        ("predict", "classify images with a trained model", commands.run_predict, _add_predict_arguments),
        ("export", "export a trained model with an inference script", commands.run_export, _add_export_arguments),
        ("diagnose", "analyze training curves and suggest changes", commands.run_diagnose, _add_diagnose_arguments),
    ):
        subparser = subparsers.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        subparser.set_defaults(command=run_command)
        add_arguments(subparser)
    return parser


def _add_train_arguments(parser: argparse.ArgumentParser) -> None:
    _add_run_arguments(parser)
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument(
        "--epochs",
        type=_create_integer_type(1),
        metavar="N",
        help="number of epochs (default: 6 to 24, more for fewer images)",
    )
    budget.add_argument("--minutes", type=_parse_duration, metavar="M", help="time budget, instead of --epochs")
    parser.add_argument(
        "--ensemble",
        type=_create_integer_type(1),
        default=1,
        metavar="N",
        help="train N models and average their predictions; they share --minutes (default: 1)",
    )


def _add_tune_arguments(parser: argparse.ArgumentParser) -> None:
    _add_run_arguments(parser)
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument(
        "--trials",
        type=_create_integer_type(1),
        metavar="N",
        help="number of trials, short ones included (default: 16)",
    )
    budget.add_argument(
        "--minutes",
        type=_parse_duration,
        metavar="M",
        help="time budget for the search and the final training run, instead of --trials",
    )
    parser.add_argument(
        "--epochs",
        type=_create_integer_type(1),
        metavar="N",
        help="epochs of a full trial (default: as in `train`, extended while the score improves)",
    )
    parser.add_argument(
        "--workers",
        type=_create_integer_type(0, MAX_WORKER_COUNT),
        metavar="N",
        help="run the trials in N worker processes, which share this machine's cores",
    )
    address = parser.add_mutually_exclusive_group()
    address.add_argument(
        "--listen",
        metavar="HOST:PORT",
        help="accept workers that have the search's token at this address; set KERAS_TRICKS_TOKEN, or a token is "
        "generated (default: no other machine can connect)",
    )
    address.add_argument(
        "--join",
        metavar="HOST:PORT",
        help="run trials for the search at this address, on the same DATA; "
        "on another machine, set KERAS_TRICKS_TOKEN to its token",
    )


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `commands.RunOptions`."""
    parser.add_argument(
        "data",
        nargs="?",
        type=Path,
        metavar="DATA",
        help="a directory with one subdirectory per class, optionally below train/ and val/ or test/; a CSV file of "
        "paths and labels; or an .npz file with x and y (default: a sample of Fashion-MNIST)",
    )
    parser.add_argument(
        "--labels", type=Path, metavar="FILE", help="CSV file or space-separated list that labels the images in DATA"
    )
    parser.add_argument(
        "--label-pattern",
        metavar="REGEX",
        help=r"take each class from the file name: the first group of REGEX, as in '(.+)_\d+' for cat_12.jpg",
    )
    parser.add_argument("--label-column", metavar="NAME", help="CSV column of labels, if there are several candidates")
    parser.add_argument(
        "--group-column",
        metavar="NAME",
        help="CSV column of groups, such as patient IDs, that are never divided between splits "
        "(default: detected from its name)",
    )
    parser.add_argument(
        "--split-column",
        metavar="NAME",
        help='CSV column that assigns rows to train, val or test, or "" for none (default: detected from its values)',
    )
    parser.add_argument(
        "--out",
        dest="output_directory",
        type=Path,
        metavar="DIR",
        help="output directory (default: a new directory in runs/)",
    )
    parser.add_argument(
        "--refit",
        action="store_true",
        help="train a final model on the training and validation images; always done after cross-validation",
    )
    parser.add_argument(
        "--backbone",
        type=_parse_backbone,
        default="auto",
        metavar="NAME_OR_FILE",
        help="auto, none (train from scratch), or a pretrained model: dinov2-small, convnext-tiny, efficientnet-b0, "
        "mobilenetv3-large, a Hugging Face repository, a name in keras.applications, a keras-hub preset or a .keras "
        "file (default: auto, which downloads weights for photographs)",
    )
    parser.add_argument(
        "--strategy",
        choices=("auto", "probe", "top", "all"),
        default="auto",
        help="what to train on a backbone: a linear probe, also its top layers, or all layers (default: auto)",
    )
    parser.add_argument(
        "--size",
        type=_create_integer_type(1, MAX_IMAGE_SIZE),
        metavar="PX",
        help="resize images to PX by PX, and run a backbone at that size "
        "(default: their own size, for image files at most 224)",
    )
    parser.add_argument(
        "--fit",
        choices=("crop", "pad", "stretch"),
        help="how to make images square: center crop, pad with black, or stretch (default: stretch)",
    )
    parser.add_argument(
        "--no-cache",
        dest="cache",
        action="store_false",
        help="keep decoded images and features in memory, not in the disk cache",
    )
    parser.add_argument("--seed", type=_create_integer_type(0), metavar="S", help="random seed, for a reproducible run")
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace the run in DIR once this one is finished, and discard damaged resume state",
    )


def _add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_directory", type=Path, metavar="DIR", help="output directory of `train` or `tune`")
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="image files or directories")
    parser.add_argument(
        "--csv", dest="csv_path", type=Path, metavar="FILE", help="write the predictions to FILE (default: stdout)"
    )
    parser.add_argument("--all", dest="all_classes", action="store_true", help="add a probability column per class")


def _add_export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_directory", type=Path, metavar="DIR", help="output directory of `train` or `tune`")
    parser.add_argument(
        "--format",
        choices=("savedmodel", "tflite", "onnx"),
        help="for TensorFlow, LiteRT or ONNX Runtime (default: from the suffix of PATH, otherwise savedmodel)",
    )
    parser.add_argument(
        "--out",
        dest="output_path",
        type=Path,
        metavar="PATH",
        help="output directory, or a .tflite or .onnx file (default: DIR-FORMAT)",
    )
    parser.add_argument(
        "--check",
        dest="image_paths",
        nargs="+",
        default=(),
        type=Path,
        metavar="IMAGES",
        help="verify the export against model.keras on these files or directories (default: the run's sample.npz)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an existing export")


def _add_diagnose_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("history_path", type=Path, metavar="HISTORY.csv", help="log from Keras's CSVLogger or `train`")
    parser.add_argument(
        "--classes",
        dest="num_classes",
        type=_create_integer_type(2),
        metavar="N",
        help="number of classes, which determines the chance level",
    )


def _create_integer_type(minimum: int, maximum: float = math.inf) -> Callable[[str], int]:
    """Return an argparse `type` for the integers from `minimum` to `maximum`, inclusive."""
    expected = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"

    def parse_integer(text: str) -> int:
        with contextlib.suppress(ValueError):
            if minimum <= (value := int(text)) <= maximum:
                return value
        raise argparse.ArgumentTypeError(f"must be an integer {expected}, not {text}")

    return parse_integer


def _parse_backbone(text: str) -> str | None:
    return {"auto": "auto", "none": None}.get(text.lower(), text)


def _parse_duration(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (value := float(text)) < math.inf:
            return value
    raise argparse.ArgumentTypeError(f"must be a positive number, not {text}")
