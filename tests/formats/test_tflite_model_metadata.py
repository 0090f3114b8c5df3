"""TFLITE_METADATA stays true of the model that carries it, or goes with a note."""

import base64

import flatbuffers
import numpy as np
import onnx
import pytest
from flatbuffers.table import Table
from support.editing import edit, table
from support.making import constant, tensor, tflite_file
from support.running import data, read

import padconv
from padconv.schemas.graph import Node

# The slots of the metadata schema.
MODEL_NAME, SUBGRAPHS, LICENSE = 0, 3, 5
INPUTS, OUTPUTS, OUTPUT_GROUPS = 2, 3, 8
NAME, DIMENSION_NAMES, CONTENT, PROCESS_UNITS, STATS, FILES = 0, 2, 3, 4, 5, 6


def flatbuffer(root):
    """A dict is a table by slot, a list a vector, and a str a string."""
    builder = flatbuffers.Builder()

    def build(value):
        if isinstance(value, str):
            return builder.CreateString(value)
        if isinstance(value, list):
            items = [build(item) for item in value]
            builder.StartVector(4, len(items), 4)
            for item in reversed(items):
                builder.PrependUOffsetTRelative(item)
            return builder.EndVector()
        fields = {slot: build(item) for slot, item in value.items()}
        builder.StartObject(max(fields) + 1)
        for slot, offset in fields.items():
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        return builder.EndObject()

    builder.Finish(build(root), b"M001")
    return bytes(builder.Output())


def assert_holds(content, want):
    """The flatbuffer has exactly what `want` has, in the same notation."""

    def compare(at, want):
        reader = Table(content, at)
        start = reader.Indirect(at)
        if isinstance(want, str):
            assert reader.String(at).decode() == want
        elif isinstance(want, list):
            assert int.from_bytes(content[start : start + 4], "little") == len(want)
            for index, item in enumerate(want):
                compare(start + 4 + 4 * index, item)
        else:
            offsets = {slot: Table(content, start).Offset(4 + 2 * slot) for slot in range(12)}
            assert {slot for slot, offset in offsets.items() if offset} == set(want)
            for slot, item in want.items():
                compare(start + offsets[slot], item)

    assert content[4:8] == b"M001"
    compare(0, want)


IMAGE = {
    NAME: "image",
    DIMENSION_NAMES: ["batch", "height", "width", "colour"],
    CONTENT: {1: {0: "stands for RGB"}},
    PROCESS_UNITS: [{1: {0: "stands for the mean"}}],
    STATS: {0: "stands for the maximum"},
}
SCORES = {NAME: "scores", FILES: [{0: "labels.txt"}]}
MASK = {NAME: "mask", STATS: {0: "stands for the maximum"}}


def described(inputs, outputs, more=None):
    return {
        MODEL_NAME: "example",
        LICENSE: "Apache-2.0",
        SUBGRAPHS: [{INPUTS: inputs, OUTPUTS: outputs} | (more or {})],
    }


GROUPS = {OUTPUT_GROUPS: [{0: "result", 1: ["scores", "mask"]}]}
ORIGINAL = flatbuffer(described([IMAGE], [SCORES, MASK], GROUPS))


def without(fields, *slots):
    return {slot: value for slot, value in fields.items() if slot not in slots}


def model_file(path, content=ORIGINAL):
    x, features, mask = tensor("x", (1, 4, 5, 3)), tensor("features", (1, 4, 5, 2)), tensor("mask", (1, 4, 5, 2))
    scores = tensor("scores", (1, 2))
    weights = [constant(data(2, 1, 1, 3)), constant(data(2))]
    nodes = [
        Node("CONV_2D", [x, *weights], [features], {"stride_h": 1, "stride_w": 1}),
        Node("LOGISTIC", [features], [mask]),
        Node("MEAN", [features, constant([1, 2], np.int32)], [scores]),
    ]

    def attach(model, _):
        model.buffers.append(table("Buffer", data=np.frombuffer(content, np.uint8)))
        model.metadata = [table("Metadata", name="TFLITE_METADATA", buffer=len(model.buffers) - 1)]

    return edit(tflite_file(path, [x], nodes, [scores, mask]), attach)


def converted(tmp_path, content=ORIGINAL, **options):
    """The entry in the ONNX file, or None, and the notes about it."""
    result = padconv.tflite_to_onnx(model_file(tmp_path / "m.tflite", content), verify=False, **options)
    stored = {entry.key: entry.value for entry in onnx.load(result.output).metadata_props}
    encoded = stored.get("tflite.metadata.TFLITE_METADATA")
    return encoded and base64.b64decode(encoded), [note for note in result.notes if "TFLITE_METADATA" in note]


def test_it_is_untouched_while_the_interface_is(tmp_path):
    assert converted(tmp_path, dequantize=True) == (ORIGINAL, [])


def test_it_follows_the_chosen_outputs(tmp_path):
    content, [note] = converted(tmp_path, outputs=["features", "scores"])
    assert_holds(content, described([IMAGE], [{NAME: "features"}, SCORES]))
    assert "no longer has its groups of outputs" in note


def test_reordered_outputs_keep_their_groups(tmp_path):
    content, _ = converted(tmp_path, outputs=["mask", "scores"])
    assert_holds(content, described([IMAGE], [MASK, SCORES], GROUPS))


def test_it_follows_the_layout(tmp_path):
    content, [note] = converted(tmp_path, layout={"x": "nchw"})
    image = without(IMAGE, CONTENT) | {DIMENSION_NAMES: ["batch", "colour", "height", "width"]}
    assert_holds(content, described([image], [SCORES, MASK], GROUPS))
    assert "the content type of 'x'" in note


def test_another_type_loses_its_range_and_keeps_its_normalisation(tmp_path):
    carrier = padconv.tflite_to_onnx(model_file(tmp_path / "m.tflite"), verify=False).output
    np.save(samples := tmp_path / "samples.npy", data(8, 4, 5, 3))
    options = {"quantize": "int8", "calibrate": samples, "io_type": "int8"}
    result = padconv.onnx_to_tflite(carrier, tmp_path / "int8.tflite", verify=False, **options)
    want = described([without(IMAGE, STATS)], [SCORES, without(MASK, STATS)], GROUPS)
    assert_holds(read(result.output).metadata.entries["TFLITE_METADATA"], want)


@pytest.mark.parametrize(
    "content",
    [b"not a flatbuffer", ORIGINAL[:40], flatbuffer(described([IMAGE], [SCORES])), flatbuffer({11: "newer"})],
    ids=["other bytes", "cut short", "too few outputs", "unknown field"],
)
def test_what_cannot_be_updated_is_left_out(tmp_path, content):
    content, [note] = converted(tmp_path, content, outputs=["mask"])
    assert content is None
    assert "was left out" in note
