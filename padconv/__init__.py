"""Convert models between TFLite and ONNX, and prove each conversion on both runtimes.

The names in `__all__` are the public API. They load on first use, so that `padconv --help` imports no runtime.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from padconv.api import convert_bytes, inspect, onnx_to_tflite, tflite_to_onnx, verify
    from padconv.schemas.errors import InternalError, InvalidInputError, MismatchError, PadconvError, UnsupportedError
    from padconv.schemas.pad import PadSpec
    from padconv.schemas.report import Conversion, Report

__version__ = "0.1.0"
__all__ = [
    "Conversion",
    "InternalError",
    "InvalidInputError",
    "MismatchError",
    "PadSpec",
    "PadconvError",
    "Report",
    "UnsupportedError",
    "convert_bytes",
    "inspect",
    "onnx_to_tflite",
    "tflite_to_onnx",
    "verify",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'padconv' has no attribute {name!r}")
    home = {"PadSpec": "schemas.pad", "Report": "schemas.report", "Conversion": "schemas.report"}.get(name, "api")
    return getattr(importlib.import_module(f"padconv.{'schemas.errors' if name.endswith('Error') else home}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
