"""Each limit of the policy, from just inside and from just outside."""

import dataclasses
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from support.making import onnx_file, tensor, tflite_file
from support.nets import verdict

from padconv.formats.source import open_one
from padconv.schemas.graph import Node
from padconv.schemas.options import VerifyOptions
from padconv.verification.checks.bias import BiasMeter
from padconv.verification.checks.comparison import Comparison
from padconv.verification.checks.limits import rounds_to_half, segment_tolerance
from padconv.verification.checks.noise import explain
from padconv.verification.checks.outputs import OutputCheck
from padconv.verification.checks.rounding import Sources
from padconv.verification.findings import Severity, texts
from padconv.verification.inputs.running import Trial
from padconv.verification.opening import open_pair
from padconv.verification.pair import Link
from padconv.verification.policy import Policy
from padconv.verification.request import Request
from padconv.verification.segments.cutting import Cutter

CASES = []
# The tests of the target check and of stored outputs have these.
ELSEWHERE = {"engine_drift", "float16_safe", "stored_rtol", "stored_rtol_low_precision"}


def limit(name, accepted, rejected, **more):
    def register(accepts):
        label = "-".join([name, *map(str, more.values())])
        CASES.append(pytest.param(name, accepts, accepted, rejected, more, id=label))
        return accepts

    return register


class Bench:
    """Makes small models, and opens each as a pair with itself that is one segment."""

    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack

    def path(self, suffix):
        return Path(tempfile.mkdtemp(dir=self.folder), f"model.{suffix}")

    def onnx(self, body, kind="float", **constants):
        return onnx_file(self.path("onnx"), f"({kind}[4,6] x) => ({kind}[?,?] y) {{ {body} }}", **constants)

    def chain(self, ops, dtype=np.int8):
        """Quantised operators whose result has a step of 1."""
        tensors = [tensor(f"t{n}", (4, 6), dtype, 1.0) for n in range(len(ops) + 1)]
        nodes = [Node(op, [x], [y]) for op, x, y in zip(ops, tensors, tensors[1:])]
        return tflite_file(self.path("tflite"), tensors[:1], nodes)

    def compare(self, path, want, error, other=None):
        sources = (self.stack.enter_context(open_one(each)) for each in (path, other or path))
        pair = open_pair(Request(*sources, VerifyOptions()), self.folder)
        a, b = pair.a.graph, pair.b.graph
        end = Link(a.outputs[0], b.outputs[0], "name", inner=True)
        self.segment = Cutter(pair, [Link(a.inputs[0], b.inputs[0], "name")]).segment(end)
        want = np.float32(want)
        tolerance = segment_tolerance(pair, self.segment, want.dtype, rounds_to_half(self.segment))
        return Comparison(pair, end, want, want + np.float32(error), tolerance)

    def is_unbiased(self, path, want, error, other=None):
        comparison = self.compare(path, want, error, other)
        meter = BiasMeter(comparison.pair, self.segment)
        meter.add(comparison)
        return meter.describe() is None


@limit("rtol", 0.9e-4, 1.1e-4)
def a_gain(bench, more):
    return verdict(*(bench.onnx("y = Mul(x, k)", k=np.float32(k)) for k in (1, 1 + more))).ok


@limit("atol", 0.9e-6, 1.1e-6)
def an_offset_on_nothing(bench, offset):
    return bench.compare(bench.onnx("y = Neg(x)"), [0, 0], offset).passed


@limit("outlier", 0.09, 0.11)
def an_error_beside_a_mask(bench, error):
    return bench.compare(bench.onnx("y = Neg(x)"), np.where(np.eye(9), -1e9, 1), error).passed


@limit("channel_floor", 2.8e-4, 3.2e-4)
def an_error_in_a_silent_channel(bench, error):
    return bench.compare(bench.onnx("y = Neg(x)"), [[1000, 0]] * 3, [0, error]).passed


@limit("half_rtol", 3.6e-3, 4.4e-3)
def a_float16_error(bench, error):
    return bench.compare(bench.onnx("y = Neg(x)", "float16"), [1], error).passed


