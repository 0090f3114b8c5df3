"""On a mismatch, the first bad operator is named and its border described."""

import json

import numpy as np
import onnx
import pytest
from support.commands import padconv_command
from support.making import constant, onnx_file, tensor, tflite_file
from support.nets import network, padded, quantised, verdict
from support.running import convert, data, operators

from benchmarks.faults import planted
from benchmarks.models import Published
from benchmarks.mutations import KINDS
from padconv.schemas.graph import Node
from padconv.verification.diagnosis import border


def test_the_border_and_both_modes_are_told(tmp_path):
    report = verdict(padded(tmp_path / "a.onnx"), convert(padded(tmp_path / "b.onnx", "edge")))
    assert report.fault.border == {"top": 2, "left": 1}
    assert report.summary.endswith(
        "inside equal; top 2 rows and left column differ; a.onnx pads reflect, b.onnx.tflite pads edge"
    )


def test_a_fault_deep_in_a_model_without_common_names(tmp_path):
    model = onnx.load(network(tmp_path / "b.onnx"))
    pool = next(node for node in model.graph.node if node.op_type == "MaxPool")
    pool.input[0] = "c2"
    pool.attribute.append(onnx.helper.make_attribute("pads", [1, 1, 1, 1]))
    inner = {
        name: f"t{n}"
        for n, node in enumerate(model.graph.node)
        for name in node.output
        if name not in ("map", "scores")
    }
    for node in model.graph.node:
        node.input[:], node.output[:] = ([inner.get(name, name) for name in side] for side in (node.input, node.output))
    onnx.save(model, tmp_path / "b.onnx")
    fault = verdict(network(tmp_path / "a.onnx"), convert(tmp_path / "b.onnx")).fault
    assert (fault.a.name, fault.b.type) == ("zeroed", "MAX_POOL_2D")
    assert fault.description.endswith("a.onnx pads constant 0, b.onnx.tflite pads cells that never win")
    assert fault.border and set(fault.border.values()) == {1}


def test_a_fault_that_is_everywhere_is_no_border_fault(tmp_path):
    text = "(float[1,2,9,11] x) => (float[1,3,9,11] y) { y = Conv<pads=[1,1,1,1]>(x, w) }"
    a, b = (onnx_file(tmp_path / f"{seed}.onnx", text, w=data(3, 2, 3, 3, seed=seed)) for seed in (0, 1))
    fault = verdict(a, convert(b)).fault
    assert (fault.b.type, fault.border, "pads" in fault.description) == ("CONV_2D", None, False)


@pytest.mark.parametrize("seed", range(20))
def test_any_frame_is_peeled_exactly(seed):
    depths = np.random.default_rng(seed).integers(0, 4, (2, 2)).tolist()
    bad = np.pad(np.zeros((2, 5, 6), bool), [(0, 0), *depths], constant_values=True)
    assert border.peel(bad, {1: 3, 2: 3}) == [[0, 0], *depths]
    bad[1, depths[0][0] + 2, depths[1][0] + 3] = True
    assert border.peel(bad, {1: 2, 2: 2}) is None


def padded_conv(path, zero_point, explicit=True):
    """An int8 pad and a convolution; the pad fills with `zero_point`, where -7 is right."""
    x, wide = (tensor(name, (1, *size, 4), np.int8, 0.05, -7) for name, size in (("x", (9, 11)), ("wide", (11, 13))))
    y = tensor("y", (1, 9, 11, 8), np.int8, 0.6, 3)
    weights = [constant(data(8, 3, 3, 4, dtype=np.int8) | 1, scale=0.01), constant(np.zeros(8), np.int32, 0.0005)]
    options = {"padding": int(explicit), "stride_h": 1, "stride_w": 1}
    amounts, fill = constant([[0, 0], [1, 1], [1, 1], [0, 0]], np.int32), constant(zero_point, np.int8, 0.05, -7)
    pad = [Node("PADV2", [x, amounts, fill], [wide])] if explicit else []
    return tflite_file(path, [x], [*pad, Node("CONV_2D", [wide if explicit else x, *weights], [y], options)])


@pytest.mark.parametrize("explicit", [True, False], ids=["against a pad", "against SAME"])
def test_a_zero_point_that_is_one_off_in_one_pad_fails(tmp_path, explicit):
    """After the convolution the error is under one step, which alone would pass."""
    source = padded_conv(tmp_path / "a.tflite", -7, explicit)
    assert verdict(source, convert(padded_conv(tmp_path / "right.tflite", -7))).ok
    report = verdict(source, convert(padded_conv(tmp_path / "wrong.tflite", -6)))
    assert report.outputs[0].error <= 1.01 * report.outputs[0].step
    assert report.fault.b.type == "Pad" and "pads constant 0, wrong.tflite.onnx pads constant 0.05" in report.summary


def test_a_quantised_model_is_judged_operator_by_operator(tmp_path):
    source = convert(quantised(network(tmp_path / "float.onnx"), tmp_path / "a.onnx"))
    report = verdict(source, convert(source))
    steps = {step.operator.type: round(step.allowed / step.step) for step in report.steps if step.step}
    assert report.ok and (steps["Conv"], steps["Pad"], steps["MaxPool"]) == (1, 0, 0)
    assert all(output.spread is not None and output.step for output in report.outputs)


def test_planted_faults_are_named(tmp_path):
    plain = network(tmp_path / "plain.onnx")
    integer = quantised(plain, tmp_path / "integer.onnx")
    models = [plain, integer, convert(plain), convert(integer)]
    results = [result for path in models for result in planted(Published(path), tmp_path, each=2, jobs=1)]
    assert {kind for kind, _, _ in results} == set(KINDS)
    assert all(report.exit_code == 1 for _, _, report in results)
    missed = [(kind, report.summary) for kind, named, report in results if not named]
    assert len(missed) <= 0.05 * len(results), missed


@pytest.mark.parametrize("integer", [False, True])
def test_the_repro_is_the_bad_operator_alone(tmp_path, integer):
    a, b = (network(tmp_path / f"{mode}.onnx", mode) for mode in ("reflect", "edge"))
    a, b = (quantised(path, tmp_path / f"q{path.name}") if integer else path for path in (a, b))
    folder = tmp_path / "repro"
    assert verdict(a, convert(b), repro=folder).verdict == "mismatch"
    record = json.loads((folder / "repro.json").read_text())
    assert (record["format_version"], record["report"]["fault"]["a"]["type"]) == (1, "Pad")
    assert [op for op in operators(folder / record["a"]) if "QuantizeLinear" not in op.replace("Deq", "Q")] == ["Pad"]
    again = padconv_command("verify", folder / record["a"], folder / record["b"], "--inputs", folder / record["inputs"])
    assert again.code == 1 and "a.onnx pads reflect, b.tflite pads edge" in again.out
    assert verdict(a, convert(b), inputs=folder / record["model_inputs"]).verdict == "mismatch"
