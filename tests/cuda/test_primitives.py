"""Builds and runs primitives.cu: descriptors, swizzles and barriers, each by itself."""

import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    path = tmp_path_factory.mktemp("cuda") / "primitives"
    flags = ["-std=c++17", "-gencode=arch=compute_90a,code=sm_90a", f"-I{HERE.parents[1]}/csrc"]
    subprocess.run(["nvcc", *flags, HERE / "primitives.cu", "-o", path], check=True)
    return path


def test_the_primitives_compile(program):
    """Without a GPU, nothing else would notice that they have fallen behind the headers."""
    assert program.is_file()


def test_hopper_primitives(gpu, program):
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader", "--id=0"]
    if subprocess.check_output(query, text=True).strip() != "9.0":
        pytest.skip("needs a Hopper GPU")
    result = subprocess.run([program], capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(": 0 mismatches") == 7
