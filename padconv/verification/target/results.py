"""Whether an engine's results are right, and if not, which operator is the first to differ."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from padconv.reports.text import amount, counted
from padconv.runtimes.session import RunError, Values
from padconv.runtimes.tracing import Tracer
from padconv.schemas.graph import Tensor
from padconv.schemas.target_report import TargetOperator
from padconv.verification.compare.tolerances import operator_tolerance, output_tolerance
from padconv.verification.metrics import Gap, Tolerance
from padconv.verification.target.subject import Subject, shaped_like


@dataclass
class Outcome:
    summary: str
    wrong: bool = False
    doubtful: bool = False
    fault: TargetOperator | None = None
    warnings: list[str] = field(default_factory=list)


class ResultCheck:
    """`found` holds the engine's outputs for the subject's samples.

    Outputs that agree prove a float model. Otherwise the engine runs a copy that shows its inner tensors, and each
    operator is computed again on the usual runtime from the engine's own operands. That copy is not fused as the
    file is, so the file itself may then be off by only a few times as much as the copy.
    """

    def __init__(self, subject: Subject, found: Sequence[Values]) -> None:
        self.subject, self.found = subject, found
        self.drift: dict[Tensor, float] = {}  # how far the engine's copy is from the usual runtime, at each tensor
        self.operator_gaps: dict[Tensor, Gap] = {}

    def output_gap(self, tensor: Tensor) -> Gap:
        subject = self.subject
        return subject.worst_gap(tensor, subject.wanted, self.found, self._tolerance(tensor, subject.wanted[0]))

    def _tolerance(self, tensor: Tensor, values: Values) -> Tolerance:
        subject = self.subject
        tolerance = output_tolerance(subject.itself, subject.link(tensor), values[tensor].dtype)
        return replace(tolerance, atol=tolerance.atol + subject.policy.engine_drift * self.drift.get(tensor, 0))

    def _worst_output(self) -> tuple[Tensor, Gap]:
        return max(((t, self.output_gap(t)) for t in self.subject.outputs), key=lambda found: found[1].excess)

    def judge(self, outputs_prove_little: bool) -> Outcome:
        itself = self.subject.itself
        output, plain = self._worst_output()
        if plain.passed and (itself.explicit or not (itself.low_precision or outputs_prove_little)):
            return Outcome(self._agreement(output, plain))
        try:
            fault = self._first_wrong_operator()
        except RunError as error:
            return self._without_inner_tensors(output, plain, error)
        if fault:
            return self._wrong(fault)
        if itself.explicit:
            return Outcome(self._difference(output, plain), wrong=True)
        worst, allowing_drift = self._worst_output()
        if not allowing_drift.passed:
            return self._locate(worst, allowing_drift)
        if plain.passed and not itself.low_precision:
            return Outcome(self._agreement(output, plain))
        tensor, largest = max(self.operator_gaps.items(), key=lambda found: found[1].excess)
        end_to_end = amount(plain.error, self.subject.model.step(output))
        outcome = Outcome(f"operator by operator, {self._agreement(tensor, largest)}; {end_to_end} end to end")
        if not itself.low_precision:
            outcome.warnings.append(f"{self._difference(output, plain)}, because the model amplifies rounding")
        return outcome

    def _agreement(self, tensor: Tensor, found: Gap) -> str:
        step, samples = self.subject.model.step(tensor), counted(len(self.found), "sample")
        return f"largest error {amount(found.error, step)} ({amount(found.allowed, step)} allowed) on {samples}"

    def _difference(self, output: Tensor, found: Gap) -> str:
        return f"output '{output.name}' differs: {found.describe(self.subject.model.step(output))}"

    def _wrong(self, fault: TargetOperator) -> Outcome:
        return Outcome(f"the first operator that differs is {fault}: {fault.reason}", wrong=True, fault=fault)

    def _without_inner_tensors(self, output: Tensor, found: Gap, error: RunError) -> Outcome:
        caveat = f"its inner tensors could not be compared: {error}"
        if found.passed:
            return Outcome(self._agreement(output, found), warnings=[caveat])
        if self.subject.itself.low_precision and not found.problem:
            return Outcome(f"{self._difference(output, found)}, which may be rounding; {caveat}", doubtful=True)
        return self._locate(output, found)

    def _first_wrong_operator(self) -> TargetOperator | None:
        subject = self.subject
        on_engine = Tracer(subject.engine, subject.tracer.tensors)
        batches = [subject.samples] if subject.model.stateful else [[sample] for sample in subject.samples]
        for samples in batches:
            if fault := self._compare_operators(samples, on_engine.run(samples)):
                return fault
        return None

    def _compare_operators(self, samples: Sequence[Values], traced: Sequence[Values]) -> TargetOperator | None:
        subject, tracer = self.subject, self.subject.tracer
        tensors = sorted(dict.fromkeys(tracer.tensors + subject.outputs), key=tracer.position)
        free = Tracer(subject.model.runner, tracer.tensors).run(samples)
        sizing = tracer.deciding_sizes()
        given = {
            tensor
            for tensor in tracer.tensors
            if tracer.holds_values(tensor, free[0][tensor]) and free[0][tensor].size == traced[0][tensor].size
        } - sizing
        forced = [{t: shaped_like(got[t], own[t]) for t in tensors if t in given} for got, own in zip(traced, free)]
        recomputed = tracer.run(samples, forced)
        for tensor in tensors:
            nodes, link = tracer.segment(tensor, given)[0], subject.link(tensor)
            tolerance = operator_tolerance(subject.itself, link, nodes, nodes, free[0][tensor].dtype)
            found = subject.worst_gap(tensor, recomputed, traced, tolerance)
            if not found.passed:
                return subject.blame(tensor, found.describe(subject.model.step(tensor)))
            if tensor not in self.operator_gaps or found.excess > self.operator_gaps[tensor].excess:
                self.operator_gaps[tensor] = found
            drift = subject.worst_gap(tensor, free, traced, Tolerance(0, 1))
            if not drift.problem:
                self.drift[tensor] = max(self.drift.get(tensor, 0), drift.error)
        return None

    def _locate(self, output: Tensor, found: Gap) -> Outcome:
        """For a fault that shows only in the file as it is: end the model ever earlier, until it no longer shows."""
        subject = self.subject
        tolerance = self._tolerance(output, subject.wanted[0])
        runs = zip(subject.wanted, self.found)
        excesses = [subject.gap(output, want[output], got[output], tolerance).excess for want, got in runs]
        samples = subject.batch(excesses.index(max(excesses)))
        gaps = {output: found}

        def differs(tensor: Tensor) -> bool:
            try:
                wanted = subject.run_up_to(subject.model.runner, tensor, samples)
                got = subject.run_up_to(subject.engine, tensor, samples)
            except RunError:
                return False
            gaps[tensor] = subject.worst_gap(tensor, wanted, got, self._tolerance(tensor, wanted[0]))
            return not gaps[tensor].passed

        first = subject.first_bad(output, differs)
        return self._wrong(subject.blame(first, gaps[first].describe(subject.model.step(first))))
