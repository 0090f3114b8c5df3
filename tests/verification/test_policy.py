"""Each threshold of the policy, from just inside and from just outside."""

import dataclasses
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from support.making import constant, onnx_file, tensor, tflite_file
from support.nets import verdict
from support.running import data

from padconv.formats.containers.source import open_one
from padconv.runtimes import runner
from padconv.runtimes.session import RunError
from padconv.schemas.graph import Node
from padconv.schemas.options import VerifyOptions
from padconv.verification.compare.layerwise import LayerwiseComparison
from padconv.verification.compare.operators import measure
from padconv.verification.compare.runtime_rounding import wrong_layer
from padconv.verification.evidence import Bias, Evidence, OperatorGap, OutputGap
from padconv.verification.inputs.trials import Trial
from padconv.verification.job import Job
from padconv.verification.matching.hidden import is_uninformative
from padconv.verification.matching.links import Link
from padconv.verification.metrics import Gap, Tolerance, gap, nudged
from padconv.verification.opening import open_pair
from padconv.verification.policy import Policy
from padconv.verification.verdict import decide

POLICY = Policy()
MANY = 10**12  # values, so that chance allows nothing
CASES = []
# The tests of the target check and of stored outputs have these.
ELSEWHERE = {"engine_drift", "float16_safe", "stored_rtol", "stored_rtol_low_precision"}


def threshold(name, accepted, rejected, **more):
    def register(accepts):
        CASES.append(
            pytest.param(name, accepts, accepted, rejected, more, id="-".join([name, *map(str, more.values())]))
        )
        return accepts

    return register


class Bench:
    """Makes small models, and opens each as a pair with itself."""

    def __init__(self, folder, stack, monkeypatch):
        self.folder, self.stack, self.monkeypatch = folder, stack, monkeypatch

    def path(self, suffix):
        return Path(tempfile.mkdtemp(dir=self.folder), f"model.{suffix}")

    def onnx(self, body, kind="float", result=None, **constants):
        text = f"({kind}[4,6] x) => ({result or kind}[?,?] y) {{ {body} }}"
        return onnx_file(self.path("onnx"), text, **constants)

    def chain(self, ops, dtype=np.int8, input_scale=1.0):
        """Quantised operators whose result has a step of 1."""
        tensors = [
            tensor("x", (4, 6), dtype, input_scale),
            *(tensor(f"t{n}", (4, 6), dtype, 1.0) for n in range(len(ops))),
        ]
        nodes = [Node(op, [x], [y]) for op, x, y in zip(ops, tensors, tensors[1:])]
        return tflite_file(self.path("tflite"), tensors[:1], nodes)

    def pair(self, path):
        source = self.stack.enter_context(open_one(path))
        return open_pair(Job(source, source, VerifyOptions()), self.folder)

    def samples(self, *arrays):
        np.save(path := self.path("npy"), np.float32(arrays))
        return path

    def operator_passes(self, path, want, error, drift=0.0):
        pair = self.pair(path)
        a, b = pair.a.graph, pair.b.graph
        want = np.float32(want)
        got = want + np.float32(error)
        link = Link(a.outputs[0], b.outputs[0], "name", inner=True)
        gaps = measure(pair, link, a.nodes, b.nodes, [want], [got], lambda seed: [got + np.float32(drift)])[1]
        return gaps[0].passed


@threshold("rtol", 0.9e-4, 1.1e-4)
def a_gain(bench, more):
    return verdict(*(bench.onnx("y = Mul(x, k)", k=np.float32(k)) for k in (1, 1 + more))).ok


@threshold("atol", 0.9e-6, 1.1e-6)
def an_offset_on_nothing(bench, offset):
    a, b = (bench.onnx("t = Mul(x, zero) y = Add(t, k)", zero=np.float32(0), k=np.float32(k)) for k in (0, offset))
    return verdict(a, b).ok


@threshold("outlier", 0.09, 0.11)
def an_error_beside_a_mask(bench, error):
    want = np.float32([1] * 9 + [-1e9])
    return gap(want, want + np.float32(error), Tolerance(POLICY.rtol, POLICY.atol, POLICY.outlier)).passed


@threshold("channel_floor", 0.9e-4, 1.1e-4)
def an_error_in_a_silent_channel(bench, error):
    return bench.operator_passes(bench.onnx("y = Neg(x)"), [[1000, 0]] * 3, [0, error])


