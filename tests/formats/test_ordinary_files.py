"""Files as people bring them: under any name, packed, old or untidy."""

import gzip
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, parser
from support.editing import edit, make_sparse, pack, table, unpack
from support.files import OTHER, WEIGHTS, X, assert_product, assert_refused, command, edit_onnx, product
from support.making import constant, onnx_file, tensor, tflite_file
from support.packing import zipped
from support.running import assert_same, check, convert, data, read, run

import padconv
from padconv.schemas.graph import Node

both = pytest.mark.parametrize("kind", ["onnx", "tflite"])


@both
@pytest.mark.parametrize(
    "name", ["model", "model.bin", "M.TFLITE", "M.ONNX", "m.onnx", "m.gz", "my 模型 модель نموذج 🙂.v1"]
)
def test_the_content_tells_the_format(tmp_path, kind, name):
    folder = tmp_path / "a folder ü"
    folder.mkdir()
    source, output = product(folder / name, kind), folder / f"résultat 一.{OTHER[kind]}"
    before = source.read_bytes(), source.stat().st_mtime_ns
    assert command(kind, source, "-o", output) == (0, "")
    assert_product(output)
    assert (source.read_bytes(), source.stat().st_mtime_ns) == before
    assert set(folder.iterdir()) == {source, output}


@both
def test_a_gzipped_model_opens(tmp_path, kind):
    (packed := tmp_path / f"net.{kind}.gz").write_bytes(gzip.compress(product(tmp_path / "plain", kind).read_bytes()))
    assert command(kind, packed) == (0, "")
    assert_product(tmp_path / f"net.{OTHER[kind]}")


@pytest.fixture
def bundle(tmp_path):
    """As MediaPipe packs one: after two zero bytes, with another bundle and a protobuf that is no model inside."""
    model, x = product(tmp_path / "plain.tflite").read_bytes(), tensor("x", X.shape)
    negate = tflite_file(tmp_path / "plain.tflite", [x], [Node("NEG", [x], [tensor("y", X.shape)])]).read_bytes()
    members = {"detector.tflite": model, "hands.task": zipped({"detector.tflite": negate, "bare": model})}
    (path := tmp_path / "pose.task").write_bytes(zipped(members | {"geometry.binarypb": b"\x08\x01"}, after=bytes(2)))
    return path


def test_a_bundle_converts_into_a_folder(bundle):
    assert command("tflite", bundle) == (0, "")
    folder = bundle.with_name("pose")
    assert_product(folder / "detector.onnx")
    assert_product(folder / "hands.task" / "bare.onnx")
    assert_same(run(folder / "hands.task" / "detector.onnx", X), [-X])
    assert len(list(folder.rglob("*.onnx"))) == 3


@pytest.mark.parametrize(
    ("member", "want"), [("detector.tflite", X @ WEIGHTS), ("hands.task/detector.tflite", -X), ("bare", X @ WEIGHTS)]
)
def test_member_picks_one_model(bundle, member, want):
    assert command("tflite", bundle, "--member", member, "-o", bundle.with_name("one.onnx")) == (0, "")
    assert_same(run(bundle.with_name("one.onnx"), X), [want])


@pytest.mark.parametrize("member", ["absent", "detector"])
def test_a_wrong_or_ambiguous_member_lists_the_right_ones(bundle, member):
    listing = "detector.tflite, hands.task/detector.tflite, hands.task/bare"
    assert_refused(bundle, 2, f"'{member}'", listing, kind="tflite", flags=["--member", member])


def test_member_needs_a_bundle(tmp_path):
    assert_refused(product(tmp_path / "m.tflite"), 2, "leave out --member", flags=["--member", "m"])


def test_a_zip_from_macos_with_one_onnx_model_needs_no_member(tmp_path):
    members = {"net/": b"", "net/m.ONNX": product(tmp_path / "m.onnx").read_bytes(), "__MACOSX/net/._m.onnx": b"\0\5"}
    (path := tmp_path / "m.zip").write_bytes(zipped(members, zipfile.ZIP_DEFLATED))
    assert_product(padconv.onnx_to_tflite(path, verify=False).output)


@pytest.mark.parametrize("unused", ["builtinCode", "deprecatedBuiltinCode"])
def test_either_opcode_field_is_enough(tmp_path, unused):
    path = edit(product(tmp_path / "m.tflite"), lambda model, _: setattr(model.operatorCodes[0], unused, 0))
    assert_product(convert(path))


def test_wide_constants_need_no_alignment(tmp_path):
    x, values, offsets = tensor("x", (3,), np.int64), np.array([2**40, -1, 7]), set()
    path = tflite_file(tmp_path / "m.tflite", [x], [Node("ADD", [x, constant(values)], [tensor("y", (3,), np.int64)])])
    tables = unpack(path.read_bytes())
    for shift in (1, 2, 4):
        tables.buffers[1] = table("Buffer", offset=2048 + shift, size=values.nbytes)
        path.write_bytes(pack(tables).ljust(2048 + shift, b"\0") + values.tobytes())
        offsets.add(read(path).graph.nodes[0].inputs[1].data.ctypes.data % 8)
        assert_same(run(convert(path), values), [2 * values])
    assert offsets == {1, 2, 4}


