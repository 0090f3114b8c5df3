"""A tensor of A and the tensor of B that stands for it, and how a value of one becomes a value of the other."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from padconv.runtimes.arithmetic import dequantize, quantize
from padconv.runtimes.session import Values
from padconv.schemas.graph import FLOAT, Array, DType, Tensor
from padconv.schemas.options import VerifyOptions
from padconv.schemas.report import Match
from padconv.verification.job import Origin
from padconv.verification.models import ComparedModel
from padconv.verification.policy import Policy

Perm = tuple[int, ...]


@dataclass(frozen=True)
class Link:
    a: Tensor
    b: Tensor
    by: str
    perm: Perm | None = None  # applied to A's value, which is then reshaped to B's shape
    inner: bool = False  # at the interface, shapes may differ only by axes of size 1


def plain_name(name: str) -> str:
    """What is left of a name after any converter's renaming."""
    return re.sub(r"[\W_]+", "", re.sub(r"^serving_default_|[:_]0$", "", name)).lower()


def layouts(rank: int) -> list[Perm | None]:
    """As it is, channels moved first, and channels moved last."""
    moves = [(0, rank - 1, *range(1, rank - 1)), (0, *range(2, rank), 1)] if rank > 2 else []
    return [None, *dict.fromkeys(moves)]


def squeezed(shape: Sequence[object]) -> list[object]:
    return [n for n in shape if n != 1]


def in_half_range(x: Array) -> Array:
    """A masked score overflows in float16 where float32 holds it, and means the same."""
    largest = float(np.finfo(np.float16).max)
    return np.asarray(np.clip(x.astype(FLOAT), -largest, largest))


def _rounds_to_half(model: ComparedModel, other: ComparedModel) -> bool:
    """Whether a model computes in float16, or stores in it weights or scales that the other has more exactly."""
    if model.computes_in_half:
        return True
    halves = model.half_tensors
    if halves and not other.half_tensors and (finer := _finer_constants(other, {t.size for t in halves})):
        stored = {_checksum(tensor.data) for tensor in halves if tensor.data is not None}
        # A converter may also have folded a factor into the weights before it rounded them.
        if len(finer) > len(halves) // 2 or any(_checksum(x) in stored for x in finer if x.size > 1):
            return True
    # TFLite keeps the scales of blockwise weights in float16.
    weights = (tensor for node in model.rounding_layers.values() for tensor in node.inputs)
    scales = {t.quant.scale.size for t in weights if t.quant and t.quant.block_size}
    return bool(scales and _finer_constants(other, scales))


def _finer_constants(model: ComparedModel, sizes: Collection[int | None]) -> list[Array]:
    """The float32 constants of these sizes that float16 cannot hold."""
    constants = (t.data for t in model.graph.tensors() if t.data is not None and t.stored == FLOAT and t.size in sizes)
    with np.errstate(over="ignore"):
        return [x for x in constants if (x.astype(np.float16) != x).any()]


def _checksum(x: Array) -> tuple[int, int]:
    """Of the values in float16, in whatever order."""
    with np.errstate(over="ignore"):
        return x.size, int(x.astype(np.float16).view(np.uint16).sum(dtype=np.uint64))


class Pair:
    """The two models: A is the reference, and B the candidate."""

    def __init__(
        self, a: ComparedModel, b: ComparedModel, options: VerifyOptions, policy: Policy, origin: Origin | None
    ) -> None:
        self.a, self.b, self.options, self.policy = a, b, options, policy
        self.origin = origin  # if padconv made B, its interface has to be A's to the letter
        self.stateful = a.stateful or b.stateful
        self.half = _rounds_to_half(a, b) or _rounds_to_half(b, a)
        # Where float64 is asked for, what float32 loses is a difference and no mere rounding.
        takes_double = a.computes_in_double and any(tensor.dtype == np.float64 for tensor in a.inputs)
        self.double = takes_double or a.computes_in_double != b.computes_in_double
        self.nudge = policy.half_nudge if self.half else policy.nudge
        self.explicit = options.rtol is not None or options.atol is not None
        self.low_precision = bool(a.quants or b.quants or self.half) and not self.explicit

    def rescales(self, link: Link) -> bool:
        """Integers of one type cross the interface as they are: a user would swap one model for the other."""
        quantized = link.a in self.a.quants or link.b in self.b.quants
        return quantized and (link.inner or link.a.stored != link.b.stored)

    def for_b(self, link: Link, value: Array, shape: Sequence[int] | None = None, dtype: DType | None = None) -> Array:
        """A's value, as B takes it."""
        value = value if link.perm is None else value.transpose(link.perm)
        if shape is None and link.b.ranked and link.b.rank != value.ndim:
            shape = [n if isinstance(n, int) else -1 for n in link.b.shape]
        value = value if shape is None else value.reshape(shape)
        dtype = link.b.stored if dtype is None else dtype
        if self.rescales(link):
            value, quant = self.a.real(link.a, value), self.b.quants.get(link.b)
            if quant is not None and dtype.kind in "iu":
                value = quantize(value, quant, dtype)
        return value.astype(dtype, copy=False)

    def feeds(self, links: Sequence[Link], sample: Values) -> Values:
        return {link.b: self.for_b(link, sample[link.a]) for link in links}

    def comparable(self, link: Link, want: Array, got: Array) -> tuple[Array, Array]:
        """Both values in A's layout, and as real numbers where they are quantised."""
        if self.rescales(link):
            want, got = self.a.real(link.a, want), self.b.real(link.b, got)
        elif quant := self.a.quants.get(link.a) or self.b.quants.get(link.b):
            want, got = dequantize(want, quant), dequantize(got, quant)
        if link.inner and want.dtype != got.dtype and np.float16 in (want.dtype, got.dtype):
            want, got = in_half_range(want), in_half_range(got)
        if link.perm is not None and len(link.perm) != want.ndim:
            return want, got
        moved = want if link.perm is None else want.transpose(link.perm)
        if not self._is_reshape(link, moved, got):
            return moved, got
        got = got.reshape(moved.shape)
        return want, got if link.perm is None else got.transpose(np.argsort(link.perm))

    def _is_reshape(self, link: Link, want: Array, got: Array) -> bool:
        """At the interface, another converter may add or drop axes of size 1, but not move them."""
        if link.inner:
            return want.size == got.size
        if self.origin or want.ndim == got.ndim:
            return want.shape == got.shape
        return squeezed(want.shape) == squeezed(got.shape)

    def step(self, link: Link) -> float | None:
        """The finer of the two scales, so that a ruined one cannot set its own limit."""
        return min(filter(None, (self.a.step(link.a), self.b.step(link.b))), default=None)

    def bits(self, link: Link) -> int:
        """Of the wider of two quantised tensors."""
        quants = (self.a.quant_of(link.a), self.b.quant_of(link.b))
        return max((quant.bits for quant in quants if quant), default=0)

    def match(self, link: Link) -> Match:
        return Match(link.a.name, link.b.name, link.by, link.perm, self.rescales(link))
