"""The two converting commands, and the functions that do the same."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from support.commands import padconv_command
from support.files import product
from support.making import onnx_file, tensor, tflite_file
from support.nets import network, padded
from support.running import convert, data, read

import padconv
from padconv.converters import pipeline
from padconv.schemas.graph import Node


@pytest.fixture
def model(tmp_path):
    return padded(tmp_path / "model.onnx")


@pytest.fixture
def faulty(monkeypatch):
    """Make the converter spoil what it writes."""

    def install(spoil):
        def spoiled(*arguments, export=pipeline.export_model):
            model = export(*arguments)
            spoil(model.graph)
            return model

        monkeypatch.setattr(pipeline, "export_model", spoiled)

    return install


def test_there_and_back_with_default_names(tmp_path):
    source = network(tmp_path / "net v1.0.onnx")
    result = padconv_command("onnx2tflite", source)
    wrote, verified = result.out.splitlines()
    assert result.code == 0 and wrote.startswith(f"wrote {tmp_path / 'net v1.0.tflite'} (13 -> ")
    assert verified.startswith("verified: largest error ") and result.err == ""
    before = source.read_bytes()
    refused = padconv_command("tflite2onnx", tmp_path / "net v1.0.tflite")
    assert (refused.code, "--force" in refused.err, source.read_bytes()) == (2, True, before)
    back = padconv_command("tflite2onnx", tmp_path / "net v1.0.tflite", "--force", "--opset", "13", "--json").json
    assert (back["exit_code"], back["verified"], onnx.load(source).opset_import[0].version) == (0, True, 13)


def test_a_wrong_conversion_is_not_written(tmp_path, model, faulty):
    faulty(lambda graph: graph.nodes[0].attrs.update(mode=1))
    (output := tmp_path / "model.tflite").write_bytes(b"earlier")
    result = padconv_command("onnx2tflite", model, "-o", output)
    assert (
        result.code == 1 and "model.onnx pads reflect, model.tflite pads symmetric; nothing was written" in result.err
    )
    with pytest.raises(padconv.MismatchError) as raised:
        padconv.onnx_to_tflite(model, output)
    assert raised.value.report.fault.b.type == "MIRROR_PAD"
    assert output.read_bytes() == b"earlier" and sorted(tmp_path.iterdir()) == [model, output]
    assert padconv_command("onnx2tflite", model, "-o", output, "--no-verify").code == 0


@pytest.mark.parametrize(
    ("spoil", "told"),
    [
        (lambda graph: setattr(graph.outputs[0], "name", "other"), "the interface changed"),
        (lambda graph: setattr(graph.nodes[0], "version", 99), "model.tflite does not load"),
        (lambda graph: graph.nodes[0].inputs.pop(), "model.tflite does not run"),
    ],
)
def test_a_conversion_that_is_renamed_or_does_not_run_is_wrong(model, faulty, spoil, told):
    faulty(spoil)
    result = padconv_command("onnx2tflite", model, "--json")
    assert (result.code, result.json["report"]["verdict"], told in result.err) == (1, "mismatch", True)
    assert not model.with_suffix(".tflite").exists()


def test_what_cannot_be_verified_is_written_and_said_to_be(tmp_path):
    text = "(float[3,5] x) => (float[3,5] y) { s = Mul(x, x) t = Sub(s, far) y = Sqrt(t) }"
    source = onnx_file(tmp_path / "a.onnx", text, far=np.float32(1e14))
    result = padconv_command("onnx2tflite", source)
    assert (result.code, "UNVERIFIED" in result.out, (tmp_path / "a.tflite").exists()) == (4, True, True)
    with pytest.warns(UserWarning, match="is unverified"):
        assert not padconv.onnx_to_tflite(source, force=True).verified
    np.save(tmp_path / "real.npy", 2e7 + 1e6 * data(3, 5))
    assert padconv.onnx_to_tflite(source, force=True, inputs=tmp_path / "real.npy").verified


def test_unsupported_operators_are_listed_at_once(tmp_path):
    text = "(float[3,3] x) => (float y, float[3,3] z) { a = Unknown(x) z = Unknown(a) y = Unheard(z) }"
    result = padconv_command("onnx2tflite", onnx_file(tmp_path / "a.onnx", text), "--json")
    assert result.code == 3 and len(result.err.splitlines()) == 1
    blockers = [(b["operator"], b["count"], b["node"]) for b in result.json["blockers"]]
    assert blockers == [("Unknown", 2, "a"), ("Unheard", 1, "y")]


@pytest.mark.parametrize("shape", ["in:0:2,3,5", "in:0:2x3x5", "2x3x5", "[2, 3, 5]", "in:0:[2, 3, 5]", "(2,?,5)"])
def test_shapes_as_people_write_them(tmp_path, shape):
    x, y = tensor("in:0", (None, 3, None)), tensor("y", (None, 3, None))
    source = tflite_file(tmp_path / "a.tflite", [x], [Node("ABS", [x], [y])])
    assert padconv_command("tflite2onnx", source, "--input-shape", shape, "--no-verify").code == 0
    assert read(tmp_path / "a.onnx").graph.outputs[0].shape == (2, 3, 5)


def test_every_flag_is_verified_too(tmp_path):
    source = network(tmp_path / "a.onnx", shape="N,3,H,W")
    flags = "--input-shape", "2x3x20x?", "--layout", "image:NHWC", "--outputs", "pooled,mirrored", "--fp16", "--json"
    report = padconv_command("onnx2tflite", source, *flags).json["report"]
    assert report["verdict"] == "verified" and [output["b"] for output in report["outputs"]] == ["pooled", "mirrored"]
    assert report["inputs"][0]["transpose"] == [0, 2, 3, 1]
    assert {tuple(shapes["image"][:3]) for shapes in report["shapes"]} == {(2, 3, 20)} and len(report["shapes"]) > 2


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        (["--input-shape", "image:1,2,7,9"], "no input is called 'image'; the inputs are 'x'"),
        (["--input-shape", "x:1,2,7,8"], "does not fit"),
        (["--input-shape", "x:one"], "is not a shape"),
        (["--outputs", "z"], "no tensor is called 'z'"),
        (["--layout", "chw"], "must be 'nchw' or 'nhwc', got 'chw'"),
        (["--timeout", "0"], "timeout"),
        (["--inputs", "missing.npz"], "missing.npz: no such file"),
        (["--opset", "18"], "No such option"),
    ],
)
def test_bad_usage_is_one_line(model, flags, told):
    result = padconv_command("onnx2tflite", model, *flags)
    assert (result.code, len(result.err.splitlines()), told in result.err) == (2, 1, True)
    assert list(model.parent.iterdir()) == [model]


def test_a_traceback_needs_debug(model, faulty):
    faulty(lambda graph: [][0])
    plain, debug = (padconv_command("onnx2tflite", model, *flag) for flag in ([], ["--debug"]))
    assert (plain.code, "a bug in padconv (IndexError" in plain.err, "Traceback" in plain.err) == (5, True, False)
    assert "Traceback" in debug.err


def test_tensorflow_can_be_the_runtime(model):
    assert padconv.tflite_to_onnx(convert(model), tflite_runtime="tensorflow").verified


def test_converting_and_help_import_only_what_they_need(model):
    script = "import sys; from padconv.cli.commands import run; run(sys.argv[1:]); print(*sys.modules)"

    def imported(*arguments):
        return set(subprocess.check_output([sys.executable, "-c", script, *arguments], text=True).split())

    runtimes = {"tensorflow", "onnxruntime", "ai_edge_litert"}
    assert not imported("--help") & (runtimes | {"numpy", "onnx", "tflite"})
    assert imported("onnx2tflite", model) & (runtimes | {"onnx"}) == {"onnx"}


def test_the_public_names():
    assert all(getattr(padconv, name).__name__ == name for name in padconv.__all__)
    assert padconv.PadSpec.from_onnx([0, 1, 2, 3], "edge").to_tflite() == [[0, 2], [1, 3]]


def test_no_message_names_a_temporary_file(tmp_path, monkeypatch):
    def fail(model, imported, source, output, draft, *_):
        raise PermissionError(13, "Permission denied", str(draft))

    monkeypatch.setattr("padconv.workflows.convert.write_draft", fail)
    result = padconv_command("onnx2tflite", product(tmp_path / "m.onnx"), "--no-verify")
    assert result.code == 2 and "a temporary file: Permission denied" in result.err and ".padconv-" not in result.err
