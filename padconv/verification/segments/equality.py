"""Recognise segments that are equal, so that only the first of them has to be fed."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from padconv.runtimes.dataflow import Part
from padconv.schemas.graph import Graph, Node, Tensor
from padconv.verification.matching.traces import Trace, Traces
from padconv.verification.models import ComparedModel
from padconv.verification.pair import Pair
from padconv.verification.segments.cutting import Segment
from padconv.verification.segments.intervals import Interval

_SMALL_CONSTANT = 2**12  # bytes; a larger one is equal only to itself


def outline(
    pair: Pair, segment: Segment, possible: Mapping[Tensor, Interval], traces: Sequence[Traces], with_weights: bool
) -> Hashable:
    """Return what a segment computes, and from which values at the sizes of `traces`, without any names."""
    links = [*segment.starts, segment.end]
    a = _side(pair.a, segment.a, [link.a for link in links], [each.a for each in traces], with_weights)
    b = _side(pair.b, segment.b, [link.b for link in links], [each.b for each in traces], with_weights)
    return (
        a,
        b,
        pair.is_amplified(segment.end),
        tuple((link.perm, possible.get(link.a), possible.get(link.b)) for link in links),
    )


def _is_weight(tensor: Tensor) -> bool:
    """Whether a constant is a float array, and so no bound, fill, epsilon, size or index."""
    return tensor.data is not None and tensor.data.size > 1 and tensor.data.dtype.kind == "f"


def _side(
    model: ComparedModel, part: Part, ports: Sequence[Tensor], traces: Sequence[Trace], with_weights: bool
) -> Hashable:
    numbers = {tensor: number for number, tensor in enumerate(ports)}

    def described(tensor: Tensor) -> Hashable:
        data = tensor.data
        if data is None or data.dtype.kind == "O" or (_is_weight(tensor) and not with_weights):
            return numbers.setdefault(tensor, len(numbers)), tensor.dtype, model.quants.get(tensor)
        return tensor if data.nbytes > _SMALL_CONSTANT else (data.tobytes(), data.shape, data.dtype, tensor.quant)

    def attributes(node: Node) -> list[Hashable]:
        ignored = () if with_weights else ("group",)  # it follows from the shapes
        kept = ((key, value) for key, value in node.attrs.items() if key not in ignored)
        return [(key, id(value) if isinstance(value, Graph | np.ndarray) else repr(value)) for key, value in kept]

    nodes = tuple((node.op, *map(described, (*node.inputs, *node.outputs)), *attributes(node)) for node in part.nodes)
    sizes = tuple(
        trace.values[t].tobytes() if model.flow.is_size(t) else (trace.prints[t].shape, trace.prints[t].dtype)
        for trace in traces
        for t in part.starts
    )
    return nodes, sizes


def holds_equal_weights(segment: Segment) -> bool:
    """Return whether both sides hold the same float weights, in whatever layout."""
    sums = []
    for part in (segment.a, segment.b):
        weights = [t.value.reshape(-1) for node in part.nodes for t in node.inputs if _is_weight(t)]
        sums.append(
            np.sum([(x.sum(dtype=np.float64), np.abs(x).sum(dtype=np.float64)) for x in weights] or [(0, 0)], 0)
        )
    return math.isfinite(sums[0][1]) and bool(np.abs(sums[0] - sums[1]).max() <= 1e-12 * sums[0][1])
