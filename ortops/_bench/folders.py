"""Write a suite's models so that each appears whole or not at all, and can be reused."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from ortops._errors import OrtopsError
from ortops._model.staging import scratch_folder


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """A place to write a file or a folder, which becomes `path` if all goes well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(path.parent) as scratch:
        yield scratch / path.name
        (scratch / path.name).rename(path)


def run_module(*command: str | Path) -> None:
    """`python -m ...`, silent unless it fails."""
    done = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)
    if done.returncode:
        raise OrtopsError(f"{command[0]} {command[1]} failed: {done.stderr[-300:]}")
