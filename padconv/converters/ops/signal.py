"""Fourier transforms, as products with a constant matrix."""

from __future__ import annotations

import numpy as np

from padconv.converters.frontends.onnx import OnnxFrontend
from padconv.converters.frontends.tflite import TFLiteFrontend
from padconv.converters.ir import symbolic
from padconv.converters.ir.builder import Builder
from padconv.converters.ops.matmul import matmul
from padconv.converters.registry import from_onnx, from_tflite
from padconv.schemas import limits
from padconv.schemas.errors import UnsupportedError
from padconv.schemas.graph import Tensor


def _transform(
    b: Builder, real: Tensor, imaginary: Tensor | None, axis: int, length: int, bins: int, inverse: bool = False
) -> list[Tensor]:
    """The first `bins` frequencies along an axis that is cut, or padded with zeros, to `length`."""
    used = min(symbolic.fixed(real.shape[axis]), length)
    if used * bins > limits.BUILT_ELEMENTS or b.context.built_bytes > limits.BUILT_BYTES:
        raise UnsupportedError(f"a transform of length {length} is over the limit for built constants")
    b.context.built_bytes += 8 * used * bins
    angles = np.outer(np.arange(used), np.arange(bins)) % length * ((2 if inverse else -2) * np.pi / length)
    cos, sin = (Tensor.constant(f(angles) / (length if inverse else 1), real.dtype) for f in (np.cos, np.sin))

    def times(x: Tensor, matrix: Tensor) -> Tensor:
        return b.move_axis(matmul(b, b.move_axis(b.slice(x, axis, 0, used), axis, -1), matrix), -1, axis)

    if imaginary is None:
        return [times(real, cos), times(real, sin)]
    return [b.sub(times(real, cos), times(imaginary, sin)), b.add(times(real, sin), times(imaginary, cos))]


@from_tflite("RFFT2D")
def rfft2d_from_tflite(b: TFLiteFrontend, x: Tensor, lengths: Tensor) -> Tensor:
    height, width = lengths.ints()
    real, imaginary = _transform(b, x, None, -1, width, width // 2 + 1)
    if (x.shape[-2], height) == (1, 1):
        return b.complex(real, imaginary)
    return b.complex(*_transform(b, real, imaginary, -2, height, height))


from_tflite("REAL")(lambda b, x: b.parts(x)[0])
from_tflite("IMAG")(lambda b, x: b.parts(x)[1])
from_tflite("COMPLEX_ABS")(lambda b, x: b.op("Sqrt", b.add(*(b.mul(part, part) for part in b.parts(x)))))


def _parts(b: Builder, x: Tensor) -> tuple[Tensor, Tensor | None]:
    return b.gather(x, 0, -1), b.gather(x, 1, -1) if symbolic.fixed(x.shape[-1]) == 2 else None


@from_onnx("DFT")
def dft_from_onnx(
    b: OnnxFrontend,
    x: Tensor,
    length: Tensor | None = None,
    along: Tensor | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    if inverse and onesided:
        raise UnsupportedError("its one-sided inverse is not supported")
    axis = symbolic.axis_of(along.ints()[0] if along else -2 if b.opset >= 20 else axis, x.rank)
    size = length.ints()[0] if length else symbolic.fixed(x.shape[axis])
    return b.stack(_transform(b, *_parts(b, x), axis, size, size // 2 + 1 if onesided else size, bool(inverse)), -1)


@from_onnx("STFT")
def stft_from_onnx(
    b: OnnxFrontend,
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    x, hop = b.unsqueeze(x, 2) if x.rank == 2 else x, step.ints()[0]
    size = length.ints()[0] if length else symbolic.fixed((window or x).shape[0 if window else 1])
    starts = b.mul(b.arange(0, (b.dim(x, 1) - size) // hop + 1), hop)
    frames = b.gather(x, b.add(b.unsqueeze(starts, 1), b.arange(0, size)), 1)
    frames = frames if window is None else b.mul(frames, b.unsqueeze(window, 1))
    return b.stack(_transform(b, *_parts(b, frames), 2, size, size // 2 + 1 if onesided else size), -1)
