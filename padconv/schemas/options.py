"""What a user can ask of a conversion, and of a verification."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from padconv.schemas.errors import InvalidInputError

# Each `--target`, and the format that its engine takes.
TARGETS = {"gpu": "tflite", "micro": "tflite", "ethos-u": "tflite", "openvino": "onnx", "opencv": "onnx"}
QDQ_TYPES = ("uint8", "int8", "u8s8")
IO_TYPES = ("int8", "uint8", "float32")
CALIBRATED_SCHEMES = ("int8", "int16")
SCHEMES = (*CALIBRATED_SCHEMES, "dynamic", "int4")
TFLITE_RUNTIMES = ("litert", "tensorflow")


def _check_choice(flag: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise InvalidInputError(f"{flag} is '{value}'; choose one of {', '.join(choices)}")


@dataclass(frozen=True)
class Normalization:
    """How an image's pixels, from 0 to 255, become an input: (pixel - mean) / std. Empty where it is not given."""

    mean: tuple[float, ...] = ()  # one value, or one for each channel
    std: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, (*self.mean, *self.std))) or 0 in self.std:
            raise InvalidInputError("--mean and --std must be finite, and --std must not be zero")


@dataclass(frozen=True)
class ConvertOptions:
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    layout: Mapping[str, str] = field(default_factory=dict)  # the empty name stands for every image
    signature: str | None = None
    target: str | None = None
    opset: int | None = None
    qdq_type: str = "uint8"
    dequantize: bool = False
    fp16: bool = False
    quantize: str | None = None
    calibrate: Path | None = None
    normalization: Normalization = Normalization()
    keep_float: Sequence[str] = ()
    io_type: str | None = None

    def __post_init__(self) -> None:
        _check_choice("--target", self.target, TARGETS)
        _check_choice("--qdq-type", self.qdq_type, QDQ_TYPES)
        _check_choice("--quantize", self.quantize, SCHEMES)
        _check_choice("--io-type", self.io_type, IO_TYPES)
        if self.quantize in CALIBRATED_SCHEMES and self.calibrate is None:
            raise InvalidInputError(f"--quantize {self.quantize} needs samples; name them with --calibrate")
        if self.quantize is None and (self.calibrate or self.keep_float):
            raise InvalidInputError("--calibrate and --keep-float need --quantize")
        if self.quantize and (self.dequantize or self.fp16):
            raise InvalidInputError("--quantize goes with neither --dequantize nor --fp16")


@dataclass(frozen=True)
class VerifyOptions:
    samples: int = 3
    seed: int = 0
    inputs: Path | None = None
    normalization: Normalization = Normalization()
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    rtol: float | None = None
    atol: float | None = None
    min_sqnr: float | None = None
    strict: bool = False
    target: str | None = None
    mapping: Mapping[str, str] = field(default_factory=dict)
    signature: str | None = None
    tflite_runtime: str = "litert"
    timeout: float = 600
    repro: Path | None = None
    detail: bool = False  # gather what only the HTML report shows

    def __post_init__(self) -> None:
        if self.samples < 1 or self.seed < 0 or not 0 < self.timeout < 1e6:
            raise InvalidInputError("samples must be 1 or more, the seed 0 or more, and the timeout some seconds")
        if not all(0 <= tolerance < math.inf for tolerance in (self.rtol or 0, self.atol or 0)):
            raise InvalidInputError("rtol and atol must be finite and not negative")
        if not math.isfinite(self.min_sqnr or 0):
            raise InvalidInputError("--min-sqnr must be a number of decibels")
        _check_choice("--target", self.target, TARGETS)
        _check_choice("--tflite-runtime", self.tflite_runtime, TFLITE_RUNTIMES)
