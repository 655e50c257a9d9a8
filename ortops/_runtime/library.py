"""Finds the shared library and registers it with ONNX Runtime."""

import ctypes
import functools
import json
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ortops
from ortops._errors import OrtopsError
from ortops._runtime.schemas import find_gaps

if TYPE_CHECKING:
    from onnxruntime import SessionOptions


def get_library_path(override: bool = False) -> str:
    """Return the file to give to `register_custom_ops_library`, in any language.

    It adds the operators of the domain `ortops`. With `override` it also runs the `com.microsoft`
    GroupQueryAttention and PagedAttention nodes of an unchanged model; that file loads
    `libortops.so` from its own folder, so copy them together.
    """
    name = "libortops_override.so" if override else "libortops.so"
    # An editable install spreads the package over its source folder and site-packages.
    candidates = [Path(folder).resolve() / "lib" / name for folder in ortops.__path__]
    for path in candidates:
        if path.is_file():
            return str(path)
    raise OrtopsError(
        f"{candidates[0]} is missing: install ortops with pip, which builds it, and use "
        "`pip install -e .` to work inside the source folder"
    )


def register(options: "SessionOptions", override: bool = False) -> None:
    """Make the operators available to sessions created with `options`.

    With `override`, ONNX Runtime's own GroupQueryAttention and PagedAttention nodes run on these
    kernels too, and a warning names anything that the installed release has added to them.
    """
    options.register_custom_ops_library(get_library_path(override))
    if override:
        for gap in find_gaps(build_info()["operators"]):
            warnings.warn(gap, RuntimeWarning, stacklevel=2)


@functools.cache
def build_info() -> dict[str, Any]:
    """The library's version, CUDA version and architectures, CPU kernels and operators."""
    try:
        describe = ctypes.CDLL(get_library_path()).OrtopsBuildInfo
    except OSError as error:
        raise OrtopsError(f"the ortops library does not load: {error}") from error
    describe.restype = ctypes.c_char_p
    info: dict[str, Any] = json.loads(describe())
    return info


def cuda_architectures() -> list[str]:
    """The CUDA architectures built in, such as `["sm_80", "sm_90a"]`; none in a CPU-only build."""
    text: str = build_info()["cuda_architectures"]
    return text.replace(",", " ").split()
