"""Which rows a suite has, who is timed on each, and the process that times them."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path

import onnxruntime as ort
import torch

from ortops import __version__
from ortops._bench.layers import layer_peers, measure_layer, measure_variant, variant_peers
from ortops._bench.model import MODEL_PEERS, MODEL_STEPS, ModelStep, measure_step
from ortops._bench.timing import ceilings, synchronize
from ortops._bench.workloads import CPU_LAYERS, LAYERS, VARIANTS, Workload
from ortops._errors import OrtopsError, one_line
from ortops._runtime.device import find_gpu

Subject = Workload | ModelStep
Task = tuple[Subject, str]  # a row and a peer


def tasks(suite: str, device: str, pattern: str, peers: str | None) -> list[Task]:
    if device == "cpu" and suite != "layers":
        raise OrtopsError(f"the {suite} suite needs a GPU")
    if device == "cuda" and not torch.cuda.is_available():
        raise OrtopsError("timing on the GPU needs a CUDA build of torch; or pass --device cpu")
    every: list[Task]
    if suite == "model":  # peer by peer, so that each model is loaded once
        every = [(step, peer) for peer in MODEL_PEERS for step in MODEL_STEPS]
    else:
        rows = VARIANTS if suite == "variants" else LAYERS if device == "cuda" else CPU_LAYERS
        peers_of = variant_peers if suite == "variants" else layer_peers
        every = [(row, peer) for row in rows for peer in peers_of(row, device)]
    names = {
        name for row, _ in every if matches(pattern, row.name) for name in (row.name, row.twin)
    }
    if not names:
        raise OrtopsError(f"no row of the {suite} suite on {device} matches {pattern!r}")
    known = {name for _, peer in every for name in _names_of(peer)}
    wanted = known if peers is None else {name.strip() for name in peers.split(",")}
    # A peer that is only not installed here is not a mistake.
    if unknown := wanted - known - {"fa3", "cudnn"}:
        raise OrtopsError(
            f"no peer is named {min(unknown)!r}; there are {', '.join(sorted(known))}"
        )
    chosen = [(row, peer) for row, peer in every if row.name in names and wanted & _names_of(peer)]
    if not chosen:
        raise OrtopsError(f"{peers} cannot run any of those rows here")
    return chosen


def matches(pattern: str, name: str) -> bool:
    try:
        return bool(re.search(pattern, name))
    except re.error as error:
        raise OrtopsError(f"{pattern!r} is not a regular expression: {error}") from error


def _names_of(peer: str) -> set[str]:
    return {peer, *peer.split(":")}


def describe_setup(device: str) -> dict[str, str]:
    gpu = find_gpu()
    cpu = f"{platform.machine()} CPU, {len(os.sched_getaffinity(0))} cores"
    setup = {
        "device": gpu.name if gpu and device == "cuda" else cpu,
        "ortops": __version__,
        "onnxruntime": ort.__version__,
        "torch": str(torch.__version__),
    }
    if device == "cuda":
        setup["cuDNN"] = str(torch.backends.cudnn.version())
        for found in importlib.metadata.distributions(name="fa3-fwd"):
            setup["fa3-fwd"] = found.version
    return setup


def work(parent: Connection, todo: Sequence[Task | None], device: str, scratch: Path) -> None:
    """Send one outcome for each task; None asks for the ceilings. Stop if the device is lost."""
    for task in todo:
        try:
            if task is None:
                parent.send((ceilings(device), True))
            elif isinstance(subject := task[0], ModelStep):
                parent.send((measure_step(subject, task[1], device, scratch), True))
            elif subject.twin and task[1] == "ours" and not subject.backward:
                twin = next(row for row in VARIANTS if row.name == subject.twin)
                parent.send((measure_variant(subject, twin, device), True))
            else:
                parent.send((measure_layer(subject, task[1], device), True))
        except Exception as error:
            try:
                synchronize(device)
                torch.zeros(1, device=device).item()
            except RuntimeError:  # after a fault in a kernel, every later CUDA call fails
                parent.send((one_line(error), False))
                return
            parent.send((one_line(error), True))
