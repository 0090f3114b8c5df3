"""What a user can ask of a conversion, and of a verification."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from padconv.schemas.errors import InvalidInputError


@dataclass(frozen=True)
class ConvertOptions:
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    layout: Mapping[str, str] = field(default_factory=dict)  # the empty name stands for every image
    signature: str | None = None
    opset: int | None = None
    qdq_type: str = "uint8"
    dequantize: bool = False
    fp16: bool = False


@dataclass(frozen=True)
class VerifyOptions:
    samples: int = 3
    seed: int = 0
    inputs: Path | None = None
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    rtol: float | None = None
    atol: float | None = None
    mapping: Mapping[str, str] = field(default_factory=dict)
    signature: str | None = None
    tflite_runtime: str = "litert"
    timeout: float = 600
    repro: Path | None = None
    detail: bool = False  # compare inner tensors even if the outputs agree

    def __post_init__(self) -> None:
        if self.samples < 1 or self.seed < 0 or not 0 < self.timeout < 1e6:
            raise InvalidInputError("samples must be 1 or more, the seed 0 or more, and the timeout some seconds")
        if not all(0 <= tolerance < math.inf for tolerance in (self.rtol or 0, self.atol or 0)):
            raise InvalidInputError("rtol and atol must be finite and not negative")
        if self.tflite_runtime not in ("litert", "tensorflow"):
            raise InvalidInputError(f"the TFLite runtime '{self.tflite_runtime}' is neither litert nor tensorflow")
