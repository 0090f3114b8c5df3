"""The four operator tables. The modules of `ops/` fill them.

A handler takes a builder and then the operator's inputs, with None for one that is left out; its attributes or
options are keyword arguments. It returns the results.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias, TypeVar

from padconv.schemas.graph import Tensor

Handler: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]
_Entry = TypeVar("_Entry", bound=Callable[..., Any])


class Table(dict[str, Handler]):
    def __call__(self, *ops: str) -> Callable[[_Entry], _Entry]:
        def register(handler: _Entry) -> _Entry:
            self.update(dict.fromkeys(ops, handler))
            return handler

        return register


from_tflite = Table()  # TFLite operator to IR operators
from_onnx = Table()  # ONNX operator, at any opset, to IR operators
to_tflite = Table()  # IR operator to TFLite operators, or to other IR operators
to_onnx = Table()  # IR operator to ONNX operators; one with no entry is written as it is


@cache
def keywords(handler: Handler) -> Mapping[str, Any] | None:
    """The attributes that a handler knows, with their defaults; or None if it takes any."""
    parameters = inspect.signature(handler).parameters.values()
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return None
    return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}


def results(returned: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [returned] if isinstance(returned, Tensor) else list(returned)
