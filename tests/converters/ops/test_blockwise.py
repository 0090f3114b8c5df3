"""Weights with a scale for each block, in both directions."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support.making import tensor, tflite_file
from support.rows import Fixed, Runs, graph, table, values
from support.running import assert_same, check, convert, data, operators, read, run

from padconv import InvalidInputError, UnsupportedError
from padconv.converters.ops.common.blockwise import blockwise_weights
from padconv.schemas.graph import Node, Tensor
from padconv.schemas.quantization import Quantization


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, dtype=np.uint8)


def whole_rows(*shape):
    """Rows that rounding to 8 bits leaves as they are, so that any error is in the weights."""
    x = random_bytes(*shape).astype(np.float32) - 100
    x[..., :2] = -100, 155
    return x


def scales(*shape):
    """Of both signs, as ONNX Runtime's quantiser makes them, with a zero; and exact even in bfloat16."""
    return (np.float32(random_bytes(*shape) % 41) - 20) / 512 * (np.arange(np.prod(shape)).reshape(shape) != 1)


def n_bits(bits=4, block=32, depth=96, width=6, zeros=None, more="", tolerance=1e-5, **operands):
    blocks, zero_name = -(-depth // block), "z" if zeros else '""'
    if zeros is not None:
        packed = random_bytes(width, -(-blocks * bits // 8))
        operands["z"] = Fixed(packed if zeros == "packed" else zeros(random_bytes(width, blocks) % 16))
    return graph(
        f"y = com.microsoft.MatMulNBits<K={depth}, N={width}, bits={bits}, block_size={block}>"
        f"(x, w, s, {zero_name}{more})",
        back=False,  # ONNX Runtime's optimiser rounds the input by blocks; the way back has tests of its own
        tolerance=tolerance,
        x=Runs([whole_rows(2, 3, depth), whole_rows(1, 1, depth)]),
        w=Fixed(random_bytes(width, blocks, block * bits // 8)),
        **{"s": Fixed(scales(width, blocks), np.float32), **operands},
    )


ON_THE_KERNEL = [
    n_bits(),
    n_bits(zeros="packed", more=', "", b', b=Fixed(data(6))),
    n_bits(zeros=np.float32),
    n_bits(block=16),
    n_bits(block=128, depth=640),
    n_bits(depth=70, zeros="packed"),
    n_bits(bits=8),
    n_bits(bits=8, zeros="packed", depth=160),
    n_bits(bits=2),
    n_bits(s=Fixed(data(18) / 50), tolerance=4e-3),  # XNNPACK rounds scales to bfloat16
]
SHUFFLED = np.int32([0, 0, *np.random.default_rng(0).permutation(np.arange(2, 96) // 32)])
IN_FLOAT = [
    n_bits(width=3),
    n_bits(s=Fixed(scales(6, 3) * 1e-7, np.float32)),
    n_bits(zeros=lambda z: np.float32(z + 0.25)),
    n_bits(more=", g", g=Fixed(np.arange(96) // 40, np.int32)),
]


def lookup(table_data, scale, attributes="", **zeros):
    return graph(
        f"y = com.microsoft.GatherBlockQuantized<block_size=16{attributes}>(w, i, s{', z' * len(zeros)})",
        i=values([[4, 0, -1], [2, 2, 1]], [[3]], dtype=np.int64),
        w=Fixed(table_data),
        s=Fixed(scale, np.float32),
        **{name: Fixed(value) for name, value in zeros.items()},
    )


def nibbles(*shape, signed=False):
    return (random_bytes(*shape).astype(int) % 16 - 8 * signed).astype(ml_dtypes.int4 if signed else ml_dtypes.uint4)


LOOKUPS = [
    lookup(random_bytes(5, 24), scales(5, 3)),
    lookup(random_bytes(5, 24), data(5, 3), z=random_bytes(5, 2)),
    lookup(random_bytes(5, 48), data(5, 3), ", bits=8", z=random_bytes(5, 3)),
    lookup(nibbles(5, 40, signed=True), np.abs(scales(5, 3)) + 1),
    lookup(nibbles(5, 48), data(5, 3)),
    lookup(nibbles(5, 48), scales(5, 3), z=nibbles(5, 3)),
    lookup(nibbles(32, 5, signed=True), data(2, 5), ", gather_axis=1, quantize_axis=0"),
]


def weight_bits(path):
    return {t.quant.bits for t in read(path).graph.tensors() if t.quant and t.data is not None}


@table([*ON_THE_KERNEL, n_bits(more=", g", g=Fixed(SHUFFLED))])
def test_weights_stay_4_bit_and_exact(row, tmp_path):
    converted = row.check(tmp_path)
    assert weight_bits(converted) == {4} and "DEQUANTIZE" not in operators(converted)


@table(IN_FLOAT + LOOKUPS)
def test_other_forms_are_exact(row, tmp_path):
    row.check(tmp_path)


@pytest.mark.parametrize("scale", [scales(64, 16), data(64, 16)], ids=["float16", "float32"])
def test_tied_embeddings_are_stored_once(scale, tmp_path):
    row = graph(
        """table = Reshape(w, flat)
        e = com.microsoft.GatherBlockQuantized<block_size=32>(table, i, s)
        y = com.microsoft.MatMulNBits<K=512, N=64, block_size=32>(e, w, s)""",
        back=False,
        tolerance=0.02,
        i=np.int64([[7, 60]]),
        w=Fixed(random_bytes(64, 16, 16)),
        flat=Fixed([64, 256]),
        s=Fixed(scale, np.float32),
    )
    content = row.check(tmp_path).read_bytes()
    weights = next(t for t in read(tmp_path / "model.onnx.tflite").graph.tensors() if t.shape == (64, 512))
    first_row = weights.data[0].view(np.uint8) & 15
    assert content.count((first_row[0::2] | first_row[1::2] << 4).tobytes()) == 1


def dense_layer(path, weights):
    x, y = tensor("x", [None, 3, weights.shape[1]]), tensor("y", [None, 3, weights.shape[0]])
    bias = Tensor.constant(data(weights.shape[0]))
    return tflite_file(path, [x], [Node("FULLY_CONNECTED", [x, weights, bias], [y], {"keep_num_dims": True})])


def test_a_blockwise_layer_goes_to_onnx_and_back(tmp_path):
    quant = Quantization.blockwise(np.abs(scales(6, 3)) + 2**-6, axis=1, block_size=32, bits=4)
    stored, x = nibbles(6, 96, signed=True).astype(np.int8), whole_rows(2, 3, 96)
    source = dense_layer(tmp_path / "layer.tflite", Tensor.constant(stored, quant=quant))
    want = run(source, x)
    converted = convert(source)
    assert_same(run(converted, x, optimised=False), want)
    assert_same(run(converted, x), want, 0.02)
    assert ml_dtypes.int4 in [t.dtype for t in read(converted).graph.tensors()]
    back = convert(converted)
    assert operators(back) == ["FULLY_CONNECTED"] and weight_bits(back) == {4}
    assert_same(run(back, x), want)


def test_positive_scales_describe_the_same_weights():
    quant = Quantization.blockwise(scales(3, 5), nibbles(3, 5, signed=True), axis=0, block_size=4, bits=4)
    stored = nibbles(10, 5, signed=True).astype(np.int8)
    weights = blockwise_weights(stored, quant)
    assert (weights.quant.scale > 0).all() and -8 <= weights.data.min() <= weights.data.max() <= 7
    np.testing.assert_array_equal(
        weights.value, (stored - quant.zero_point.repeat(4, 0)[:10]) * quant.scale.repeat(4, 0)[:10]
    )
    np.testing.assert_array_equal(quant.transposed([1, 0]).real(stored.T), weights.value.T)
    assert quant != replace(quant, block_size=5)


@pytest.mark.parametrize(
    ("row", "error", "words"),
    [
        (n_bits(bits=3), UnsupportedError, "3 bits"),
        (n_bits(s=Fixed(data(6, 2))), InvalidInputError, "scales"),
        (n_bits(s=Fixed(np.full((6, 3), np.inf, np.float32))), UnsupportedError, "not finite"),
        (n_bits(more=", g", g=Fixed(np.arange(96), np.int32)), InvalidInputError, "g_idx"),
        (lookup(random_bytes(5, 24), data(5, 2)), InvalidInputError, "blocks"),
    ],
)
def test_a_faulty_node_is_named(row, error, words, tmp_path):
    with pytest.raises(error, match=words):
        convert(row.write(tmp_path))


def test_a_blockwise_table_goes_to_onnx_without_becoming_floats(tmp_path):
    quant = Quantization.blockwise(np.abs(scales(5, 2)) + 2**-6, axis=1, block_size=32, bits=4)
    weights = Tensor.constant(nibbles(5, 64, signed=True).astype(np.int8), quant=quant)
    ids, rows, picked = tensor("ids", [None], np.int32), tensor("rows", [None, 64]), np.int32([4, 0, 4, 2])
    source = tflite_file(tmp_path / "table.tflite", [ids], [Node("EMBEDDING_LOOKUP", [ids, weights], [rows])])
    converted = check(source, picked, want=[weights.value[picked]])
    assert "DequantizeLinear" not in operators(converted)
    assert any(t.dtype == np.uint8 and t.shape == (5, 32) for t in read(converted).graph.tensors())
