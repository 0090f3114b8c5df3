"""Fields of a TFLite file that change what its tensors mean: blocks, narrow types, unknown ranks, and newer ones."""

import numpy as np
import pytest
from support.editing import edit, table, unpack
from support.files import product, python
from support.making import constant, tensor, tflite_file
from support.running import assert_same, check, convert, data, read, run

import padconv
from padconv import InvalidInputError, UnsupportedError
from padconv.formats.staging import write_model
from padconv.formats.tflite import schema, tensors
from padconv.formats.tflite.read import signature_keys
from padconv.schemas.graph import Node, Tensor
from padconv.schemas.quantization import Quantization

INT4, INT2, UINT4, FLOAT16, STRING = 17, 19, 20, 1, 5
X = data(3, 64)
STEPS = data(4, 64, dtype=np.int8) >> 4
SCALES = np.float16([[0.5, 0.25], [0.125, 1], [2, 0.75], [0.375, 0.0625]])
BLOCKWISE = STEPS * np.repeat(SCALES, 32, 1).astype(np.float32)


def packed(values, bits):
    places = values.reshape(-1, 8 // bits).astype(np.uint8) % 2**bits
    return (places << np.arange(0, 8, bits)).sum(1).astype(np.uint8)


def dense_layer(path, code, stored, quantization, *more):
    """FULLY_CONNECTED with these weights, written by LiteRT's own schema code. `more` are float16 tensors 3, 4..."""
    x = tensor("x", X.shape)
    tflite_file(path, [x], [Node("FULLY_CONNECTED", [x, constant(BLOCKWISE)], [tensor("y", (3, 4))])])

    def change(model, graph):
        graph.tensors[1].type, graph.tensors[1].quantization, model.buffers[1].data = code, quantization, stored
        for values in more:
            graph.tensors.append(table("Tensor", shape=values.shape, type=FLOAT16, buffer=len(model.buffers)))
            model.buffers.append(table("Buffer", data=values.reshape(-1).view(np.uint8)))

    return edit(path, change)


def blockwise_layer(path, values=SCALES, **details):
    blocks = table("BlockwiseQuantization", **{"scales": 3, "zeroPoints": -1, "blockSize": 32} | details)
    quantization = table("QuantizationParameters", detailsType=2, details=blocks)
    return dense_layer(path, INT4, packed(STEPS, 4), quantization, values)


def copied(path):
    write_model(read(path), copy := path.with_stem("copy"))
    return copy


@pytest.mark.parametrize("details", [{}, {"zeroPoints": 0}, {"blockShape": [1, 32]}])
def test_blockwise_weights_are_read_and_written_back(tmp_path, details):
    path = blockwise_layer(tmp_path / "m.tflite", **details)
    for each in (path, copied(path)):
        assert_same([read(each).graph.nodes[0].inputs[1].value], [BLOCKWISE], 0)
    assert_same(run(copied(path), X), run(path, X), 0.02)  # the kernels round X to 8 bits
    assert_same(run(convert(path), X, optimised=False), [X @ BLOCKWISE.T])


@pytest.mark.parametrize(
    ("details", "error", "cause"),
    [
        ({"scales": 9}, InvalidInputError, "lacks a finite scale for each of its blocks"),
        ({"scales": 0}, InvalidInputError, "lacks a finite scale for each of its blocks"),
        ({"blockSize": 16}, InvalidInputError, "lacks a finite scale for each of its blocks"),
        ({"values": SCALES * np.inf}, InvalidInputError, "lacks a finite scale for each of its blocks"),
        ({"blockSize": 0}, InvalidInputError, "no blocks of size 0"),
        ({"zeroPoints": 3}, UnsupportedError, "lacks an integer zero point"),
        ({"blockShape": [2, 32]}, UnsupportedError, "blocks across several axes"),
    ],
)
def test_blocks_that_cannot_be_read(tmp_path, details, error, cause):
    with pytest.raises(error, match=cause):
        convert(blockwise_layer(tmp_path / "m.tflite", **details))


def test_zero_points_of_blocks_are_written_back(tmp_path):
    quant = Quantization.blockwise(SCALES, [[1, -2]], axis=1, block_size=32, bits=4)
    path = tflite_file(tmp_path / "m.tflite", [], [], [Tensor.constant(STEPS, quant=quant)])
    assert read(path).graph.outputs[0].quant == quant


def test_four_bit_tensors_with_one_array_share_a_buffer(tmp_path):
    quants = Quantization.of(np.int8, 1, bits=4), Quantization.blockwise(SCALES, axis=1, block_size=32, bits=4)
    path = tflite_file(tmp_path / "m.tflite", [], [], [Tensor.constant(STEPS, quant=quant) for quant in quants])
    first, second, _scales = unpack(path.read_bytes()).subgraphs[0].tensors
    assert first.buffer == second.buffer


def test_litert_s_schema_is_loaded_only_for_a_file_that_needs_it(tmp_path):
    script = """import sys, padconv
for path in sys.argv[1:]:
    padconv.tflite_to_onnx(path, verify=False)
    print("ai_edge_litert" in sys.modules)"""
    paths = product(tmp_path / "plain.tflite"), blockwise_layer(tmp_path / "blocks.tflite")
    assert python("-c", script, *paths).stdout.split() == ["False", "True"]


def test_the_codes_that_the_package_lacks_are_litert_s():
    from ai_edge_litert import schema_py_generated as newer

    for known, enum in [
        (schema.OPERATOR_CODES, newer.BuiltinOperator),
        (schema.TYPE_CODES, newer.TensorType),
        (schema.OPTION_UNIONS["builtin_options2"], newer.BuiltinOptions2),
        ({"BlockwiseQuantization": schema.BLOCKWISE}, newer.QuantizationDetails),
    ]:
        assert known == {name: getattr(enum, name) for name in known}


@pytest.mark.parametrize(("code", "bits", "steps", "zero"), [(INT2, 2, STEPS >> 2, 0), (UINT4, 4, STEPS + 8, 5)])
def test_other_narrow_weights(tmp_path, code, bits, steps, zero):
    def dequantize(model, graph):
        model.operatorCodes[0] = table("OperatorCode", builtinCode=6, deprecatedBuiltinCode=6, version=8)
        graph.operators[0] = table("Operator", inputs=[1], outputs=[2])

    quantization = table("QuantizationParameters", scale=[0.25], zeroPoint=[zero])
    path = edit(dense_layer(tmp_path / "m.tflite", code, packed(steps, bits), quantization), dequantize)
    want = [np.float32(steps - zero) / 4]
    for each in (path, copied(path), convert(path)):
        assert_same(run(each, X, optimised=False), want, 0)


def test_strings_are_written_back(tmp_path):
    one_word = np.concatenate([np.int32([1, 12, 15]).view(np.uint8), np.frombuffer(b"cat", np.uint8)])

    def to_text(model, graph):
        graph.tensors[0].type, graph.tensors[0].shape, model.buffers[1].data = STRING, [1], one_word

    path = edit(tflite_file(tmp_path / "m.tflite", [], [], [constant(data(2))]), to_text)
    assert run(copied(path))[0].tolist() == [b"cat"]


def sum_of_all(path):
    """What TensorFlow exports for `tf.reduce_sum(x * x)` on an input of unknown rank."""
    x, squares, y = (Tensor(np.dtype(np.float32), (), name, ranked=False) for name in ("x", "squares", "y"))
    rank, axes = tensor("rank", (), np.int32), tensor("axes", (None,), np.int32)
    nodes = [
        Node("MUL", [x, x], [squares]),
        Node("RANK", [squares], [rank]),
        Node("RANGE", [constant(0, np.int32), rank, constant(1, np.int32)], [axes]),
        Node("SUM", [squares, axes], [y]),
    ]
    return tflite_file(path, [x], nodes)


def forget_ranks(_, graph):
    for each in graph.tensors:
        each.hasRank = False


@pytest.mark.parametrize("old", [False, True])
def test_an_input_of_unknown_rank_needs_a_shape(tmp_path, old):
    path = sum_of_all(tmp_path / "m.tflite")
    if old:
        edit(path, forget_ranks)
    with pytest.raises(UnsupportedError, match=r"input 'x' has an unknown rank.*--input-shape"):
        convert(path)
    result = padconv.tflite_to_onnx(path, input_shapes={"x": X.shape})
    assert result.report.ok
    assert_same(run(result.output, X), [np.asarray((X * X).sum())])


@pytest.mark.parametrize("old", [False, True])
def test_a_scalar_input_needs_no_shape(tmp_path, old):
    x = tensor("x", ())
    path = tflite_file(tmp_path / "m.tflite", [x], [Node("MUL", [x, constant(X)], [tensor("y", X.shape)])])
    if old:
        edit(path, forget_ranks)
    check(path, np.float32(-2), want=[X * -2])


def test_an_old_file_s_shapeless_input_is_no_scalar_where_the_operator_takes_none(tmp_path):
    x, doubled, y = (tensor(name, ()) for name in ("x", "doubled", "y"))
    nodes = [Node("MUL", [x, constant(2, np.float32)], [doubled]), Node("SOFTMAX", [doubled], [y], {"beta": 1})]
    path = edit(tflite_file(tmp_path / "m.tflite", [x], nodes), forget_ranks)
    with pytest.raises(UnsupportedError, match="unknown rank"):
        convert(path)
    check(path, X, want=[np.exp(2 * X) / np.exp(2 * X).sum(1, keepdims=True)], input_shapes={"x": X.shape})


def test_a_new_file_in_which_no_tensor_has_a_rank(tmp_path):
    def as_tensorflow_writes_it(model, graph):
        forget_ranks(model, graph)
        model.metadata = [table("Metadata", name="CONVERSION_METADATA")]

    x = tensor("x", ())
    path = edit(tflite_file(tmp_path / "m.tflite", [x], [Node("ABS", [x], [tensor("y", ())])]), as_tensorflow_writes_it)
    with pytest.raises(UnsupportedError, match="unknown rank"):
        convert(path)
    check(path, X, want=[np.abs(X)], input_shapes={"x": X.shape})


def with_newer_second_layer(path):
    x, hidden, y = (tensor(name, (3,)) for name in ("x", "hidden", "y"))
    tflite_file(path, [x], [Node("ABS", [x], [hidden]), Node("MUL", [hidden, constant(data(3))], [y])])
    return edit(path, lambda _, graph: setattr(graph.tensors[2], "type", 99))


def test_a_newer_feature_blocks_only_its_own_nodes(tmp_path):
    path = with_newer_second_layer(tmp_path / "m.tflite")
    description = padconv.inspect(path)
    assert description["operators"] == {"ABS": 1, "MUL": 1}
    assert [(blocker["operator"], blocker["node"]) for blocker in description["blockers"]] == [("MUL", "y")]
    assert_same(run(convert(path, outputs=["hidden"]), data(3)), [np.abs(data(3))])
    with pytest.raises(UnsupportedError, match="cannot write operator MUL"):
        copied(path)


def test_a_mistake_in_the_reader_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_declared", lambda table: table.misspelled)
    with pytest.raises(padconv.PadconvError, match="bug in padconv") as raised:
        convert(product(tmp_path / "m.tflite"))
    assert raised.value.exit_code == 5


def test_signatures_are_listed_without_reading_a_graph(tmp_path):
    path = edit(product(tmp_path / "m.tflite"), lambda _, graph: setattr(graph, "outputs", [99]))
    assert signature_keys(memoryview(path.read_bytes())) == ["serving_default"]
