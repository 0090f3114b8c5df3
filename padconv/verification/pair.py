"""The two models of a comparison, and the conversion of values between their matching tensors."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from padconv.runtimes.arithmetic import dequantize, quantize
from padconv.runtimes.session import Values
from padconv.schemas.graph import FLOAT, Array, DType, Tensor
from padconv.schemas.options import VerifyOptions
from padconv.schemas.report import Match
from padconv.verification.models import ComparedModel
from padconv.verification.policy import Policy
from padconv.verification.request import Origin

Perm = tuple[int, ...]


@dataclass(frozen=True)
class Link:
    """A tensor of A, and the tensor of B that holds the same values."""

    a: Tensor
    b: Tensor
    by: str  # how they were matched, such as "name"
    perm: Perm | None = None  # applied to A's value, which is then reshaped to B's shape
    inner: bool = False  # False for inputs and outputs, whose shapes may differ only by axes of size 1


def plain_name(name: str) -> str:
    """Return a name without the prefixes, suffixes, punctuation and case that converters change."""
    return re.sub(r"[\W_]+", "", re.sub(r"^serving_default_|[:_]0$", "", name)).lower()


def layouts(rank: int) -> list[Perm | None]:
    """Return the permutations to try: none, channels moved first, and channels moved last."""
    moves = [(0, rank - 1, *range(1, rank - 1)), (0, *range(2, rank), 1)] if rank > 2 else []
    return [None, *dict.fromkeys(moves)]


def squeezed(shape: Sequence[object]) -> list[object]:
    return [n for n in shape if n != 1]


def in_half_range(x: Array) -> Array:
    """Clip to float16's range. A masked score that overflows in float16 means the same as a huge one in float32."""
    largest = float(np.finfo(np.float16).max)
    return np.asarray(np.clip(x.astype(FLOAT), -largest, largest))


class Pair:
    """The two models. Reports call A the reference and B the candidate, but no verdict depends on the order."""

    def __init__(
        self, a: ComparedModel, b: ComparedModel, options: VerifyOptions, policy: Policy, origin: Origin | None
    ) -> None:
        self.a, self.b, self.options, self.policy = a, b, options, policy
        self.origin = origin  # set if padconv made B, whose interface must then match A's exactly
        self.stateful = a.stateful or b.stateful
        self.explicit = options.rtol is not None or options.atol is not None  # if so, only the outputs decide

    def is_coarse(self, link: Link) -> bool:
        """Return whether either model has rounded to 16 bits or fewer on the way to these tensors."""
        return link.a in self.a.coarse or link.b in self.b.coarse

    def is_amplified(self, link: Link) -> bool:
        """Return whether even a tiny difference between these float32 tensors may matter further on."""
        return link.inner and not self.is_coarse(link) and (link.a in self.a.amplified or link.b in self.b.amplified)

    def rescales(self, link: Link) -> bool:
        """Return whether values pass between the two tensors as real numbers.

        Inputs and outputs of one integer type pass unchanged, as they would if a program swapped the models.
        """
        quantized = link.a in self.a.quants or link.b in self.b.quants
        return quantized and (link.inner or link.a.stored != link.b.stored)

    def for_b(self, link: Link, value: Array, shape: Sequence[int] | None = None, dtype: DType | None = None) -> Array:
        """Convert A's value to B's layout, shape and type."""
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
        """Return both values in A's layout, dequantised if they are quantised."""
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
        """Return whether the shapes are compatible. Another converter may add or drop a port's axes of size 1."""
        if link.inner:
            return want.size == got.size
        if self.origin or want.ndim == got.ndim:
            return want.shape == got.shape
        return squeezed(want.shape) == squeezed(got.shape)

    @property
    def in_float64(self) -> list[ComparedModel]:
        """The models that compute in float64. TFLite has few such kernels, so it yields to an ONNX model here."""
        doubles = [model for model in (self.a, self.b) if model.computes_in_double]
        return [model for model in doubles if not model.lite] or doubles

    def step(self, link: Link) -> float | None:
        """Return the smaller of the two scales, so that a wrongly large one cannot widen its own tolerance."""
        return min(filter(None, (self.a.step(link.a), self.b.step(link.b))), default=None)

    def bits(self, link: Link) -> int:
        """Return the bit width of the wider quantised tensor, or 0 if neither is quantised."""
        quants = (self.a.quant_of(link.a), self.b.quant_of(link.b))
        return max((quant.bits for quant in quants if quant), default=0)

    def match(self, link: Link) -> Match:
        return Match(link.a.name, link.b.name, link.by, link.perm, self.rescales(link))
