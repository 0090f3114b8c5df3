"""What the `tflite` package's generated code says about the schema, as tables."""

from __future__ import annotations

import importlib.util
import re
import struct
from dataclasses import dataclass
from functools import cache
from importlib.machinery import PathFinder
from typing import Any

import numpy as np

from padconv.schemas.errors import UnsupportedError
from padconv.schemas.graph import OPAQUE, DType


@cache
def _generated(name: str) -> dict[str, Any]:
    """What one of the package's modules defines. Importing it would run the package, which loads all 180."""
    package = importlib.util.find_spec("tflite")
    spec = package and PathFinder.find_spec(f"tflite.{name}", package.submodule_search_locations)
    if spec is None or spec.loader is None:
        return vars(importlib.import_module(f"tflite.{name}"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)


def _enum(name: str) -> dict[str, int]:
    return {key: value for key, value in vars(_generated(name)[name]).items() if key[0] != "_"}


OPERATOR_CODES, OPTION_CODES, _TYPE_CODES = _enum("BuiltinOperator"), _enum("BuiltinOptions"), _enum("TensorType")
OPERATORS, OPTIONS, TYPE_NAMES = (
    {code: name for name, code in codes.items()} for codes in (OPERATOR_CODES, OPTION_CODES, _TYPE_CODES)
)
CUSTOM_PREFIX = "CUSTOM:"
INT4 = _TYPE_CODES["INT4"]
RESOURCE: DType = np.dtype("V4")
SUBGRAPH_OPTIONS = ("then", "else", "cond", "body", "init")
# Slots after our schema's last: indices into debug information, and the model's lists of external buffers.
# A tensor that uses such a buffer has a newer slot of its own.
HARMLESS_SLOTS = {"SubGraph": (5,), "Operator": (13,), "Model": (8, 9)}

_OPTION_VECTORS = {"new_shape": np.int32, "squeeze_dims": np.int32, "boundaries": np.float32}
_OPTION_STRINGS = ("container", "shared_name")
_SHARED_OPTIONS = {
    "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D": "Pool2D",
    "MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL": "Reducer",
    "MAXIMUM MINIMUM": "MaximumMinimum",
    "L2_NORMALIZATION": "L2Norm",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
    "CONV_3D_TRANSPOSE": "Conv3D",
    "RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL": "Random",
}


def newer(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} is newer than padconv's TFLite schema; export the model without that feature")


@cache
def dtype_of(code: int) -> DType:
    name = TYPE_NAMES[code].lower()
    if name == "bfloat16":
        import ml_dtypes

        half: DType = np.dtype(ml_dtypes.bfloat16)
        return half
    special: dict[str, DType] = {"int4": np.dtype(np.int8), "resource": RESOURCE, "string": OPAQUE, "variant": OPAQUE}
    return special[name] if name in special else np.dtype(name)


@cache
def type_code(dtype: DType) -> int | None:
    return None if dtype.name == "int4" else _TYPE_CODES.get("RESOURCE" if dtype == RESOURCE else dtype.name.upper())


@cache
def options_table(op: str) -> str | None:
    """The name of the options table that goes with an operator."""
    stem = next((table for ops, table in _SHARED_OPTIONS.items() if op in ops.split()), op.replace("_", ""))
    return next((name for name in OPTIONS.values() if name.lower() == f"{stem}options".lower()), None)


@dataclass(frozen=True)
class Field:
    slot: int
    kind: str  # a NumPy type's name, or "offset"
    default: Any


class _Recorder:
    """Stands in for a flatbuffer builder, to learn which slot and type each generated function writes."""

    slots = 0
    field = Field(0, "", 0)

    def StartObject(self, slots: int) -> None:
        self.slots = slots

    def __getattr__(self, method: str) -> Any:
        def record(slot: int, _: Any, default: Any) -> None:
            kind = method.removeprefix("Prepend").removesuffix("Slot").lower()
            self.field = Field(slot, "offset" if kind == "uoffsettrelative" else kind, default)

        return record


@cache
def layout(table: str) -> tuple[int, dict[str, Field]]:
    """How many slots a table has in our schema, and its fields by their snake-case names."""
    recorder, fields = _Recorder(), {}
    _generated(table)[f"{table}Start"](recorder)
    for name, function in _generated(table).items():
        if name.startswith(f"{table}Add"):
            function(recorder, 0)
            key = re.sub(r"(?<!^)(?=[A-Z])", "_", name.removeprefix(f"{table}Add")).lower()
            fields[key] = recorder.field
    return recorder.slots, fields


def option_vector_type(name: str) -> Any:
    """The element type of an option that is a vector; `str` for text; None for one that padconv cannot hold."""
    return str if name in _OPTION_STRINGS else _OPTION_VECTORS.get(name)


def custom_options(encoded: bytes) -> dict[str, Any]:
    """The options of a custom operator that stores them as a FlexBuffer map of numbers."""
    from flatbuffers import flexbuffers

    try:
        options = flexbuffers.GetRoot(encoded).AsMap
        keys = [key.AsKey for key, _ in zip(options.Keys, range(64))]
        return {key: options[key].Value for key in keys if options[key].IsNumeric or options[key].IsBool}
    except (struct.error, AssertionError) as error:
        raise ValueError("its custom options are damaged") from error
