"""Whether a model survives float16, which LiteRT's GPU accelerator computes in unless it is told otherwise."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np

from padconv.reports.text import amount
from padconv.runtimes.engines.runner import EngineRunner
from padconv.runtimes.session import RunError, Values
from padconv.runtimes.tracing import Tracer
from padconv.schemas.graph import Array, Tensor
from padconv.schemas.target_report import Float16
from padconv.verification.metrics import Tolerance
from padconv.verification.target.subject import Subject

_LARGEST = float(np.finfo(np.float16).max)
_CURE = "run it with the accelerator's option for float32"


def check_float16(subject: Subject, half: EngineRunner | None, in_float32: Sequence[Values]) -> Float16:
    """`half` is None where the driver has no float16. `in_float32` holds the accelerator's outputs in float32."""
    if half is None:
        untried = "float16 was not tried, since this driver has none (Mesa's lavapipe has)"
        if overflow := _first_overflow(subject):
            return Float16(None, f"{untried}, but {overflow[1]}", overflow[0].name)
        return Float16(None, untried)
    try:
        found = half.run(subject.samples)
    except RunError as error:
        return Float16(False, f"float16 is not safe: the accelerator fails ({error}); {_CURE}")
    gaps = {t: subject.worst_gap(t, subject.wanted, found, _limit(subject, t, in_float32)) for t in subject.outputs}
    output = max(gaps, key=lambda tensor: gaps[tensor].excess)
    worst, step = gaps[output], subject.model.step(output)
    if worst.passed:
        figures = f"largest error {amount(worst.error, step)} ({amount(worst.allowed, step)} allowed)"
        return Float16(True, f"float16 is safe: {figures}")
    effect = f"in output '{output.name}', {worst.describe(step)}"
    cause = _first_overflow(subject) or _first_departure(subject, half)
    if cause is None:
        return Float16(False, f"float16 is not safe: {effect}; {_CURE}")
    return Float16(False, f"float16 is not safe: {cause[1]}, and {effect}; {_CURE}", cause[0].name)


def _limit(subject: Subject, output: Tensor, in_float32: Sequence[Values]) -> Tolerance:
    """A quantised model drifts in float32 too, and that is not held against float16."""
    step, policy = subject.model.step(output), subject.policy
    if step is None and output.dtype.kind != "f":
        return Tolerance()
    drift = subject.distance(output, subject.wanted, in_float32)
    atol = (step or policy.atol) * (1 + policy.step_slack) + policy.engine_drift * drift
    return Tolerance(policy.float16_safe, atol, policy.outlier)


def _peak(subject: Subject, tensor: Tensor, value: Array | None) -> float:
    """The largest finite magnitude. An infinity is the same in float16."""
    if value is None or (value.dtype.kind != "f" and tensor not in subject.model.quants):
        return 0
    sizes = np.abs(subject.model.real(tensor, value))
    return float(sizes[np.isfinite(sizes)].max(initial=0))


def _first_overflow(subject: Subject) -> tuple[Tensor, str] | None:
    """The first constant, input or result that is beyond float16's range on the usual runtime."""
    graph, peaks = subject.model.graph, dict[Tensor, float]()
    results = [t for node in graph.nodes for t in node.outputs if t.dtype.kind == "f" and t in subject.model.varying]
    tracer = Tracer(subject.model.runner, results)
    with contextlib.suppress(RunError):  # the constants can still tell
        for sample in subject.samples:
            for tensor, value in tracer.run([sample])[0].items():
                peaks[tensor] = max(peaks.get(tensor, 0), _peak(subject, tensor, value))
    for node in graph.nodes:
        for tensor in node.reads() + node.outputs:
            peak = peaks.get(tensor) or _peak(subject, tensor, tensor.data)
            if peak > _LARGEST:
                role = "result" if tensor in node.outputs else "operand"
                where = f"'{tensor.name}', the {role} of {subject.operator(node)},"
                return tensor, f"{where} overflows first, as it reaches {peak:.3g}"
    return None


def _first_departure(subject: Subject, half: EngineRunner) -> tuple[Tensor, str] | None:
    """Sums inside an operator can overflow too, and small values vanish."""
    tensors, tolerance = subject.tracer.tensors, Tolerance(subject.policy.float16_safe, subject.policy.atol)
    on_cpu, on_gpu = Tracer(subject.model.runner, tensors), Tracer(half, tensors)
    for sample in subject.samples:
        try:
            want, got = on_cpu.run([sample])[0], on_gpu.run([sample])[0]
        except RunError:
            return None
        for tensor in [*tensors, *subject.outputs]:
            written = got[tensor].any()  # the accelerator leaves a tensor at zero if it has fused it away
            if written and not subject.gap(tensor, want[tensor], got[tensor], tolerance).passed:
                where = f"'{tensor.name}', the result of {subject.blame(tensor, '')},"
                return tensor, f"no tensor is beyond its range, but {where} is the first to be far off"
    return None
