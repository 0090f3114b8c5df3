"""From two files to a verdict: run the samples, match the tensors, gather the evidence, and decide."""

from __future__ import annotations

import copy
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from padconv.formats.containers.source import Source
from padconv.reports.text import counted
from padconv.runtimes.onnx_reference import check_onnx
from padconv.runtimes.session import LoadError, RunError
from padconv.schemas.errors import InvalidInputError, UnsupportedError
from padconv.schemas.options import VerifyOptions
from padconv.schemas.report import Report, Verdict
from padconv.verification.compare.layerwise import Finding
from padconv.verification.diagnosis.fault import diagnose, operator_gap, step_of_check
from padconv.verification.diagnosis.heat import fault_heat_map, output_heat_maps
from padconv.verification.diagnosis.repro import save_repro
from padconv.verification.evidence import Evidence
from padconv.verification.examination import Examination
from padconv.verification.inputs import stored
from padconv.verification.inputs.noise import share_noise
from padconv.verification.inputs.trials import Refusal, Trial, Trials
from padconv.verification.job import Job, Stage
from padconv.verification.matching import interface, wiring
from padconv.verification.matching.interface import InterfaceMismatch
from padconv.verification.matching.links import Pair
from padconv.verification.matching.swapping import interface_changes
from padconv.verification.models import ComparedModel
from padconv.verification.opening import open_pair
from padconv.verification.verdict import decide, one_way_error

_MOST_SHAPES = 16  # sets of input shapes that a report lists


def judge(job: Job, scratch: Path, send: Callable[[Stage], None]) -> Report:
    return _Verifier(job, scratch, send).judge()


