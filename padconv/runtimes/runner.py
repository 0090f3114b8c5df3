"""Run a model file on its format's runtime, and open changed copies of its graph."""

from __future__ import annotations

import itertools
import tempfile
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from padconv.formats import op_roles
from padconv.formats.staging import write_model
from padconv.runtimes import auto_pad
from padconv.runtimes.copies import rewired, without_densify
from padconv.runtimes.facts import ModelFacts
from padconv.runtimes.litert import LiteSession
from padconv.runtimes.onnx_reference import ReferenceSession
from padconv.runtimes.onnx_runtime import OnnxSession, loads_opset
from padconv.runtimes.pool import usable_cores
from padconv.runtimes.session import Kernels, LoadError, Session, Values
from padconv.runtimes.unrounding import with_float_layers
from padconv.schemas.errors import InvalidInputError, UnsupportedError
from padconv.schemas.graph import Array, Graph
from padconv.schemas.model import Metadata, Model


@dataclass(frozen=True)
class _Mode:
    """One way of running a model. A copy that padconv writes lacks the irregularities that some files have."""

    kernels: Kernels
    note: str = ""
    as_copy: bool = False


_MOST_THREADS = 4  # for a whole ONNX model, which programs run on all cores by default
_OPSETS_BACK = 16  # further than any ONNX Runtime that installs is behind
# The first mode of each format is the one that users get by default. The others are tried when it fails.
_TFLITE_MODES = (
    _Mode("default"),
    _Mode("default", "runs only with a new interpreter for each size, or without reading its empty outputs"),
    _Mode("plain", "runs only without XNNPACK"),
    _Mode("default", "runs only as a tidied copy, since LiteRT refuses the file", as_copy=True),
)
_ONNX_MODES = (
    _Mode("default"),
    _Mode("plain", "runs only with ONNX Runtime's optimiser off"),
    _Mode("plain", "runs only as a tidied copy, since ONNX Runtime refuses the file", as_copy=True),
    _Mode("reference", "runs only on onnx.reference, since ONNX Runtime cannot run it", as_copy=True),
)


class Runner:
    """`scratch` is a folder for copies of the model. `announce` is called before the whole model runs.

    With `lenient`, the model runs in the mode that best shows what it means, and not with the runtime's defaults.
    """

    needs_fixed_sizes = False  # whether a copy has to declare its inputs' sizes

    def __init__(
        self,
        facts: ModelFacts,
        scratch: Path,
        tflite_runtime: str = "litert",
        announce: Callable[[], None] = lambda: None,
        lenient: bool = False,
    ) -> None:
        self.facts, self.tflite_runtime, self.announce = facts, tflite_runtime, announce
        self.scratch = Path(tempfile.mkdtemp(dir=scratch))
        self._modes = _TFLITE_MODES if facts.lite else _ONNX_MODES
        self._mode = self._first_mode = int(lenient)
        self._opset_note = ""
        self._session: Session | None = None
        self._copy_numbers = itertools.count()

    @property
    def fallback(self) -> str:
        """What to tell the user if the model did not run in the mode that was tried first."""
        return self._opset_note or (self._modes[self._mode].note if self._mode != self._first_mode else "")

    @property
    def kernels(self) -> Kernels:
        return self._modes[self._mode].kernels

    def fall_back(self) -> bool:
        """Move on to the next mode, and return whether there is one."""
        if self._mode == len(self._modes) - 1:
            return False
        self._mode += 1
        if not self.facts.lite and self._modes[self._mode].as_copy and (opset := _loadable_opset(self.facts.model)):
            self.facts.model.opsets[""] = opset
            self._opset_note = f"runs at opset {opset}, the newest that ONNX Runtime has"
        self.close()
        return True

    def load(self) -> None:
        """Raise LoadError if the file is refused, unless it is merely newer than the runtime."""
        self.announce()
        while self._session is None:
            try:
                self._session = self._open_whole(self.kernels)
            except LoadError:
                if self.facts.lite or loads_opset(self.facts.model.opset) or not self.fall_back():
                    raise

    def close(self) -> None:
        """Free the whole model's memory. It is loaded again if it has to run."""
        self._session = None

    def run(self, samples: Sequence[Values], kernels: Kernels | None = None) -> list[Values]:
        """Return the outputs for each sample. A model with state starts afresh, and takes them as consecutive calls."""
        self.announce()
        facts, results = self.facts, []
        if facts.keeps_state or kernels:
            self.close()
        session = self._session or self._open_whole(kernels or self.kernels)
        self._session = None if kernels else session
        shapes, state = None, {}
        for sample in samples:
            if shapes != (shapes := [value.shape for value in sample.values()]):  # LiteRT starts afresh when resized
                state = {tensor: np.array(initial) for tensor, (_, initial) in facts.states.items()}
            results.append(call(session, facts.graph, sample | state))
            state = {tensor: results[-1][output] for tensor, (output, _) in facts.states.items()}
        return results

    def write(self, graph: Graph, path: Path, metadata: Metadata | None = None) -> None:
        """Write `graph` as a file of the model's format."""
        model = self.facts.model
        graph = without_densify(replace(graph, nodes=op_roles.needed_with_state(graph)))
        write_model(Model(model.format, graph, metadata or Metadata(), model.opsets), path)

    def open_part(self, graph: Graph) -> Session:
        """Open a part of the model, with the kernels that compute each operator as the format defines it."""
        kernels = "plain" if self.kernels == "default" and not self.facts.lite else self.kernels
        return self._open_graph(with_float_layers(graph), kernels)

    def _open_whole(self, kernels: Kernels) -> Session:
        if self.facts.changes or self._modes[self._mode].as_copy:
            return self._open_graph(self.facts.graph, kernels)
        if not self.facts.lite and kernels != "reference":
            names = [tensor.name for tensor in self.facts.graph.inputs]
            return OnnxSession(self.facts.source.path, kernels, names, min(usable_cores(), _MOST_THREADS))
        return self._open_file(self.facts.source.path, kernels, lenient=self._mode > 0)

    def _open_file(self, path: Path, kernels: Kernels, lenient: bool) -> Session:
        if self.facts.lite:
            return LiteSession(path, kernels, self.tflite_runtime, lenient)
        return ReferenceSession(path) if kernels == "reference" else OnnxSession(path, kernels)

    def _open_graph(self, graph: Graph, kernels: Kernels) -> Session:
        if self.facts.has_misread_windows and any(map(auto_pad.misread, graph.nodes)):
            return _ExplicitPadsSession(self, graph, kernels)
        return self.open_copy(graph, kernels)

    def open_copy(self, graph: Graph, kernels: Kernels) -> Session:
        """Write the graph and open it. The file is deleted when the session is."""
        path = self.written(graph)
        session = self._open_file(path, kernels, lenient=True)
        weakref.finalize(session, _delete, path)
        return session

    def written(self, graph: Graph) -> Path:
        path = self.scratch / f"{next(self._copy_numbers)}.{self.facts.model.format}"
        try:
            self.write(graph, path)
        except (InvalidInputError, UnsupportedError) as error:
            raise LoadError(str(error)) from error
        return path


