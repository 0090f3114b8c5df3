"""Ultralytics' metadata and conventions. The expectations are those of its LiteRT and ONNX back ends."""

import ast
import json
import zipfile

import numpy as np
import onnx
import pytest
from support.commands import padconv_command
from support.making import onnx_file
from support.running import assert_same, convert, data, read, run

import padconv

HEIGHT, WIDTH = 16, 24
IMAGE = data(1, 3, HEIGHT, WIDTH)
NAMES = {0: "cat", 1: "it's a dog"}


def exported(path, rest=2, rows=False, **fields):
    """Four coordinates and `rest` other values for each of six cells, with dynamic sizes."""
    last = "y = Transpose<perm=[0,2,1]>(joined)" if rows else "y = Identity(joined)"
    text = f"""(float[batch,3,height,width] images) => (y) {{
        b = Conv<strides=[8,8]>(images, wb) boxes = Reshape(b, four)
        s = Conv<strides=[8,8]>(images, ws) g = Sigmoid(s) scores = Reshape(g, other)
        joined = Concat<axis=1>(boxes, scores) {last} }}"""
    weights = {"wb": data(4, 3, 8, 8), "ws": data(rest, 3, 8, 8) / 8}
    model = onnx.load(onnx_file(path, text, four=[0, 4, -1], other=[0, rest, -1], **weights))
    fields = {"task": "detect", "stride": 8, "batch": 1, "imgsz": [HEIGHT, WIDTH], "names": NAMES, **fields}
    onnx.helper.set_model_props(model, {key: str(value) for key, value in fields.items()})
    onnx.save(model, path)
    return path


def appended(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("metadata.json"))


def properties(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


def test_without_the_flag_the_values_stay_and_a_note_says_so(tmp_path):
    source = exported(tmp_path / "m.onnx")
    conversion = padconv.onnx_to_tflite(source, verify=False)
    assert any("pass --for ultralytics" in note for note in conversion.notes)
    fields = appended(conversion.output)
    assert (fields["task"], fields["names"], fields["stride"]) == ("detect", {"0": "cat", "1": "it's a dog"}, 8)
    assert_same(run(conversion.output, IMAGE), run(source, IMAGE))
    back = padconv.tflite_to_onnx(conversion.output, tmp_path / "back.onnx", for_="ultralytics", verify=False)
    assert properties(source).items() <= properties(back.output).items() and not back.notes
    assert_same(run(back.output, IMAGE), run(source, IMAGE))  # its boxes were never normalised


BOX = [WIDTH, HEIGHT, WIDTH, HEIGHT]


@pytest.mark.parametrize(
    ("fields", "pixels"),
    [
        ({}, [*BOX, 1, 1]),
        ({"task": "obb"}, [*BOX, 1, 1, 1]),
        ({"task": "pose", "kpt_shape": [2, 3]}, [*BOX, 1, 1, *[WIDTH, HEIGHT, 1] * 2]),
        ({"end2end": True, "rows": True}, [*BOX, 1, 1]),
        ({"task": "pose", "kpt_shape": [1, 2], "args": {"nms": True}, "rows": True}, [*BOX, 1, 1, WIDTH, HEIGHT]),
        ({"head": "RTDETRDecoder"}, [1] * 6),
    ],
)
def test_the_flag_writes_its_conventions_there_and_back(tmp_path, fields, pixels):
    source = exported(tmp_path / "m.onnx", len(pixels) - 4, **fields)
    [want] = run(source, IMAGE)
    lite = convert(source, for_="ultralytics")
    assert read(lite).graph.inputs[0].shape == (1, HEIGHT, WIDTH, 3)
    factors = np.float32(pixels).reshape((1, 1, -1) if "rows" in fields else (1, -1, 1))
    assert_same([run(lite, IMAGE.transpose(0, 2, 3, 1))[0] * factors], [want])
    back = convert(lite, for_="ultralytics")
    assert_same(run(back, IMAGE), [want])
    assert ast.literal_eval(properties(back)["names"]) == NAMES


def test_it_is_verified_and_boxes_are_scaled_before_they_meet_scores(tmp_path):
    source = exported(tmp_path / "m.onnx")
    conversion = padconv.onnx_to_tflite(source, for_="ultralytics", dims={"height": 32})
    assert conversion.verified and not conversion.notes and appended(conversion.output)["imgsz"] == [32, WIDTH]
    assert read(conversion.output).graph.outputs[0].op != "MUL"
    assert padconv.tflite_to_onnx(conversion.output, tmp_path / "back.onnx", for_="ultralytics").verified


def test_the_flag_needs_its_metadata(tmp_path):
    source = onnx_file(tmp_path / "m.onnx", "(float[1,3,4,4] x) => (y) { y = Relu(x) }")
    result = padconv_command("onnx2tflite", source, "--for", "ultralytics")
    assert (result.code, "no Ultralytics metadata" in result.err) == (2, True)
