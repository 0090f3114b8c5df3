"""From two files to a verdict: run the samples, match the tensors, gather the evidence, and decide."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from padconv.formats.containers.source import Source
from padconv.reports.text import counted
from padconv.runtimes.onnx_reference import check_onnx
from padconv.runtimes.session import LoadError, RunError
from padconv.schemas.errors import InvalidInputError, UnsupportedError
from padconv.schemas.options import VerifyOptions
from padconv.schemas.report import Report, Verdict
from padconv.verification.compare.alternate_kernels import try_alternate_kernels
from padconv.verification.compare.layerwise import Finding, LayerwiseComparison
from padconv.verification.compare.outputs import OutputComparison
from padconv.verification.diagnosis.fault import diagnose, operator_gap, step_of_check
from padconv.verification.diagnosis.heat import fault_heat_map, output_heat_maps
from padconv.verification.diagnosis.repro import save_repro
from padconv.verification.evidence import Evidence
from padconv.verification.inputs.trials import Refusal, Trial, Trials
from padconv.verification.job import Job, Stage
from padconv.verification.matching import interface
from padconv.verification.matching.interface import InterfaceMismatch
from padconv.verification.matching.links import Pair
from padconv.verification.matching.wiring import connect
from padconv.verification.models import ComparedModel
from padconv.verification.opening import open_pair
from padconv.verification.verdict import decide


def judge(job: Job, scratch: Path, send: Callable[[Stage], None]) -> Report:
    return _Verifier(job, scratch, send).judge()


class _Verifier:
    pair: Pair

    def __init__(self, job: Job, scratch: Path, send: Callable[[Stage], None]) -> None:
        self.job, self.options, self.scratch, self.send = job, job.options, scratch, send
        self.report = Report(job.a.label, job.b.label)
        self.evidence = Evidence(strict=job.options.strict)
        self.share = 0.0
        self.must_run: ComparedModel | None = None  # a conversion, whose crash is then a mismatch
        self.finding: Finding | None = None

    def judge(self) -> Report:
        try:
            self.pair = open_pair(self.job, self.scratch, self._announce)
            outputs = self._run_samples()
        except InterfaceMismatch as error:
            return self._conclude("mismatch", str(error))
        except UnsupportedError as error:
            return self._conclude("unverified", str(error))
        except Refusal as refusal:
            return self._refused(refusal)
        self.must_run = None
        self._compare_outputs(outputs)
        self._compare_operators(outputs)
        # Checks that stand by themselves add to the evidence's `differences`, `doubts` and `gaps` here.
        self._decide()
        if self.options.detail:
            self.report.heat_maps += output_heat_maps(outputs)
        if self.options.repro and self.report.verdict == "mismatch":
            self._save_repro(self.options.repro, outputs)
        return self.report

    def _announce(self, model: ComparedModel) -> None:
        late = copy.copy(self.report)
        crashed = replace(late, verdict="mismatch") if model is self.must_run else late
        self.send(Stage(f"running {model}", self.share, crashed, late))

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
        self.report.warnings = list(decision.warnings)

    def _run_samples(self) -> OutputComparison:
        pair, report, evidence = self.pair, self.report, self.evidence
        if pair.origin is None:
            wirings = interface.wirings(pair)
        else:
            inputs, outputs = interface.own_links(pair, pair.origin)
            wirings = [inputs]
            self._load_conversion()
        self.share = 0.2
        search = Trials(pair, wirings[0])
        trials = search.run()
        if pair.origin is None:
            inputs, outputs, trials, guesses = connect(pair, wirings, trials)
            evidence.warnings += guesses
        evidence.warnings += search.warnings
        report.notes += pair.a.notes() + pair.b.notes()
        if search.stateful:
            report.notes.append(f"the state was carried over {counted(len(trials), 'step')}")
        report.inputs = [pair.match(link) for link in inputs]
        report.samples = evidence.samples = len(trials)
        report.shapes = list({str(trial.shapes): trial.shapes for trial in trials}.values())
        evidence.sizes = len(report.shapes)
        evidence.reference, evidence.explicit, evidence.low_precision = pair.a.name, pair.explicit, pair.low_precision
        return OutputComparison(pair, inputs, outputs, trials)

    def _load_conversion(self) -> None:
        converted = self.must_run = self.pair.b
        try:
            if not converted.lite:
                check_onnx(converted.source.path)
            converted.runner.load()
        except RunError as error:
            raise Refusal(converted, error, wrong=True) from error

    def _compare_outputs(self, outputs: OutputComparison) -> None:
        evidence, self.share = self.evidence, 0.5
        self.report.outputs = outputs.results()
        without_numbers = outputs.without_numbers()
        evidence.without_numbers = [link.a.name for link in without_numbers]
        evidence.warnings += [
            f"the inputs drove output '{link.a.name}' to a constant; pass real ones with --inputs"
            for link in outputs.constant()
            if link not in without_numbers
        ]
        if outputs.agree and not evidence.low_precision:
            evidence.outputs = outputs.evidence()
            self._decide()  # this stands if a runtime crashes from here on
        self.report.notes += try_alternate_kernels(outputs, evidence)
        self.report.outputs = outputs.results()
        evidence.outputs = outputs.evidence()
        if not evidence.low_precision:
            self._decide()

    def _compare_operators(self, outputs: OutputComparison) -> None:
        pair, evidence = self.pair, self.evidence
        if pair.explicit and outputs.agree and not self.options.detail:
            return
        layerwise = LayerwiseComparison(pair, outputs.inputs, outputs.links)
        runs = _runs_to_trace(outputs)
        try:
            for index, trials in enumerate(runs):
                self.share = 0.6 + 0.4 * index / len(runs)
                self.finding = layerwise.compare(trials)
                if self.finding:
                    break
        except (RunError, UnsupportedError) as error:
            evidence.warnings.append(f"inner tensors could not be compared: {error}")
            return
        checks = layerwise.worst_checks()
        self.report.steps = [step_of_check(pair, check) for check in checks]
        evidence.operators = [operator_gap(pair, check) for check in checks]
        if self.finding and not (pair.explicit and outputs.agree):
            self._blame(self.finding)

    def _blame(self, finding: Finding) -> None:
        pair = self.pair
        fault, rows = diagnose(pair, finding)
        places = [f"{operator} in {model}" for model, operator in ((pair.a, fault.a), (pair.b, fault.b)) if operator]
        self.evidence.fault = f"the first difference is at {' and '.join(places) or 'an input'}: {fault.description}"
        self.report.fault = fault
        self.report.heat_maps += fault_heat_map(pair, finding, rows)

    def _save_repro(self, folder: Path, outputs: OutputComparison) -> None:
        pair = self.pair

        def differ(a: Path, b: Path, inputs: Path) -> bool:
            options = VerifyOptions(inputs=inputs, rtol=self.options.rtol, atol=self.options.atol)
            job = Job(Source(a, pair.a.source.format, "a"), Source(b, pair.b.source.format, "b"), options)
            try:
                return judge(job, Path(tempfile.mkdtemp(dir=self.scratch)), lambda _: None).fault is not None
            except InvalidInputError:
                return False

        trials = _runs_to_trace(outputs)[0]
        if self.finding and not pair.stateful:  # a model with state needs the steps before, too
            trials = [self.finding.trial]
        samples = [trial.sample for trial in trials]
        self.report.notes.append(save_repro(folder, pair, outputs.inputs, samples, self.finding, self.report, differ))


def _runs_to_trace(outputs: OutputComparison) -> list[Sequence[Trial]]:
    """The samples on which to compare inner tensors, the worst first and those of its sizes next."""
    trials = outputs.trials
    if outputs.pair.stateful:
        return [trials]
    order = sorted(range(len(trials)), key=lambda n: -outputs.excess(n))
    if not outputs.pair.low_precision:
        order = [n for n in order if outputs.excess(n) > 1] or order[:1]
    first = trials[order[0]].shapes
    return [[trials[n]] for n in sorted(order, key=lambda n: trials[n].shapes != first)]
