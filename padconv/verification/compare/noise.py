"""How far unbiased rounding moves a low-precision model's outputs: the reference runs with noise after its operators.

Each operator of a wrong model may be within its limit while their errors add up. Random errors add up far less.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from padconv.runtimes.runner import forget_declared_shapes, rewired
from padconv.runtimes.session import Values
from padconv.runtimes.tracing import Tracer
from padconv.schemas.graph import FLOAT, Array, Graph, Node, Tensor
from padconv.schemas.quantization import Quantization
from padconv.verification.compare.layerwise import LayerwiseComparison
from padconv.verification.compare.operators import Check
from padconv.verification.matching.links import Pair

_DRAWS = 32
_STEPS = 0.75  # a third of the values then move by a step: twice the variance of two independent roundings
_TABLE = 1021  # noise is a function of the value, as rounding is, so that a flat region moves as one


def noisy_runs(layerwise: LayerwiseComparison, samples: Sequence[Values], breaks_ties: bool) -> Iterator[list[Values]]:
    """A's outputs on these samples, again and again, with new noise on each tensor where B was seen to differ.

    Equal quantised values move as one, unless `breaks_ties`: before they were rounded, they may have been unequal.
    """
    pair, tracer = layerwise.pair, layerwise.a
    traced = tracer.run(samples)
    checks = {
        check.link.a: check
        for check in layerwise.worst_checks()
        if check.gap.error and check.link.a.producer and tracer.holds_values(check.link.a, traced[0][check.link.a])
    }
    ports = {tensor: _port(tracer, tensor, traced[0][tensor]) for tensor in checks}
    graph = _with_noise(tracer, ports, traced[0])
    rng = np.random.default_rng(pair.options.seed)
    for _ in range(_DRAWS):
        feeds = [
            sample
            | {ports[t]: _noise(pair, check, values[t], ports[t], rng, breaks_ties) for t, check in checks.items()}
            for sample, values in zip(samples, traced)
        ]
        yield pair.a.runner.run_graph(graph, feeds)


def _port(tracer: Tracer, tensor: Tensor, value: Array) -> Tensor:
    port = tracer.port(tensor, value if value.dtype.kind == "f" else np.empty(value.shape, FLOAT))
    if port.quant:
        port.quant = Quantization.of(port.stored, port.quant.step, 128 if port.stored == np.uint8 else 0)
    return port


def _with_noise(tracer: Tracer, ports: dict[Tensor, Tensor], values: Values) -> Graph:
    graph, additions = tracer.graph, {}
    for tensor, port in ports.items():
        if tracer.facts.lite:
            additions[tensor] = [Node("ADD", [tensor, port], [replace(tensor.like(), name="")])]
        else:
            additions[tensor] = _onnx_addition(tensor, port, values[tensor])
    noisy = {tensor: nodes[-1].output for tensor, nodes in additions.items()}
    if not tracer.facts.lite:
        forget_declared_shapes(graph.outputs)
    copy = rewired(graph, noisy, [*graph.inputs, *ports.values()], graph.outputs)
    copy.nodes = [new for node in copy.nodes for new in (node, *_after(node, additions))]
    return copy


def _after(node: Node, additions: dict[Tensor, list[Node]]) -> list[Node]:
    return [new for tensor in node.outputs for new in additions.get(tensor, ())]


def _onnx_addition(tensor: Tensor, noise: Tensor, value: Array) -> list[Node]:
    from padconv.formats.onnx.types import code_of

    nodes: list[Node] = []

    def then(op: str, *inputs: Tensor, **attrs: int) -> Tensor:
        nodes.append(Node(op, list(inputs), [Tensor(FLOAT, (), ranked=False)], dict(attrs)))
        return nodes[-1].output

    if value.dtype.kind == "f":
        then("Add", tensor, noise)
        return nodes
    bounds = np.iinfo(value.dtype)
    moved = then("Add", then("Cast", tensor, to=code_of(FLOAT)), noise)
    moved = then("Min", then("Max", moved, Tensor.constant(bounds.min, FLOAT)), Tensor.constant(bounds.max, FLOAT))
    then("Cast", moved, to=code_of(value.dtype))
    return nodes


def _noise(pair: Pair, check: Check, value: Array, port: Tensor, rng: np.random.Generator, breaks_ties: bool) -> Array:
    """As large as the operator's error was seen to be. Values that a clip holds at the least one stay there."""
    step = pair.step(check.link)
    if step is None:
        noise = _coherent(value.shape, rng) * check.gap.error
    else:
        table = rng.uniform(-_STEPS, _STEPS, _TABLE).astype(FLOAT) * max(check.gap.error / step, 1)
        if breaks_ties:
            noise = np.rint(rng.choice(table, value.shape)) * (step if value.dtype.kind == "f" else 1)
        elif value.dtype.kind == "f":
            noise = table[np.nan_to_num(value / step).astype(np.int64) % _TABLE] * step
        else:
            noise = np.rint(table)[value.astype(np.int32) % _TABLE]
    clipped = value == value.min()
    if np.count_nonzero(clipped) > 1:
        noise = np.where(clipped, 0, noise)
    return np.asarray(noise + (port.quant.zero_point[0] if port.quant else 0)).astype(port.stored)


def _coherent(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Noise of which a part is the same all along each axis, as a rounded weight's is, and so survives a pooling."""
    noise = rng.random(shape, FLOAT) - 0.5
    for axis, length in enumerate(shape):
        noise = noise + (rng.random(length, FLOAT) - 0.5).reshape((length,) + (1,) * (len(shape) - axis - 1)) / 2
    return np.asarray(noise)
