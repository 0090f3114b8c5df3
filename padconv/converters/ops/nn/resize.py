"""Resizing. A form that the target's own operator lacks becomes gathers along each axis."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from padconv.converters.backends.onnx import OnnxBackend
from padconv.converters.backends.tflite import TFLiteBackend
from padconv.converters.frontends.onnx import OnnxFrontend
from padconv.converters.frontends.tflite import TFLiteFrontend
from padconv.converters.ir import layout, op_defs, symbolic
from padconv.converters.ir.builder import Builder
from padconv.converters.ir.lengths import Length, Size, product
from padconv.converters.ops.common.forms import requantize_to_output
from padconv.converters.ops.common.sampling import clamped, inside, kernel_weight, probe_sizes, taps, tflite_nearest
from padconv.converters.registry import from_onnx, from_tflite, keywords, to_onnx, to_tflite
from padconv.schemas.errors import InvalidInputError, UnsupportedError
from padconv.schemas.graph import FLOAT, INT64, Tensor

# ONNX Runtime treats a position within this distance of a half as a tie, since float32 often misses the half.
_TIE = 1e-6
_MOST_UNROLLED_STRETCH = 32  # above it, one Gather for each cell of an antialiasing kernel would be too many


@from_tflite("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize_from_tflite(
    b: TFLiteFrontend, x: Tensor, size: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    if align_corners:
        coords = "both" if half_pixel_centers else "align_corners"
    else:
        coords = "half_pixel" if half_pixel_centers else "asymmetric"
    mode = "linear" if b.source.op == "RESIZE_BILINEAR" else "nearest"
    if (mode, coords) == ("linear", "both"):
        raise InvalidInputError("it sets both align_corners and half_pixel_centers; only one is allowed")
    if mode == "linear" and x.dtype != FLOAT:
        raise UnsupportedError(
            f"it interpolates unquantised {x.dtype}, which LiteRT's kernels round inconsistently; cast to float32"
        )
    return b.to_nhwc(b.op("Resize", b.to_nchw(x), b.cast(size, INT64), mode=mode, coords=coords))


@dataclass
class _Axis:
    """One axis of an ONNX Resize."""

    n: Length
    size: Length
    scale: Tensor  # a float32 scalar
    exact: bool  # whether scale is size / n
    roi: tuple[Tensor, Tensor] | None = None
    copied: Tensor | None = None  # whether ONNX Runtime leaves the axis as it is, where the formula would not


def _halves(b: Builder, x: Tensor) -> tuple[Tensor, Tensor]:
    """Split `x` into two floats of 12 bits each, whose products are exact in float32 (Veltkamp's split)."""
    spread = b.mul(x, 2.0**12 + 1)
    high = b.sub(spread, b.sub(spread, x))
    return high, b.sub(x, high)


def _addition_error(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    """Return the float32 rounding error of x + y (Knuth's two-sum)."""
    total = b.add(x, y)
    share = b.sub(total, x)
    return b.add(b.sub(x, b.sub(total, share)), b.sub(y, share))


def _division_error(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    """Return the float32 rounding error of x / y."""
    rest = x
    for p, q in itertools.product(_halves(b, b.div(x, y)), _halves(b, y)):
        rest = b.sub(rest, b.mul(p, q))
    return b.div(rest, y)


def _positions(b: Builder, axis: _Axis, coords: str) -> Tensor:
    """Return the input coordinate of each output cell."""
    at = _transformed(b, axis, coords)
    if axis.copied is None or axis.copied.scalar() is False:
        return at
    return b.where(axis.copied, b.cast(b.arange(0, axis.size), FLOAT), at)


def _transformed(b: Builder, axis: _Axis, coords: str) -> Tensor:
    """The standard's formula for the positions, with ONNX Runtime's rounding."""
    at, n, size = b.cast(b.arange(0, axis.size), FLOAT), b.scalar(axis.n, FLOAT), b.scalar(axis.size, FLOAT)
    several = b.op("Greater", size, 1)
    centred = b.sub(b.div(b.add(at, 0.5), axis.scale), 0.5)
    match coords:
        case "half_pixel":
            return centred
        case "pytorch_half_pixel":
            return b.where(several, centred, 0)
        case "half_pixel_symmetric":
            # ONNX Runtime divides and adds in float64 here, and rounds once.
            offset = b.mul(b.div(n, 2), b.sub(1, b.div(size, b.mul(n, axis.scale))))
            lost = b.add(_addition_error(b, centred, offset), _division_error(b, b.add(at, 0.5), axis.scale))
            return b.add(b.add(centred, offset), lost)
        case "asymmetric":
            return b.div(at, axis.scale)
        case "tf_half_pixel_for_nn":
            return b.div(b.add(at, 0.5), axis.scale)
        case "align_corners":
            if not axis.exact:
                raise UnsupportedError(
                    "with align_corners, its scale gives a fractional size, on which the standard and "
                    "runtimes disagree; export it with sizes instead of scales"
                )
            return b.div(b.mul(at, b.sub(n, 1)), b.op("Max", b.sub(size, 1), 1))
        case "tf_crop_and_resize" if axis.roi:
            (start, end), span = axis.roi, b.sub(n, 1)
            step = b.div(b.mul(b.mul(at, b.sub(end, start)), span), b.op("Max", b.sub(size, 1), 1))
            return b.where(several, b.add(b.mul(start, span), step), b.mul(b.mul(b.add(start, end), 0.5), span))
    raise UnsupportedError(f"coordinate mode '{coords}' is not supported")


def _nearest(b: Builder, axis: _Axis, coords: str, rounding: str) -> Tensor:
    at = _positions(b, axis, coords)
    if rounding in ("floor", "ceil"):
        cell = b.op(rounding.title(), at)
    elif rounding in ("round_prefer_floor", "round_prefer_ceil"):
        below = b.op("Floor", at)
        threshold = 0.5 + _TIE if rounding == "round_prefer_floor" else 0.5 - _TIE
        cell = b.add(below, b.op("Ceil", b.sub(b.sub(at, below), threshold)))  # adds 1 above the threshold, or 0
    else:
        raise InvalidInputError(f"unknown nearest_mode '{rounding}'")
    return b.cast(clamped(b, cell, axis.n), INT64)


def _fixed_axis(n: int, size: int) -> _Axis:
    return _Axis(n, size, Tensor.constant(np.float32(size) / np.float32(n)), True)


def _reads_same_cells(b: Builder, axes: Sequence[_Axis], onnx: tuple[str, str], tflite: str) -> bool:
    """Whether the nearest-neighbour rules of both formats read the same cells."""
    for axis in axes:
        n, size = (
            n if isinstance(n, int) else symbolic.as_dim(symbolic.items_of(n.tensor)[0]) for n in (axis.n, axis.size)
        )
        probes = probe_sizes(n, size)
        # With aligned corners, positions come ever nearer to ties as an axis grows, and each format rounds its own way.
        if not probes or (probes != [(n, size)] and "align_corners" in (onnx[0], tflite)):
            return False
        for pair in probes:
            read = _nearest(b, axis if pair == (n, size) else _fixed_axis(*pair), *onnx).data
            if read is None or not np.array_equal(read, tflite_nearest(b, *pair, tflite).value):
                return False
    return True


def _native_coords(b: Builder, axes: Sequence[_Axis], mode: str, coords: str, rounding: str) -> str | None:
    if mode == "nearest" and coords != "tf_crop_and_resize":
        rules = ("asymmetric", "half_pixel", "align_corners")
        return next((rule for rule in rules if _reads_same_cells(b, axes, (coords, rounding), rule)), None)
    if mode != "linear" or not all(axis.exact for axis in axes):
        return None
    if coords == "pytorch_half_pixel":  # it differs from half_pixel only where a longer axis shrinks to one
        grows = all((a.scale.scalar() or 0) >= 1 or (isinstance(a.size, int) and a.size > 1) for a in axes)
        return "half_pixel" if grows else None
    return {"half_pixel_symmetric": "half_pixel"}.get(
        coords, coords if coords in ("half_pixel", "asymmetric", "align_corners") else None
    )


def _axes(
    b: Builder, x: Tensor, named: Sequence[int], scales: Tensor | None, sizes: Tensor | None, policy: str
) -> dict[int, _Axis]:
    found = {}
    if policy not in ("stretch", "not_larger", "not_smaller"):
        raise InvalidInputError(f"unknown keep_aspect_ratio_policy '{policy}'")
    if sizes is not None:
        if sizes.size != len(named):
            raise InvalidInputError("it needs one scale or one size for each axis")
        for axis, size in zip(named, b.lengths(sizes), strict=True):
            n = b.dim(x, axis)
            same = size == n or (isinstance(size, Size) and symbolic.items_of(size.tensor)[0] is x.shape[axis])
            ratio = Tensor.constant(1, FLOAT) if same else b.div(b.scalar(size, FLOAT), b.scalar(n, FLOAT))
            found[axis] = _Axis(n, n if same else size, ratio, True)
        if policy == "stretch":
            return found
        pick = {"not_larger": "Min", "not_smaller": "Max"}[policy]
        scale = functools.reduce(lambda p, q: b.op(pick, p, q), [axis.scale for axis in found.values()])
        rounded = (b.op("Floor", b.add(b.mul(b.scalar(axis.n, FLOAT), scale), 0.5)) for axis in found.values())
        return {
            a: _Axis(axis.n, b.length(b.cast(size, INT64)), scale, False)
            for (a, axis), size in zip(found.items(), rounded)
        }
    if scales is None or scales.size != len(named):
        raise InvalidInputError("it needs one scale or one size for each axis")
    for index, axis in enumerate(named):
        n, scale = b.dim(x, axis), b.gather(scales, index)
        factor, wanted = scale.scalar(), b.mul(b.scalar(n, FLOAT), scale)
        if factor is not None and not 0 < factor < float("inf"):
            raise InvalidInputError(f"its scale for axis {axis} is {factor}, and has to be positive")
        whole = factor is not None and factor % 1 == 0
        size = n * int(factor) if whole else b.length(b.cast(b.op("Floor", wanted), INT64))
        found[axis] = _Axis(n, size, scale, whole or (isinstance(size, int) and wanted.scalar() == size))
    return found


@from_onnx("Upsample")
def upsample_from_onnx(
    b: OnnxFrontend, x: Tensor, given: Tensor | None = None, *, mode: str = "nearest", scales: Sequence[float] = ()
) -> Tensor:
    factors = Tensor.constant(scales, FLOAT) if given is None else given
    if mode == "nearest" and (factors.data is None or (factors.data < 1).any()) and b.source.op == "Resize":
        raise UnsupportedError(
            "before opset 11, the standard does not say which cells a shrinking nearest resize reads; "
            "export with opset 11 or later"
        )
    mode = mode.removeprefix("bi")
    return _resize(b, x, None, factors, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@from_onnx("Resize")
def resize_from_onnx(b: OnnxFrontend, x: Tensor, *inputs: Tensor | None, **attrs: Any) -> Tensor:
    convert: Callable[..., Tensor] = _resize if b.opset >= 11 else upsample_from_onnx
    if unknown := attrs.keys() - (keywords(convert) or {}).keys():
        raise UnsupportedError(f"attribute {min(unknown)} is not supported")
    stored = x
    while stored.producer is not None and stored.op in op_defs.SELECTIONS:
        stored = stored.producer.inputs[0]
    if stored.producer is not None and stored.op == "Raw" and attrs.get("mode") == "linear":
        # ONNX Runtime's quantiser interpolates stored integers. Their real values give that to within a step.
        quant = stored.producer.attrs["quant"]
        y = resize_from_onnx(b, b.op("Real", x, quant=quant), *inputs, **attrs)
        return b.op("Raw", b.requantize(y, quant), quant=quant)
    return convert(b, x, *inputs, **attrs)


def _resize(
    b: Builder,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    coords, named = coordinate_transformation_mode, [symbolic.axis_of(axis, x.rank) for axis in axes or range(x.rank)]
    if mode not in ("nearest", "linear", "cubic") or (mode != "nearest" and x.dtype.kind != "f"):
        raise UnsupportedError(f"mode '{mode}' on {x.dtype} is not supported")
    every = _axes(b, x, named, scales, sizes if sizes is not None and sizes.size else None, keep_aspect_ratio_policy)
    if coords == "tf_crop_and_resize" and roi is not None:
        if sizes is None or not sizes.size:
            raise UnsupportedError(
                "the standard and runtimes disagree on tf_crop_and_resize with scales; export it with sizes"
            )
        for index, axis in enumerate(every.values()):
            start, end = (b.cast(b.gather(roi, index + offset), FLOAT) for offset in (0, len(named)))
            axis.roi = None if (start.scalar(), end.scalar(), axis.scale.scalar()) == (0, 1, 1) else (start, end)
    changed = {a: axis for a, axis in every.items() if axis.scale.scalar() != 1 or axis.roi}
    _mark_copies(b, changed, coords)
    if antialias and any(axis.scale.scalar() == 0 for axis in changed.values()):
        raise InvalidInputError("it cannot antialias to a size of zero")
    stretch = {a: _fixed_stretch(axis) if antialias and mode != "nearest" else 1 for a, axis in changed.items()}
    if changed and set(stretch.values()) == {1} and x.rank in (3, 4):
        for first in (2, 1)[: x.rank - 2]:
            if set(changed) <= {first, first + 1} and (
                y := _as_image(b, x, first, changed, mode, coords, nearest_mode)
            ):
                return y
    for a, axis in changed.items():
        at = _positions(b, axis, coords)
        if mode == "nearest":
            x = b.gather(x, _nearest(b, axis, coords, nearest_mode), a)
        elif (widening := stretch[a]) is None:
            x = _antialiased(b, x, a, axis, at, mode, cubic_coeff_a, bool(exclude_outside))
        else:
            pairs = taps(b, mode, at, cubic_coeff_a, widening)
            weights = [
                b.where(inside(b, cell, axis.n), weight, 0) if exclude_outside else weight for cell, weight in pairs
            ]
            if exclude_outside or antialias:
                weights = [b.div(weight, functools.reduce(b.add, weights)) for weight in weights]
            read = (b.gather(x, b.cast(clamped(b, cell, axis.n), INT64), a) for cell, _ in pairs)
            x = functools.reduce(
                b.add, [b.mul(r, b.cast(b.along(w, a, x.rank), x.dtype)) for r, w in zip(read, weights)]
            )
        if axis.roi:
            x = b.where(b.along(inside(b, at, axis.n), a, x.rank), x, extrapolation_value)
    return x


def _fixed_stretch(axis: _Axis) -> float | None:
    """Return the factor by which antialiasing widens the kernel, or None if it is dynamic or too large to unroll."""
    scale = axis.scale.scalar()
    return None if scale is None or scale * _MOST_UNROLLED_STRETCH < 1 else max(1 / float(scale), 1)


def _antialiased(
    b: Builder, x: Tensor, along: int, axis: _Axis, at: Tensor, mode: str, cubic_a: float, exclude_outside: bool
) -> Tensor:
    """Resize one axis with a kernel whose width is computed at run time. One Gather reads the window of each result."""
    stretch = b.clip(b.div(1, axis.scale), 1)
    reach = b.op("Ceil", b.mul(stretch, 1 if mode == "linear" else 2))
    centres = b.unsqueeze(at, 1)
    cells = b.add(b.op("Floor", centres), b.op("Range", b.sub(1, reach), b.add(reach, 1), 1))  # [size, window]
    weights = kernel_weight(b, mode, b.div(b.sub(cells, centres), stretch), cubic_a)
    if exclude_outside:
        weights = b.where(inside(b, cells, axis.n), weights, 0)
    weights = b.cast(b.div(weights, b.reduce("Sum", weights, [1])), x.dtype)
    sizes = b.sizes(x)
    rows = b.reshape(x, [product(sizes[:along]), sizes[along], product(sizes[along + 1 :])])
    windows = b.gather(rows, b.cast(clamped(b, cells, axis.n), INT64), 1)
    y = b.reduce("Sum", b.mul(windows, b.unsqueeze(weights, 2)), [2], keepdims=False)
    return b.reshape(y, [*sizes[:along], axis.size, *sizes[along + 1 :]])


def _mark_copies(b: Builder, changed: dict[int, _Axis], coords: str) -> None:
    """ONNX Runtime copies an axis whose scale is 1, and the whole input if the result has the same shape."""
    axes = list(changed.values())
    if not all(axis.exact for axis in axes) and coords != "tf_crop_and_resize":
        same = [b.op("Equal", b.scalar(axis.n), b.scalar(axis.size)) for axis in axes]
        if all(flag.scalar() is not False for flag in same):
            for axis in axes:
                axis.copied = functools.reduce(lambda p, q: b.op("And", p, q), same)
    if coords == "tf_half_pixel_for_nn":  # the other formulas change nothing at a scale of 1
        for axis in axes:
            unscaled = b.op("Equal", axis.scale, 1)
            axis.copied = unscaled if axis.copied is None else b.op("Or", axis.copied, unscaled)


def _as_image(
    b: Builder, x: Tensor, first: int, changed: dict[int, _Axis], mode: str, coords: str, rounding: str
) -> Tensor | None:
    """Return the resize as TFLite's own operator, on axes `first` and `first + 1`, or None if that differs."""
    rule = _native_coords(b, list(changed.values()), mode, coords, rounding)
    if rule is None:
        return None
    if x.rank == 3:
        return b.squeeze(b.op("Resize", b.unsqueeze(x, 2), b.vector([1, changed[2].size]), mode=mode, coords=rule), 2)
    size = b.vector([changed[a].size if a in changed else b.dim(x, a) for a in (first, first + 1)])
    order = layout.channels_first(4) if first == 1 else (0, 1, 2, 3)
    return b.transpose(b.op("Resize", b.transpose(x, order), size, mode=mode, coords=rule), layout.inverse(order))


@to_tflite("Resize")
def resize_to_tflite(b: TFLiteBackend, x: Tensor, size: Tensor, *, mode: str, coords: str, nhwc: bool) -> list[Tensor]:
    name = "RESIZE_BILINEAR" if mode == "linear" else "RESIZE_NEAREST_NEIGHBOR"
    return b.emit(
        name,
        requantize_to_output(b, x),
        b.int32(size),
        align_corners=coords == "align_corners",
        half_pixel_centers=coords == "half_pixel",
    )


@to_onnx("Resize")
def resize_to_onnx(b: OnnxBackend, x: Tensor, size: Tensor, *, mode: str, coords: str) -> Tensor | list[Tensor]:
    sizes = b.lengths(size)
    attrs: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": coords}
    factors = [symbolic.factor_between(n, item) for n, item in zip(x.shape[2:], symbolic.items_of(size))]
    if mode == "nearest":
        axes = [
            _Axis(b.dim(x, a), n, b.div(b.scalar(n, FLOAT), b.scalar(b.dim(x, a), FLOAT)), True)
            for a, n in zip((2, 3), sizes)
        ]
        if not all(factors) or not _reads_same_cells(b, axes, ("asymmetric", "floor"), coords):
            for a, axis in zip((2, 3), axes):
                x = b.gather(x, tflite_nearest(b, axis.n, axis.size, coords), a)
            return x
        attrs |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if all(factors):
        return b.emit("Resize", x, None, np.array([1, 1, *factors], FLOAT), **attrs)
    return b.emit("Resize", x, None, None, b.vector([b.dim(x, 0), b.dim(x, 1), *sizes]), **attrs)
