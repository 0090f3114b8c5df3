"""The little arithmetic that running and comparing need, written from the formats' specifications.

It repeats what `Quantization` and `WindowPadding` do for the converter, on purpose: a mistake that both shared would
bend the reference just as it bends the conversion, and the wrong file would verify.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from padconv.schemas.graph import Array
from padconv.schemas.quantization import Quantization


def _spread(quant: Quantization, parameters: Array, shape: tuple[int, ...]) -> Array:
    """Scales or zero points, in a shape that broadcasts against the tensor's."""
    if quant.axis is None:
        return parameters.reshape(())
    if quant.block_size:
        return parameters.take(np.arange(shape[quant.axis]) // quant.block_size, quant.axis)
    return parameters.reshape((-1,) + (1,) * (len(shape) - quant.axis - 1))


def dequantize(stored: Array, quant: Quantization) -> Array:
    """As float32, or as float64 where the integers have more bits than that holds."""
    exact = np.float32 if stored.itemsize <= 2 else np.float64
    centred = np.subtract(stored, _spread(quant, quant.zero_point, stored.shape), dtype=exact)
    return np.asarray(centred * _spread(quant, quant.scale, stored.shape), exact)


def quantize(real: Array, quant: Quantization, dtype: Any = None) -> Array:
    """To the nearest stored value, of `dtype` if the tensor holds its integers in another type than `quant`'s."""
    bounds = np.iinfo(dtype or quant.dtype)
    with np.errstate(all="ignore"):
        stored = np.rint(real / _spread(quant, quant.scale, real.shape)) + _spread(quant, quant.zero_point, real.shape)
        return np.asarray(np.clip(np.nan_to_num(stored), bounds.min, bounds.max)).astype(bounds.dtype)


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    """ONNX puts an odd cell at the end for SAME_UPPER, and at the beginning for SAME_LOWER."""
    smaller = total // 2
    larger = total - smaller
    return (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)


def same_pads(size: int, extent: int, stride: int, auto_pad: str) -> tuple[int, int]:
    """The pads that give a convolution or pool ceil(size / stride) results. `extent` is its dilated kernel's."""
    results = -(-size // stride)
    return _halves(max((results - 1) * stride + extent - size, 0), auto_pad)


def same_crops(extent: int, stride: int, output_padding: int, auto_pad: str) -> tuple[int, int, int]:
    """The two pads and the output padding that give a ConvTranspose size * stride results."""
    total = output_padding + extent - stride
    before = _halves(max(total, 0), auto_pad)[0]
    after = total - before - output_padding
    return before, max(after, 0), max(-after, 0)