@pytest.mark.parametrize("names", [[None] * 4, ["t"] * 4, ["t_1", "t", "", "t"]])
def test_tensors_may_be_nameless_or_share_a_name(tmp_path, names):
    a, b, difference, y = (tensor(name, (3,)) for name in "abdy")
    path = tflite_file(
        tmp_path / "m.tflite", [a, b], [Node("SUB", [a, b], [difference]), Node("MUL", [difference, a], [y])]
    )

    def rename(model, graph):
        model.signatureDefs = None
        for stored, name in zip(graph.tensors, names):
            stored.name = name

    first, second = data(3), data(3, seed=1)
    check(edit(path, rename), first, second, want=[(first - second) * first])


def test_sparse_tflite_weights_are_unpacked(tmp_path):
    x, weights = tensor("x", (2, 40)), np.triu(WEIGHTS.T)
    path = tflite_file(
        tmp_path / "m.tflite", [x], [Node("FULLY_CONNECTED", [x, constant(weights)], [tensor("y", (2, 30))])]
    )
    check(edit(path, lambda model, graph: make_sparse(model, graph.tensors[1])), X, want=[X @ weights.T])


def test_weights_that_look_like_the_end_of_a_zip_are_weights(tmp_path):
    values = np.frombuffer(b"PK\x05\x06" + bytes(range(1, 21)), np.int32)
    x, y = tensor("x", (6,), np.int32), tensor("y", (6,), np.int32)
    path = tflite_file(tmp_path / "m.tflite", [x], [Node("ADD", [x, constant(values)], [y])])
    check(path, np.zeros(6, np.int32), want=[values])


def test_an_initializer_listed_as_an_input_is_a_constant(tmp_path):
    text = "(float[40,30] w, float[2,40] x) => (float[2,30] y) { y = MatMul(x, w) }"
    assert_product(convert(onnx_file(tmp_path / "m.onnx", text, w=WEIGHTS)))


def test_nodes_may_be_unsorted_and_untyped(tmp_path):
    text = """(float[3] x, bool c) => (y) {
        y = If <then_branch = t () => (p) { p = Neg(b) }, else_branch = e () => (q) { q = Abs(a) }> (c)
        b = Add(a, a)
        a = Mul(x, x)
    }"""
    check(onnx_file(tmp_path / "m.onnx", text), data(3), True, want=[-2 * data(3) ** 2])


def test_an_output_may_be_an_input_or_a_constant(tmp_path):
    text = (
        "(float[3] x) => (float[3] x, float[2] k, float[3] y, int64 n) { y = Neg(x) n = Constant <value_int = 7> () }"
    )
    check(onnx_file(tmp_path / "m.onnx", text, k=data(2)), data(3), want=[data(3), data(2), -data(3), np.array(7)])


def test_local_functions_are_inlined_with_their_attributes(tmp_path):
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        main (float[9] x) => (float[9] y) { t = local.Outer <slope = 0.25> (x) y = local.Inner(t) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Outer <slope> (x) => (y) { t = local.Inner <alpha: float = @slope> (x) y = Add(t, t) }
        <domain: "local", opset_import: ["" : 18]>
        Inner <alpha: float = 0.125> (x) => (y) { y = LeakyRelu <alpha: float = @alpha> (x) }
    """)
    onnx.save(model, path := tmp_path / "m.onnx")
    x = data(9)
    check(path, x, want=[np.where(x < 0, x / 16, 2 * x)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.int8, np.int64, np.uint32, np.bool_])
@pytest.mark.parametrize("place", ["initializer", "constant", "branch"])
@pytest.mark.parametrize("size", [3, 5000])
def test_onnx_weights_may_be_listed_in_typed_fields(tmp_path, dtype, place, size):
    values = data(size, dtype=dtype)
    stored = helper.make_tensor("w", helper.np_dtype_to_tensor_dtype(values.dtype), values.shape, values)
    nodes, outputs = [helper.make_node("Constant", [], ["w"], value=stored)], [onnx.ValueInfoProto(name="w")]
    graph = helper.make_graph(nodes, "g", [], outputs)
    if place == "initializer":
        graph = helper.make_graph([], "g", [], outputs, [stored])
    elif place == "branch":
        graph = helper.make_graph([helper.make_node("If", [""], ["w"], then_branch=graph)], "g", [], outputs)
    onnx.save(helper.make_model(graph), path := tmp_path / "m.onnx")
    assert_same([read(path).graph.graphs()[-1].outputs[0].data], [values], tolerance=0)


@pytest.mark.parametrize("indices", [[1, 35], [[0, 1], [1, 5]]])
def test_sparse_onnx_weights_are_unpacked(tmp_path, indices):
    def make_weights_sparse(model):
        parts = numpy_helper.from_array(np.float32([2, 3]), "w"), numpy_helper.from_array(np.array(indices))
        model.graph.ClearField("initializer")
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, WEIGHTS.shape))

    want = np.zeros((2, 30), np.float32)
    want[:, 1], want[:, 5] = 2 * X[:, 0], 3 * X[:, 1]
    check(edit_onnx(product(tmp_path / "m.onnx"), make_weights_sparse), X, want=[want])
