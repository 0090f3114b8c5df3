"""How far one operator's result is from the reference's, given equal inputs, and how far it may be."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from padconv.formats import op_roles
from padconv.schemas.graph import Array, Node, Tensor
from padconv.verification.compare.tolerances import operator_tolerance
from padconv.verification.matching.links import Link, Pair
from padconv.verification.metrics import Difference, Gap, Tolerance, errors, magnitudes, slice_maxima
from padconv.verification.policy import Policy

# B's result on each sample, when its inputs are nudged by `pair.nudge` with this seed.
Shaken = Callable[[int], Sequence[Array]]
_NUDGES = 4  # one may by chance leave a single value where it was


@dataclass
class Check:
    """A pair of tensors, the operators that computed each from the pairs before it, and how far they are apart."""

    link: Link
    a_nodes: list[Node]
    b_nodes: list[Node]
    start: list[Tensor]  # the tensors of B that were given
    tolerance: Tolerance
    gap: Gap
    sample: int  # where in the batch the gap is largest


def measure(
    pair: Pair,
    link: Link,
    a_nodes: Sequence[Node],
    b_nodes: Sequence[Node],
    wants: Sequence[Array],
    gots: Sequence[Array],
    shaken: Shaken,
    extreme: bool = False,
) -> tuple[Tolerance, list[Gap]]:
    """The tolerance on the worst sample, and the gap on each. `wants` and `gots` are as A and B computed them.

    An `extreme` sample is from a range that the model may never have been meant for. Its overflows in A are not
    judged, and any operator may be as far off as its own conditioning explains.
    """
    usual = operator_tolerance(pair, link, a_nodes, b_nodes, wants[0].dtype)
    normalises = any(node.op in op_roles.NORMALISERS for node in a_nodes)
    found = []
    for index, values in enumerate(zip(wants, gots)):
        want, got = pair.comparable(link, *values)
        if extreme and want.shape == got.shape and want.dtype.kind == "f" and not np.isfinite(want).all():
            got = np.where(np.isfinite(want), got, want)

        def drift(seed: int, index: int = index) -> Array:
            before, after = (pair.comparable(link, wants[index], x)[1] for x in (gots[index], shaken(seed)[index]))
            return magnitudes(errors(before, after)) if before.shape == after.shape else np.zeros_like(before)

        difference = Difference(want, got)
        tolerance, apart = usual, difference.gap(usual)
        if usual.rtol and not apart.problem:
            if apart.passed:
                tolerance = _by_channel(difference, usual, apart, drift, pair.policy)
            elif (normalises or extreme) and not pair.double:
                tolerance = _with_cancellation(usual, apart, float(drift(0).max()), extreme, pair.policy)
        found.append((tolerance, apart if tolerance is usual else difference.gap(tolerance)))
    return max(found, key=lambda each: each[1].excess)[0], [apart for _, apart in found]


def _with_cancellation(tolerance: Tolerance, apart: Gap, drift: float, extreme: bool, policy: Policy) -> Tolerance:
    more = policy.cancellation_factor * drift
    if not extreme:
        more = min(more, policy.most_cancelled * apart.largest)
    return replace(tolerance, atol=tolerance.atol + more)


def _floor(difference: Difference, tolerance: Tolerance, policy: Policy) -> float:
    return tolerance.atol + policy.channel_floor * tolerance.rtol * difference.largest


def _channel_limits(difference: Difference, tolerance: Tolerance, policy: Policy) -> list[Array]:
    """For each axis, what each slice along it may be off by."""
    floor = _floor(difference, tolerance, policy)
    return [floor + tolerance.rtol * largest for largest in slice_maxima(difference.sizes)]


def channel_excess(difference: Difference, tolerance: Tolerance, policy: Policy) -> float:
    """The largest error of any slice along any axis, as a multiple of what its own scale allows."""
    pairs = zip(slice_maxima(difference.errors), _channel_limits(difference, tolerance, policy))
    return max((float((error / limit).max()) for error, limit in pairs), default=0)


def _by_channel(
    difference: Difference, tolerance: Tolerance, apart: Gap, drift: Callable[[int], Array], policy: Policy
) -> Tolerance:
    """The tolerance, tightened if some slice along some axis is off by more than its own scale allows.

    A slice may be small because large terms cancel in it. So it may also be off by what a nudge does to it.
    """
    if apart.error <= _floor(difference, tolerance, policy):
        return tolerance
    worst = slice_maxima(difference.errors)
    limits = own = _channel_limits(difference, tolerance, policy)
    for seed in range(_NUDGES + 1):
        if all((error <= limit).all() for error, limit in zip(worst, limits)):
            return tolerance
        if seed < _NUDGES:
            moved = (scale + policy.channel_noise * noise for scale, noise in zip(own, slice_maxima(drift(seed))))
            limits = [np.maximum(limit, other) for limit, other in zip(limits, moved)]
    return replace(tolerance, ceiling=functools.reduce(np.minimum, limits))
