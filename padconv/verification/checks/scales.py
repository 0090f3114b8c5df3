"""Find a quantisation scale so coarse that its rounding would explain any difference from a float model."""

from __future__ import annotations

from padconv.formats import op_roles
from padconv.verification.checks.outputs import OutputCheck
from padconv.verification.findings import Finding, difference
from padconv.verification.inputs.operands import origin
from padconv.verification.matching.traces import Traces
from padconv.verification.pair import Pair

_PROBABILITY_STEP = 1 / 127  # the coarsest that -1 to 1 takes in eight bits


def coarse_scales(pair: Pair, traces: Traces, outputs: OutputCheck) -> list[Finding]:
    """Return a finding for a scale that is too coarse.

    This applies where only one model is quantised, and its outputs are not the other's.
    """
    if bool(pair.a.quants) == bool(pair.b.quants):
        return []
    coarse, fine = (traces.a, traces.b) if pair.a.quants else (traces.b, traces.a)
    worst = [history.worst for history in outputs.histories.values()]
    if not any(each.distance.error > each.distance.largest / (2 * pair.policy.least_span) for each in worst):
        return []
    for tensor, quant in coarse.model.quants.items():
        seen = coarse.prints.get(tensor)
        span = max(-seen.low, seen.high) / quant.step if seen and seen.size else pair.policy.least_span
        # A probability's scale is fixed, however small its values are.
        is_probability = origin(tensor).op in op_roles.SQUASHERS and quant.step <= _PROBABILITY_STEP
        if span < pair.policy.least_span and not is_probability:
            return [
                difference(
                    f"'{tensor.name}' has the scale {quant.step:.3g} in {coarse.model}, too coarse for the values of "
                    f"{fine.model}; if real inputs give larger ones, pass --inputs"
                )
            ]
    return []
