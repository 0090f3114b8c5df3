"""The file under test as a pair of models: on its format's CPU runtime, and on an engine."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Mapping, Sequence

from padconv.formats import op_roles
from padconv.runtimes.arithmetic import dequantize
from padconv.runtimes.engines.process import EngineProcess
from padconv.runtimes.engines.runner import EngineRunner
from padconv.runtimes.session import RunError, Values
from padconv.runtimes.tracing import Excerpt
from padconv.schemas.graph import Array, Graph, Node, Tensor
from padconv.schemas.target_report import TargetOperator
from padconv.verification.checks.comparison import Comparison
from padconv.verification.diagnosis.fault import principal
from padconv.verification.inputs.running import Trial
from padconv.verification.metrics import Tolerance
from padconv.verification.models import ComparedModel
from padconv.verification.pair import Link, Pair


class Subject:
    """A file to check on an engine.

    `compared` is the pair that `model` belongs to. In `pair`, A runs on the CPU runtime and B on the engine.
    """

    def __init__(self, compared: Pair, model: ComparedModel, process: EngineProcess, engine: str) -> None:
        self.compared, self.model = compared, model
        twin = ComparedModel(model.name, model.source, model.source.read(), model.signature.key, for_engine=True)
        twin.float_products = model.float_products
        twin.runner = self.engine = EngineRunner(twin, model.runner.scratch, process, engine)
        self.pair, self.policy = Pair(model, twin, compared.options, compared.policy, None), compared.policy
        self.inputs = [Link(a, b, "name") for a, b in zip(model.inputs, twin.inputs)]
        self.outputs = list({a: Link(a, b, "name") for a, b in zip(model.graph.outputs, twin.graph.outputs)}.values())
        self._source_nodes: Mapping[str, str] = compared.origin.source_nodes if compared.origin else {}
        self._source_labels = {node.label for node in compared.a.graph.walk()} if compared.origin else set()
        # A workaround for the CPU runtime may have added tensors that the file lacks.
        self._on_cpu = {tensor.name: tensor for tensor in model.flow.producer if tensor.name}

    def run(self, trials: Sequence[Trial]) -> list[Trial]:
        """Return the trials with the engine's outputs as B's. Raises RunError if the engine refuses them."""
        found = self.engine.run([self.pair.feeds(self.inputs, trial.sample) for trial in trials])
        results = [{k.b: _shaped(x[k.b], t.a[k.a]) for k in self.outputs} for t, x in zip(trials, found)]
        return [Trial(t.sample, t.a, x, t.label) for t, x in zip(trials, results)]

    def on_cpu(self, tensor: Tensor) -> Tensor | None:
        """Return the CPU model's tensor for one of the engine's."""
        return self._on_cpu.get(tensor.name)

    def engine_up_to(self, tensor: Tensor, sample: Values) -> Array:
        """Run the engine with this tensor as the model's end, so that it fuses what comes before as usual."""
        return _up_to(self.pair.b, tensor, self.pair.feeds(self.inputs, sample) | self._first_state())

    def _first_state(self) -> Values:
        return dict(zip(self.pair.b.flow.carried, self.model.tracer.first_state().values()))

    def difference_up_to(self, tensor: Tensor, sample: Values, tolerance: Callable[[Link], Tolerance]) -> str | None:
        """Describe how a model that ends at this tensor differs, if it runs and does."""
        link = Link(self._on_cpu[tensor.name], tensor, "name", inner=True)
        stored = link.a.producer.inputs[0] if link.a.producer and link.a.op == "DEQUANTIZE" else link.a
        try:
            # LiteRT does not show a weight that it dequantises.
            if stored.data is not None and stored.quant is not None:
                want = dequantize(stored.data, stored.quant)
            else:
                want = _up_to(self.model, link.a, sample | self.model.tracer.first_state())
            comparison = Comparison(self.pair, link, want, self.engine_up_to(tensor, sample), tolerance(link))
        except RunError:
            return None
        return None if comparison.passed else comparison.describe()

    def first_fault(self, end: Tensor, reason: str, fault_of: Callable[[Tensor], str | None]) -> TargetOperator:
        """End the model ever earlier, and blame the operator whose result is wrong though its operands are right.

        `end` is wrong for `reason`, and `fault_of` tells what is wrong with a model that ends at another tensor.
        """
        flow, is_bad = self.pair.b.flow, functools.cache(fault_of)
        known = {t for t in flow.varying if self.on_cpu(t) and self.pair.b.is_final(t)}
        while True:
            before = [t for node in flow.part([end], ()).nodes for t in node.outputs if t in known and t is not end]
            found = bisect.bisect_left(before, True, key=lambda tensor: bool(is_bad(tensor)))
            # Where branches meet, a good one can come after a bad one, and the search can miss that.
            operands = [t for t in flow.part([end], known).starts if t in known]
            earlier = next(filter(is_bad, before[found : found + 1] + operands), None)
            if earlier is None:
                return self._blame(end, reason)
            end, reason = earlier, is_bad(earlier) or ""

    def operator(self, node: Node, reason: str = "") -> TargetOperator:
        tensor = node.output.name if node.outputs else ""
        name = self._source_nodes.get(tensor) or node.label
        unnumbered = name.rpartition("_")[0]  # in an ONNX file, the nodes that one source node became are numbered
        if name not in self._source_labels and unnumbered in self._source_labels:
            name = unnumbered
        return TargetOperator(node.op, name, tensor, reason)

    def _blame(self, tensor: Tensor, reason: str) -> TargetOperator:
        """Return the operator that computed a tensor's values, looking past clips and changes of layout or type."""
        flow = self.pair.b.flow
        computed = {t for t in flow.varying if self.pair.b.is_final(t) and t.op not in op_roles.PLUMBING}
        nodes = flow.part([tensor], computed if tensor in computed else ()).nodes
        last = [node for node in flow.computing(nodes) if node.op not in op_roles.PLUMBING | op_roles.CLIPS][-1:]
        node = principal(last or nodes)
        return self.operator(node, reason) if node else TargetOperator("output", tensor.name, tensor.name, reason)


def _shaped(got: Array, want: Array) -> Array:
    """Give a result the shape that the CPU runtime gives it. Engines differ in whether a single value has an axis."""
    return got.reshape(want.shape) if want.size == got.size == 1 and max(want.ndim, got.ndim) <= 1 else got


def _up_to(model: ComparedModel, tensor: Tensor, values: Values) -> Array:
    nodes = Graph(nodes=model.flow.nodes).needed([tensor])
    inputs = [x for x in model.flow.sources if any(x in model.flow.reads[node] for node in nodes)]
    return Excerpt(model.runner, nodes, inputs, [tensor]).run(values)[tensor]
