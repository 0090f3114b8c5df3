"""The runtimes, behind one interface. Each takes inputs and gives outputs in the file's order."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from padconv.schemas.errors import InvalidInputError, one_line
from padconv.schemas.graph import Array

# "plain" is LiteRT without XNNPACK, or ONNX Runtime without its optimiser; "reference" is onnx.reference.
Kernels: TypeAlias = Literal["default", "plain", "reference"]


class RunError(Exception):
    """A runtime refuses these inputs."""


class LoadError(RunError):
    """A runtime refuses the model, whatever its inputs."""


class Session(Protocol):
    def run(self, feeds: Sequence[Array]) -> list[Array]: ...


def preload() -> None:
    """A runtime that is missing is reported when a model needs it."""
    for module in (
        "onnxruntime",
        "ai_edge_litert.interpreter",
        "padconv.formats.onnx.read",
        "padconv.formats.tflite.read",
    ):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)


@contextlib.contextmanager
def _refusing(kind: type[RunError]) -> Iterator[None]:
    try:
        yield
    except (InvalidInputError, RunError):
        raise
    except Exception as error:  # the runtimes' errors share no narrower base
        raise kind(one_line(error, 240) or type(error).__name__) from error


def _interpreter_types(runtime: str) -> tuple[Any, Any]:
    if runtime == "litert":
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        return Interpreter, OpResolverType
    try:
        import tensorflow as tf
    except ImportError as error:
        raise InvalidInputError("tensorflow is not installed; run: pip install tensorflow") from error
    return tf.lite.Interpreter, tf.lite.experimental.OpResolverType


class LiteSession:
    def __init__(self, path: Path, kernels: Kernels, runtime: str) -> None:
        with _refusing(LoadError):
            interpreter, resolvers = _interpreter_types(runtime)
            resolver = resolvers.AUTO if kernels == "default" else resolvers.BUILTIN_WITHOUT_DEFAULT_DELEGATES
            self.open = partial(interpreter, str(path), num_threads=1, experimental_op_resolver_type=resolver)
            self.lite = self.unused = self.open()
            self.inputs = self.lite.get_input_details()
            self.outputs = [port["index"] for port in self.lite.get_output_details()]
        self.shapes: list[tuple[int, ...]] | None = None

    def run(self, feeds: Sequence[Array]) -> list[Array]:
        with _refusing(RunError):
            shapes = [feed.shape for feed in feeds]
            if shapes != self.shapes:
                self._resize(shapes)
            self.shapes = None  # until it has run
            self.lite.reset_all_variables()
            for port, feed in zip(self.inputs, feeds, strict=True):
                self.lite.set_tensor(port["index"], feed)
            self.lite.invoke()
            self.shapes = shapes
            return [self._read(place, index) for place, index in enumerate(self.outputs)]

    def _resize(self, shapes: list[tuple[int, ...]]) -> None:
        """Each size gets an interpreter of its own, as one that has failed or was resized may keep stale sizes."""
        self.lite, self.unused, self.shapes = self.unused or self.open(), None, None
        for port, shape in zip(self.inputs, shapes):
            if tuple(port["shape"]) != shape:
                self.lite.resize_tensor_input(port["index"], np.array(shape, np.int32))
        self.lite.allocate_tensors()

    def _read(self, place: int, index: int) -> Array:
        try:
            return np.asarray(self.lite.get_tensor(index))
        except ValueError:
            port = self.lite.get_output_details()[place]
            if 0 not in port["shape"]:
                raise
            return np.zeros(port["shape"], port["dtype"])


class OnnxSession:
    def __init__(self, path: Path, kernels: Kernels) -> None:
        with _refusing(LoadError):
            import onnxruntime as ort

            options = ort.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = 1, 4
            options.enable_cpu_mem_arena = False  # or each session keeps its largest run's memory
            if kernels == "plain":
                options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            self.session = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
            self.names = [port.name for port in self.session.get_inputs()]

    def run(self, feeds: Sequence[Array]) -> list[Array]:
        with _refusing(RunError):
            return list(self.session.run(None, dict(zip(self.names, feeds, strict=True))))


class ReferenceSession:
    def __init__(self, path: Path) -> None:
        with _refusing(LoadError):
            import onnx
            from onnx.reference import ReferenceEvaluator

            model = onnx.load(path, format="protobuf")
            self.evaluator = ReferenceEvaluator(model)
            constants = {tensor.name for tensor in model.graph.initializer}
            self.names = [port.name for port in model.graph.input if port.name not in constants]

    def run(self, feeds: Sequence[Array]) -> list[Array]:
        with _refusing(RunError):
            return [np.asarray(x) for x in self.evaluator.run(None, dict(zip(self.names, feeds, strict=True)))]


def check_onnx(path: Path) -> None:
    import onnx

    with _refusing(LoadError):
        onnx.checker.check_model(path, full_check=True)
