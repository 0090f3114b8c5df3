"""Round a layer's weights to 8 bits, with a scale for each filter, and correct its bias for the error."""

from __future__ import annotations

import numpy as np

from padconv.converters.backends.tflite_weights import bias_quant
from padconv.converters.quantize import layers
from padconv.schemas.graph import Array, Node, Tensor
from padconv.schemas.quantization import Quantization

_TOP = 127  # TFLite's kernels take no weight of -128
_BIAS_STEPS = {8: 2**30, 16: 2**38}  # what the kernels' sums hold, by the activations' bits, with room for the products
_FAINTEST = 2.0**-20  # of the largest filter: kernels refuse or flush a rescaling that is far smaller


def filter_scales(filters: Array) -> Array:
    """For weights whose first axis has an index for each filter."""
    largest = np.abs(filters).reshape(len(filters), -1).max(axis=1)
    return np.asarray(np.maximum(largest, _FAINTEST * (largest.max() or 1)) / _TOP, np.float32)


def quantize_layer(layer: Node, means: Array) -> None:
    """Its input is quantised already. `means` are those of the input's channels."""
    x, filters, bias = layer.inputs[0], layers.filters_of(layer), layers.bias_of(layer)
    assert x.quant is not None
    scales = filter_scales(filters.reshape(len(bias), -1))
    scales = np.maximum(scales, np.abs(bias) / (x.quant.step * _BIAS_STEPS[x.quant.bits]))
    steps = scales.reshape(len(filters), -1, 1, 1)
    stored = np.rint(filters / steps)
    shift = np.einsum("goit,gi->go", stored * steps - filters, means.reshape(len(filters), -1)).reshape(-1)
    if layer.op == "ConvTranspose":  # each result sees only some of the taps
        shift /= np.prod(layer.attrs["window"].strides)
    quant = Quantization.of(np.int8, scales, axis=layers.filter_axis(layer))
    weights = Tensor.constant(layers.as_weights(layer, stored), np.int8, quant)
    sums = bias_quant(x, weights)
    layers.set_parameters(layer, weights, Tensor.constant(sums.stored(bias - shift), quant=sums))
