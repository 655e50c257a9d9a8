"""Fixtures for all tests. One that takes `device` runs on the CPU and on CUDA (`-k cuda`)."""

import os
import sys

# The test helpers are importable under any import mode, and without the checkout's own ortops/.
sys.path.insert(0, os.path.dirname(__file__))
# Before NumPy loads: parallel workers would otherwise each start a thread per core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Before ORT loads: it and onnxruntime-genai would otherwise report each session to Microsoft.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest
from devices import driver_status, has_gpu

from ortops._cli import main

pytest_plugins = ["tiny_llama"]


def pytest_configure(config):
    config.addinivalue_line("markers", "sanitize: a quick subset that reaches every kernel")


def _available(device):
    if device == "cuda" and not has_gpu():
        pytest.skip("no CUDA GPU")
    return device


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    return _available(request.param)


@pytest.fixture(scope="session", params=["cuda"])
def gpu(request):
    """Like `device`, for what exists on CUDA alone."""
    return _available(request.param)


@pytest.fixture
def small_gpu(gpu, monkeypatch):
    """The GPU with the limits of an RTX card: no wgmma, and 99 KB of shared memory."""
    monkeypatch.setenv("ORTOPS_FORCE_SM80", "1")
    monkeypatch.setenv("ORTOPS_SHARED_MEMORY_KB", "99")
    return gpu


@pytest.fixture
def ortops(capsys, monkeypatch, tmp_path):
    """Runs the command line with an empty cache; returns its status, output and errors."""
    monkeypatch.setenv("ORTOPS_CACHE", str(tmp_path / "cache"))

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.hookimpl(trylast=True)
def pytest_runtest_logfinish(nodeid):
    """Replace an xdist worker whose CUDA context has died, or all its later tests would fail."""
    on_gpu = "cuda" in nodeid and "PYTEST_XDIST_WORKER" in os.environ and has_gpu()
    if on_gpu and driver_status("cuCtxSynchronize"):
        os._exit(1)
