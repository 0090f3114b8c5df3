"""The tensors that a segment starts from: the values that each had, and the values that each may be fed."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from padconv.runtimes.arithmetic import dequantize, quantize
from padconv.runtimes.facts import is_half
from padconv.schemas.graph import Array, Graph, Tensor, name_set
from padconv.schemas.quantization import Quantization
from padconv.verification.inputs.domains import Domain, domain_of, joint_domain
from padconv.verification.inputs.uses import Uses
from padconv.verification.matching.traces import Fingerprint, Traces
from padconv.verification.pair import Link, Pair
from padconv.verification.segments.cutting import Segment
from padconv.verification.segments.intervals import ANY, Interval

_NEED_POSITIVE = name_set("Sqrt Log Pow SQRT RSQRT LOG POW")
_PATTERN = 8191  # a prime, so that a repeated pattern of this length lines up with no axis
_MOST_STEPS = 2**30  # LiteRT's QUANTIZE wraps around on a value that is beyond int32 before it is clipped
_LARGEST_HALF = 200.0  # its square still fits in float16


def repeated(pattern: Array, shape: tuple[int, ...]) -> Array:
    """Fill a shape with a pattern. Drawing every value of a large tensor would take longer than running on it."""
    size = math.prod(shape)
    return np.asarray(
        (pattern if pattern.size == size else np.tile(pattern, -(-size // pattern.size))[:size]).reshape(shape)
    )


def pattern_length(shape: tuple[int, ...]) -> int:
    return min(math.prod(shape), _PATTERN)


@dataclass(eq=False)
class Start:
    link: Link
    seen: Fingerprint  # of A's tensor, on the traced sample
    quant: Quantization | None  # of either model's tensor
    shape: tuple[int, ...]  # of the values that are made up for it
    half: bool  # either model's tensor is float16
    interval: Interval = ANY
    domain: Domain | None = None  # for plain integers
    is_fixed: bool = False  # other values would change a size, or mean nothing

    @classmethod
    def of(cls, pair: Pair, link: Link, traces: Traces) -> Start:
        a, b = traces.a.prints[link.a], traces.b.prints[link.b]
        quant = pair.a.quant_of(link.a) or pair.b.quant_of(link.b)
        return cls(link, a, quant, a.shape, is_half(np.empty(0, a.dtype)) or is_half(np.empty(0, b.dtype)))

    @property
    def is_real(self) -> bool:
        return self.seen.dtype.kind == "f" or self.quant is not None

    def stored(self, real: Array) -> Array:
        """Return real values as A's tensor holds them, rounded so that B's tensor holds them exactly too."""
        dtype = self.seen.dtype
        if self.quant is not None:
            real = quantize(real, self.quant, dtype if dtype.kind in "iu" else None)
            real = real if dtype.kind in "iu" else dequantize(real, self.quant)
        elif self.half:
            real = real.astype(np.float16)
        return np.asarray(real, dtype)

    def within_bounds(self, pattern: Array) -> Array:
        """Return a tensor that repeats these real values, as far as the operators before it can give them."""
        return repeated(self.stored(np.clip(pattern, *self.interval)), self.shape)

    def natural(self, traces: Traces) -> Array:
        """Return the traced values. Of a tensor that was too large to keep, return values of the same distribution."""
        value = traces.a.values.get(self.link.a)
        if value is None:
            pattern = np.random.default_rng(0).choice(self.seen.cells.reshape(-1), pattern_length(self.seen.shape))
            return repeated(self.stored(pattern), self.seen.shape)
        return self.stored(value) if value.dtype.kind == "f" and (self.quant or self.half) else value


def _precedes_a_traced_size(pair: Pair, segment: Segment, link: Link) -> bool:
    """Return whether the segment takes a shape from the traced sample that another value of this start may change."""
    for flow, part, tensor in ((pair.a.flow, segment.a, link.a), (pair.b.flow, segment.b, link.b)):
        if any(tensor in flow.reads[node] for node in flow.part(filter(flow.is_shape, part.starts), ()).nodes):
            return True
    return False


def narrow(pair: Pair, starts: list[Start], segment: Segment, possible: Mapping[Tensor, Interval]) -> None:
    """Limit each start to what the operators before it can give, and to what the segment has a meaning for."""
    uses, ops = Uses(segment.nodes), {node.op for node in Graph(nodes=segment.nodes).walk()}
    steps = [node.output.quant.step for node in segment.nodes if node.op == "QUANTIZE" and node.output.quant]
    for start in starts:
        tensors, seen = {start.link.a, start.link.b}, start.seen
        if not start.is_real:
            # An attention operator takes lengths that have to fit the sizes of its cache.
            start.is_fixed = seen.dtype.kind == "c" or any("Attention" in op for op in ops)
            if seen.dtype.kind in "iu":
                start.domain = domain_of(start.link.a, seen.dtype, uses)
                if (b_dtype := seen.dtype if start.link.inner else start.link.b.stored).kind in "iu":
                    start.domain = joint_domain(start.domain, domain_of(start.link.b, b_dtype, uses))
                start.domain.counts = not tensors.isdisjoint(uses.sizes)
                is_known_index = start.domain.indexes or start.domain.counts or tensors.isdisjoint(uses.indices)
                start.is_fixed |= start.domain.counts and _precedes_a_traced_size(pair, segment, start.link)
                start.is_fixed |= not is_known_index or (start.domain.distinct and not start.domain.indexes)
            continue
        start.is_fixed = not tensors.isdisjoint(uses.sizes) or not max(-seen.low, seen.high) < 1e30
        limits = [possible.get(tensor, ANY) for tensor in tensors]
        if not tensors.isdisjoint(uses.indices | uses.narrow_casts):
            limits.append((seen.low, seen.high))
        if seen.low >= 0 and not ops.isdisjoint(_NEED_POSITIVE):  # kernels differ in what they make of NaN
            limits.append((0, math.inf))
        if start.quant and seen.dtype == np.int32:  # at the very ends, subtracting the zero point overflows
            limits.append((start.quant.range[0] / 2, start.quant.range[1] / 2))
        if steps:
            limits.append((-_MOST_STEPS * min(steps), _MOST_STEPS * min(steps)))
        if start.half:
            limits.append((-_LARGEST_HALF, _LARGEST_HALF))
        start.interval = min(max(low for low, _ in limits), seen.low), max(min(high for _, high in limits), seen.high)
