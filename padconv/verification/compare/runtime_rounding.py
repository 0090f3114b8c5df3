"""Whether a file whose layers round their inputs at run time is as near to its unrounded form as that explains."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from padconv.formats import op_roles
from padconv.runtimes.runner import forget_declared_shapes, rewired
from padconv.runtimes.session import Values
from padconv.runtimes.tracing import Tracer
from padconv.schemas.graph import ABSENT, Array
from padconv.verification.metrics import errors, magnitudes
from padconv.verification.models import ComparedModel
from padconv.verification.policy import Policy

_LEVELS = 127  # on either side of zero


def _rms(x: Array) -> float:
    return float(np.sqrt(np.mean(np.square(x, dtype=np.float64)))) if x.size else 0


def _rounded(x: Array) -> Array:
    """As coarsely as any kernel rounds: symmetrically, with one scale for the whole tensor."""
    step = float(magnitudes(x).max(initial=0)) / _LEVELS or 1
    return np.asarray(np.rint(x / step) * step, x.dtype)


def wrong_layer(model: ComparedModel, samples: Sequence[Values], policy: Policy) -> str | None:
    """The first such layer that is further off, in words. Each is fed the unrounded form's tensors."""
    graph = model.graph
    layers = [node for node in graph.needed(graph.outputs) if node in model.rounding_layers]
    inputs = list(dict.fromkeys(op_roles.data_input(node) for node in layers))
    results = {next(t for t in node.outputs if t is not ABSENT): node for node in layers}
    tracer = Tracer(model.runner, [tensor for tensor in (*inputs, *results) if tensor.producer])
    exact = tracer.run(samples)
    given = [{tensor: values[tensor] for tensor in inputs if tensor in values} for values in exact]
    coarse = tracer.run(samples, [{tensor: _rounded(x) for tensor, x in values.items()} for values in given])[-1]

    ports = {tensor: tracer.port(tensor, x) for tensor, x in given[0].items()}
    outputs = list(dict.fromkeys([*graph.outputs, *results]))
    if not model.lite:
        forget_declared_shapes(outputs)
    original = replace(graph, nodes=[model.rounding_layers.get(node, node) for node in graph.nodes])
    feeds = [sample | {ports[t]: x for t, x in values.items()} for sample, values in zip(samples, given)]
    actual = model.runner.run_graph(rewired(original, ports, [*graph.inputs, *ports.values()], outputs), feeds)[-1]

    for tensor, node in results.items():
        want = exact[-1][tensor]
        error, noise = _rms(errors(want, actual[tensor])), _rms(errors(want, coarse[tensor]))
        limit = policy.noise_factor * noise + policy.runtime_rounding * _rms(magnitudes(want)) + policy.atol
        if error > limit:
            return (
                f"{model.rounding_layers[node].op} '{node.label}' in {model} is off by {error:.2g} on average as its "
                f"runtime computes it, where rounding its input to 8 bits explains {limit:.2g}"
            )
    return None
