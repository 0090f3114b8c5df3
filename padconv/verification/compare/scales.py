"""Tensors that only one model quantises, and with a scale so large that any of their values is within a step."""

from __future__ import annotations

from collections.abc import Iterable

from padconv.formats import op_roles
from padconv.runtimes.session import Values
from padconv.schemas.graph import Tensor
from padconv.verification.matching.links import Link, Pair
from padconv.verification.metrics import magnitudes

_PROBABILITY_STEP = 1 / 127  # the coarsest that -1 to 1 takes in eight bits


class ScaleCheck:
    """Gathers how large each such tensor gets in the model that has it as floats, over all ordinary samples."""

    def __init__(self, pair: Pair) -> None:
        self.pair = pair
        self.spans: dict[Link, float] = {}

    def add(self, links: Iterable[Link], a_values: Values, b_values: Values) -> None:
        a, b = self.pair.a, self.pair.b
        for link in links:
            if bool(a.step(link.a)) != bool(b.step(link.b)) and link.a in a.varying:
                want, got = self.pair.comparable(link, a_values[link.a], b_values[link.b])
                exact = got if a.step(link.a) else want
                self.spans[link] = max(self.spans.get(link, 0), float(magnitudes(exact).max(initial=0)))

    def too_coarse(self, links: Iterable[Link]) -> list[str]:
        found, pair = [], self.pair
        for link in links:
            span, step = self.spans.get(link, 0), pair.step(link) or 0
            model, tensor = (pair.a, link.a) if pair.a.step(link.a) else (pair.b, link.b)
            if 0 < span < pair.policy.least_span * step and not _is_probability(tensor, step):
                found.append(
                    f"'{tensor.name}' has the scale {step:.3g} in {model}, too coarse for values that reach only "
                    f"{span:.3g}; if real inputs give larger ones, pass --inputs"
                )
        return found


def _is_probability(tensor: Tensor, step: float) -> bool:
    """Such a result has its scale by definition, however small the samples leave it."""
    while tensor.producer is not None and tensor.op in op_roles.PLUMBING:
        tensor = tensor.producer.inputs[0]
    return tensor.op in op_roles.SQUASHERS and step <= _PROBABILITY_STEP