class _ExplicitPadsSession:
    """Gives the windows that ONNX Runtime misreads their pads, anew for each set of input sizes."""

    def __init__(self, runner: Runner, graph: Graph, kernels: Kernels) -> None:
        self.runner, self.graph, self.kernels = runner, graph, kernels
        self.shapes: list[tuple[int, ...]] | None = None

    def run(self, feeds: Sequence[Array]) -> list[Array]:
        from padconv.formats.onnx.shapes import inferred_shapes

        shapes = [feed.shape for feed in feeds]
        if shapes != self.shapes:
            graph = self.graph
            # The declared sizes of the outputs may be those of the runtime's own reading.
            ports = {y: replace(y, ranked=False) for y in graph.outputs if y.producer}
            ports |= {x: replace(x, shape=shape, ranked=True) for x, shape in zip(graph.inputs, shapes)}
            graph = rewired(graph, ports)
            known = inferred_shapes(path := self.runner.written(graph))
            _delete(path)
            self.session = self.runner.open_copy(auto_pad.with_explicit_pads(graph, known), self.kernels)
            self.shapes = shapes
        return self.session.run(feeds)


def call(session: Session, graph: Graph, values: Values) -> Values:
    """Run a session of this graph once, and return its outputs by tensor."""
    feeds = [np.asarray(values[tensor], order="C") for tensor in graph.inputs]
    results = dict(zip(graph.outputs, session.run(feeds), strict=True))
    for tensor, value in results.items():
        # TFLite's detection operator leaves whatever was in memory after its last detection.
        node = tensor.producer
        if node is not None and node.op == op_roles.DETECTION and value.ndim > 1 and node.outputs[-1] in results:
            value[:, int(results[node.outputs[-1]].max()) :] = 0
    return results


def _delete(path: Path) -> None:
    with suppress(OSError):  # on Windows the runtime may still have it open; the scratch folder goes in the end
        path.unlink()


def _loadable_opset(model: Model) -> int | None:
    """Return an older opset that means the same for this model, if ONNX Runtime is too old for its own."""
    from padconv.formats.onnx.shapes import unchanged_between

    older = range(model.opset, max(model.opset - _OPSETS_BACK, 0), -1)
    opset = next((n for n in older if loads_opset(n)), model.opset)
    operators = {node.op for node in model.graph.walk()}
    return opset if opset < model.opset and unchanged_between(operators, opset, model.opset) else None
