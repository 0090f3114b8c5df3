"""What a user can ask of a conversion."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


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
