"""Which machines can run the CUDA kernels, and what the others are told before any work."""

import pytest

from ortops import OrtopsError
from ortops._runtime import device
from ortops._runtime.device import Gpu, choose_device

DEFAULT_BUILD = ["sm_80", "compute_80", "sm_90a"]


@pytest.fixture
def machine(monkeypatch):
    """Pretends to have one GPU, an ONNX Runtime for CUDA 13, and a build by nvcc 13.1."""

    def pretend(capability, driver=(13, 1), built=DEFAULT_BUILD, missing=None):
        gpu = Gpu("card", capability, driver)
        monkeypatch.setattr(device, "find_gpu", lambda index=0: None if index else gpu)
        monkeypatch.setattr(device, "cuda_architectures", lambda: built)
        monkeypatch.setattr(device, "build_info", lambda: {"cuda_version": "13.1"})
        monkeypatch.setattr(device, "missing_cuda_library", lambda: missing)
        monkeypatch.setattr(device.ort, "cuda_version", "13.0")

    return pretend


@pytest.mark.parametrize(
    "setup",
    [
        {"capability": (8, 9), "built": ["sm_86"]},
        {"capability": (9, 0), "built": ["sm_90a"]},
        {"capability": (10, 3), "built": ["sm_100"]},
        {"capability": (12, 0)},
        {"capability": (9, 0), "driver": (13, 0)},
    ],
    ids=str,
)
def test_a_usable_gpu_is_chosen(machine, setup):
    machine(**setup)
    assert choose_device(None) == choose_device("cuda") == "cuda"


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ({"capability": (7, 5)}, "card is older than sm_80"),
        ({"capability": (9, 0), "built": []}, "CPU-only build"),
        ({"capability": (9, 0), "missing": "libcublas.so.13"}, "library is missing .libcublas"),
        ({"capability": (9, 0), "driver": (12, 8)}, "up to 12.8, and this ONNX Runtime needs"),
        ({"capability": (12, 0), "driver": (13, 0)}, "up to 13.0, and ortops was built with"),
        ({"capability": (8, 6), "built": ["sm_90a"]}, "built for sm_90a, and the card is sm_86"),
        ({"capability": (8, 0), "built": ["sm_86", "compute_86"]}, "the card is sm_80"),
        ({"capability": (9, 0), "built": ["sm_80"]}, "the card is sm_90"),
        ({"capability": (12, 0), "built": ["sm_90a", "sm_100"]}, "the card is sm_120"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_never_passed_over_in_silence(machine, setup, message):
    machine(**setup)
    with pytest.warns(UserWarning, match=message):
        assert choose_device(None) == "cpu"
    with pytest.raises(OrtopsError, match=message):
        choose_device("cuda")


def test_a_gpu_asked_for_by_number_must_exist(machine):
    machine((9, 0))
    with pytest.raises(OrtopsError, match="there is no GPU number 2"):
        choose_device(None, 2)