@limit("step_slack", 1.015, 1.025, ops=("ABS",))
@limit("step_slack", 0.015, 0.025, ops=("RESHAPE",))
@limit("most_steps", 3, 4, ops=("ABS",) * 5)
@limit("approximated_steps", 1, 2, ops=("SOFTMAX",))
@limit("approximated_steps", 2, 3, ops=("EXP",))
@limit("approximated_steps", 8, 9, ops=("UNIDIRECTIONAL_SEQUENCE_LSTM",))
@limit("approximated_steps", 4, 5, ops=("TANH",), dtype="int16")
@limit("approximated_steps", 32, 33, ops=("SOFTMAX",), dtype="int16")
@limit("approximated_steps", 128, 129, ops=("GELU",), dtype="int16")
@limit("approximated_steps", 512, 513, ops=("RSQRT",), dtype="int16")
def a_quantised_error(bench, steps, **model):
    return bench.compare(bench.chain(**model), [0], steps).passed


@limit("least_span", 0.4, 1.5)
def the_scale_of_values_up_to_one(bench, scale):
    coarse = bench.onnx("q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)", s=np.float32(scale), z=np.int8(0))
    np.save(samples := bench.path("npy"), np.linspace(-1, 1, 24, dtype=np.float32).reshape(4, 6))
    return verdict(bench.onnx("y = Identity(x)"), coarse, inputs=samples).verdict != "mismatch"


@limit("bias", 0.35, 0.39, op="ABS", channels=199)
@limit("weighted_bias", 0.15, 0.19, op="BATCH_MATMUL", channels=199)
@limit("bias_chance", 0.5, 0.6, op="ABS", channels=2)
@limit("requantized_bias", 0.5, 0.54, op="ABS", channels=199, rounds_twice=True)
def a_share_of_steps_that_are_one_too_high(bench, share, op, channels, rounds_twice=False):
    want = np.tile(np.arange(-20, 21)[:, None], channels)
    error = np.zeros(want.shape)
    inner = error[1:-1].reshape(-1)  # the least and the greatest value may be clipped, and do not count
    inner[:] = np.diff(np.floor(np.arange(inner.size + 1) * share))
    x, inner, y = (tensor(name, (4, 6), np.int8, scale) for name, scale in (("x", 1.0), ("inner", 0.99), ("y", 1.0)))
    twice = tflite_file(bench.path("tflite"), [x], [Node(op, [x], [inner]), Node("QUANTIZE", [inner], [y])])
    return bench.is_unbiased(bench.chain([op]), want, error, twice if rounds_twice else None)


@limit("half_gain", 5.5e-4, 6.5e-4, figure="gain")
@limit("half_offset", 1.4e-3, 1.6e-3, figure="offset")
@limit("dominance", 2.1e-3, 2.4e-3, figure="gain", scatter=1e-3)
@limit("least_channels", 3, 4, figure="channels", gain=3e-3)
def float16_errors_that_point_one_way(bench, value, figure, **others):
    figures = {"gain": 0, "offset": 0, "scatter": 0, "channels": 64, figure: value, **others}
    want, unrelated = (
        np.tile(np.float32(signs)[:, None], figures["channels"]) for signs in ([1, -1] * 2, [1, 1, -1, -1])
    )
    error = want * figures["gain"] + figures["offset"] + unrelated * figures["scatter"]
    return bench.is_unbiased(bench.onnx("y = Neg(x)", "float16"), want, error)


@limit("noise_factor", 0.029, 0.031)
def an_error_where_rounding_moves_a_hundredth(bench, error):
    comparison = bench.compare(bench.onnx("y = Neg(x)"), [1, 1], error)
    ends = comparison.link.a, comparison.link.b

    def rerun(model, visitors):
        moves = [0.01 * hasattr(visitor, "rng") for visitor in visitors]  # one visitor adds no noise
        return [[dict.fromkeys(ends, np.float32([1, 1]) + np.float32(move))] for move in moves]

    explain(comparison.pair, [comparison], [], rerun, Sources((), as_file=True))
    return comparison.passed


@limit("drowned", 0.55, 0.75)
def an_error_that_noise_explains(bench, error):
    comparison = bench.compare(bench.onnx("y = Neg(x)"), [1, 1], error)
    comparison.allow(10)
    outputs = OutputCheck(comparison.pair, [], [comparison.link])
    outputs.record({Trial({}): [comparison]})
    return not texts(outputs.findings(), Severity.DOUBT)


@pytest.mark.parametrize(("name", "accepts", "accepted", "rejected", "more"), CASES)
def test_either_side_of_a_limit(tmp_path, name, accepts, accepted, rejected, more):
    with ExitStack() as stack, np.errstate(all="ignore"):
        bench = Bench(tmp_path, stack)
        assert [bool(accepts(bench, value, **more)) for value in (accepted, rejected)] == [True, False]


def test_every_limit_has_a_case():
    assert {case.values[0] for case in CASES} | ELSEWHERE == {field.name for field in dataclasses.fields(Policy)}
