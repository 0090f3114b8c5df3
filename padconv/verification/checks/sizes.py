"""Run models with dynamic sizes at many sizes, since padding, resizing and broadcasting change with each."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from padconv.runtimes.session import RunError
from padconv.schemas.errors import OutOfMemoryError
from padconv.verification.inputs.running import Refusal, Trial, run_both
from padconv.verification.matching.traces import Observer, Trace, Traces
from padconv.verification.pair import Link, Pair

# What tracing and checking one size costs, in units of about a second. It is counted and not timed, so that the sizes
# are the same on every machine.
_BUDGET = 2.0
_PER_NODE, _PER_BYTE, _PER_WEIGHT_BYTE = 4e-4, 2e-8, 1e-8


def at_other_sizes(
    pair: Pair, inputs: Sequence[Link], trials: Iterable[Trial], first: Traces, observe: Observer
) -> list[Traces]:
    """Run and trace as many of the trials as the budget allows. Raises Refusal if only a conversion refuses one."""
    found, left = [], _BUDGET
    power = 1.5  # of the inputs' growth, by which the tensors grow; it rises if a size shows more
    fixed = _PER_NODE * min(len(pair.a.flow.nodes), len(pair.b.flow.nodes)) + _PER_WEIGHT_BYTE * pair.a.weight_bytes
    for trial in trials:
        growth = _elements(trial) / max(_elements(first.trial), 1)
        cost = fixed + _PER_BYTE * first.a.bytes * growth ** (power if growth > 1 else 1)
        if cost <= left and (traces := _traced(pair, inputs, trial, observe)):
            left -= cost
            found.append(traces)
            if growth >= 2:
                power = max(power, math.log(max(traces.a.bytes / max(first.a.bytes, 1), 1), growth))
        elif cost <= left:
            left -= cost / 4
    return found


def _elements(trial: Trial) -> int:
    return sum(value.size for value in trial.sample.values())


def _traced(pair: Pair, inputs: Sequence[Link], trial: Trial, observe: Observer) -> Traces | None:
    """Return None at a size that a model is not meant for: one that it refuses, or that leaves a tensor empty."""
    feeds = {pair.a: trial.sample, pair.b: pair.feeds(inputs, trial.sample)}
    traces = {}
    # ONNX Runtime goes first, since it checks sizes that LiteRT takes on trust.
    for model in sorted(feeds, key=lambda model: model.lite):
        try:
            traces[model] = Trace(model, [feeds[model]], model is pair.a, observe)
        except (RunError, OutOfMemoryError):  # LiteRT may compute a negative size, and try to allocate that
            if model is pair.b and pair.a in traces and pair.origin:
                run_both(pair, inputs, [trial])
            return None
        if traces[model].is_degenerate:
            return None
    try:
        run_both(pair, inputs, [trial])
    except Refusal as refusal:
        if refusal.wrong:
            raise
        return None
    return Traces(trial, traces[pair.a], traces[pair.b])
