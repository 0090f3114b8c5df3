"""The file under test, on its usual runtime and on an engine."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from padconv.runtimes.arithmetic import dequantize
from padconv.runtimes.engines.runner import EngineRunner
from padconv.runtimes.runner import Runner, forget_declared_shapes
from padconv.runtimes.session import Values
from padconv.runtimes.tracing import Tracer
from padconv.schemas.graph import Array, Node, Tensor
from padconv.schemas.target_report import TargetOperator
from padconv.verification.diagnosis.fault import principal
from padconv.verification.matching.links import Link, Pair
from padconv.verification.metrics import Gap, Tolerance, gap
from padconv.verification.models import ComparedModel


class Subject:
    """`wanted` holds the usual runtime's outputs for each of `samples`."""

    def __init__(
        self, pair: Pair, model: ComparedModel, engine: EngineRunner, samples: list[Values], wanted: list[Values]
    ) -> None:
        self.model, self.engine, self.samples, self.wanted = model, engine, samples, wanted
        self.itself = Pair(model, model, pair.options, pair.policy, None)  # for the policy's tolerances
        self.policy = pair.policy
        self.source_nodes: Mapping[str, str] = pair.origin.source_nodes if pair.origin else {}
        self.source_labels = {node.label for node in pair.a.graph.walk()} if pair.origin else set()
        # A workaround for the usual runtime may have added tensors that the file lacks.
        self.tracer = Tracer(model.runner, list(filter(engine.has, Tracer(model.runner).tensors)))
        self.outputs = list(dict.fromkeys(model.graph.outputs))

    @staticmethod
    def link(tensor: Tensor) -> Link:
        return Link(tensor, tensor, "name")

    def gap(self, tensor: Tensor, want: Array, got: Array, tolerance: Tolerance) -> Gap:
        """In real units. Engines differ in whether a single value has an axis."""
        if want.size == got.size == 1 and max(want.ndim, got.ndim) <= 1:
            got = got.reshape(want.shape)
        return gap(self.model.real(tensor, want), self.model.real(tensor, got), tolerance)

    def worst_gap(self, tensor: Tensor, wanted: Sequence[Values], found: Sequence[Values], tolerance: Tolerance) -> Gap:
        gaps = [self.gap(tensor, want[tensor], got[tensor], tolerance) for want, got in zip(wanted, found)]
        return max(gaps, key=lambda each: (each.excess, each.error))

    def distance(self, tensor: Tensor, wanted: Sequence[Values], found: Sequence[Values]) -> float:
        """The largest error, or zero where that is no number."""
        worst = self.worst_gap(tensor, wanted, found, Tolerance(0, 1))
        return 0 if worst.problem else worst.error

    def batch(self, sample: int) -> list[Values]:
        """The samples to run so as to see one of them again: for a model with state, the steps before it too."""
        return self.samples[: sample + 1] if self.model.stateful else [self.samples[sample]]

    def run_up_to(self, runner: Runner, tensor: Tensor, samples: Sequence[Values]) -> list[Values]:
        """Run the model with that tensor as its end, so that an engine fuses what comes before it as usual."""
        states = [output for output, _ in self.model.states.values()]
        if not self.model.lite:
            forget_declared_shapes([tensor])
        return runner.run_graph(replace(self.model.graph, outputs=list(dict.fromkeys([tensor, *states]))), samples)

    def wanted_at(self, tensor: Tensor, samples: Sequence[Values]) -> list[Values]:
        """A tensor's values on the usual runtime. LiteRT does not show a weight that it dequantises."""
        stored = tensor.producer.inputs[0] if tensor.producer and tensor.op == "DEQUANTIZE" else tensor
        if stored.data is not None and stored.quant is not None:
            return [{tensor: dequantize(stored.data, stored.quant)} for _ in samples]
        return self.run_up_to(self.model.runner, tensor, samples)

    def first_bad(self, end: Tensor, is_bad: Callable[[Tensor], bool]) -> Tensor:
        """A tensor that is bad though those that it is computed from are not. `end` is known to be bad."""
        is_bad, known = functools.cache(is_bad), set(self.tracer.tensors)
        while True:
            nodes = self.model.graph.needed([end])
            before = [t for node in nodes for t in node.outputs if t in known and t is not end]
            found = bisect.bisect_left(before, True, key=is_bad)
            # Where branches meet, a good one can come after a bad one, and the search can miss that.
            operands = [t for t in self.tracer.segment(end, known)[1] if t in known]
            earlier = next(filter(is_bad, before[found : found + 1] + operands), None)
            if earlier is None:
                return end
            end = earlier

    def operator(self, node: Node, reason: str = "") -> TargetOperator:
        tensor = node.output.name if node.outputs else ""
        name = self.source_nodes.get(tensor) or node.label
        unnumbered = name.rpartition("_")[0]  # in an ONNX file, the nodes that one source node became are numbered
        if name not in self.source_labels and unnumbered in self.source_labels:
            name = unnumbered
        return TargetOperator(node.op, name, tensor, reason)

    def blame(self, tensor: Tensor, reason: str) -> TargetOperator:
        """The operator that is likeliest to be at fault, of those between a tensor and the comparable ones before."""
        node = principal(self.tracer.segment(tensor, set(self.tracer.tensors))[0])
        if node is None:
            return TargetOperator("output", tensor.name, tensor.name, reason)
        return self.operator(node, reason)
