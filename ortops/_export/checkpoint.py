"""Finds a checkpoint's folder, without importing torch or transformers."""

import re
import sys
from pathlib import Path

from ortops._errors import OrtopsError, one_line, require_packages
from ortops._model.folder import COMPANIONS

_SETTINGS = [*COMPANIONS, "*.model", "*.tiktoken"]
# A repository may hold its weights in several formats. The first that it has is downloaded.
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def locate(source: str) -> Path:
    """The folder `source`, or the current snapshot of a Hugging Face id; offline, the last one."""
    folder = Path(source)
    if not folder.exists():
        folder = _download(source)
    if not folder.is_dir():
        raise OrtopsError(f"{source} is a file; name the model's folder or its Hugging Face id")
    if not (folder / "config.json").is_file():
        raise OrtopsError(f"{source} has no config.json, so it is not a Hugging Face model")
    return folder


def _download(name: str) -> Path:
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise OrtopsError(f"{name} does not exist, and is not a Hugging Face id")
    require_packages("export", "huggingface_hub")
    import huggingface_hub.utils

    if not sys.stderr.isatty():
        huggingface_hub.utils.disable_progress_bars()
    try:
        for weights in _WEIGHTS:
            patterns = [*_SETTINGS, weights, f"{weights}.index.json"]
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
            if any(folder.glob(weights)):
                break
    except Exception as error:  # the hub's errors share no narrower base
        raise OrtopsError(
            f"cannot find a folder or a Hugging Face model named {name}: {one_line(error, 240)}"
        ) from error
    return folder
