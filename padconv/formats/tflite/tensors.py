"""The tensors of a TFLite file: their types, quantisation and values. Weights stay views of the file."""

from __future__ import annotations

import math

import numpy as np

from padconv.formats.allowance import for_weights
from padconv.formats.tflite import schema
from padconv.formats.tflite.flat_table import Table
from padconv.formats.tflite.sparse import densify
from padconv.schemas import limits
from padconv.schemas.errors import UnsupportedError
from padconv.schemas.graph import FLOAT, OPAQUE, Array, SymbolicDim, Tensor
from padconv.schemas.quantization import Quantization


class Tensors:
    def __init__(self, model: Table) -> None:
        self.buffers = model.tables("buffers", "Buffer")
        self.allowance = for_weights(len(model.data))

    def buffer(self, index: int) -> Array:
        buffer = self.buffers[index]
        buffer.check_known("the storage of a buffer")
        if (offset := buffer.scalar("offset")) > 1:
            return np.frombuffer(buffer.data, np.uint8, buffer.scalar("size"), offset)
        return buffer.array("data", np.uint8)

    def read(self, table: Table) -> Tensor:
        name, code = table.text("name"), table.scalar("type")
        table.check_known(f"the storage of tensor '{name}' (an external buffer)")
        if code not in schema.TYPE_NAMES:
            raise schema.newer(f"the data type of tensor '{name}'")
        dtype, sizes, signature = schema.dtype_of(code), table.ints("shape"), table.ints("shape_signature")
        if len(sizes) > limits.RANK:
            raise UnsupportedError(f"tensor '{name}' has rank {len(sizes)}; the limit is {limits.RANK}")
        declared = signature if len(signature) == len(sizes) else sizes
        shape = tuple(SymbolicDim() if min(n, s) < 0 else n for n, s in zip(sizes, declared))
        tensor = Tensor(dtype, shape, name, variable=bool(table.scalar("is_variable")))
        index = table.scalar("buffer")
        if index and (raw := self.buffer(index)).size:
            if dtype == OPAQUE:
                tensor.data = np.empty((), object)
            elif not tensor.variable:
                tensor.data = self._values(table, raw, code, tuple(sizes))
                tensor.shape = tensor.data.shape
            elif raw.any():
                raise UnsupportedError(f"variable '{name}' has a first value, which LiteRT does not support")
        if code == schema.INT4 and tensor.data is None:
            raise UnsupportedError(f"tensor '{name}' is computed in 4 bits; only weights can have that type")
        tensor.quant = _quantization(table, tensor, code == schema.INT4)
        if tensor.quant:
            tensor.dtype = FLOAT
        return tensor

    def _values(self, table: Table, raw: Array, code: int, shape: tuple[int, ...]) -> Array:
        dtype, count = schema.dtype_of(code), math.prod(shape)
        if min(shape, default=0) < 0:
            raise ValueError("a constant has a negative size")
        if code == schema.INT4:
            self.allowance.spend(2 * raw.size)
            values = np.stack([(raw << 4).view(np.int8) >> 4, raw.view(np.int8) >> 4], axis=1).reshape(-1)
        else:
            values = raw[: raw.size - raw.size % dtype.itemsize].view(dtype)
        sparsity = table.table("sparsity", "SparsityParameters")
        if sparsity is None or not sparsity.has("dim_metadata"):
            return values[:count].reshape(shape)
        self.allowance.spend(count * dtype.itemsize)
        return densify(sparsity, values, shape)


def _quantization(table: Table, tensor: Tensor, packed: bool) -> Quantization | None:
    params = table.table("quantization", "QuantizationParameters")
    if params is None or tensor.dtype.kind not in "iu":
        return None
    params.check_known(f"the quantisation of tensor '{tensor.name}'")
    if params.scalar("details_type"):
        raise schema.newer(f"the quantisation of tensor '{tensor.name}' (blockwise, multi-axis or custom)")
    scale, zero = params.array("scale", np.float32), params.array("zero_point", np.int64)
    # Wide integers are quantised only as biases, whose scale the kernels derive for themselves.
    if not scale.any() or (tensor.dtype.itemsize > 2 and tensor.data is None):
        return None
    if not (np.isfinite(scale) & (scale >= 0)).all():
        raise ValueError(f"tensor '{tensor.name}' has a negative or infinite scale")
    axis = params.scalar("quantized_dimension") if tensor.rank > 1 else 0
    if scale.size > 1 and (axis < 0 or tensor.shape[axis] != scale.size):
        raise ValueError(f"tensor '{tensor.name}' has {scale.size} scales, unlike its axis {axis}")
    bounds = np.iinfo(tensor.dtype)
    if zero.size and not bounds.min <= zero.min() <= zero.max() <= bounds.max:
        raise ValueError(f"tensor '{tensor.name}' has a zero point outside its type")
    return Quantization.of(tensor.dtype, scale, zero if zero.size else 0, axis, packed)
