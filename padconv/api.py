"""The public functions. `docs/api.md` describes them; each argument is the flag of the same name."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, TypeAlias

from padconv.formats.containers.source import open_one
from padconv.schemas.model import Format
from padconv.schemas.options import ConvertOptions, VerifyOptions
from padconv.schemas.report import Conversion, Report
from padconv.workflows.convert import check_format, choose_target, convert_file
from padconv.workflows.verify import compare_files

_Path: TypeAlias = str | os.PathLike[str]
_Shapes: TypeAlias = Mapping[str, Sequence[int]]
_Runtime: TypeAlias = Literal["litert", "tensorflow"]


def tflite_to_onnx(
    model: _Path,
    output: _Path | None = None,
    *,
    input_shapes: _Shapes | None = None,
    outputs: Sequence[str] = (),
    layout: str | Mapping[str, str] | None = None,
    member: str | None = None,
    signature: str | None = None,
    opset: int | None = None,
    qdq_type: Literal["uint8", "int8"] = "uint8",
    dequantize: bool = False,
    force: bool = False,
    verify: bool = True,
    inputs: _Path | None = None,
    tflite_runtime: _Runtime = "litert",
    timeout: float = VerifyOptions.timeout,
) -> Conversion:
    """Convert a TFLite file to ONNX, and verify the result. Raises a PadconvError if nothing is written."""
    options = ConvertOptions(
        _shapes(input_shapes), {}, _names(outputs), _layout(layout), signature, None, opset, qdq_type, dequantize
    )
    check = VerifyOptions(inputs=_optional(inputs), tflite_runtime=tflite_runtime, timeout=timeout)
    return _convert(Path(model), "tflite", _optional(output), member, force, options, check if verify else None)


def onnx_to_tflite(
    model: _Path,
    output: _Path | None = None,
    *,
    input_shapes: _Shapes | None = None,
    outputs: Sequence[str] = (),
    layout: str | Mapping[str, str] | None = None,
    member: str | None = None,
    fp16: bool = False,
    force: bool = False,
    verify: bool = True,
    inputs: _Path | None = None,
    tflite_runtime: _Runtime = "litert",
    timeout: float = VerifyOptions.timeout,
) -> Conversion:
    """Convert an ONNX file to TFLite, and verify the result. Raises a PadconvError if nothing is written."""
    options = ConvertOptions(_shapes(input_shapes), {}, _names(outputs), _layout(layout), fp16=fp16)
    check = VerifyOptions(inputs=_optional(inputs), tflite_runtime=tflite_runtime, timeout=timeout)
    return _convert(Path(model), "onnx", _optional(output), member, force, options, check if verify else None)


def verify(
    a: _Path,
    b: _Path | None = None,
    *,
    samples: int = VerifyOptions.samples,
    seed: int = 0,
    inputs: _Path | None = None,
    input_shapes: _Shapes | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    mapping: Mapping[str, str] | None = None,
    member: str | None = None,
    signature: str | None = None,
    tflite_runtime: _Runtime = "litert",
    timeout: float = VerifyOptions.timeout,
    save_repro: _Path | None = None,
) -> Report:
    """Run two models on the same inputs. A mismatch is a verdict of the report; only a bad file or argument raises."""
    options = VerifyOptions(
        samples=samples,
        seed=seed,
        inputs=_optional(inputs),
        input_shapes=_shapes(input_shapes),
        rtol=rtol,
        atol=atol,
        mapping=dict(mapping or {}),
        signature=signature,
        tflite_runtime=tflite_runtime,
        timeout=timeout,
        repro=_optional(save_repro),
    )
    return compare_files(Path(a), _optional(b), options, member)


def _convert(
    model: Path,
    kind: Format,
    output: Path | None,
    member: str | None,
    force: bool,
    options: ConvertOptions,
    check: VerifyOptions | None,
) -> Conversion:
    with open_one(model, member) as source:
        check_format(source, kind)
        conversion = convert_file(source, choose_target(model, source, output, force), options, check)
    if conversion.report is not None and not conversion.verified:
        warnings.warn(f"{conversion.output} is unverified: {conversion.report.summary}", stacklevel=3)
    return conversion


def _optional(path: _Path | None) -> Path | None:
    return None if path is None else Path(path)


def _shapes(shapes: _Shapes | None) -> _Shapes:
    return {name: tuple(int(n) for n in shape) for name, shape in (shapes or {}).items()}


def _names(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _layout(layout: str | Mapping[str, str] | None) -> dict[str, str]:
    return {"": layout} if isinstance(layout, str) else dict(layout or {})
