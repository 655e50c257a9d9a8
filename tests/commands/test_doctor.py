import os
import subprocess
import sys

import pytest

from ortops import OrtopsError, reference
from ortops._runtime import device as _device
from ortops._runtime import doctor as _doctor
from ortops._runtime.device import Gpu, choose_device

H100 = Gpu("H100", (9, 0), "13.0")


@pytest.fixture(autouse=True)
def one_runtime(monkeypatch):
    monkeypatch.setattr(_doctor, "_installed_runtimes", lambda: ["onnxruntime-gpu"])


def test_a_sound_installation_passes(ortops, device):
    status, output, _ = ortops("doctor")
    assert status == 0, output
    assert f"Self-test, {device:<9}passed" in output


def test_runtimes_installed_over_each_other(tmp_path):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.0.dist-info" / "METADATA").write_text(f"Name: {name}\n")
    (tmp_path / "onnxruntime.py").touch()  # as empty as the package after one is removed
    path = os.pathsep.join([str(tmp_path), *sys.path])
    command = [sys.executable, "-m", "ortops", "doctor"]
    result = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "onnxruntime and onnxruntime-gpu are installed over each other" in result.stdout
    assert "ONNX Runtime is broken" in result.stdout


@pytest.mark.parametrize(
    ("gpu", "architectures", "missing", "message"),
    [
        (H100, [], None, "CPU-only build"),
        (H100, ["90a"], "libcublas.so.13: not found", "CUDA library is missing .libcublas"),
        (Gpu("T4", (7, 5), "13.0"), ["80"], None, "T4 is older than sm_80"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_never_passed_over_in_silence(
    ortops, monkeypatch, gpu, architectures, missing, message
):
    monkeypatch.setattr(_device, "find_gpu", lambda: gpu)
    monkeypatch.setattr(_device, "cuda_architectures", lambda: architectures)
    monkeypatch.setattr(_device, "missing_cuda_library", lambda: missing)
    with pytest.warns(UserWarning, match=message):
        assert choose_device(None) == "cpu"
    with pytest.raises(OrtopsError, match=message):
        choose_device("cuda")
    status, output, _ = ortops("doctor")
    assert status == 1
    assert f"Fault: the GPU cannot be used: {_device.cuda_obstacle()}" in output


def test_a_wrong_kernel_fails_the_self_test(ortops, monkeypatch):
    right = reference.group_query_attention
    monkeypatch.setattr(reference, "group_query_attention", lambda **x: right(**x, softcap=1.0))
    status, output, _ = ortops("doctor")
    assert status == 1
    assert "the self-test failed on cpu: the output is off by" in output
