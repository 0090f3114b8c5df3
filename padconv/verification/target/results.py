"""Check an engine's float32 results as any two models are checked, and name the first operator that differs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from padconv.reports.text import counted
from padconv.runtimes.session import Values
from padconv.schemas.graph import Tensor
from padconv.schemas.target_report import TargetOperator
from padconv.verification.checks.examination import Examination
from padconv.verification.checks.outputs import excess
from padconv.verification.checks.segment import Failed
from padconv.verification.diagnosis.fault import principal
from padconv.verification.findings import Severity, texts
from padconv.verification.inputs.running import Trial
from padconv.verification.metrics import Tolerance
from padconv.verification.pair import Link
from padconv.verification.target.subject import Subject


class Outcome(NamedTuple):
    summary: str
    severity: Severity | None = None  # None if the engine is right
    fault: TargetOperator | None = None


def check_results(subject: Subject, trials: Sequence[Trial], outputs_say_little: bool, sparing: bool) -> Outcome:
    """Compare the engine's results with the CPU runtime's.

    Float outputs that agree are enough. Any other model is also compared segment by segment.

    With `sparing`, for a slow engine, quantised outputs that agree are enough too, and segments get one sample.
    """
    examination = Examination(subject.pair, subject.inputs, subject.outputs, feeding="nothing")
    agree = all(excess(each) <= 1 for each in examination.outputs.compare(trials).values())
    is_coarse = any(map(subject.pair.is_coarse, subject.outputs))
    if not agree or outputs_say_little or (is_coarse and not sparing):
        examination.check_segments(trials[:1] if sparing else trials)
    examination.check_outputs(trials)
    if examination.differs:
        fault = _blame(subject, examination.fault) if examination.fault else None
        fault = fault or _locate(subject, examination)
        return Outcome(f"the first operator that differs is {fault}: {fault.reason}", Severity.DIFFERENCE, fault)
    if doubts := texts(examination.findings(), Severity.DOUBT):
        return Outcome(doubts[0], Severity.DOUBT)
    summary = f"{examination.outputs.agreement()} on {counted(len(trials), 'sample')}"
    if examination.segments:
        summary += f", and {counted(len(examination.segments.passed), 'segment')} within their limits"
    return Outcome(summary)


def _difference_at(subject: Subject, sample: Values, tensor: Tensor) -> str | None:
    policy = subject.policy

    def tolerance(link: Link) -> Tolerance:
        step, rtol = subject.pair.step(link), policy.float16_safe if subject.pair.is_coarse(link) else policy.rtol
        return Tolerance(rtol, step * (1 + policy.step_slack) if step else policy.atol)

    return subject.difference_up_to(tensor, sample, tolerance)


def _blame(subject: Subject, failure: Failed) -> TargetOperator | None:
    """Name the operator that the engine gets wrong.

    The fault may be in a weight that the segment unpacks, and not in the layer that reads it.
    """
    flow, nodes = subject.pair.b.flow, failure.segment.b.nodes
    if failure.run is None:
        return None
    for node in (node for node in nodes if node.output not in flow.run_time and subject.on_cpu(node.output)):
        if description := _difference_at(subject, failure.run.trial.sample, node.output):
            return subject.operator(node, description)
    suspect = principal(flow.computing(nodes))
    return subject.operator(suspect, failure.description) if suspect else None


def _locate(subject: Subject, examination: Examination) -> TargetOperator:
    """For a fault that shows only when operators are fused: end the model ever earlier, until it no longer shows."""
    worst, sample = examination.failing_output, examination.failing_calls[-1].sample
    return subject.first_fault(worst.link.b, worst.describe(), partial(_difference_at, subject, sample))
