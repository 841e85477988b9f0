"""Reads a model repository on the Hugging Face Hub. A file that has been downloaded is read without a connection."""

import contextlib
import json
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

CONFIG_FILE, PREPROCESSOR_FILE, WEIGHTS_FILE = "config.json", "preprocessor_config.json", "model.safetensors"
CONNECTION_TIMEOUT_SECONDS = 10
LICENSE_PATTERN = re.compile(r"^license: *([\w.-]+)", re.MULTILINE)  # In the front matter of the model card.


class InputConfig(NamedTuple):
    """The input that a repository's model was trained on. `mean` and `std` are for pixels from 0 to 1."""

    size: tuple[int, int] | None = None
    mean: list[float] | None = None
    std: list[float] | None = None


def read_architecture(repository: str) -> str | None:
    """Return the name of the architecture, or None for a repository of neither timm nor transformers."""
    config = _read_json(repository, CONFIG_FILE)
    name: str | None = config.get("architecture") or config.get("model_type")
    return None if config.get("use_swiglu_ffn") else name  # The largest DINOv2 has other blocks under the same name.


def read_input_config(repository: str) -> InputConfig:
    """Return what timm's config or transformers' image processor declares."""
    if timm_config := _read_json(repository, CONFIG_FILE).get("pretrained_cfg"):
        _, height, width = timm_config["input_size"]
        return InputConfig((height, width), timm_config.get("mean"), timm_config.get("std"))
    try:
        config = _read_json(repository, PREPROCESSOR_FILE)
    except FileNotFoundError:
        return InputConfig()
    size = config.get("crop_size") or config.get("size")
    if isinstance(size, dict):
        size = (size["height"], size["width"]) if "height" in size else size.get("shortest_edge")
    return InputConfig(
        (size, size) if isinstance(size, int) else size, config.get("image_mean"), config.get("image_std")
    )


def download_file(repository: str, filename: str) -> Path:
    """Return the path of a file in the Hub's local cache. A download of weights is announced on stderr.

    Raises:
        FileNotFoundError: If the repository has no such file.
        OSError: If the repository does not exist, or the download fails.
    """
    import huggingface_hub

    if isinstance(path := huggingface_hub.try_to_load_from_cache(repository, filename), str):
        return Path(path)
    try:
        # Without a connection this fails at once, where `hf_hub_download` would retry for half a minute.
        url = huggingface_hub.hf_hub_url(repository, filename)
        metadata = huggingface_hub.get_hf_file_metadata(url, timeout=CONNECTION_TIMEOUT_SECONDS)
        if filename == WEIGHTS_FILE:
            details = f"{(metadata.size or 0) / 1e6:,.0f} MB, license: {_read_license(repository)}"
            print(f"Downloading {repository} from the Hugging Face Hub ({details})", file=sys.stderr, flush=True)
        return Path(huggingface_hub.hf_hub_download(repository, filename))
    except huggingface_hub.errors.RemoteEntryNotFoundError as error:
        raise FileNotFoundError(f"The repository {repository} has no {filename}.") from error
    except Exception as error:  # The HTTP client's errors are not all OSErrors.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise OSError(f"{repository} could not be downloaded from the Hugging Face Hub: {cause}") from error


def _read_json(repository: str, filename: str) -> dict[str, Any]:
    return dict(json.loads(download_file(repository, filename).read_bytes()))


def _read_license(repository: str) -> str:
    with contextlib.suppress(OSError):
        if match := LICENSE_PATTERN.search(download_file(repository, "README.md").read_text("utf-8", "replace")):
            return match[1]
    return "not stated"