class _Verifier:
    pair: Pair
    search: Trials
    examination: Examination

    def __init__(self, job: Job, scratch: Path, send: Callable[[Stage], None]) -> None:
        self.job, self.options, self.scratch, self.send = job, job.options, scratch, send
        self.deadline = time.monotonic() + job.options.timeout
        self.report = Report(job.a.label, job.b.label)
        self.evidence = Evidence(strict=job.options.strict)
        self.share = 0.0
        self.must_run: ComparedModel | None = None  # a conversion, whose crash is then a mismatch

    def judge(self) -> Report:
        try:
            self.pair = open_pair(self.job, self.scratch, self._announce)
            self.evidence.differences += share_noise(self.pair)
            for trials in self._batches():
                self._examine(trials)
                if self.examination.finding or self.evidence.differences:
                    break
        except InterfaceMismatch as error:
            return self._conclude("mismatch", str(error))
        except UnsupportedError as error:
            return self._conclude("unverified", str(error))
        except Refusal as refusal:
            return self._refused(refusal)
        self._complete_report()
        self._decide()
        if self.options.repro and self.report.verdict == "mismatch":
            self._save_repro(self.options.repro)
        if self.options.target and self.report.verdict != "mismatch":
            self._check_target()
        return self.report

    def _announce(self, model: ComparedModel) -> None:
        late = copy.copy(self.report)
        crashed = replace(late, verdict="mismatch") if model is self.must_run else late
        self.send(Stage(f"running {model}", self.share, crashed, late))

    def _advance(self, share_of_batch: float) -> None:
        self.share = max(self.share, 0.6 + 0.4 * share_of_batch)

    def _conclude(self, verdict: Verdict, summary: str) -> Report:
        self.report.verdict, self.report.summary = verdict, summary
        return self.report

    def _refused(self, refusal: Refusal) -> Report:
        if refusal.wrong:
            return self._conclude("mismatch", str(refusal))
        inputs_may_help = not (self.options.inputs or isinstance(refusal.cause, LoadError))
        return self._conclude("unverified", f"{refusal}; pass --inputs" if inputs_may_help else str(refusal))

    def _decide(self) -> None:
        decision = decide(self.evidence, self.pair.policy)
        self._conclude(decision.verdict, decision.summary)
        self.report.warnings = list(dict.fromkeys(decision.warnings))

    def _batches(self) -> Iterator[list[Trial]]:
        """The first settles how the inputs and outputs are matched."""
        pair, evidence = self.pair, self.evidence
        if pair.origin is None:
            wirings = interface.wirings(pair)
        else:
            inputs, outputs = interface.own_links(pair, pair.origin)
            wirings = [inputs]
            self._load_conversion()
        self.share = 0.2
        self.search = Trials(pair, wirings[0])
        batches = self.search.batches()
        first = next(batches)
        if pair.origin is None:
            found = wiring.connect(pair, wirings, first)
            inputs, outputs, first = found.inputs, found.outputs, found.trials
            self.search.links = inputs
            evidence.warnings += found.warnings
            evidence.doubts += wiring.guessed_transposes(pair, found)
        self.report.inputs = [pair.match(link) for link in inputs]
        self.report.interface = interface_changes(pair, inputs, outputs, first[0])
        self.examination = Examination(pair, inputs, outputs, evidence, self._advance)
        _describe(pair, evidence)
        for trials in itertools.chain([first], batches):
            self.must_run = None
            yield trials
            self._conclude("unverified", "")  # until the next batch has run
            self.must_run = pair.b if pair.origin else None

    def _load_conversion(self) -> None:
        converted = self.must_run = self.pair.b
        try:
            if not converted.lite:
                check_onnx(converted.source.path)
            converted.runner.load()
        except RunError as error:
            raise Refusal(converted, error, wrong=True) from error

    def _examine(self, trials: Sequence[Trial]) -> None:
        examination, evidence, report = self.examination, self.evidence, self.report
        self.share = max(self.share, 0.5)
        outputs = examination.compare_outputs(trials)
        report.outputs = list(examination.results.values())
        report.samples = evidence.samples = evidence.samples + len(trials)
        shapes = {str(each): each for each in (*report.shapes, *(trial.shapes for trial in trials))}
        report.shapes = list(shapes.values())[:_MOST_SHAPES]
        evidence.sizes = len(report.shapes)
        if not evidence.low_precision and not self.options.inputs:  # this stands if a runtime crashes from here on
            decision = decide(replace(evidence, outputs=outputs.evidence()), self.pair.policy)
            self._conclude(decision.verdict, decision.summary)
        if outputs is examination.first:
            examination.try_alternate_kernels()
        examination.compare_operators(outputs, trials)
        evidence.differences += stored.check(self.pair, outputs.links, trials)

    def _complete_report(self) -> None:
        pair, examination, evidence, report = self.pair, self.examination, self.evidence, self.report
        self.must_run = None
        examination.conclude()
        evidence.warnings += self.search.warnings
        evidence.gaps += report.interface
        if pair.origin is None:  # users who run such a file in the usual way get an error
            refused = [model for model in (pair.a, pair.b) if model.lite and model.runner.fallback]
            evidence.warnings += [f"LiteRT's default kernels refuse {model} as it is" for model in refused]
        report.notes += pair.a.notes() + pair.b.notes() + self.search.notes + examination.notes
        if pair.stateful:
            report.notes.append(f"the state was carried over {counted(report.samples, 'step')}")
        if not examination.unreadable:
            report.steps = [step_of_check(pair, check) for check in examination.layerwise.worst_checks()]
        if examination.finding and (evidence.failing() or not pair.explicit):
            self._blame(examination.finding)
        elif not evidence.differences:
            report.coverage = examination.coverage.result([link.a for link in examination.constant])
            evidence.gaps += map(str, report.coverage.gaps)
        if self.options.detail:
            report.heat_maps += output_heat_maps(examination.worst)

    def _blame(self, finding: Finding) -> None:
        pair, check = self.pair, finding.check
        fault, rows = diagnose(pair, finding)
        if check.gap.passed:
            bias = operator_gap(pair, check, self.examination.biases.bias(check))
            fault.description = one_way_error(bias, pair.policy) or fault.description
        places = [f"{operator} in {model}" for model, operator in ((pair.a, fault.a), (pair.b, fault.b)) if operator]
        sample = f", on {finding.trial.label}" if finding.trial.extreme or self.options.inputs else ""
        where = " and ".join(places) or "an input"
        self.evidence.fault = f"the first difference is at {where}{sample}: {fault.description}"
        self.report.fault = fault
        self.report.heat_maps += fault_heat_map(pair, finding, rows)

    def _check_target(self) -> None:
        from padconv.verification.target.check import check_target

        seconds = self.deadline - time.monotonic()
        self.report.target = check_target(self.examination.first, self.evidence, self.scratch, seconds)
        self._decide()

    def _save_repro(self, folder: Path) -> None:
        pair, finding, outputs = self.pair, self.examination.finding, self.examination.worst

        def differ(a: Path, b: Path, inputs: Path) -> bool:
            options = VerifyOptions(inputs=inputs, rtol=self.options.rtol, atol=self.options.atol)
            job = Job(Source(a, pair.a.source.format, "a"), Source(b, pair.b.source.format, "b"), options)
            try:
                return judge(job, Path(tempfile.mkdtemp(dir=self.scratch)), lambda _: None).fault is not None
            except InvalidInputError:
                return False

        trials = outputs.trials  # a model with state needs the steps before, too
        if not pair.stateful:
            trials = [finding.trial if finding else outputs.worst_trial()]
        samples = [trial.sample for trial in trials]
        self.report.notes.append(save_repro(folder, pair, outputs.inputs, samples, finding, self.report, differ))


def _describe(pair: Pair, evidence: Evidence) -> None:
    evidence.reference, evidence.explicit = pair.a.name, pair.explicit
    evidence.low_precision, evidence.double = pair.low_precision, pair.double
    if pair.a.computes_in_double != pair.b.computes_in_double:
        wide, narrow = (pair.a, pair.b) if pair.a.computes_in_double else (pair.b, pair.a)
        evidence.warnings.append(f"{wide} computes in float64 and {narrow} does not, so only about 7 digits agree")
    if pair.origin is None and pair.a.is_quantized != pair.b.is_quantized:
        evidence.hint = "; to measure what quantisation cost, pass --min-sqnr DB"
