"""Read TFLite's IF and WHILE, and write the IR's If and Loop in both formats."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from padconv.converters.backends.onnx import OnnxBackend
from padconv.converters.backends.tflite import TFLiteBackend
from padconv.converters.frontends.tflite import TFLiteFrontend
from padconv.converters.ir.builder import Builder
from padconv.converters.ir.lengths import Length
from padconv.converters.ops.common.loops import branch, loop
from padconv.converters.registry import from_tflite, to_onnx, to_tflite
from padconv.schemas.errors import InvalidInputError, UnsupportedError
from padconv.schemas.graph import INT32, Dim, Graph, SymbolicDim, Tensor
from padconv.schemas.window import at_least


def _check_scales(*lists: Sequence[Tensor]) -> None:
    """LiteRT passes the stored integers into and out of a subgraph, so a scale that changes there changes the value."""
    for tensors in zip(*lists):
        quants = [tensor.quant for tensor in tensors if tensor.quant]
        if any(quant != quants[0] for quant in quants):
            raise UnsupportedError(
                f"'{tensors[0].name}' has another scale inside the subgraph; quantise it with one scale on both sides"
            )


@from_tflite("IF")
def if_from_tflite(
    b: TFLiteFrontend, condition: Tensor, *arguments: Tensor, then_graph: Graph, else_graph: Graph
) -> list[Tensor]:
    _check_scales(b.source.inputs[1:], then_graph.inputs, else_graph.inputs)
    _check_scales(b.source.outputs, then_graph.outputs, else_graph.outputs)
    return branch(b, condition, lambda c: c.inline(then_graph, arguments), lambda c: c.inline(else_graph, arguments))


@from_tflite("WHILE")
def while_from_tflite(b: TFLiteFrontend, *values: Tensor, cond_graph: Graph, body_graph: Graph) -> list[Tensor]:
    """A value that the body returns unchanged is not carried, so that weights and sizes stay constants."""
    if not len(values) == len(body_graph.inputs) == len(body_graph.outputs) or len(cond_graph.outputs) != 1:
        raise InvalidInputError(
            f"it has {len(values)} values, so its body needs that many inputs and outputs, and its condition one output"
        )
    _check_scales(b.source.inputs, cond_graph.inputs, body_graph.inputs, body_graph.outputs, b.source.outputs)
    moving = [i for i, (x, y) in enumerate(zip(body_graph.inputs, body_graph.outputs, strict=True)) if x is not y]

    def merged(c: Builder, carried: Sequence[Tensor]) -> list[Tensor]:
        new = {i: c.requantize(t, body_graph.inputs[i].quant) for i, t in zip(moving, carried)}
        return [new.get(i, value) for i, value in enumerate(values)]

    def test(c: TFLiteFrontend, arguments: Sequence[Tensor]) -> Tensor:
        return c.reshape(c.inline(cond_graph, arguments)[0], [])

    def body(c: TFLiteFrontend, arguments: list[Tensor]) -> list[Tensor]:
        results = c.inline(body_graph, merged(c, arguments[2:]))
        return [test(c, results), *(results[i] for i in moving)]

    return merged(b, loop(b, None, test(b, values), [values[i] for i in moving], body)) if moving else list(values)


def _fresh(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [Tensor(t.dtype, t.shape, quant=t.quant) for t in tensors]


def _tflite_subgraph(
    b: TFLiteBackend, inputs: Sequence[Tensor], build: Callable[[TFLiteBackend, list[Tensor]], Sequence[Tensor]]
) -> Graph:
    """Build a TFLite subgraph. An output may be the input at its position; constants and repeats are copied."""
    parameters = _fresh(inputs)
    graph = b.subgraph(parameters, lambda c: c.own_outputs(build(c, parameters), passing=parameters))
    graph.prune()
    return graph


def _with_captures(b: TFLiteBackend, outer: Sequence[Tensor], parameters: Sequence[Tensor]) -> TFLiteBackend:
    b.values.update(zip(outer, parameters, strict=True))
    return b


@to_tflite("If")
def if_to_tflite(b: TFLiteBackend, condition: Tensor, *, then_branch: Graph, else_branch: Graph) -> list[Tensor]:
    outer = list(dict.fromkeys(then_branch.captures() + else_branch.captures()))
    arguments = [b.value(t) for t in outer]

    def closed_branch(graph: Graph) -> Graph:
        return _tflite_subgraph(
            b, arguments, lambda c, given: c.own_outputs(_with_captures(c, outer, given).inline(graph, []))
        )

    return b.emit(
        "IF", condition, *arguments, then_graph=closed_branch(then_branch), else_graph=closed_branch(else_branch)
    )


def _length_outside(b: TFLiteBackend, dim: Dim, tensors: Sequence[Tensor]) -> Length | None:
    if isinstance(dim, int):
        return dim
    return next((b.dim(t, t.shape.index(dim)) for t in tensors if dim in t.shape), None)


@to_tflite("Loop")
def loop_to_tflite(
    b: TFLiteBackend, count: Tensor | None, condition: Tensor | None = None, *carried: Tensor, body: Graph
) -> list[Tensor]:
    """WHILE carries the counter, the condition, the trip count, the carried values, scan outputs and captures."""
    outer, kept = body.captures(), len(carried)
    arguments, collected = [b.value(t) for t in outer], body.outputs[1 + kept :]
    limit = (
        Tensor.constant(2**31 - 1, INT32)
        if count is None
        else b.int32(count if count in b.narrow else b.clip(count, 0, 2**31 - 1))
    )
    shapes = [[_length_outside(b, n, [*carried, *arguments]) for n in t.shape] for t in collected]
    # If a scan output's shape is known before the loop, each iteration fills one row of it. Otherwise each iteration
    # appends to a flat vector, and the shape is carried beside it.
    rows = condition is None and all(t.rank < b.ranks.update for t in collected)
    rows = rows and all(n is not None for shape in shapes for n in shape)
    row_count = at_least(b.length(limit), 1)  # the body is prepared even if it never runs, and its row has to fit
    stores = []
    for t, shape in zip(collected, shapes):
        if rows:
            stores.append(b.full([row_count, *(n for n in shape if n is not None)], 0, t.dtype))
        else:
            stores += [
                Tensor.constant(np.zeros(1, t.dtype)),
                b.int32([0, *(n if isinstance(n, int) else 0 for n in t.shape)]),
            ]
    start = [Tensor.constant(0, INT32), condition or Tensor.constant(True), limit, *carried, *stores, *arguments]
    types = _fresh(start)
    for tensor, declared in zip(types[3:], body.inputs[2:]):
        tensor.shape = declared.shape
    if not rows:
        for tensor in types[3 + kept : 3 + kept + len(stores) : 2]:
            tensor.shape = (SymbolicDim(),)

    def step(c: TFLiteBackend, given: list[Tensor]) -> list[Tensor]:
        index, going, held = given[0], given[1], iter(given[3 + kept :])
        results = _with_captures(c, outer, given[len(given) - len(outer) :]).inline(
            body, [c.widened(index), going, *given[3 : 3 + kept]]
        )
        filled, following = [], c.add(index, 1)
        for value in (c.unsqueeze(t, 0) for t in results[1 + kept :]):
            store = next(held)
            if rows:
                corner = c.concat([c.reshape(index, [1]), c.int32([0] * (value.rank - 1))], 0)
                filled += c.emit("DYNAMIC_UPDATE_SLICE", store, value, corner, out=_fresh([store]))
            else:
                next(held)
                filled += [
                    c.concat([store, c.reshape(value, [-1])], 0),
                    c.concat([c.reshape(following, [1]), c.int32(c.sizes(value)[1:])], 0),
                ]
        return [following, results[0] if condition else going, given[2], *results[1 : 1 + kept], *filled, *held]

    def test(c: TFLiteBackend, given: list[Tensor]) -> list[Tensor]:
        unfinished = c.op("Less", given[0], given[2])
        return [c.op("And", unfinished, given[1]) if condition else unfinished]

    finals = b.emit(
        "WHILE",
        *start,
        out=_fresh(types),
        cond_graph=_tflite_subgraph(b, types, test),
        body_graph=_tflite_subgraph(b, types, step),
    )
    stacks = finals[3 + kept : 3 + kept + len(stores)]
    if not rows:
        stacks = [b.op("Reshape", b.slice(flat, 0, 1), shape) for flat, shape in zip(stacks[0::2], stacks[1::2])]
    elif not limit.scalar():
        stacks = [b.slice(stack, 0, 0, b.length(limit)) for stack in stacks]
    results = [*finals[3 : 3 + kept], *stacks]
    for tensor, declared in zip(results, b.current.outputs):
        tensor.shape = declared.shape
    return results


def _onnx_subgraph(b: OnnxBackend, graph: Graph) -> Graph:
    inputs = _fresh(graph.inputs)
    result = b.subgraph(inputs, lambda c: c.own_outputs(c.inline(graph, inputs)))
    result.prune()
    return result


@to_onnx("If")
def if_to_onnx(b: OnnxBackend, condition: Tensor, *, then_branch: Graph, else_branch: Graph) -> list[Tensor]:
    return b.emit(
        "If", condition, then_branch=_onnx_subgraph(b, then_branch), else_branch=_onnx_subgraph(b, else_branch)
    )


@to_onnx("Loop")
def loop_to_onnx(
    b: OnnxBackend, count: Tensor | None, condition: Tensor | None = None, *carried: Tensor, body: Graph
) -> list[Tensor]:
    if condition is None and not carried:  # ONNX requires at least two inputs
        condition = Tensor.constant(True)
    return b.emit("Loop", count, condition, *carried, body=_onnx_subgraph(b, body))
