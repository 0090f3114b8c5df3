"""The values of ONNX tensors, wherever the file keeps them."""

from __future__ import annotations

import math
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
from onnx import numpy_helper

from padconv.formats.onnx_types import dtype_of
from padconv.formats.sniff import mapped
from padconv.schemas import limits
from padconv.schemas.errors import InvalidInputError, UnsupportedError
from padconv.schemas.graph import Array


class Values:
    """Reads tensors as views of the model file, or of external data files inside its folder."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.files: dict[str, memoryview] = {}
        self.dense_bytes = 0

    def dense(self, proto: onnx.TensorProto, raw: memoryview | None = None) -> Array:
        dtype, shape = dtype_of(proto.data_type), tuple(proto.dims)
        if min(shape, default=0) < 0 or len(shape) > limits.RANK or not proto.data_type:
            raise ValueError(f"tensor '{proto.name}' has an impossible shape or no type")
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            raw = self._external(proto)
        elif raw is None and proto.HasField("raw_data"):
            raw = memoryview(proto.raw_data)
        if raw is not None and dtype.kind in "biufc" and dtype.isbuiltin == 1:
            if proto.data_location != onnx.TensorProto.EXTERNAL and len(raw) != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"tensor '{proto.name}' has {len(raw)} bytes, which do not fill its shape")
            return np.frombuffer(raw, dtype, math.prod(shape)).reshape(shape)
        if raw is not None:
            proto = onnx.TensorProto(dims=shape, data_type=proto.data_type, raw_data=bytes(raw))
        if math.prod(shape) > 8 * proto.ByteSize():
            raise ValueError(f"tensor '{proto.name}' has too few values for its shape")
        return numpy_helper.to_array(proto)

    def sparse(self, proto: onnx.SparseTensorProto) -> Array:
        values, indices = self.dense(proto.values), self.dense(proto.indices)
        self.dense_bytes += math.prod(proto.dims) * values.itemsize
        if self.dense_bytes > limits.BUILT_BYTES:
            raise UnsupportedError(f"sparse tensor '{proto.values.name}' is over the limit for unpacked weights")
        dense = np.zeros(tuple(proto.dims), values.dtype)
        dense.reshape(-1)[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = (
            values
        )
        return dense

    def _external(self, proto: onnx.TensorProto) -> memoryview:
        entry = {item.key: item.value for item in proto.external_data}
        location = entry.get("location", "")
        if location not in self.files:
            self.files[location] = mapped(self._locate(location))
        data, start = self.files[location], int(entry.get("offset", 0))
        end = start + int(entry["length"]) if "length" in entry else len(data)
        if not 0 <= start <= end <= len(data):
            raise InvalidInputError(f"external data file '{location}' is truncated; copy it again")
        return data[start:end]

    def _locate(self, location: str) -> Path:
        written = PureWindowsPath(location)
        folder = self.folder or Path()
        path = folder / location
        if written.anchor or ".." in written.parts or not path.resolve().is_relative_to(folder.resolve()):
            raise InvalidInputError(f"external data '{location}' points outside the model's folder; move it inside")
        if not path.is_file() or not path.stat().st_size:
            raise InvalidInputError(f"external data file '{location}' is missing or empty; copy it beside the model")
        return path