@threshold("channel_noise", 0.0075, 0.009)
def an_error_in_a_channel_that_cancels(bench, error):
    return bench.operator_passes(bench.onnx("y = Neg(x)"), [[1000, 0]] * 3, [0, error], drift=[0, 1e-3])


@threshold("half_rtol", 3.6e-3, 4.4e-3)
def a_float16_error(bench, error):
    return bench.operator_passes(bench.onnx("y = Neg(x)", "float16"), [1], error)


@threshold("half_tracing_drift", 0.045, 0.058)
def a_float16_output_that_tracing_moves(bench, share):
    pair = bench.pair(bench.onnx("y = Neg(x)", "float16"))
    a, b, x = pair.a.graph, pair.b.graph, np.ones((4, 6), np.float16)
    trial = Trial({a.inputs[0]: x}, {a.outputs[0]: -x * np.float16(1 + share)}, {b.outputs[0]: -x})
    links = [Link(a.inputs[0], b.inputs[0], "name")], [Link(a.outputs[0], b.outputs[0], "name")]
    try:
        return LayerwiseComparison(pair, *links).compare([trial]) is None
    except RunError:
        return False


@threshold("step_slack", 1.015, 1.025, ops=("ABS",))
@threshold("step_slack", 0.015, 0.025, ops=("RESHAPE",))
@threshold("most_steps", 3, 4, ops=("ABS",) * 5)
@threshold("approximated_steps", 1, 2, ops=("SOFTMAX",))
@threshold("approximated_steps", 2, 3, ops=("EXP",))
@threshold("approximated_steps", 8, 9, ops=("UNIDIRECTIONAL_SEQUENCE_LSTM",))
@threshold("approximated_steps", 4, 5, ops=("TANH",), dtype="int16")
@threshold("approximated_steps", 32, 33, ops=("SOFTMAX",), dtype="int16")
@threshold("approximated_steps", 128, 129, ops=("GELU",), dtype="int16")
@threshold("approximated_steps", 512, 513, ops=("RSQRT",), dtype="int16")
@threshold("sum_noise", 10.5, 11.5, ops=("SUM",), input_scale=2560.0)
def a_quantised_error(bench, steps, **model):
    return bench.operator_passes(bench.chain(**model), [0], steps)


@threshold("cancellation_factor", 0.0039, 0.0043, drift=1e-3)
@threshold("most_cancelled", 0.0095, 0.011, drift=1.0)
def a_normalisation(bench, error, drift):
    return bench.operator_passes(bench.onnx("y = ReduceMean(x)"), [1], error, drift)


@threshold("nudge", 4e-7, 6e-7, kind="float")
@threshold("half_nudge", 1.8e-3, 2.2e-3, kind="float16")
def a_nudge_reaches(bench, share, kind):
    pair = bench.pair(bench.onnx("y = Neg(x)", kind))
    return (
        np.abs(nudged([{"x": np.full(1000, 1.9, np.float32)}], pair.nudge)[0]["x"] / np.float32(1.9) - 1).max() > share
    )


@threshold("runtime_rounding", 0.045, 0.055)
def a_kernel_that_rounds_at_run_time(bench, gain):
    x, weights = tensor("x", (1, 16)), data(4, 16, dtype=np.int8) | 1
    layer = Node(
        "FULLY_CONNECTED", [x, constant(weights, scale=0.01), constant(np.zeros(4), np.float32)], [tensor("y", (1, 4))]
    )
    model = bench.pair(tflite_file(bench.path("tflite"), [x], [layer])).a
    (original,) = model.rounding_layers.values()
    original.inputs[1] = constant(weights, scale=0.01 * (1 + gain))
    exact = np.where(data(1, 16) > 0, np.float32(127), np.float32(-127))
    return wrong_layer(model, [{model.inputs[0]: exact}], POLICY) is None


def operator_is_accepted(step, weighted=False, **figures):
    bias = Bias(**{"offset": 0, "gain": 0, "scatter": 0, "count": MANY, "channels": MANY, **figures})
    within = Gap(1, 0.9, 1.02, 100)
    operators = [OperatorGap("Conv", within, step, weighted=weighted, bias=bias)]
    evidence = Evidence(low_precision=True, outputs=[OutputGap("y", within)], operators=operators)
    return decide(evidence, POLICY).verdict == "verified"


