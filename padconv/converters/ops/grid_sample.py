"""GridSample, as gathers from the flattened image."""

from __future__ import annotations

import functools
import itertools

from padconv.converters.frontends.onnx import OnnxFrontend
from padconv.converters.ir.builder import Builder, Length, product
from padconv.converters.ops.common.sampling import clamped, inside, last_cell, taps
from padconv.converters.registry import from_onnx
from padconv.schemas.errors import UnsupportedError
from padconv.schemas.graph import FLOAT, INT32, Tensor

_MODES = {"bilinear": "linear", "bicubic": "cubic", "linear": "linear", "cubic": "cubic", "nearest": "nearest"}


def _reflected(b: Builder, position: Tensor, n: Length, corners: bool) -> Tensor:
    """Bounce between the image's borders: its outer cells' centres, or their outer edges."""
    low, span = (0.0, b.op("Max", last_cell(b, n), 1e-6)) if corners else (-0.5, b.scalar(n, FLOAT))
    phase = b.op("Mod", b.op("Abs", b.sub(position, low)), b.mul(span, 2))
    return b.add(b.op("Min", phase, b.sub(b.mul(span, 2), phase)), low)


@from_onnx("GridSample")
def grid_sample_from_onnx(
    b: OnnxFrontend,
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    mode, (batch, channels, *sizes) = _MODES[mode], b.sizes(x)
    if padding_mode not in ("zeros", "border", "reflection") or len(sizes) > 3:
        raise UnsupportedError(f"padding '{padding_mode}' in {len(sizes)} dimensions is not supported")

    def bounded(position: Tensor, n: Length) -> Tensor:
        return clamped(
            b, _reflected(b, position, n, bool(align_corners)) if padding_mode == "reflection" else position, n
        )

    choices = []
    for axis, n in enumerate(sizes):
        unit = b.add(b.gather(b.cast(grid, FLOAT), len(sizes) - 1 - axis, -1), 1)
        at = (
            b.mul(b.div(unit, 2), last_cell(b, n))
            if align_corners
            else b.div(b.sub(b.mul(unit, b.scalar(n, FLOAT)), 1), 2)
        )
        if mode != "cubic" and padding_mode != "zeros":
            at = bounded(at, n)
        options = []
        for cell, weight in (
            [(b.op("Round", at), Tensor.constant(1, FLOAT))] if mode == "nearest" else taps(b, mode, at)
        ):
            index = b.mul(b.cast(bounded(cell, n), INT32), b.scalar(product(sizes[axis + 1 :]), INT32))
            options.append((index, b.where(inside(b, cell, n), weight, 0) if padding_mode == "zeros" else weight))
        choices.append(options)
    rows = b.reshape(b.move_axis(x, 1, -1), [batch * product(sizes), channels])
    start = b.cast(b.along(b.mul(b.arange(0, batch), b.scalar(product(sizes))), 0, grid.rank - 1), INT32)
    terms = []
    for corner in itertools.product(*choices):
        index = functools.reduce(b.add, [index for index, _ in corner], start)
        weight = functools.reduce(b.mul, [weight for _, weight in corner])
        terms.append(b.mul(b.gather(rows, index), b.cast(b.unsqueeze(weight, -1), x.dtype)))
    return b.move_axis(functools.reduce(b.add, terms), -1, 1)
