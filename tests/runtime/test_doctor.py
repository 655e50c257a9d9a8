import os
import subprocess
import sys

import pytest

from ortops import reference
from ortops._runtime import doctor
from ortops._runtime.device import Gpu


@pytest.fixture(autouse=True)
def one_runtime(monkeypatch):
    monkeypatch.setattr(doctor, "_installed_runtimes", lambda: ["onnxruntime-gpu"])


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


def test_a_gpu_that_cannot_be_used_is_a_fault(ortops, monkeypatch):
    old_driver = Gpu("H100", (9, 0), driver=(11, 8))
    monkeypatch.setattr("ortops._runtime.device.find_gpu", lambda index=0: old_driver)
    status, output, _ = ortops("doctor")
    assert status == 1
    assert "H100, sm_90, driver for CUDA 11.8" in output
    assert "Fault: the GPU cannot be used: the NVIDIA driver runs CUDA up to 11.8" in output


def test_a_wrong_kernel_fails_the_self_test(ortops, monkeypatch):
    right = reference.group_query_attention
    monkeypatch.setattr(reference, "group_query_attention", lambda **x: right(**x, softcap=1.0))
    status, output, _ = ortops("doctor")
    assert status == 1
    assert "the self-test failed on cpu: the output is off by" in output
