"""Whether an operator's small errors all point one way. Rounding has no bias, and leaves the gain at one."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from padconv.formats import op_roles
from padconv.runtimes.session import Values
from padconv.schemas.graph import Array
from padconv.verification.compare.operators import Check
from padconv.verification.evidence import Bias
from padconv.verification.matching.links import Link, Pair

_VALUES_A_SAMPLE, _ROWS_A_SAMPLE = 8192, 48  # at least this many of both are kept, where a tensor has them
_MOST_VALUES = 2**17  # of one tensor, over all samples
_LEVELS = 2**10  # more than an 8-bit tensor has on either side of zero


@dataclass
class _Record:
    """Some of a tensor's values and their errors, in rows with one column for each channel."""

    wants: list[Array] = field(default_factory=list)
    errors: list[Array] = field(default_factory=list)


class BiasMeter:
    """Gathers the signed errors of operators that had equal inputs, over all samples."""

    def __init__(self, pair: Pair) -> None:
        self.pair = pair
        self.records: dict[Link, _Record] = {}

    def add(self, checks: Iterable[Check], reference: Values, candidate: Values) -> None:
        computing = [check for check in checks if any(node.op not in op_roles.COPIES for node in check.b_nodes)]
        # Two results of B with one partner are near twins, such as before and after a small bias: neither tells.
        partners = Counter(check.link.a for check in computing)
        for check in computing:
            link = check.link
            record = self.records.setdefault(link, _Record())
            if partners[link.a] > 1 or not check.tolerance.atol or sum(x.size for x in record.wants) > _MOST_VALUES:
                continue
            want, got = self.pair.comparable(link, reference[link.a], candidate[link.b])
            if want.shape != got.shape or not want.size:
                continue
            want, got = self._rows(check, want), self._rows(check, got)
            if step := self.pair.step(link):
                want, got = np.rint(want / step), np.rint(got / step)
            if np.isfinite(got - want).all() and all(x.shape[1] == want.shape[1] for x in record.wants):
                record.wants.append(want)
                record.errors.append(got - want)

    def _rows(self, check: Check, x: Array) -> Array:
        channels_first = any(node.op in op_roles.ONNX_WINDOWS for node in check.a_nodes) and x.ndim > 2
        if channels_first:
            rows = np.moveaxis(x, 1, -1).reshape(-1, x.shape[1]) if len(x) > 1 else x.reshape(x.shape[1], -1).T
        else:
            rows = x.reshape(-1, x.shape[-1] if x.ndim else 1)
        wanted = max(_VALUES_A_SAMPLE // rows.shape[1], _ROWS_A_SAMPLE)
        return rows[:: max(len(rows) // wanted, 1) | 1].astype(np.float64)

    def bias(self, check: Check) -> Bias | None:
        """None where the operator only copies, or its result is too fine for a bias of one step to matter."""
        record = self.records.get(check.link)
        if record is None or not record.wants:
            return None
        want, error = np.concatenate(record.wants), np.concatenate(record.errors)
        if not self.pair.step(check.link):
            return _of_floats(want, error)
        return _of_levels(want, error) if self.pair.bits(check.link) == 8 else None


def _of_levels(want: Array, error: Array) -> Bias | None:
    """In steps. Equal values round alike, so each level of a channel counts once, and clipped values not at all."""
    channel = np.broadcast_to(np.arange(want.shape[1]), want.shape)
    telling = (error != 0) | ((want > want.min()) & (want < want.max()))
    want, error, channel = want[telling], error[telling], channel[telling]
    first = np.unique(channel * _LEVELS + want, return_index=True)[1]
    want, error, channel = want[first], error[first], channel[first]
    if not want.size:
        return None
    counts = np.bincount(channel)
    sums = np.bincount(channel, error)
    by_channel = tuple((float(total / count), int(count)) for total, count in zip(sums, counts) if total)
    gain = float(error @ want) / (math.sqrt(float(want @ want) * want.size) or 1)
    return Bias(float(error.mean()), gain, float(np.abs(error).mean()), want.size, len(counts), by_channel)


def _of_floats(want: Array, error: Array) -> Bias | None:
    """As shares of the values' root mean square. The scatter is what remains of the error beside offset and gain."""
    power = np.square(want).sum(axis=0)
    channels = round(float(power.sum() ** 2 / (power @ power))) if power.any() else 0  # that carry the signal
    telling = (want != 0) | (error != 0)
    want, error = want[telling], error[telling]
    if want.size < 2 or not (size := math.sqrt(float(want @ want) / want.size)):
        return None
    want, error = want / size, error / size
    (gain, offset), *_ = np.linalg.lstsq(np.stack([want, np.ones_like(want)], axis=1), error, rcond=1e-2)
    rest = error - gain * want - offset
    return Bias(float(offset), float(gain), math.sqrt(float(rest @ rest) / rest.size), want.size, channels)
