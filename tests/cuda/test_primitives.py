"""Builds and runs primitives.cu: descriptors, swizzles and barriers, each by itself."""

import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def test_hopper_primitives(gpu, tmp_path):
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader", "--id=0"]
    if not shutil.which("nvcc") or subprocess.check_output(query, text=True).strip() != "9.0":
        pytest.skip("needs nvcc and a Hopper GPU")
    program = tmp_path / "primitives"
    flags = ["-std=c++17", "-gencode=arch=compute_90a,code=sm_90a", f"-I{HERE.parents[1]}/csrc"]
    subprocess.run(["nvcc", *flags, HERE / "primitives.cu", "-o", program], check=True)
    result = subprocess.run([program], capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(": 0 mismatches") == 7
