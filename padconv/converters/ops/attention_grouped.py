"""ONNX Runtime's GroupQueryAttention, with a cache that may grow, have a fixed size, or hold rows of unequal length."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from padconv.converters.frontends.onnx import OnnxFrontend
from padconv.converters.ir import symbolic
from padconv.converters.ir.builder import Builder, Length
from padconv.converters.ops.attention_parts import Attention, check_rank, earliest_size, hide, settle_cache, split_heads
from padconv.converters.ops.attention_rotary import rotate
from padconv.converters.registry import from_onnx
from padconv.schemas.errors import InvalidInputError, UnsupportedError
from padconv.schemas.graph import FLOAT, INT64, SymbolicDim, Tensor

_PAST_KEY, _LAST_POSITIONS = 3, 5  # places among the inputs
# Attributes that change nothing at these values, and are not supported at any other.
_DEFAULTS = {"k_quant_type": "NONE", "v_quant_type": "NONE"}
# These apply only to inputs that are refused.
_UNUSED = frozenset({"kv_cache_bit_width", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"})
_WEIGHTS = 2  # the `qk_output` that asks for the result of the softmax


@dataclass
class _Step:
    """Where a call's tokens go in the cache. Each layer builds this alike, so that it is computed only once."""

    b: Builder
    batch: Length
    new_length: Length
    past_length: Length  # of the cache that comes in, filled or not
    slots: Tensor  # the positions of the cache that goes out
    continues: Tensor  # false for a prompt
    starts: Tensor  # [batch, 1]: how many tokens each row had
    ends: Tensor  # [batch, 1]: how many it has now, without padding

    def updated(self, past: Tensor | None, new: Tensor) -> Tensor:
        """Each row's earlier tokens, its new ones, and then zeros."""
        b, heads, size = self.b, symbolic.fixed(new.shape[1]), symbolic.fixed(new.shape[3])
        parts = [b.reshape(x, [-1, size]) for x in (past, new) if x is not None]
        vectors = b.concat([*parts, Tensor.constant(np.zeros((1, size), FLOAT))], 0)
        past_length, new_length = b.scalar(self.past_length), b.scalar(self.new_length)
        count = b.scalar(self.batch * heads)
        rows = b.reshape(b.arange(0, self.batch * heads), [-1, heads, 1])
        first_new = b.mul(count, past_length)
        among_new = b.unsqueeze(b.sub(self.slots, self.starts), 1)
        indices = b.add(b.add(first_new, b.mul(rows, new_length)), among_new)
        indices = b.where(b.op("Less", among_new, new_length), indices, b.add(first_new, b.mul(count, new_length)))
        indices = b.where(b.op("Less", among_new, 0), b.add(b.mul(rows, past_length), self.slots), indices)
        return b.gather(vectors, indices)

    def hidden(self, causal: bool, window: int) -> Tensor:
        """Which slots each new token does not see, of shape [batch, 1, sequence, slots]."""
        b = self.b
        own = b.unsqueeze(b.add(self.starts, b.arange(0, self.new_length)), 1, 3)
        last = b.unsqueeze(b.sub(self.ends, 1), 1, 3)
        hidden = b.op("Greater", self.slots, b.op("Min", own, last) if causal else b.expand_as(last, own))
        return b.op("Or", hidden, b.op("LessOrEqual", self.slots, b.sub(own, window))) if window > 0 else hidden

    def positions(self, given: Tensor | None) -> Tensor:
        """What to rotate by. A prompt counts on from the first of the given positions, in every row."""
        b, steps = self.b, self.b.arange(0, self.new_length)
        if given is None:
            return b.add(self.starts, steps)
        check_rank(given, "position_ids", 2)
        given = b.cast(given, INT64)
        return b.where(self.continues, given, b.add(b.slice(b.reshape(given, [-1]), 0, 0, 1), steps))


def _past_length(b: OnnxFrontend, past: Tensor | None) -> Length:
    """Read from the first layer whose cache has a length of the same name."""
    if past is None:
        return 0
    check_rank(past, "cache", 4)
    layers = b.users.get(b.source.inputs[_LAST_POSITIONS], [])
    first = b.values.get(layers[0].input(_PAST_KEY), past) if b.source in layers else past
    own, other = past.shape[2], first.shape[2] if first.rank == 4 else 0
    same = isinstance(own, SymbolicDim) and isinstance(other, SymbolicDim) and own.name and own.name == other.name
    return b.dim(first if same else past, 2)


