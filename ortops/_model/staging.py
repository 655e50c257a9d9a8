"""Write files so that they appear whole or not at all, and never over another model's."""

import contextlib
import fcntl
import filecmp
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ortops._errors import OrtopsError
from ortops._model.folder import DEFAULT_GRAPH, ModelFolder, companions_in

_SCRATCH_PREFIX = ".ortops-"
_MODEL_SUFFIXES = (".onnx", ".safetensors", ".bin", ".gguf", ".pt", ".pth")


@contextlib.contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """Keep other processes out of the folder. The system drops the lock if this one is killed."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError:  # held by another, or a network file system that locks no folders
            if not wait:
                raise
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A hidden temporary folder in `parent`. Those that killed processes left there are removed."""
    with contextlib.ExitStack() as stack:
        with locked(parent):  # so that nobody finds the new folder before it is locked
            for other in parent.glob(f"{_SCRATCH_PREFIX}*/"):
                with contextlib.suppress(OSError), locked(other, wait=False):
                    shutil.rmtree(other)
            scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=parent))
            stack.enter_context(locked(scratch))
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        (scratch / "files").mkdir()  # not locked itself, so it can hold scratch folders in turn
        yield scratch / "files"


@contextlib.contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A scratch folder whose files move into `destination` only if the block succeeds.

    Graphs move last, so a folder that has its graph is complete.
    """
    if destination.exists() and not destination.is_dir():
        raise OrtopsError(f"{destination} is a file, and a folder is needed")
    created = [folder for folder in (destination, *destination.parents) if not folder.exists()]
    destination.mkdir(parents=True, exist_ok=True)
    try:
        with scratch_folder(destination) as scratch:
            yield scratch
            for file in sorted(scratch.iterdir(), key=lambda file: file.suffix == ".onnx"):
                file.replace(destination / file.name)
    finally:
        for folder in created:
            with contextlib.suppress(OSError):  # only an empty folder goes
                folder.rmdir()


@contextlib.contextmanager
def staged_model(graph: Path, source: ModelFolder) -> Iterator[Path]:
    """Where to write the model that becomes `graph`, with its weights beside it.

    The companions of `source` go with it, unless one file is being converted into another. They
    replace those that came with the graph that is replaced. Any others that differ are refused.
    """
    folder = graph.parent
    with staged(folder) as scratch:
        whole_folder = source.path.is_dir() or graph.name == DEFAULT_GRAPH
        moves = whole_folder and not folder.samefile(source.root)
        if moves:
            for file in source.companions:
                shutil.copyfile(file, scratch / file.name)
            _refuse_to_mix(graph, scratch)
        yield scratch / graph.name

        if moves:
            _refuse_to_mix(graph, scratch)  # the caller may have added some
            for file in _own_companions(graph):
                file.unlink()
        graph.unlink(missing_ok=True)  # the old graph must never meet the new weights
        written = (scratch / graph.name).stat().st_mtime_ns
        for file in companions_in(scratch):
            if (folder / file.name).exists():
                file.unlink()
            else:
                os.utime(file, ns=(written, written))


def _own_companions(graph: Path) -> list[Path]:
    """The companions that serve only this graph and are as we wrote them, with its time stamp."""
    models = [file for file in graph.parent.iterdir() if file.suffix in _MODEL_SUFFIXES]
    if models != [graph]:
        return []
    written = graph.lstat().st_mtime_ns
    return [file for file in companions_in(graph.parent) if file.lstat().st_mtime_ns == written]


def _refuse_to_mix(graph: Path, scratch: Path) -> None:
    if not companions_in(scratch):
        return  # a bare model, whose user supplies the tokenizer
    for file in sorted({*companions_in(graph.parent)} - {*_own_companions(graph)}):
        ours = scratch / file.name
        if not (ours.exists() and filecmp.cmp(file, ours, shallow=False)):
            raise OrtopsError(
                f"{file} belongs to another model, or was edited; "
                "remove it, or choose another destination"
            )
