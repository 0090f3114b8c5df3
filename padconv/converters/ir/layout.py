"""NCHW and NHWC, at any rank: the channels come straight after the batch, or last."""

from __future__ import annotations

from padconv.schemas.graph import Dim, Tensor

Perm = tuple[int, ...]


def spatial_axes(x: Tensor, nhwc: bool) -> range:
    return range(1, x.rank - 1) if nhwc else range(2, x.rank)


def spatial_sizes(x: Tensor, nhwc: bool) -> list[Dim]:
    return [x.shape[axis] for axis in spatial_axes(x, nhwc)]


def channels_first(rank: int) -> Perm:
    return (0, rank - 1, *range(1, rank - 1))


def channels_last(rank: int) -> Perm:
    return (0, *range(2, rank), 1)


def inverse(perm: Perm) -> Perm:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))
