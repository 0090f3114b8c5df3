"""Whether an engine's results are right, and if not, which operator is the first to differ."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from padconv.reports.text import amount, counted
from padconv.runtimes.session import RunError, Values
from padconv.schemas.graph import Tensor
from padconv.schemas.target_report import TargetOperator
from padconv.verification.compare.tolerances import output_tolerance
from padconv.verification.metrics import Gap, Tolerance
from padconv.verification.target.operators import OperatorComparison, WrongTensor
from padconv.verification.target.subject import Subject


@dataclass
class Outcome:
    summary: str
    wrong: bool = False
    doubtful: bool = False
    fault: TargetOperator | None = None
    warnings: list[str] = field(default_factory=list)


class ResultCheck:
    """`found` holds the engine's outputs for the subject's samples.

    Outputs that agree prove a float model. Any other is compared operator by operator. The copy that this runs is
    not fused as the file is, so the file itself may then be off by only a few times as much as the copy.
    """

    def __init__(self, subject: Subject, found: Sequence[Values]) -> None:
        self.subject, self.found = subject, found
        self.operators = OperatorComparison(subject)

    def judge(self, outputs_prove_little: bool) -> Outcome:
        itself = self.subject.itself
        output, end_to_end = self._worst_output()
        if end_to_end.passed and (itself.explicit or not (itself.low_precision or outputs_prove_little)):
            return Outcome(self._agreement(output, end_to_end))
        try:
            wrong = self.operators.first_wrong()
        except RunError as error:
            return self._without_inner_tensors(output, end_to_end, error)
        if wrong:
            return self._blame(wrong)
        if itself.explicit:
            return Outcome(self._difference(output, end_to_end), wrong=True)
        worst, allowing_drift = self._worst_output()
        if not allowing_drift.passed:
            return self._locate(worst, allowing_drift)
        if end_to_end.passed and not itself.low_precision:
            return Outcome(self._agreement(output, end_to_end))
        nearest = self._agreement(*max(self.operators.gaps.items(), key=lambda found: found[1].excess))
        drift = amount(end_to_end.error, self.subject.model.step(output))
        outcome = Outcome(f"operator by operator, {nearest}; {drift} end to end")
        if not itself.low_precision and not self.subject.model.rounding_layers:
            outcome.warnings.append(f"{self._difference(output, end_to_end)}, because the model amplifies rounding")
        return outcome

    def _tolerance(self, tensor: Tensor, values: Values) -> Tolerance:
        subject = self.subject
        tolerance = output_tolerance(subject.itself, subject.link(tensor), values[tensor].dtype)
        drift = subject.policy.engine_drift * self.operators.drift.get(tensor, 0)
        return replace(tolerance, atol=tolerance.atol + drift)

    def _gap(self, tensor: Tensor, wanted: Sequence[Values], found: Sequence[Values]) -> Gap:
        return self.subject.worst_gap(tensor, wanted, found, self._tolerance(tensor, wanted[0]))

    def _worst_output(self) -> tuple[Tensor, Gap]:
        gaps = {tensor: self._gap(tensor, self.subject.wanted, self.found) for tensor in self.subject.outputs}
        return max(gaps.items(), key=lambda found: found[1].excess)

    def _agreement(self, tensor: Tensor, found: Gap) -> str:
        step, samples = self.subject.model.step(tensor), counted(len(self.found), "sample")
        return f"largest error {amount(found.error, step)} ({amount(found.allowed, step)} allowed) on {samples}"

    def _difference(self, output: Tensor, found: Gap) -> str:
        return f"output '{output.name}' differs: {found.describe(self.subject.model.step(output))}"

    def _wrong(self, tensor: Tensor, found: Gap) -> Outcome:
        fault = self.subject.blame(tensor, found.describe(self.subject.model.step(tensor)))
        return Outcome(f"the first operator that differs is {fault}: {fault.reason}", wrong=True, fault=fault)

    def _without_inner_tensors(self, output: Tensor, found: Gap, error: RunError) -> Outcome:
        caveat = f"its inner tensors could not be compared: {error}"
        if found.passed:
            return Outcome(self._agreement(output, found), warnings=[caveat])
        if self.subject.itself.low_precision and not found.problem:
            return Outcome(f"{self._difference(output, found)}, which may be rounding; {caveat}", doubtful=True)
        return self._locate(output, found)

    def _gap_at_end(self, tensor: Tensor, samples: Sequence[Values]) -> Gap | None:
        """How a model that ends at this tensor fails, if it runs and does."""
        subject = self.subject
        try:
            wanted = subject.wanted_at(tensor, samples)
            found = self._gap(tensor, wanted, subject.run_up_to(subject.engine, tensor, samples))
        except RunError:
            return None
        return None if found.passed else found

    def _blame(self, wrong: WrongTensor) -> Outcome:
        """The fault may be in an operand that was not compared: a weight that is unpacked, or a fused tensor."""
        varying = self.subject.model.varying
        for operand in dict.fromkeys(tensor for node in wrong.nodes for tensor in node.reads()):
            unseen = operand in self.operators.unshown or (operand.producer and operand not in varying)
            if unseen and self.subject.engine.has(operand) and (found := self._gap_at_end(operand, wrong.samples)):
                return self._wrong(operand, found)
        return self._wrong(wrong.tensor, wrong.gap)

    def _locate(self, output: Tensor, found: Gap) -> Outcome:
        """For a fault that shows only in the file as it is: end the model ever earlier, until it no longer shows."""
        subject = self.subject
        excesses = [self._gap(output, [want], [got]).excess for want, got in zip(subject.wanted, self.found)]
        samples = subject.batch(excesses.index(max(excesses)))
        gaps = {output: found}

        def differs(tensor: Tensor) -> bool:
            if at_end := self._gap_at_end(tensor, samples):
                gaps[tensor] = at_end
            return tensor in gaps

        first = subject.first_bad(output, differs)
        return self._wrong(first, gaps[first])
