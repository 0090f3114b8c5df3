"""What ONNX Runtime's attention operators share. Heads are laid out as [batch, heads, sequence, head size]."""

from __future__ import annotations

import math
from collections.abc import Sequence

from padconv.converters.ir import symbolic
from padconv.converters.ir.builder import Builder, Length
from padconv.converters.ops.matmul import swapped
from padconv.schemas.errors import InvalidInputError
from padconv.schemas.graph import FLOAT, Dim, Tensor

# Added to the score of a key that must get no weight. Two of these still add up to a finite number.
HIDDEN = -1e30


def check_rank(x: Tensor, name: str, *ranks: int) -> None:
    if x.rank not in ranks:
        raise InvalidInputError(f"its {name} has rank {x.rank}, and needs {' or '.join(map(str, ranks))}")


def earliest_size(b: Builder, x: Tensor, axis: int) -> Length:
    """A length of `x`, read from the first tensor that has it, so that all layers share what they compute from it."""
    length = x.shape[axis]
    while not isinstance(length, int) and x.producer is not None:
        earlier = next((t for t in x.producer.inputs if length in t.shape), None)
        if earlier is None:
            break
        x, axis = earlier, earlier.shape.index(length)
    return b.dim(x, axis)


def known_shape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """State what an operator demands: broadcasting cannot tell that two inputs' dynamic lengths are one."""
    x.shape = tuple(own if isinstance(own, int) or isinstance(n, int) else n for own, n in zip(x.shape, shape))
    return x


def head_size(x: Tensor, heads: int) -> int:
    width = symbolic.fixed(x.shape[-1])
    if heads < 1 or not width or width % heads:
        raise InvalidInputError(f"a width of {width} does not divide into {heads} heads")
    return width // heads


def split_heads(b: Builder, x: Tensor, heads: int) -> Tensor:
    check_rank(x, "query, key or value", 3)
    shape = [earliest_size(b, x, 0), earliest_size(b, x, 1), heads, head_size(x, heads)]
    return b.transpose(b.reshape(x, shape), (0, 2, 1, 3))


def merge_heads(b: Builder, x: Tensor, batch: Length, length: Length) -> Tensor:
    width = symbolic.fixed(x.shape[1]) * symbolic.fixed(x.shape[3])
    return b.reshape(b.transpose(x, (0, 2, 1, 3)), [batch, length, width])


def settle_cache(cache: Tensor, new: Tensor) -> Tensor:
    """A cache, with the number and the size of heads that `new` has.

    Exporters leave these dynamic. LiteRT first prepares a model with every dynamic length at 1, and would fail here.
    """
    check_rank(cache, "cache", 4, 5)
    shape = list(cache.shape)
    for axis in (-3, -1):
        if isinstance(shape[axis], int) and shape[axis] != new.shape[axis]:
            raise InvalidInputError(f"its cache of shape {shape} does not suit heads of shape {list(new.shape)}")
        shape[axis] = new.shape[axis]
    source = cache.producer.inputs[0] if cache.producer and cache.op == "Cast" else cache
    if source.producer is None and source.data is None:
        source.shape = cache.shape = tuple(shape)
    return cache


def hide(b: Builder, hidden: Tensor, score: float = HIDDEN) -> Tensor:
    """What to add to the scores, from where a condition holds."""
    return b.mul(b.cast(hidden, FLOAT), score)


class Attention:
    """Scaled dot-product attention, in steps between which a handler may add to the scores or keep them.

    Where query heads share a key head, they are stacked along the sequence axis, so that no key is repeated.
    """

    def __init__(self, b: Builder, query: Tensor, key: Tensor, scale: float = 0) -> None:
        self.b = b
        self.heads, self.key_heads = symbolic.fixed(query.shape[1]), symbolic.fixed(key.shape[1])
        self.group = self.heads // self.key_heads
        self.batch, self.length = earliest_size(b, query, 0), earliest_size(b, query, 2)
        scaled = b.mul(query, scale or 1 / math.sqrt(symbolic.fixed(query.shape[3])))
        rows = self._stacked(scaled)
        self.scores = known_shape(b.op("MatMul", rows, swapped(b, key)), (*rows.shape[:3], key.shape[2]))

    def _reshaped(self, x: Tensor, batch: Length, middle: Sequence[Length]) -> Tensor:
        return x if self.group == 1 else self.b.reshape(x, [batch, *middle, self.b.dim(x, 3)])

    def _stacked(self, x: Tensor) -> Tensor:
        return self._reshaped(x, earliest_size(self.b, x, 0), [self.key_heads, self.length * self.group])

    def unstacked(self, x: Tensor) -> Tensor:
        return self._reshaped(x, self.batch, [self.heads, self.length])

    def spread(self, x: Tensor) -> Tensor:
        """Laid out as the scores, from [batch or 1, heads or 1, sequence, keys]. Without groups, any 1 broadcasts."""
        check_rank(x, "bias or mask", 4)
        return self.b.concat([x] * self.group, 2) if x.shape[1] == 1 else self._stacked(x)

    def add(self, bias: Tensor) -> None:
        self.scores = known_shape(self.b.add(self.scores, self.spread(bias)), self.scores.shape)

    def cap(self, limit: float) -> None:
        self.scores = self.b.mul(self.b.op("Tanh", self.b.div(self.scores, limit)), limit)

    def weights(self, sinks: Tensor | None = None) -> Tensor:
        """`sinks` holds one more score for each head, which takes weight but has no value."""
        b = self.b
        if sinks is None:
            return b.op("Softmax", self.scores, axis=3)
        column = b.expand(b.reshape(sinks, [1, -1, 1, 1]), b.vector([self.batch, self.heads, self.length, 1]))
        return b.slice(b.op("Softmax", b.concat([self.scores, self._stacked(column)], 3), axis=3), 3, 0, -1)

    def result(self, weights: Tensor, value: Tensor) -> Tensor:
        """Of shape [batch, sequence, heads * head size]."""
        mixed = known_shape(self.b.op("MatMul", weights, value), (*self.scores.shape[:3], value.shape[3]))
        return merge_heads(self.b, self.unstacked(mixed), self.batch, self.length)
