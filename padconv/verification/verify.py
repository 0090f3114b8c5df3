"""From two files to a verdict: run both whole, cut them into segments, check each, and judge the outputs."""

from __future__ import annotations

import contextlib
import copy
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from padconv.formats.authorship import is_own_model
from padconv.formats.source import Source
from padconv.reports.segments import established
from padconv.reports.text import counted
from padconv.runtimes.onnx_reference import check_onnx
from padconv.runtimes.session import LoadError, RunError
from padconv.schemas.errors import InvalidInputError, UnsupportedError
from padconv.schemas.options import VerifyOptions
from padconv.schemas.report import Report
from padconv.verification import findings as found
from padconv.verification.checks import kernels
from padconv.verification.checks.batch import check_batch
from padconv.verification.checks.examination import Examination
from padconv.verification.checks.stored import check_stored
from padconv.verification.diagnosis import fault, heat
from padconv.verification.findings import Finding
from padconv.verification.inputs.random_operators import share_noise
from padconv.verification.inputs.running import Refusal, Trial
from padconv.verification.inputs.sizes import Shapes
from padconv.verification.inputs.trials import Trials
from padconv.verification.matching import wiring
from padconv.verification.matching.interface import InterfaceMismatch
from padconv.verification.matching.swapping import interface_changes, narrowed_ports
from padconv.verification.models import ComparedModel
from padconv.verification.opening import open_pair
from padconv.verification.pair import Pair
from padconv.verification.request import Request, Sizes, Stage
from padconv.verification.verdict import conclude

_TINY = 16
_MOST_SHAPES = 16  # sets of input shapes that a report lists


def judge(request: Request, scratch: Path, send: Callable[[Stage], None]) -> Report:
    with np.errstate(all="ignore"):
        return _Verifier(request, scratch, send).judge()


