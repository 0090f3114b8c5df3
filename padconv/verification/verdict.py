"""The verdict: a pure function of the evidence and the policy."""

from __future__ import annotations

import math
from dataclasses import dataclass

from padconv.reports.text import amount, counted
from padconv.schemas.report import Verdict
from padconv.verification.evidence import Bias, Evidence, OperatorGap, OutputGap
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
        return Decision("mismatch", differences[0] + evidence.hint, warnings)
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
    if evidence.low_precision:
        one_way = ((operator, one_way_error(operator, policy)) for operator in evidence.operators)
        found += [f"the first difference is at {operator.operator}: {how}" for operator, how in one_way if how]
    if unexplained := [output for output in evidence.failing() if not is_rounding(output, evidence, policy)]:
        found.append(_unexplained(max(unexplained, key=_excess), evidence))
    return found + evidence.differences


def _unexplained(output: OutputGap, evidence: Evidence) -> str:
    summary = _output_differs(output)
    if evidence.explicit or not evidence.operators:
        return summary
    if evidence.low_precision:
        explained = amount(output.rounding or 0, output.step)
        return f"{summary}; no one operator is past its limit, but unbiased rounding moves it by only {explained}"
    nearest = max(evidence.operators, key=_excess).operator
    return f"{summary}; no one operator is past its limit, and {nearest} is nearest"


def one_way_error(operator: OperatorGap, policy: Policy) -> str | None:
    """In words, how an operator's errors are more than rounding, though each of them is within its limit."""
    bias = operator.bias
    if bias is None:
        return None
    if operator.step is None:
        gain, offset = policy.half_gain * operator.roundings, policy.half_offset
        return _scaled_or_shifted(bias, gain, offset, policy)

    steps = max(round(operator.gap.allowed / operator.step), 1)

    def limit(share: float, count: int) -> float:
        return steps * (share + policy.bias_chance / math.sqrt(count))

    overall = limit(policy.weighted_bias if operator.weighted else policy.bias, bias.count)
    if abs(bias.offset) > overall:
        return f"its errors point one way, by {bias.offset:+.2f} steps on average where {overall:.2f} is allowed"
    if abs(bias.gain) > overall:
        return f"its errors grow with the values, by {bias.gain:+.2f} steps on average where {overall:.2f} is allowed"
    if not operator.weighted:
        return None
    if bias.scatter > (most := limit(policy.bias, bias.count)):
        return f"it is off by {bias.scatter:.2f} steps on average where {most:.2f} is allowed"
    for offset, count in bias.by_channel:
        if abs(offset) > limit(policy.bias, count):
            return f"the errors of one channel point one way, by {offset:+.2f} steps on average"
    return None


def _scaled_or_shifted(bias: Bias, most_gain: float, most_offset: float, policy: Policy) -> str | None:
    if bias.channels < policy.least_channels:
        return None
    noise = policy.dominance * bias.scatter * (1 + 2 * policy.least_channels / bias.channels)
    if abs(bias.gain) > max(most_gain, noise):
        return f"its results are {1 + bias.gain:.6g} times what they should be, where 1 ± {most_gain:.2g} is allowed"
    if abs(bias.offset) > max(most_offset, noise):
        return f"its errors point one way, by {bias.offset:+.2g} of its values where {most_offset:.2g} is allowed"
    return None


def is_rounding(output: OutputGap, evidence: Evidence, policy: Policy) -> bool:
    """Whether an output may be past its limit though the models are the same."""
    error, rounding = output.gap.error, output.rounding or 0
    if evidence.explicit:
        return False
    if not evidence.operators:
        return error <= policy.inconclusive_amplification * rounding
    if evidence.low_precision:
        return error <= policy.noise_factor * rounding + output.last_limit
    plain = not evidence.double and all(_merely_rounds(operator, policy) for operator in evidence.operators)
    return (plain and math.isfinite(error)) or error <= policy.amplification * rounding


def _merely_rounds(operator: OperatorGap, policy: Policy) -> bool:
    gap, bias = operator.gap, operator.bias
    if operator.cancels or (gap.error <= policy.atol and operator.squashes):
        return True
    if gap.error > policy.most_cancelled * gap.largest:  # the absolute tolerance alone let it pass
        return False
    if operator.weighted:
        least = policy.plain_rounding * policy.rtol
        return bias is None or _scaled_or_shifted(bias, least, least, policy) is None
    return gap.excess <= policy.plain_rounding or gap.error <= policy.atol


def _doubts(evidence: Evidence) -> list[str]:
    found = [f"output '{name}' is NaN or infinite throughout; pass --inputs" for name in evidence.without_numbers]
    if evidence.failing() and not evidence.operators:
        difference = _output_differs(max(evidence.failing(), key=_excess))
        found.append(f"{difference}, but rounding alone moves that of {evidence.reference} about as far")
    if evidence.says_little and not evidence.operators and not evidence.explicit:
        found.append("no output moved with the inputs, and no inner tensor could be compared; pass --inputs")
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
    where = f" on {output.sample}" if output.sample else ""
    return f"output '{output.name}' differs{where}: {output.gap.describe(output.step)}"
