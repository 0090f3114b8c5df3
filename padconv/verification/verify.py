"""From two files to a verdict. `docs/verify.md` follows the same steps."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from padconv.formats.containers.source import Source
from padconv.reports.text import amount, counted
from padconv.runtimes.process import Job, Stage
from padconv.runtimes.runner import LoadError, RunError, check_onnx
from padconv.schemas.errors import InvalidInputError, UnsupportedError
from padconv.schemas.options import VerifyOptions
from padconv.schemas.report import Report, Verdict
from padconv.verification.compare.alternate_kernels import try_alternate_kernels
from padconv.verification.compare.layerwise import Check, Finding, LayerwiseComparison
from padconv.verification.compare.outputs import OutputComparison, all_pass
from padconv.verification.diagnosis.fault import diagnose, rows_axis, step_of_check
from padconv.verification.diagnosis.heat import heat_map
from padconv.verification.diagnosis.repro import save_repro
from padconv.verification.inputs.trials import Refusal, Trial, Trials
from padconv.verification.matching import interface
from padconv.verification.matching.interface import InterfaceMismatch
from padconv.verification.matching.links import Pair
from padconv.verification.matching.wiring import connect
from padconv.verification.opening import open_pair
from padconv.verification.policy import is_explicit, is_plain_rounding
from padconv.verification.side import Side

_AMPLIFIED = 50  # times the drift that rounding alone causes in A
_AS_TOUCHY = 4  # the same, where no inner tensor can be compared
_HEAT_MAPS = 4


def judge(job: Job, scratch: Path, send: Callable[[Stage], None]) -> Report:
    return _Verifier(job, scratch, send).judge()


class _Verifier:
    def __init__(self, job: Job, scratch: Path, send: Callable[[Stage], None]) -> None:
        self.job, self.options, self.scratch, self.send = job, job.options, scratch, send
        self.report = Report(job.a.label, job.b.label)
        self.share, self.b_must_run = 0.0, False
        self.finding: Finding | None = None

    def announce(self, side: Side) -> None:
        late = copy.copy(self.report)
        crashed = replace(late, verdict="mismatch") if self.b_must_run and side.name == "B" else late
        self.send(Stage(f"running {side} ({side.source.label})", self.share, crashed, late))

    def conclude(self, verdict: Verdict, summary: str) -> Report:
        self.report.verdict, self.report.summary = verdict, summary
        return self.report

    def judge(self) -> Report:
        try:
            pair = open_pair(self.job, self.scratch, self.announce)
            ends = self._run(pair)
        except InterfaceMismatch as error:
            return self.conclude("mismatch", str(error))
        except UnsupportedError as error:
            return self.conclude("unverified", str(error))
        except Refusal as refusal:
            inputs_may_help = not (refusal.wrong or self.options.inputs or isinstance(refusal.cause, LoadError))
            hint = "; pass --inputs" if inputs_may_help else ""
            return self.conclude("mismatch" if refusal.wrong else "unverified", f"{refusal}{hint}")
        self.b_must_run = False
        self._compare(pair, ends)
        if self.options.repro and self.report.verdict == "mismatch":
            self._save_repro(self.options.repro, pair, ends)
        return self.report

    def _run(self, pair: Pair) -> OutputComparison:
        origin, report = self.job.origin, self.report
        if origin is None:
            wirings = interface.wirings(pair)
        else:
            inputs, outputs = interface.own_links(pair, origin.moved)
            wirings, self.b_must_run = [inputs], True
            try:
                if not pair.b.lite:
                    check_onnx(pair.b.source.path)
                pair.b.load()
            except RunError as error:
                raise Refusal(pair.b, error, wrong=True) from error
        self.share = 0.2
        search = Trials(pair, wirings[0])
        trials = search.run()
        if origin is None:
            inputs, outputs, trials, doubts = connect(pair, wirings, trials)
            report.warnings += doubts
        report.warnings += search.warnings
        report.notes += [note for side in (pair.a, pair.b) for note in side.notes + side.fallback_note()]
        if search.stateful:
            report.notes.append(f"the state was carried over {counted(len(trials), 'step')}")
        report.inputs, report.samples = [pair.match(link) for link in inputs], len(trials)
        report.shapes = list({str(trial.shapes): trial.shapes for trial in trials}.values())
        return OutputComparison(pair, inputs, outputs, trials)

    def _compare(self, pair: Pair, ends: OutputComparison) -> None:
        report, self.share = self.report, 0.5
        report.outputs = ends.results()
        agree, explicit = all_pass(ends.gaps), is_explicit(pair)
        low_precision = bool(pair.a.quants or pair.b.quants or pair.half) and not explicit
        if not low_precision and (agree or explicit):
            self._conclude_end_to_end(ends, agree)
        constant, empty = ends.constant(), ends.without_numbers()
        for link in (link for link in constant if link not in empty):
            report.warnings.append(
                f"the inputs drove output '{link.a.name}' to a constant; pass real ones with --inputs"
            )
        excused = try_alternate_kernels(ends, report, agree, low_precision)
        report.outputs = ends.results()
        if excused:
            self.conclude("verified", excused)
        elif (doubtful := low_precision or not agree or bool(constant) or ends.faint()) or self.options.detail:
            self._step_through(pair, ends, agree, low_precision, decisive=doubtful and not explicit)
        if empty and report.ok:
            self.conclude("unverified", f"output '{empty[0].a.name}' is NaN or infinite throughout; pass --inputs")
        for link in sorted(ends.links, key=lambda k: -ends.worst(k)[0].excess)[: _HEAT_MAPS * self.options.detail]:
            want, got = ends.arrays(link, ends.worst(link)[1])
            rows = rows_axis(pair.a, link, want.shape)
            report.heat_maps += heat_map(f"output '{link.a.name}'", want, got, ends.tolerances[link], rows)

    def _conclude_end_to_end(self, ends: OutputComparison, agree: bool, more: str = "") -> None:
        link = max(ends.links, key=lambda k: ends.worst(k)[0].excess)
        worst, step, report = ends.worst(link)[0], ends.pair.step(link), self.report
        if agree:
            sizes = f" at {len(report.shapes)} sizes" * (len(report.shapes) > 1)
            figures = f"largest error {amount(worst.error, step)} ({amount(worst.allowed, step)} allowed)"
            self.conclude("verified", f"{figures} on {counted(report.samples, 'sample')}{sizes}")
        else:
            how = worst.problem or f"off by {amount(worst.error, step)} where {amount(worst.allowed, step)} is allowed"
            self.conclude("mismatch", f"output '{link.a.name}' differs: {how}{more}")

    def _batches(self, ends: OutputComparison, everything: bool) -> list[Sequence[Trial]]:
        if ends.pair.a.stateful or ends.pair.b.stateful:
            return [ends.trials]
        order = sorted(range(len(ends.trials)), key=lambda n: -ends.excess(n))
        chosen = order if everything else [n for n in order if ends.excess(n) > 1] or order[:1]
        first = ends.trials[chosen[0]].shapes
        return [[ends.trials[n]] for n in sorted(chosen, key=lambda n: ends.trials[n].shapes != first)]

    def _step_through(
        self, pair: Pair, ends: OutputComparison, agree: bool, low_precision: bool, decisive: bool
    ) -> None:
        """With `decisive`, this sets the verdict; without, it only adds to the report."""
        report, layerwise, batches = (
            self.report,
            LayerwiseComparison(pair, ends.inputs, ends.links),
            self._batches(ends, low_precision),
        )
        if not agree and not low_precision:
            self._conclude_end_to_end(ends, agree)
        try:
            for index, batch in enumerate(batches):
                self.share = 0.6 + 0.4 * index / len(batches)
                if finding := layerwise.compare(batch):
                    self.finding = finding
                    break
        except (RunError, UnsupportedError) as error:
            report.warnings.append(f"inner tensors could not be compared: {error}")
            if low_precision:
                self._conclude_end_to_end(ends, agree)
            if decisive and not agree and all(gap.error <= _AS_TOUCHY * own for _, gap, own in ends.failing()):
                self.conclude("unverified", f"{report.summary}, but rounding alone moves A's own about as far")
            return
        checks = sorted(layerwise.worst.values(), key=lambda c: layerwise.b.order.get(c.link.b.producer, -1))  # type: ignore[arg-type]
        report.steps = [step_of_check(pair, check) for check in checks]
        worst = max(checks, key=lambda check: check.gap.excess)
        if self.finding and (decisive or not agree):
            self._blame(pair, self.finding)
        elif decisive and (low_precision or not agree):
            step = pair.step(worst.link)
            count = f"{counted(len(checks), 'tensor')} on {counted(report.samples, 'sample')}"
            figure = f"largest error {amount(worst.gap.error, step)} ({amount(worst.gap.allowed, step)} allowed)"
            if low_precision or self._is_rounding(ends, checks):
                self.conclude("verified", f"operator by operator, {figure}, over {count}")
            else:
                nearest = step_of_check(pair, worst).operator
                self._conclude_end_to_end(ends, agree, f"; no one operator is past its limit, and {nearest} is nearest")

    def _is_rounding(self, ends: OutputComparison, checks: Sequence[Check]) -> bool:
        """Every operator agrees. That excuses the outputs if A is as touchy by itself, or no operator comes close."""
        failing, plain = ends.failing(), all(is_plain_rounding(check.gap, check.a_nodes) for check in checks)
        if not plain and any(gap.error > _AMPLIFIED * own for _, gap, own in failing):
            return False
        self.report.warnings += [
            f"output '{link.a.name}' differs by {amount(gap.error, None)} (largest value {gap.largest:.3g}) because "
            f"the model amplifies rounding; rounding alone moves A's own by {amount(own, None)}"
            for link, gap, own in failing
        ]
        return True

    def _blame(self, pair: Pair, finding: Finding) -> None:
        fault, rows = diagnose(pair, finding)
        link, self.report.fault = finding.check.link, fault
        where = " and ".join(f"{op} in {name}" for name, op in (("A", fault.a), ("B", fault.b)) if op)
        self.conclude("mismatch", f"the first difference is at {where or 'an input'}: {fault.description}")
        want, got = pair.comparable(link, finding.a[link.a], finding.b[link.b])
        self.report.heat_maps += heat_map(
            f"first difference: '{link.a.name}'", want, got, finding.check.tolerance, rows
        )

    def _save_repro(self, folder: Path, pair: Pair, ends: OutputComparison) -> None:
        def differ(a: Path, b: Path, inputs: Path) -> bool:
            options = VerifyOptions(inputs=inputs, rtol=self.options.rtol, atol=self.options.atol)
            job = Job(Source(a, pair.a.source.format, "a"), Source(b, pair.b.source.format, "b"), options)
            try:
                return judge(job, Path(tempfile.mkdtemp(dir=self.scratch)), lambda _: None).fault is not None
            except InvalidInputError:
                return False

        trials = self._batches(ends, everything=False)[0]
        if self.finding and len(trials) == 1:  # a model with state needs the steps before, too
            trials = [self.finding.trial]
        samples = [trial.sample for trial in trials]
        self.report.notes.append(save_repro(folder, pair, ends.inputs, samples, self.finding, self.report, differ))
