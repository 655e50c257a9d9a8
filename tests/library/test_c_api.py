"""Our declarations of ORT's C API against its real header, and the library in a C++ program.

No wheel has the headers. ORTOPS_ORT_PREFIX names an installation that does, such as conda-forge's
onnxruntime-cpp or an unpacked release of ONNX Runtime.
"""

import os
import re
import subprocess
from pathlib import Path

import onnxruntime as ort
import pytest

import ortops

ROOT = Path(__file__).parents[2]
OURS = (ROOT / "csrc/ort/c_api.h").read_text()
# These end where ORT's go on: the library only reads their leading members.
PREFIXES = {"OrtAllocator"}


@pytest.fixture(scope="module")
def compiler():
    prefix = os.environ.get("ORTOPS_ORT_PREFIX")
    if not prefix:
        pytest.skip("ORTOPS_ORT_PREFIX does not name ONNX Runtime's headers")
    include = next(Path(prefix, "include").rglob("onnxruntime_c_api.h")).parent

    def run(*arguments):
        command = [os.environ.get("CXX", "c++"), "-std=c++17", f"-I{include}", *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    return run


def claims(header):
    """C++ conditions that hold if `header` is right. Its type names mean ORT's own in them."""
    header = re.sub(r"//.*", "", header)
    entries = re.findall(
        r"^ORTOPS_ENTRY\((\d+), ([^,]+),\s+(\w+),\s+(\(.*?\))\);", header, re.S | re.M
    )
    assert len(entries) == len(re.findall(r"^ORTOPS_ENTRY", header, re.M)) > 0
    for slot, result, name, parameters in entries:
        yield f"offsetof(OrtApi, {name}) == {slot} * sizeof(void*)"
        yield f"std::is_convertible_v<decltype(OrtApi::{name}), {result} (*){parameters}>"
    for enum, body in re.findall(r"enum (\w+) : int \{(.*?)\}", header, re.S):
        yield f"sizeof({enum}) == sizeof(int)"
        yield from (f"{name} == {value}" for name, value in re.findall(r"(\w+) = (-?\d+)", body))
    for struct, body in re.findall(r"^struct (Ort\w+) \{(.*?)^\};", header, re.S | re.M):
        if struct not in PREFIXES:
            yield f"sizeof({struct}) == sizeof(ortops::ort::{struct})"
        for member in body.split(";")[:-1]:
            name = re.search(r"\(\*(\w+)\)|(\w+)$", member)
            name = name[1] or name[2]
            yield f"offsetof({struct}, {name}) == offsetof(ortops::ort::{struct}, {name})"
            unnamed = re.sub(rf"\b{name}\b", "", member, count=1)
            yield f"std::is_convertible_v<decltype({struct}::{name}), {unnamed}>"


def compile_claims(compiler, header, folder):
    source = folder / "claims.cc"
    lines = ["#include <onnxruntime_c_api.h>", "#include <type_traits>"]
    lines += [header.replace("#pragma once", "")]
    lines += [f"static_assert({claim});" for claim in claims(header)]
    source.write_text("\n".join(lines))
    return compiler("-fsyntax-only", source)


def test_every_declaration_matches_the_real_header(compiler, tmp_path):
    result = compile_claims(compiler, OURS, tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("ORTOPS_ENTRY(93,", "ORTOPS_ENTRY(94,"),
        ("const char*, float*))", "const char*, double*))"),
        ("OrtMemTypeCPUInput = -2", "OrtMemTypeCPUInput = -1"),
        ("  void (*KernelDestroy)(void*);\n", ""),
    ],
    ids=["slot", "signature", "enumerator", "member"],
)
def test_a_wrong_declaration_is_caught(compiler, tmp_path, right, wrong):
    assert right in OURS
    result = compile_claims(compiler, OURS.replace(right, wrong), tmp_path)
    assert re.search("static.assert", result.stderr)


def test_the_cpp_example_runs_without_python(compiler, tmp_path):
    runtime = next(Path(ort.__file__).parent.glob("capi/libonnxruntime.so*"))
    (tmp_path / "libonnxruntime.so.1").symlink_to(runtime)
    program = tmp_path / "attention"
    built = compiler(
        ROOT / "examples/run_attention.cc", runtime, f"-Wl,-rpath,{tmp_path}", "-o", program
    )
    assert built.returncode == 0, built.stderr
    command = [program, ortops.get_library_path(), ROOT / "models/ragged/model.onnx"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed == "1 2 3 4 1 2 3 4 5 6 7 8 5 6 7 8\n"
