"""The cache of converted models: one copy for each source, made again when the source changes."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from ortops import __version__
from ortops._model.staging import locked, staged

_STAMP = "source.json"


def cache_folder() -> Path:
    if chosen := os.environ.get("ORTOPS_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ortops"


def cached_conversion(
    label: str, identity: str, sources: Iterable[Path], convert: Callable[[Path], None]
) -> Path:
    """The folder that `convert` has filled from these files as they are now.

    `identity` names the model and the options, and so the entry; `label` is for people.
    """
    digest = hashlib.sha256(os.fsencode(identity)).hexdigest()
    entry = cache_folder() / "models" / f"{label[:40]}-{digest[:12]}"
    stamp = json.dumps([__version__, *map(_file_stamp, sorted(sources))])
    entry.mkdir(parents=True, exist_ok=True)
    with locked(entry):  # a second process waits, and then finds the work done
        if not (entry / _STAMP).is_file() or (entry / _STAMP).read_text() != stamp:
            (entry / _STAMP).unlink(missing_ok=True)
            shutil.rmtree(entry / "model", ignore_errors=True)
            with staged(entry / "model") as scratch:
                convert(scratch)
            (entry / _STAMP).write_text(stamp)
    return entry / "model"


def _file_stamp(file: Path) -> tuple[str, int, int, int]:
    """Copying tools can restore the time of modification, but not that of the inode's change."""
    status = file.stat()
    return str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
