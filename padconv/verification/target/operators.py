"""Compare an engine with the usual runtime, operator by operator.

The engine runs a copy of the model that shows its inner tensors. The usual runtime then computes each operator again
from the engine's own operands, so that no error travels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from padconv.runtimes.session import Values
from padconv.runtimes.tracing import Tracer
from padconv.schemas.graph import DType, Node, Tensor
from padconv.verification.compare.tolerances import operator_tolerance
from padconv.verification.metrics import Gap, Tolerance
from padconv.verification.target.subject import Subject


@dataclass
class WrongTensor:
    tensor: Tensor
    gap: Gap
    nodes: list[Node]  # those that compute it from tensors that are right
    samples: Sequence[Values]


class OperatorComparison:
    def __init__(self, subject: Subject) -> None:
        self.subject, self.tracer = subject, subject.tracer
        self.gaps: dict[Tensor, Gap] = {}
        self.drift: dict[Tensor, float] = {}  # how far the two runs, each left to itself, are apart at a tensor
        self.unshown: set[Tensor] = set()  # tensors that the copy shows otherwise than the engine computes them

    def first_wrong(self) -> WrongTensor | None:
        """Raises RunError if either runtime does not run the copy."""
        subject = self.subject
        on_engine = Tracer(subject.engine, self.tracer.tensors)
        on_cpu = Tracer(subject.model.runner, self.tracer.tensors)
        for samples in [subject.samples] if subject.model.stateful else [[sample] for sample in subject.samples]:
            traced, free = on_engine.run(samples), on_cpu.run(samples)
            # LiteRT's GPU accelerator leaves a tensor unwritten if it has fused it away.
            inner = set(self.tracer.tensors) - set(subject.outputs)
            self.unshown |= {t for t in inner if not traced[-1][t].any() and free[-1][t].any()}
            while wrong := self._compare(samples, traced, free):
                if wrong.tensor not in inner or self._is_confirmed(wrong, traced):
                    return wrong
                self.unshown.add(wrong.tensor)
        return None

    def _compare(
        self, samples: Sequence[Values], traced: Sequence[Values], free: Sequence[Values]
    ) -> WrongTensor | None:
        subject, tracer = self.subject, self.tracer
        shown = [tensor for tensor in tracer.tensors if tensor not in self.unshown]
        given = {t for t in shown if tracer.holds_values(t, free[0][t]) and free[0][t].size == traced[0][t].size}
        given -= tracer.deciding_sizes()
        forced = [
            {t: np.asarray(got[t], own[t].dtype).reshape(own[t].shape) for t in shown if t in given}
            for got, own in zip(traced, free)
        ]
        recomputed = tracer.run(samples, forced)
        for tensor in sorted(dict.fromkeys(shown + subject.outputs), key=tracer.position):
            nodes = tracer.segment(tensor, given)[0]
            found = subject.worst_gap(tensor, recomputed, traced, self._tolerance(tensor, nodes, free[0][tensor].dtype))
            if not found.passed:
                return WrongTensor(tensor, found, nodes, samples)
            if tensor not in self.gaps or found.excess > self.gaps[tensor].excess:
                self.gaps[tensor] = found
            self.drift[tensor] = max(self.drift.get(tensor, 0), subject.distance(tensor, free, traced))
        return None

    def _tolerance(self, tensor: Tensor, nodes: Sequence[Node], dtype: DType) -> Tolerance:
        """The usual runtime runs a dynamic-range layer unrounded, and an engine may round it."""
        subject = self.subject
        tolerance = operator_tolerance(subject.itself, subject.link(tensor), nodes, nodes, dtype)
        if any(node in subject.model.rounding_layers for node in nodes):
            return replace(tolerance, rtol=subject.policy.runtime_rounding)
        return tolerance

    def _is_confirmed(self, wrong: WrongTensor, traced: Sequence[Values]) -> bool:
        """A model that ends at the tensor has to give the same wrong values, or values that are wrong too."""
        subject, tensor = self.subject, wrong.tensor
        at_end = subject.run_up_to(subject.engine, tensor, wrong.samples)
        if subject.worst_gap(tensor, traced, at_end, Tolerance(0, wrong.gap.allowed)).passed:
            return True
        wanted = subject.wanted_at(tensor, wrong.samples)
        return not subject.worst_gap(tensor, wanted, at_end, Tolerance(0, wrong.gap.error / 2)).passed