class _Verifier:
    pair: Pair
    trials: Trials
    examination: Examination

    def __init__(self, request: Request, scratch: Path, send: Callable[[Stage], None]) -> None:
        self.request, self.options, self.scratch, self.send = request, request.options, scratch, send
        self.deadline = time.monotonic() + request.options.timeout
        self.report = Report(request.a.label, request.b.label)
        self.findings: list[Finding] = []
        if request.crashed_at:
            self.findings.append(found.warning("some dynamic sizes were left out, since a runtime crashed on them"))
        self.share = 0.0
        self.sizes: Sizes | None = None  # the generated ones that the models are about to run at

    def judge(self) -> Report:
        try:
            self.pair = open_pair(self.request, self.scratch, self._announce)
            self.findings += share_noise(self.pair)
            self._run_and_check()
        except InterfaceMismatch as error:
            return self._conclude(found.difference(str(error)))
        except UnsupportedError as error:
            return self._conclude(found.doubt(str(error)))
        except Refusal as refusal:
            if refusal.wrong:
                return self._conclude(found.difference(str(refusal)))
            inputs_may_help = not (self.options.inputs or isinstance(refusal.cause, LoadError))
            return self._conclude(found.doubt(f"{refusal}{'; pass --inputs' * inputs_may_help}"))
        self._complete_report()
        if (origin := self.request.origin) and origin.batch_inputs and not found.differ(self.findings):
            findings, size = check_batch(self.examination, origin)
            self.findings += findings
            self.report.notes += [] if findings else [f"a batch of {size} agrees with single runs of {self.pair.a}"]
        if self.options.target and not found.differ(self.findings):
            self._check_target()
        self._conclude(agreement=self._agreement())
        if self.options.repro and self.report.verdict == "mismatch":
            self._save_repro(self.options.repro)
        return self.report

    def _conclude(self, *findings: Finding, agreement: str = "") -> Report:
        return conclude(self.report, [*findings, *self.findings], self.options.strict, agreement)

    def _announce(self, model: ComparedModel) -> None:
        """Tell the parent which model runs next.

        A conversion that crashes its runtime is wrong. Its source may just not be meant for the generated sizes.
        """
        is_conversion, is_source = (self.request.origin is not None and model is x for x in (self.pair.b, self.pair.a))
        self._send(f"running {model}", is_conversion, self.sizes if is_source else None)

    def _admits(self, shapes: Shapes) -> bool:
        self.sizes = tuple(shapes.values())
        return self.sizes not in self.request.crashed_at

    def _advance(self, share: float) -> None:
        if (share := 0.4 + 0.6 * share) > self.share + 0.02:
            self.share = share
            self._send("comparing the models' segments")

    def _send(self, doing: str, crash_is_mismatch: bool = False, sizes: Sizes | None = None) -> None:
        late = copy.copy(self.report)
        self.send(
            Stage(doing, self.share, replace(late, verdict="mismatch") if crash_is_mismatch else late, late, sizes)
        )

    def _run_and_check(self) -> None:
        report = self.report
        shapes: dict[str, dict[str, list[int]]] = {}
        for number, batch in enumerate(self._batches()):
            if not number:
                batch = batch + self.examination.check_segments(batch, self._other_sizes())
            self.examination.check_outputs(batch)
            self.findings += check_stored(self.pair, self.examination.outputs.links, batch)
            report.samples += sum(not trial.only_for_sizes for trial in batch)
            shapes |= {str(trial.shapes): trial.shapes for trial in batch}
            if self.examination.differs or found.differ(self.findings):
                break
        report.shapes = list(shapes.values())[:_MOST_SHAPES]
        report.segments = self.examination.counts(list(shapes.values()))

    def _other_sizes(self) -> Iterator[Trial]:
        """Yield samples of other sizes. After a runtime has crashed on a tiny size, all those are left out."""
        crashed_at, first = self.request.crashed_at, [x.shape for x in self.examination.ordinary[0].sample.values()]

        def is_tiny(sizes: Sizes) -> bool:
            return any(n < min(usual, _TINY) for pair in zip(sizes, first) for n, usual in zip(*pair))

        for trial in self.trials.at_other_sizes():
            self.sizes = tuple(x.shape for x in trial.sample.values())
            if self.sizes in crashed_at or (is_tiny(self.sizes) and any(map(is_tiny, crashed_at))):
                continue
            if crashed_at:  # A runs alone first, so that another crash is known to be its own
                with contextlib.suppress(RunError):
                    self.pair.a.runner.run([trial.sample])
            self._send(f"running the models on {trial.description}", sizes=self.sizes if is_tiny(self.sizes) else None)
            yield trial
        self.sizes = None
        self._send("comparing the models' segments")

    def _batches(self) -> Iterator[list[Trial]]:
        """Return the batches of samples, after pairing the inputs and outputs by the first batch."""
        pair = self.pair
        if pair.origin:
            self._load_conversion()
        self.share = 0.2
        self.trials = Trials(pair, self._admits)
        (inputs, outputs, first), batches, guesses = wiring.first_run(pair, self.trials)
        self.findings, self.sizes = self.findings + guesses, None
        self.report.inputs = [pair.match(link) for link in inputs]
        self.report.interface = interface_changes(pair, inputs, outputs, first[0])
        self.examination = Examination(
            pair, inputs, outputs, self._advance, "proofs" if self.options.inputs else "samples"
        )
        return itertools.chain([first], batches)

    def _load_conversion(self) -> None:
        converted = self.pair.b
        try:
            if not converted.lite:
                check_onnx(converted.source.path)
            converted.runner.load()
        except RunError as error:
            raise Refusal(converted, error, wrong=True) from error

    def _complete_report(self) -> None:
        pair, examination, report = self.pair, self.examination, self.report
        outputs, ordinary = examination.outputs, examination.ordinary
        self.findings = [*self._differences(), *self.findings, *examination.findings()]
        self.findings += [*map(found.warning, self.trials.warnings), *map(found.gap, report.interface)]
        if pair.origin:  # a conversion narrows its inputs and outputs only for `--io-type` or `--target`
            report.interface += narrowed_ports(pair, examination.inputs, outputs.links, ordinary[0])
        self._describe_run(pair.a, pair.b)
        self._describe_run(pair.b, pair.a)
        report.notes += self.trials.notes
        if pair.stateful:
            report.notes.append(f"the state was carried over {counted(report.samples, 'call')}")
        report.outputs, report.steps = outputs.results(), fault.steps(examination)
        if not found.differ(self.findings):
            report.coverage = examination.coverage.result([link.a for link in outputs.constant()])
            self.findings += [found.gap(str(gap)) for gap in report.coverage.gaps]
            self.findings += kernels.overflow_warnings(outputs, ordinary)
        if (found.differ(self.findings) or any(map(pair.step, outputs.links))) and not pair.a.runner.fallback:
            spreads = kernels.spreads(pair, outputs.inputs, outputs.links, ordinary[:2], pair.a)
            for output, link in zip(report.outputs, outputs.links):
                output.spread = spreads.get(link)
        if self.options.detail:
            report.heat_maps += heat.output_heat_maps(outputs)

    def _describe_run(self, model: ComparedModel, other: ComparedModel) -> None:
        """Say where a model did not run as its users would run it. For a conversion's source, that is only a note."""
        lines = {f"{model} was compared with {change}": change in model.workarounds for change in model.changes}
        fallback = model.runner.fallback and f"{model} {model.runner.fallback}"
        may_ship = self.pair.origin is None and (fallback or any(lines.values()))
        if may_ship and (is_own_model(model.source.path) or not is_own_model(other.source.path)):
            self.findings += [found.warning(line) for line, is_workaround in lines.items() if is_workaround]
            self.findings += [found.doubt(fallback)] if fallback else []
            self.report.notes += [line for line, is_workaround in lines.items() if not is_workaround]
        else:
            self.report.notes += filter(None, [*lines, fallback])

    def _differences(self) -> list[Finding]:
        pair, examination = self.pair, self.examination
        if not examination.differs:
            return []
        if examination.fault and examination.fault.run:
            self.report.fault, summary = fault.diagnose(examination.fault, examination.fault.run)
            self.report.heat_maps += heat.fault_heat_map(examination.fault.run)
        else:
            summary = examination.describe_output()
            summary += kernels.optimiser_hint(
                examination.outputs, examination.failing_calls, examination.failing_output
            )
        return [found.difference(summary + _hint(pair))]

    def _agreement(self) -> str:
        outputs, segments = self.examination.outputs.agreement(), established(self.report.segments)
        return f"{outputs} on {counted(self.report.samples, 'sample')}{'; ' * bool(segments)}{segments}"

    def _check_target(self) -> None:
        from padconv.verification.target.check import check_target

        self._send("running the target's engine")
        self.report.target, findings = check_target(self.examination, self.scratch, self.deadline - time.monotonic())
        self.findings += findings

    def _save_repro(self, folder: Path) -> None:
        from padconv.verification.diagnosis.repro import save_repro

        pair = self.pair

        def differ(a: Path, b: Path, inputs: Path) -> bool:
            options = VerifyOptions(inputs=inputs, rtol=self.options.rtol, atol=self.options.atol)
            request = Request(Source(a, pair.a.source.format, "a"), Source(b, pair.b.source.format, "b"), options)
            try:
                return judge(request, self.scratch, lambda _: None).fault is not None
            except InvalidInputError:
                return False

        self.report.notes.append(save_repro(folder, self.examination, self.report, differ))


def _hint(pair: Pair) -> str:
    """Return advice on a mismatch whose cause is likely to be the precision, or a state that only one model has."""
    if len(doubles := pair.in_float64) == 1:
        wide, narrow = (pair.a, pair.b) if doubles == [pair.a] else (pair.b, pair.a)
        advice = "" if pair.options.inputs else "; if float32 is enough for your values, pass them with --inputs"
        return f"; {wide} computes in float64 and {narrow} in float32{advice}"
    if pair.a.stateful != pair.b.stateful:
        keeps, other = (pair.a, pair.b) if pair.a.stateful else (pair.b, pair.a)
        return f"; {keeps} keeps a state from one call to the next, and {other} does not"
    if pair.origin is None and pair.a.is_quantized != pair.b.is_quantized:
        return "; to measure what quantisation cost, pass --min-sqnr DB"
    return ""
