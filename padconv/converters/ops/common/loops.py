"""The IR operators If and Loop. Their subgraphs use outer tensors directly, as ONNX's do.

Loop(count, condition, *carried) runs `body(step, condition, *carried) -> (condition, *carried, *collected)`, and
gives the last carried values and then each collected value, stacked. Either of its first two inputs may be absent.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from padconv.converters.ir import symbolic
from padconv.converters.ir.builder import Builder
from padconv.converters.ir.lengths import Length
from padconv.schemas.errors import DynamicShapeError, InvalidInputError, UnsupportedError
from padconv.schemas.graph import BOOL, INT64, OPAQUE, Dim, Graph, Shape, SymbolicDim, Tensor

B = TypeVar("B", bound=Builder)


def _common_shape(a: Tensor, b: Tensor) -> Shape:
    if a.dtype != b.dtype:
        raise InvalidInputError(f"a value is {a.dtype} on one path and {b.dtype} on another")
    if a.rank != b.rank:
        raise DynamicShapeError(
            f"a value has rank {a.rank} on one path and {b.rank} on another, so it needs a fixed size"
        )
    return tuple(m if m == n else SymbolicDim() for m, n in zip(a.shape, b.shape))


def _dequantized(b: Builder, tensors: Iterable[Tensor]) -> list[Tensor]:
    """The values that cross the border of a subgraph."""
    found = [b.requantize(tensor, None) for tensor in tensors]
    if any(tensor.dtype == OPAQUE for tensor in found):
        raise UnsupportedError("it passes on a sequence or a string, which is not supported")
    return found


def _subgraph(b: B, inputs: list[Tensor], build: Callable[[B], Sequence[Tensor]]) -> Graph:
    return b.subgraph(inputs, lambda inner: _dequantized(inner, build(inner)))


def branch(
    b: B, condition: Tensor, then: Callable[[B], Sequence[Tensor]], otherwise: Callable[[B], Sequence[Tensor]]
) -> list[Tensor]:
    if condition.data is not None:
        return list((then if condition.scalar() else otherwise)(b))
    graphs = [_subgraph(b, [], then), _subgraph(b, [], otherwise)]
    if len(graphs[0].outputs) != len(graphs[1].outputs):
        raise InvalidInputError(
            f"one branch gives {len(graphs[0].outputs)} results, and the other {len(graphs[1].outputs)}"
        )
    outputs = [Tensor(x.dtype, _common_shape(x, y)) for x, y in zip(*(graph.outputs for graph in graphs), strict=True)]
    return b.typed("If", [b.reshape(condition, [])], outputs, then_branch=graphs[0], else_branch=graphs[1])


def loop(
    b: B,
    count: Tensor | None,
    condition: Tensor | None,
    carried: Sequence[Tensor],
    body: Callable[[B, list[Tensor]], Sequence[Tensor]],
) -> list[Tensor]:
    """Build the body again, with more dimensions dynamic, until the carried shapes hold for every step."""
    carried, settled = _dequantized(b, carried), False
    shapes = [t.shape for t in carried]
    varying: set[tuple[int, int]] = set()
    while not settled:
        inputs = [Tensor(INT64, ()), Tensor(BOOL, ()), *(Tensor(t.dtype, shape) for t, shape in zip(carried, shapes))]
        graph = b.subgraph(inputs, lambda inner, inputs=inputs: _dequantized(inner, body(inner, inputs)))  # type: ignore[misc]
        settled = True
        for index, (before, after) in enumerate(zip(inputs[2:], graph.outputs[1 : 1 + len(carried)], strict=True)):
            merged = _common_shape(before, after)
            changed = {(index, a) for a, n in enumerate(before.shape) if n != merged[a]} - varying
            if changed:
                varying |= changed
                shapes[index], settled = (
                    tuple(merged[a] if (index, a) in changed else n for a, n in enumerate(before.shape)),
                    False,
                )
    steps = count.scalar() if count is not None and condition is None else None
    length: Dim = max(steps, 0) if steps is not None else SymbolicDim()
    if steps is None and count is not None and condition is None and count.items:
        length = symbolic.as_dim(count.items[0])
    outputs = [
        Tensor(t.dtype, tuple(SymbolicDim() if (i, a) in varying else n for a, n in enumerate(shapes[i])))
        for i, t in enumerate(carried)
    ]
    outputs += [Tensor(t.dtype, (length, *t.shape)) for t in graph.outputs[1 + len(carried) :]]
    return b.typed("Loop", [count, condition, *carried], outputs, body=graph)


def scan(
    b: B, count: Length, states: Sequence[Tensor], step: Callable[[B, Tensor, list[Tensor]], Sequence[Tensor]]
) -> list[Tensor]:
    """Run `step(builder, index, states) -> (*states, *collected)` a known number of times."""
    if count == 1:
        results = step(b, Tensor.constant(0, INT64), list(states))
        return [*results[: len(states)], *(b.unsqueeze(t, 0) for t in results[len(states) :])]
    return loop(b, b.scalar(count), None, states, lambda inner, args: [args[1], *step(inner, args[0], args[2:])])
