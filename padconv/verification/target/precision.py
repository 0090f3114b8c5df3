"""Check a file in the 16-bit precision that its engine uses by default: float16 on the GPU, bfloat16 on OpenVINO."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np

from padconv.reports.text import amount
from padconv.runtimes.session import RunError
from padconv.schemas.graph import Array, Tensor
from padconv.schemas.target_report import Float16
from padconv.verification.checks.comparison import Comparison
from padconv.verification.checks.limits import output_tolerance
from padconv.verification.inputs.operands import origin
from padconv.verification.inputs.running import Trial
from padconv.verification.matching.traces import Trace
from padconv.verification.metrics import Tolerance, largest_of
from padconv.verification.pair import Link
from padconv.verification.target.subject import Subject

_LARGEST_FLOAT16 = float(np.finfo(np.float16).max)


def check_default_precision(
    subjects: Sequence[Subject], trials: Sequence[Trial], precision: str, noise: Mapping[Tensor, float]
) -> Float16:
    """Run the trials on each subject's engine. `noise` says how far correct float32 runs are apart at each output."""
    found: list[tuple[Comparison, Subject, Trial]] = []
    for subject in subjects:
        try:
            ran = subject.run(trials)
        except RunError as error:
            return Float16(False, f"in {precision}, the engine fails: {error}")
        for link, trial in ((link, trial) for link in subject.outputs for trial in ran):
            want, got = trial.a[link.a], trial.b[link.b]
            limit = _limit(subject, link, want, noise[link.a])
            found.append((Comparison(subject.pair, link, want, got, limit), subject, trial))
    worst, subject, trial = max(found, key=lambda each: each[0].distance.excess)
    if worst.passed:
        error_, allowed = (
            amount(x, subject.pair.step(worst.link)) for x in (worst.distance.error, worst.distance.allowed)
        )
        return Float16(True, f"in {precision}, the engine's default: largest error {error_} ({allowed} allowed)")
    summary = f"in {precision}, the engine's default, output '{worst.link.a.name}' differs: {worst.describe()}"
    cause = (precision == "float16" and _first_overflow(subject, trial)) or _first_inaccurate(
        subject, worst.link, trial
    )
    return Float16(False, f"{summary}; {cause[1]}", cause[0])


def _limit(subject: Subject, link: Link, want: Array, noise: float) -> Tolerance:
    """Return the tolerance for an output in 16 bits.

    A quantised model's rounding errors build up in float32 too, so a multiple of those is allowed on top.
    """
    step, policy = subject.pair.step(link), subject.policy
    if subject.pair.explicit:
        return output_tolerance(subject.pair, link, want, want)
    if step is None and want.dtype.kind != "f":
        return Tolerance()
    atol = (step or policy.atol) * (1 + policy.step_slack) + policy.engine_drift * noise
    # A score near zero is judged by the range it could have, and not by its own size.
    if origin(link.a).op in ("Sigmoid", "LOGISTIC"):
        return Tolerance(0, atol + policy.float16_safe)
    return Tolerance(policy.float16_safe, atol, policy.outlier)


def _first_overflow(subject: Subject, trial: Trial) -> tuple[str, str] | None:
    """Return the first constant or result that exceeds float16's range on the CPU runtime, and a description of it."""
    model, peaks = subject.model, dict[Tensor, float]()

    def note_peaks(_: object, values: Mapping[Tensor, Array]) -> None:
        floats = (t for t, x in values.items() if t not in peaks and isinstance(x, np.ndarray) and x.dtype.kind == "f")
        peaks.update((tensor, largest_of(values[tensor])) for tensor in list(floats))

    with contextlib.suppress(RunError):  # the constants can still be checked
        Trace(model, [trial.sample], False, note_peaks)
    for node in model.flow.nodes:
        note_peaks(None, {tensor: tensor.data for tensor in node.inputs if tensor.data is not None})
        for tensor in node.reads() + node.outputs:
            if peaks.get(tensor, 0) > _LARGEST_FLOAT16:
                where = f"{'the result' if tensor in node.outputs else 'an input'} of {subject.operator(node)}"
                return tensor.name, f"{where} reaches {peaks[tensor]:.3g}, and float16 ends at {_LARGEST_FLOAT16:.0f}"
    return None


def _first_inaccurate(subject: Subject, output: Link, trial: Trial) -> tuple[str, str]:
    """Return the first tensor that is far from the CPU runtime's, as after cancellation or an overflow in a kernel."""
    tolerance = Tolerance(subject.policy.float16_safe, subject.policy.atol)

    def error_at(tensor: Tensor) -> str | None:
        return subject.difference_up_to(tensor, trial.sample, lambda _: tolerance)

    first = subject.first_fault(output.b, "", error_at)
    return first.tensor, f"the first large error is at {first}"