def _step(b: OnnxFrontend, query: Tensor, past: Tensor | None, last_positions: Tensor, total: Tensor) -> _Step:
    """A call whose tokens are all that there are is a prompt. It starts at 0, and its rows may be padded."""
    batch, new_length, past_length = earliest_size(b, query, 0), earliest_size(b, query, 2), _past_length(b, past)
    total_length = b.length(total)
    ends = b.add(b.reshape(b.cast(last_positions, INT64), [-1, 1]), 1)
    continues = b.op("NotEqual", b.scalar(total_length), b.scalar(new_length))
    starts = b.mul(b.op("Max", b.sub(ends, b.scalar(new_length)), 0), b.cast(continues, INT64))
    capacity = b.length(b.op("Max", b.vector([total_length]), b.vector([past_length])))
    return _Step(b, batch, new_length, past_length, b.arange(0, capacity), continues, starts, ends)


def _refuse_extensions(more: tuple[Tensor | None, ...], attrs: dict[str, Any]) -> None:
    if any(more):
        raise UnsupportedError("its inputs for a quantised cache, norms of heads and padded chunks are not supported")
    for name, value in attrs.items():
        if name not in _UNUSED and (isinstance(value, np.ndarray) or value != _DEFAULTS.get(name)):
            raise UnsupportedError(f"attribute {name} is not supported")


@from_onnx("com.microsoft.GroupQueryAttention")
def group_query_attention_from_onnx(
    b: OnnxFrontend,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    *more: Tensor | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    **attrs: Any,
) -> list[Tensor]:
    _refuse_extensions(more, attrs)
    if sliding_window_cache:
        raise UnsupportedError(
            "a cache that evicts tokens leaves rows undefined; export with --extra_options windowed_kv_cache=false"
        )
    if not 0 < kv_num_heads <= num_heads or num_heads % kv_num_heads:
        raise InvalidInputError(f"{num_heads} query heads do not divide among {kv_num_heads} key heads")
    if (key is None) != (value is None) or (past_key is None) != (past_value is None) or total_length.size != 1:
        raise InvalidInputError("it needs keys and values in pairs, and one total length")
    if key is None or value is None:
        packed = split_heads(b, query, num_heads + 2 * kv_num_heads)
        query_and_key, value = b.split(packed, 1, [num_heads + kv_num_heads, kv_num_heads])
        turning = [query_and_key]
    else:
        if key.rank == 3 and key.shape[1] == 0:
            raise UnsupportedError("a layer that has no keys of its own is not supported")
        turning, value = (
            [split_heads(b, query, num_heads), split_heads(b, key, kv_num_heads)],
            split_heads(b, value, kv_num_heads),
        )
    step = _step(b, turning[0], past_key, last_positions, total_length)
    if do_rotary:
        if cos is None or sin is None:
            raise InvalidInputError("it has no tables to rotate by")
        positions = step.positions(positions)
        turning = [rotate(b, x, positions, cos, sin, bool(rotary_interleaved)) for x in turning]
    query, key = turning if len(turning) == 2 else b.split(turning[0], 1, [num_heads, kv_num_heads])
    keys = step.updated(past_key and settle_cache(past_key, key), key)
    values = step.updated(past_value and settle_cache(past_value, value), value)

    attention = Attention(b, query, keys, scale)
    if softcap > 0:
        attention.cap(softcap)
    if bias is not None:
        check_rank(bias, "attention_bias", 4)
        attention.add(b.gather(bias, b.op("Min", step.slots, b.scalar(b.dim(bias, 3) - 1)), 3))
    hidden = step.hidden(bool(causal), local_window_size)
    attention.add(hide(b, hidden))
    if sinks is None and smooth_softmax == 1:
        sinks = Tensor.constant(0, FLOAT)
    weights = attention.weights(sinks)
    if local_window_size > 0:  # padding far behind a row's end sees no key at all, and gives zeros
        weights = b.mul(weights, attention.spread(b.cast(b.op("Not", hidden), FLOAT)))
    results = [attention.result(weights, values), keys, values]
    if qk_output == _WEIGHTS:
        results.append(b.slice(attention.unstacked(weights), 3, 0, b.length(total_length)))
    return results
