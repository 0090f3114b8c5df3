"""Padding and windows in plain NumPy, from their definitions. Nothing here uses padconv's own arithmetic."""

import itertools

import numpy as np


def padded(x, pairs, mode="constant", fill=0):
    """Negative amounts crop, before anything is added."""
    kept = x[tuple(slice(max(-a, 0), n - max(-z, 0)) for n, (a, z) in zip(x.shape, pairs))]
    grown = np.maximum(pairs, 0)
    return np.pad(kept, grown, constant_values=fill) if mode == "constant" else np.pad(kept, grown, mode)


def same_pads(n, extent, stride, lower=False):
    total = max((-(-n // stride) - 1) * stride + extent - n, 0)
    half = total // 2
    return (total - half, half) if lower else (half, total - half)


def _starts(n, extent, stride, pads, ceil):
    """Where each window begins. Under `ceil`, one more may overhang the end, unless it starts in the padding."""
    starts = list(range(-pads[0], n + pads[1] - extent + 1, stride))
    if ceil and starts[-1] + extent < n + pads[1]:
        starts.append(starts[-1] + stride)
    return starts[:-1] if ceil and starts[-1] >= n else starts


def windows(x, kernel, strides, dilations, pads, ceil=False, fill=np.nan):
    """[batch, channel, *output, *kernel] for channels-first `x`. A pad holds `fill`, and a cell beyond it NaN."""
    cells = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *pads], constant_values=fill)
    cells = np.pad(cells, [(0, 0), (0, 0), *((0, s) for s in strides)], constant_values=np.nan)
    for axis, (k, s, d, pair) in enumerate(zip(kernel, strides, dilations, pads)):
        starts = np.array(_starts(x.shape[axis + 2], (k - 1) * d + 1, s, pair, ceil)) + pair[0]
        cells = np.moveaxis(np.take(cells, starts[:, None] + np.arange(k) * d, axis + 2), axis + 3, -1)
    return cells


def pooled(kind, x, kernel, *window, count_pads=False):
    cells = windows(x, kernel, *window, fill=0 if count_pads else np.nan)
    return {"max": np.nanmax, "average": np.nanmean}[kind](cells, tuple(range(-len(kernel), 0))).astype(np.float32)


def convolved(x, weights, strides, dilations, pads):
    """`weights` are [filter, channel of its group, *kernel]."""
    rank, groups = x.ndim - 2, x.shape[1] // weights.shape[1]
    cells = windows(x, weights.shape[2:], strides, dilations, pads, fill=0)
    axes = [1, *range(-rank, 0)]
    parts = [np.tensordot(c, w, (axes, axes)) for c, w in zip(np.split(cells, groups, 1), np.split(weights, groups))]
    return np.moveaxis(np.concatenate(parts, -1), -1, 1).astype(np.float32)


def spread(x, weights, strides, dilations, groups=1):
    """A transposed convolution, uncropped. `weights` are [channel, filter of its group, *kernel]."""
    if groups > 1:
        pairs = zip(np.split(x, groups, 1), np.split(weights, groups))
        return np.concatenate([spread(*pair, strides, dilations) for pair in pairs], 1)
    spans = [(n - 1) * s + 1 for n, s in zip(x.shape[2:], strides)]
    sizes = [span + (k - 1) * d for span, k, d in zip(spans, weights.shape[2:], dilations)]
    y = np.zeros((len(x), weights.shape[1], *sizes), np.float32)
    for tap in itertools.product(*map(range, weights.shape[2:])):
        places = (slice(t * d, t * d + span, s) for t, d, span, s in zip(tap, dilations, spans, strides))
        y[:, :, *places] += np.einsum("nc...,cf->nf...", x, weights[:, :, *tap])
    return y
