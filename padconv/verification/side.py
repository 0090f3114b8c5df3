"""One of the two models: its graph, the file that stands for it, and how to run it or a changed copy."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from padconv.formats import op_roles
from padconv.formats.containers.source import Source, naming
from padconv.formats.quant_params import find_quant_params, step_of
from padconv.formats.staging import write_model
from padconv.runtimes import workarounds
from padconv.runtimes.runner import (
    Kernels,
    LiteSession,
    LoadError,
    OnnxSession,
    ReferenceSession,
    Session,
)
from padconv.schemas.errors import PadconvError
from padconv.schemas.graph import Array, Graph, Tensor
from padconv.schemas.interface import cut
from padconv.schemas.model import Metadata, Model, Signature
from padconv.schemas.options import VerifyOptions

Values = dict[Tensor, Array]
_FALLBACKS = {
    ("plain", False): "runs without XNNPACK, which refuses it",
    ("default", True): "runs as a tidied copy, since LiteRT refuses the file",
    ("plain", True): "runs as a tidied copy, since its runtime refuses the file",
    ("reference", True): "runs on onnx.reference, since ONNX Runtime cannot run it",
}


class Side:
    def __init__(
        self,
        name: str,
        source: Source,
        options: VerifyOptions,
        scratch: Path,
        announce: Callable[[Side], None],
        outputs: Sequence[str] = (),
    ) -> None:
        self.name, self.source, self.options, self.announce = name, source, options, announce
        self.lite = source.format == "tflite"
        self.files = (scratch / f"{name}{n}.{source.format}" for n in itertools.count())
        self.model = model = source.read()
        main = model.graph
        with naming(source.label):
            known = any(signature.key == options.signature for signature, _ in model.signatures)
            model.choose(options.signature if known or len(model.signatures) > 1 else None)
            if outputs:
                cut(model.graph, outputs)
        self.graph = model.graph
        self.changes = ["that signature as its main graph"] * (self.graph is not main)
        self.changes += ["its end cut off, as --outputs asks"] * bool(outputs)
        self.exact = not (rewritten := workarounds.rewrite(model))
        self.windows = workarounds.misread_windows(model)
        self.changes += rewritten
        self.changes += ["auto_pad as explicit pads, since ONNX Runtime misreads it here"] * bool(self.windows)
        self.quants = find_quant_params(self.graph, model.format)
        self.signature = model.metadata.signature or Signature()
        ports = [{t.name: t for t in side} for side in (self.graph.inputs, self.graph.outputs)]
        states = [s for s in model.metadata.states if s.input in ports[0] and s.output in ports[1]]
        self.states = {ports[0][s.input]: (ports[1][s.output], s.initial) for s in states}
        self.inputs = [t for t in self.graph.inputs if t not in self.states]
        self.keeps_state = any(node.op in op_roles.RESOURCE_READERS for node in self.graph.walk())
        first: Kernels = "default" if self.lite else "plain"
        rest: list[tuple[Kernels, bool]] = (
            [("plain", False), ("default", True)] if self.lite else [("plain", True), ("reference", True)]
        )
        self.engines = [(first, False), *rest]  # kernels, and whether the file is rewritten; the first is in use
        self.fell_back = False
        self.notes = [f"{name} runs with {change}" for change in self.changes]
        self.sessions: dict[object, Session] = {}
        self.resolved_for: object = None

    def __str__(self) -> str:
        return self.name

    @cached_property
    def varying(self) -> set[Tensor]:
        return op_roles.value_dependent(self.graph)

    @property
    def stateful(self) -> bool:
        return self.keeps_state or bool(self.states)

    @cached_property
    def half_tensors(self) -> list[Tensor]:
        return [t for g in self.graph.graphs() for t in g.tensors() if t.dtype.name in ("float16", "bfloat16")]

    @cached_property
    def computes_in_half(self) -> bool:
        return any(tensor in self.varying for tensor in self.half_tensors)

    def step(self, tensor: Tensor) -> float | None:
        return step_of(tensor, self.quants)

    def real(self, tensor: Tensor, value: Array) -> Array:
        return self.quants[tensor].real(value) if tensor in self.quants and value.dtype.kind in "iu" else value

    def fall_back(self) -> bool:
        """Move on to the next way of running the model, if there is one."""
        if len(self.engines) == 1:
            return False
        del self.engines[0]
        self.fell_back = True
        if not self.lite:
            from padconv.formats.onnx.shapes import unchanged_between
            from padconv.formats.onnx.write import NEWEST_OPSET

            operators = {node.op for node in self.graph.walk()}
            if self.model.opset > NEWEST_OPSET and unchanged_between(operators, NEWEST_OPSET, self.model.opset):
                self.model.opsets[""] = NEWEST_OPSET
        self.sessions.clear()
        return True

    def fallback_note(self) -> list[str]:
        return [f"{self} {_FALLBACKS[self.engines[0]]}"] if self.fell_back else []

    def write(self, graph: Graph, path: Path | None = None, metadata: Metadata | None = None) -> Path:
        """A file of this side's format that holds `graph`."""
        graph = replace(graph, nodes=graph.needed(graph.outputs))
        path = path or next(self.files)
        write_model(Model(self.model.format, _dense(graph), metadata or Metadata(), self.model.opsets), path)
        return path

    def _open(self, graph: Graph | None, kernels: Kernels) -> Session:
        try:
            path = self.source.path if graph is None else self.write(graph)
        except PadconvError as error:
            raise LoadError(str(error)) from error
        if self.lite:
            return LiteSession(path, kernels, self.options.tflite_runtime)
        return ReferenceSession(path) if kernels == "reference" else OnnxSession(path, kernels)

    def load(self) -> None:
        self.announce(self)
        self._session("main", self.graph if self.changes or self.engines[0][1] else None, self.engines[0][0])

    def _session(self, key: object, graph: Graph | None, kernels: Kernels) -> Session:
        if key not in self.sessions:
            self.sessions[key] = self._open(graph, kernels)
        return self.sessions[key]

    def run(self, samples: Sequence[Values]) -> list[Values]:
        """The outputs for each sample. A model with state starts afresh, and takes them as consecutive steps."""
        graph = self.graph if self.changes or self.engines[0][1] else None
        return self._run("main", graph, self.engines[0][0], samples)

    def run_alternate_kernels(self, samples: Sequence[Values]) -> list[Values]:
        """With the runtime's other kernels; or as the file is, if `run` takes a more exact form of it.

        Not for a side that fell back: it has only one way of running.
        """
        untouched = not self.exact and self.lite and len(self.changes) == 1
        graph = self.graph if self.changes and not untouched else None
        self.sessions.pop("main", None)  # a large model is in memory once at a time
        try:
            return self._run("other", graph, "plain" if self.lite and not untouched else "default", samples)
        finally:
            self.sessions.pop("other", None)

    def run_graph(self, graph: Graph, samples: Sequence[Values]) -> list[Values]:
        """Run a changed copy of the graph. Only the latest copy stays loaded."""
        for key in [key for key in self.sessions if key is not graph]:
            del self.sessions[key]
        return self._run(graph, graph, self.engines[0][0], samples)

    def _run(self, key: object, graph: Graph | None, kernels: Kernels, samples: Sequence[Values]) -> list[Values]:
        self.announce(self)
        if self.keeps_state:
            self.sessions.pop(key, None)
        ports, results = graph or self.graph, []
        state = {tensor: np.array(initial) for tensor, (_, initial) in self.states.items()}
        for sample in samples:
            feeds = {**sample, **state}
            self._resolve_windows(feeds)
            outputs = self._session(key, graph, kernels).run([np.asarray(feeds[t], order="C") for t in ports.inputs])
            results.append(found := dict(zip(ports.outputs, outputs, strict=True)))
            state = {tensor: found[output] for tensor, (output, _) in self.states.items()}
            _clear_unused_rows(found)
        return results

    def _resolve_windows(self, feeds: Values) -> None:
        shapes = [feeds[tensor].shape for tensor in self.graph.inputs]
        if not self.windows or shapes == self.resolved_for:
            return
        from padconv.formats.onnx.shapes import inferred_shapes

        sized = {t: replace(t, shape=shape, ranked=True) for t, shape in zip(self.graph.inputs, shapes)}
        for tensor in self.graph.outputs:
            tensor.ranked &= tensor.producer is None  # declared sizes may be those of the runtime's own reading
        known = inferred_shapes(self.write(reading(self.graph, sized, list(sized.values()), self.graph.outputs)))
        for node, (window, extra) in self.windows.items():
            workarounds.resolve_window(node, window, extra, known)
        self.resolved_for = shapes
        self.sessions.clear()


def reading(graph: Graph, instead: Mapping[Tensor, Tensor], inputs: list[Tensor], outputs: Sequence[Tensor]) -> Graph:
    """A copy of the graph with these ends, whose nodes read some tensors instead of others."""
    nodes = []
    for node in graph.nodes:
        nodes.append(twin := copy.copy(node))
        twin.inputs = [instead.get(tensor, tensor) for tensor in node.inputs]
    return Graph(inputs, nodes, list(outputs), graph.name)


def _dense(graph: Graph) -> Graph:
    """The reader has unpacked sparse weights, so DENSIFY has nothing left to do."""
    dense = {n.output: n.inputs[0] for n in graph.nodes if n.op == "DENSIFY"}
    kept = replace(graph, nodes=[node for node in graph.nodes if node.op != "DENSIFY"])
    return reading(kept, dense, graph.inputs, graph.outputs) if dense else graph


def _clear_unused_rows(values: Values) -> None:
    """TFLite's detection operator leaves whatever was in memory after its last detection."""
    for tensor, value in values.items():
        node = tensor.producer
        if node is not None and node.op == op_roles.DETECTION and value.ndim > 1 and node.outputs[-1] in values:
            value[:, int(values[node.outputs[-1]].max()) :] = 0
