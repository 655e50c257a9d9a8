"""Finds the shared library and registers it with ONNX Runtime."""

import ctypes
import functools
import json
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortops._errors import OrtopsError

if TYPE_CHECKING:
    from onnxruntime import SessionOptions

_FOLDER = Path(__file__).resolve().parent / "lib"


def get_library_path(override: bool = False) -> str:
    """Return the file to give to `register_custom_ops_library`, in any language.

    It adds the operators of the domain `ortops`. With `override` it also runs the `com.microsoft`
    GroupQueryAttention and PagedAttention nodes of an unchanged model; that file loads
    `libortops.so` from its own folder, so copy them together.
    """
    path = _FOLDER / ("libortops_override.so" if override else "libortops.so")
    if not path.is_file():
        raise OrtopsError(
            f"{path} is missing: build it with `pip install .`, and import ortops from outside "
            "its source folder"
        )
    return str(path)


def register(options: "SessionOptions", override: bool = False) -> None:
    """Make the operators available to sessions created with `options`.

    With `override`, ONNX Runtime's own GroupQueryAttention and PagedAttention nodes run on these
    kernels too, and a warning names anything that the installed release has added to them.
    """
    options.register_custom_ops_library(get_library_path(override))
    if override:
        from ortops._schemas import find_gaps

        for gap in find_gaps():
            warnings.warn(gap, RuntimeWarning, stacklevel=2)


@functools.cache
def build_info() -> dict[str, Any]:
    """The library's `version`, `cuda_architectures`, `cpu_kernels` and `operators`."""
    try:
        describe = ctypes.CDLL(get_library_path()).OrtopsBuildInfo
    except OSError as error:
        raise OrtopsError(f"the ortops library does not load: {error}") from error
    describe.restype = ctypes.c_char_p
    info: dict[str, Any] = json.loads(describe())
    return info


def cuda_architectures() -> list[str]:
    """The CUDA architectures built in, such as `["80", "90a"]`; none in a CPU-only build."""
    text: str = build_info()["cuda_architectures"]
    return text.replace(";", " ").replace(",", " ").split()