@threshold("bias", 0.33, 0.37, figure="offset", step=1)
@threshold("bias", -0.33, -0.37, figure="gain", step=1)
@threshold("bias", 0.33, 0.37, figure="scatter", step=1, weighted=True)
@threshold("bias", ((0.33, MANY),), ((0.37, MANY),), figure="by_channel", step=1, weighted=True)
@threshold("weighted_bias", -0.14, -0.16, figure="offset", step=1, weighted=True)
@threshold("bias_chance", 0.49, 0.51, figure="offset", step=1, count=100)
@threshold("half_gain", 5.5e-4, 6.5e-4, figure="gain", step=None)
@threshold("half_offset", 1.4e-3, 1.6e-3, figure="offset", step=None)
@threshold("dominance", 1.9e-3, 2.1e-3, figure="gain", step=None, scatter=1e-3)
@threshold("dominance", 5.8e-3, 6.2e-3, figure="gain", step=None, scatter=1e-3, channels=4)
@threshold("least_channels", 3, 4, figure="channels", step=None, gain=3e-3)
def errors_that_point_one_way(bench, value, figure, **others):
    return operator_is_accepted(**{figure: value}, **others)


def decided(error, operator_excess, low_precision=False):
    """For an output that is past its limit, and that rounding moves by 1."""
    operators = [OperatorGap("Sin", Gap(1e-4 * operator_excess, operator_excess, 1e-4, 1))] if operator_excess else []
    outputs = [OutputGap("y", Gap(error, 1000, 1e-3, 10), rounding=1)]
    return decide(Evidence(low_precision=low_precision, outputs=outputs, operators=operators), POLICY).verdict


@threshold("noise_factor", 2.9, 3.1, operator_excess=0.5, low_precision=True)
@threshold("amplification", 48, 52, operator_excess=0.5)
@threshold("inconclusive_amplification", 3.9, 4.1, operator_excess=None)
def an_amplified_gap(bench, error, **evidence):
    return decided(error, **evidence) != "mismatch"


@threshold("plain_rounding", 0.09, 0.11)
def an_operator_before_an_unexplained_gap(bench, excess):
    return decided(1000, excess) == "verified"


@threshold("least_span", 0.45, 0.55)
def the_scale_of_values_up_to_one(bench, scale):
    coarse = bench.onnx("q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)", s=np.float32(scale), z=np.int8(0))
    return verdict(bench.onnx("y = Identity(x)"), coarse, inputs=bench.samples(np.linspace(-1, 1, 24).reshape(4, 6))).ok


@threshold("optimiser_factor", 0.9e-3, 1.1e-3, body="y = Neg(x)")
@threshold("optimiser_steps", 3.6, 4.4, body="t = Add(x, x) q = QuantizeLinear(t, one) y = DequantizeLinear(q, one)")
def what_the_optimiser_adds(bench, offset, body):
    class Optimised(runner.OnnxSession):
        def __init__(self, path, kernels):
            super().__init__(path, kernels)
            self.offset = np.float32(offset if kernels == "default" else 0)

        def run(self, feeds):
            return [x + self.offset if self.offset else x for x in super().run(feeds)]

    model = bench.onnx(body, one=np.float32(1))
    with bench.monkeypatch.context() as patch:
        patch.setattr(runner, "OnnxSession", Optimised)
        report = verdict(model, model, inputs=bench.samples(np.eye(4, 6)))
    return report.ok and not report.warnings


@threshold("constant_band", 1.1e-5, 0.9e-5)
def an_output_that_moves_by(bench, change):
    model = bench.onnx("y = Neg(x)")
    return not verdict(model, model, inputs=bench.samples(np.zeros((4, 6)), np.full((4, 6), change))).warnings


@threshold("faint", 1.1e-3, 0.9e-3)
def an_output_that_reaches(bench, largest):
    pair = bench.pair(bench.onnx("y = Neg(x)"))
    link = Link(pair.a.graph.outputs[0], pair.b.graph.outputs[0], "name")
    return not is_uninformative(pair, link, np.linspace(0, largest, 9))


@pytest.mark.parametrize(("name", "accepts", "accepted", "rejected", "more"), CASES)
def test_either_side_of_a_threshold(tmp_path, monkeypatch, name, accepts, accepted, rejected, more):
    with ExitStack() as stack:
        bench = Bench(tmp_path, stack, monkeypatch)
        assert [bool(accepts(bench, value, **more)) for value in (accepted, rejected)] == [True, False]


def test_every_threshold_has_a_case():
    assert {case.values[0] for case in CASES} | ELSEWHERE == {field.name for field in dataclasses.fields(Policy)}
