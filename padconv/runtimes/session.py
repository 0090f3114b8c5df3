"""What every engine's session has in common: it takes inputs and gives outputs, both in the file's order."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, Protocol, TypeAlias

from padconv.schemas.errors import PadconvError, one_line
from padconv.schemas.graph import Array, Tensor

# "plain" is LiteRT without XNNPACK, or ONNX Runtime without its optimiser; "reference" is onnx.reference.
Kernels: TypeAlias = Literal["default", "plain", "reference"]
Values: TypeAlias = dict[Tensor, Array]

_MESSAGE_LENGTH = 240


class RunError(Exception):
    """A runtime refuses these inputs."""


class LoadError(RunError):
    """A runtime refuses the model, whatever its inputs."""


class Session(Protocol):
    def run(self, feeds: Sequence[Array]) -> list[Array]: ...


@contextlib.contextmanager
def refusing(kind: type[RunError], path: Path | None = None) -> Iterator[None]:
    """Turn whatever a runtime raises into `kind`. The model's `path` may be a copy's, and is left out."""
    try:
        yield
    except (PadconvError, RunError):
        raise
    except Exception as error:  # the runtimes' errors share no narrower base
        message = str(error).replace(str(path), "the file") if path else error
        raise kind(one_line(message, _MESSAGE_LENGTH) or type(error).__name__) from error
