"""Fast attention operators for ONNX Runtime, and the passes that put them in a model."""

import importlib
from typing import TYPE_CHECKING, Any

from ortops._errors import OrtopsError

if TYPE_CHECKING:
    from ortops._fuse import fuse
    from ortops._generate.cache import PagedCache
    from ortops._generate.generator import Generator
    from ortops._generate.request import Request
    from ortops._generate.sampling import Sampling
    from ortops._runtime.library import get_library_path, register

__version__ = "0.1.0"
__all__ = [
    "Generator",
    "OrtopsError",
    "PagedCache",
    "Request",
    "Sampling",
    "fuse",
    "get_library_path",
    "register",
]

# Loaded on first use, so that registering the library does not import onnx or the tokenizer.
_HOMES = {
    "Generator": "_generate.generator",
    "PagedCache": "_generate.cache",
    "Request": "_generate.request",
    "Sampling": "_generate.sampling",
    "fuse": "_fuse",
    "get_library_path": "_runtime.library",
    "register": "_runtime.library",
}


def __getattr__(name: str) -> Any:
    if name == "reference":
        return importlib.import_module("ortops.reference")
    if name not in _HOMES:
        raise AttributeError(f"module 'ortops' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ortops.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
