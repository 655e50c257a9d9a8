"""The `device` fixture: a test that takes it runs on the CPU and on CUDA (`-k cuda` for those)."""

import os
import sys

# The test helpers are importable under any import mode, and without the checkout's own ortops/.
sys.path.insert(0, os.path.dirname(__file__))
# Before NumPy loads: parallel workers would otherwise each start a thread per core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from devices import driver_status, has_gpu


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


@pytest.hookimpl(trylast=True)
def pytest_runtest_logfinish(nodeid):
    """Replace an xdist worker whose CUDA context has died, or all its later tests would fail."""
    on_gpu = "cuda" in nodeid and "PYTEST_XDIST_WORKER" in os.environ and has_gpu()
    if on_gpu and driver_status("cuCtxSynchronize"):
        os._exit(1)
