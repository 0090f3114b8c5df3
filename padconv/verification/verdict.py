"""The verdict: a pure function of the evidence and the policy."""

from __future__ import annotations

from dataclasses import dataclass

from padconv.reports.text import amount, counted
from padconv.schemas.report import Verdict
from padconv.verification.evidence import Evidence, OperatorGap, OutputGap
from padconv.verification.policy import Policy


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    summary: str
    warnings: tuple[str, ...] = ()


def decide(evidence: Evidence, policy: Policy) -> Decision:
    """A difference outranks a doubt, and that an agreement."""
    warnings = tuple(evidence.warnings)
    if differences := _differences(evidence, policy):
        return Decision("mismatch", differences[0], warnings)
    if doubts := _doubts(evidence):
        return Decision("unverified", doubts[0], warnings)
    warnings += _amplification_warnings(evidence)
    if evidence.strict and (concerns := [*warnings, *evidence.gaps]):
        more = f" (and {len(concerns) - 1} more)" if len(concerns) > 1 else ""
        return Decision("unverified", f"the outputs agree, but --strict allows no gap: {concerns[0]}{more}", warnings)
    return Decision("verified", _agreement(evidence), warnings)


def _differences(evidence: Evidence, policy: Policy) -> list[str]:
    found = []
    if evidence.fault and (evidence.failing() or not evidence.explicit):
        found.append(evidence.fault)
    if unexplained := [output for output in evidence.failing() if not _is_rounding(output, evidence, policy)]:
        summary = _output_differs(max(unexplained, key=_excess))
        if evidence.operators and not evidence.explicit:
            nearest = max(evidence.operators, key=_excess).operator
            summary += f"; no one operator is past its limit, and {nearest} is nearest"
        found.append(summary)
    return found + evidence.differences


def _is_rounding(output: OutputGap, evidence: Evidence, policy: Policy) -> bool:
    """Whether an output may be past its limit though the models are the same."""
    if evidence.explicit:
        return False
    if not evidence.operators:
        return output.gap.error <= policy.inconclusive_amplification * (output.rounding or 0)
    if evidence.low_precision or all(_merely_rounds(operator, policy) for operator in evidence.operators):
        return True
    return output.gap.error <= policy.amplification * (output.rounding or 0)


def _merely_rounds(operator: OperatorGap, policy: Policy) -> bool:
    return operator.long_sum or operator.gap.excess <= policy.plain_rounding or operator.gap.error <= policy.atol


def _doubts(evidence: Evidence) -> list[str]:
    found = [f"output '{name}' is NaN or infinite throughout; pass --inputs" for name in evidence.without_numbers]
    if evidence.failing() and not evidence.operators:
        difference = _output_differs(max(evidence.failing(), key=_excess))
        found.append(f"{difference}, but rounding alone moves that of {evidence.reference} about as far")
    return found + evidence.doubts


def _amplification_warnings(evidence: Evidence) -> tuple[str, ...]:
    if evidence.low_precision:
        return ()
    worst = {output.name: output for output in sorted(evidence.failing(), key=_excess)}
    return tuple(
        f"output '{name}' differs by {amount(output.gap.error, None)} (largest value {output.gap.largest:.3g}) because "
        f"the model amplifies rounding; rounding alone moves that of {evidence.reference} by "
        f"{amount(output.rounding or 0, None)}"
        for name, output in worst.items()
    )


def _agreement(evidence: Evidence) -> str:
    samples = counted(evidence.samples, "sample")
    if evidence.operators and (evidence.low_precision or evidence.failing()):
        tensors = counted(len(evidence.operators), "tensor")
        return f"operator by operator, {_largest(max(evidence.operators, key=_excess))}, over {tensors} on {samples}"
    sizes = f" at {evidence.sizes} sizes" if evidence.sizes > 1 else ""
    return f"{_largest(max(evidence.outputs, key=_excess))} on {samples}{sizes}"


def _excess(found: OutputGap | OperatorGap) -> float:
    return found.gap.excess


def _largest(found: OutputGap | OperatorGap) -> str:
    return f"largest error {amount(found.gap.error, found.step)} ({amount(found.gap.allowed, found.step)} allowed)"


def _output_differs(output: OutputGap) -> str:
    return f"output '{output.name}' differs: {output.gap.describe(output.step)}"
