"""Model folders: the files that travel with a model, the cache, and writing a folder whole."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ortops._errors import OrtopsError

_COMPANIONS = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)


def cache_folder() -> Path:
    if chosen := os.environ.get("ORTOPS_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ortops"


def copy_companions(source: Path, destination: Path) -> None:
    """Copy the tokenizer and configuration files that the destination does not have yet."""
    for name in _COMPANIONS:
        if (source / name).is_file() and not (destination / name).exists():
            shutil.copyfile(source / name, destination / name)


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file; an empty one where there is no such file."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise OrtopsError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise OrtopsError(f"{path} does not hold a JSON object")
    return content


@contextlib.contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A scratch folder whose files move into `destination` only if the block succeeds."""
    destination = destination.resolve()
    if destination.exists() and not destination.is_dir():
        raise OrtopsError(f"{destination} is a file, and a folder is needed")
    destination.parent.mkdir(parents=True, exist_ok=True)
    # On the destination's file system, where a rename is atomic.
    near = destination if destination.exists() else destination.parent
    with tempfile.TemporaryDirectory(prefix=".ortops-", dir=near) as scratch:
        folder = Path(scratch, "files")
        folder.mkdir()
        yield folder
        if destination.exists():
            for file in folder.iterdir():
                file.replace(destination / file.name)
        else:
            folder.rename(destination)
