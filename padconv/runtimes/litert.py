"""LiteRT's interpreter, or TensorFlow's."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from padconv.runtimes.session import Kernels, LoadError, RunError, refusing
from padconv.schemas.errors import InvalidInputError
from padconv.schemas.graph import Array


def _interpreter_types(runtime: str) -> tuple[Any, Any]:
    if runtime == "litert":
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        return Interpreter, OpResolverType
    try:
        import tensorflow as tf
    except ImportError as error:
        raise InvalidInputError("tensorflow is not installed; run: pip install tensorflow") from error
    return tf.lite.Interpreter, tf.lite.experimental.OpResolverType


def _model_argument(path: Path) -> dict[str, object]:
    """LiteRT maps a file that it is given by name, but on Windows it can open only names in the ANSI code page."""
    if str(path).isascii():
        return {"model_path": str(path)}
    return {"model_content": path.read_bytes()}


class LiteSession:
    """By default this is one interpreter, which is resized and called again as a program would call it.

    A `lenient` session finds out what a file means, and not whether it is fit to ship: each size gets an interpreter
    of its own, and an empty output that LiteRT cannot return is made from its shape.
    """

    def __init__(
        self, path: Path, kernels: Kernels = "default", runtime: str = "litert", lenient: bool = False
    ) -> None:
        with refusing(LoadError):
            interpreter, resolvers = _interpreter_types(runtime)
            resolver = resolvers.AUTO if kernels == "default" else resolvers.BUILTIN_WITHOUT_DEFAULT_DELEGATES
            self._open = partial(
                interpreter, **_model_argument(path), num_threads=1, experimental_op_resolver_type=resolver
            )
            self.interpreter = self._open()
            self.inputs = self.interpreter.get_input_details()
            self.outputs = [port["index"] for port in self.interpreter.get_output_details()]
        self.lenient = lenient
        self.shapes: list[tuple[int, ...]] | None = None  # those that the interpreter has allocated
        self.failed = False

    def run(self, feeds: Sequence[Array]) -> list[Array]:
        with refusing(RunError):
            shapes = [feed.shape for feed in feeds]
            if self.failed or (self.lenient and self.shapes not in (None, shapes)):
                self.interpreter, self.shapes = self._open(), None
            self.failed = True  # until it has run; an interpreter that failed may keep stale sizes
            if shapes != self.shapes:
                self._resize(shapes)
            for port, feed in zip(self.inputs, feeds, strict=True):
                # NumPy has two equal types for int64. ONNX Runtime returns the one that LiteRT does not know.
                self.interpreter.set_tensor(port["index"], feed.view(feed.dtype.str) if feed.dtype == "int64" else feed)
            self.interpreter.invoke()
            self.failed = False
            return [self._read(position, index) for position, index in enumerate(self.outputs)]

    def _resize(self, shapes: list[tuple[int, ...]]) -> None:
        before = self.shapes or [tuple(port["shape"]) for port in self.inputs]
        for port, old, new in zip(self.inputs, before, shapes):
            if old != new:
                self.interpreter.resize_tensor_input(port["index"], np.array(new, np.int32))
        self.interpreter.allocate_tensors()
        self.shapes = shapes

    def _read(self, position: int, index: int) -> Array:
        try:
            return np.asarray(self.interpreter.get_tensor(index))
        except ValueError:
            port = self.interpreter.get_output_details()[position]
            if 0 not in port["shape"] or not self.lenient:
                raise
            return np.zeros(port["shape"], port["dtype"])
