"""Run a file on its target's engine, and add what that shows to the evidence."""

from __future__ import annotations

from pathlib import Path

from padconv.formats import op_roles
from padconv.reports.target import placement
from padconv.runtimes.engines.base import EngineMissing, Facts
from padconv.runtimes.engines.catalogue import ENGINES
from padconv.runtimes.engines.process import EngineProcess, EngineTimeout
from padconv.runtimes.engines.runner import EngineRunner
from padconv.runtimes.session import RunError, Values
from padconv.schemas.errors import InvalidInputError, UnsupportedError
from padconv.schemas.graph import Tensor
from padconv.schemas.target_report import TargetOperator, TargetReport
from padconv.verification.compare.outputs import OutputComparison
from padconv.verification.evidence import Evidence
from padconv.verification.matching.links import Pair
from padconv.verification.models import ComparedModel
from padconv.verification.target.blockers import find_blockers
from padconv.verification.target.float16 import check_float16
from padconv.verification.target.results import ResultCheck
from padconv.verification.target.subject import Subject

_LAST_WORD = 1.0  # seconds kept from the time limit, in which to say that the engine used it up
_OVERFLOW = "; int8 weights overflow on x86 processors without VNNI, so convert without --qdq-type"


def check_target(outputs: OutputComparison, evidence: Evidence, scratch: Path, seconds: float) -> TargetReport | None:
    """None if the engine could not be asked, which is then a doubt. Raises UnsupportedError if it refuses the file."""
    target = outputs.pair.options.target
    assert target is not None
    check = _Check(target, outputs, evidence)
    with EngineProcess(seconds - _LAST_WORD, scratch) as process:
        try:
            return check.run(process, scratch)
        except EngineMissing as error:
            evidence.doubts.append(f"{check.model} was not run on {check.title}: {error}")
        except RunError as error:  # of the usual runtime; the engine's own are refusals
            evidence.doubts.append(f"{check.model} could not be compared on {check.title}: {error}")
        except EngineTimeout:
            limit = f"the time limit of {outputs.pair.options.timeout:g} s"
            evidence.doubts.append(f"{limit} passed while running {check.model} on {check.title}; raise --timeout")
    return None


def _model_for(pair: Pair, target: str) -> ComparedModel:
    for model in (pair.b, pair.a):
        if model.source.format == ENGINES[target].format:
            return model
    raise InvalidInputError(f"--target {target} runs {ENGINES[target].format} files, and neither model is one")


def _is_dynamic(tensor: Tensor, first_axis: int = 0) -> bool:
    return not all(isinstance(size, int) for size in tensor.shape[first_axis:])


def _pinning(inputs: list[Tensor]) -> str:
    shapes = {t.name: ",".join(str(n) if isinstance(n, int) else "N" for n in t.shape) for t in inputs}
    return " ".join(f"--input-shape {t.name}:{shapes[t.name]}" for t in inputs if _is_dynamic(t))


def _has_int8_weights(subject: Subject, fault: TargetOperator | None) -> bool:
    nodes = [node for node in subject.engine.file_graph.nodes if fault and node.output.name == fault.tensor]
    unpackers = [op_roles.weights_input(node).producer for node in nodes]
    return any(node is not None and node.input(0).dtype == "int8" for node in unpackers)


class _Check:
    def __init__(self, target: str, outputs: OutputComparison, evidence: Evidence) -> None:
        self.target, self.title = target, ENGINES[target].title
        self.outputs, self.pair, self.evidence = outputs, outputs.pair, evidence
        self.model = _model_for(self.pair, target)

    def run(self, process: EngineProcess, scratch: Path) -> TargetReport:
        subject = self._subject(process, scratch)
        engine = subject.engine
        process.require(self.target)
        try:
            found = engine.run(subject.samples)
            facts = engine.engine_facts()
        except RunError as error:
            raise self._refusal(subject, error) from error
        report = self._report(subject, facts)
        self._judge(subject, found, report)
        if facts.has_float16 is not None and not self.evidence.differences:
            half = EngineRunner(subject.model, scratch, process, "gpu-fp16") if facts.has_float16 else None
            report.float16 = check_float16(subject, half, found)
            if not report.float16.safe:
                self.evidence.gaps.append(report.float16.summary)
        return report

    def _subject(self, process: EngineProcess, scratch: Path) -> Subject:
        model = self.model
        engine = EngineRunner(model, scratch, process, self.target)
        samples, wanted = self._samples(engine)
        if model.is_unrounded and not model.lite:
            # The usual check may have left out the rounding that the file spells out. The engine does not.
            model = ComparedModel(model.name, model.source, model.source.read(), None)
            model.attach_runner(scratch, self.pair.options.tflite_runtime, lambda _: None)
            inputs = {tensor.name: tensor for tensor in model.inputs}
            samples = [{inputs[tensor.name]: x for tensor, x in sample.items()} for sample in samples]
            engine, wanted = EngineRunner(model, scratch, process, self.target), model.runner.run(samples)
        return Subject(self.pair, model, engine, samples, wanted)

    def _samples(self, engine: EngineRunner) -> tuple[list[Values], list[Values]]:
        """Inputs, and the usual runtime's outputs. TFLite's engines resize nothing, so a dynamic batch stays 1."""
        is_b = self.model is self.pair.b
        trials = [
            (feeds, trial.b if is_b else trial.a)
            for feeds, trial in zip(self.outputs.feeds(self.model), self.outputs.trials)
        ]
        inputs = engine.file_graph.inputs
        if self.model.lite and any(map(_is_dynamic, inputs)):
            stored = {t.name: tuple(n if isinstance(n, int) else 1 for n in t.shape) for t in inputs}
            trials = [each for each in trials if all(x.shape == stored[t.name] for t, x in each[0].items())]
            if not trials or any(_is_dynamic(tensor, first_axis=1) for tensor in inputs):
                raise UnsupportedError(
                    f"{self.model}: {self.title} needs fixed sizes; convert the source with {_pinning(inputs)}"
                )
        return [feeds for feeds, _ in trials], [wanted for _, wanted in trials]

    def _refusal(self, subject: Subject, error: RunError) -> UnsupportedError:
        listing = UnsupportedError.listing(find_blockers(subject))
        flags = _pinning(subject.engine.file_graph.inputs)
        if self.pair.origin is None:
            cure = f"convert the source with --target {self.target} {flags}".rstrip()
        elif flags:
            cure = f"pin the dynamic sizes with {flags}"
        else:
            cure = "replace that part of the source, or end the model before it with --outputs"
        cause = listing if listing.blockers else error
        return UnsupportedError(f"{self.title} cannot run {self.model}: {cause}; {cure}", listing.blockers)

    def _report(self, subject: Subject, facts: Facts) -> TargetReport:
        graph = subject.engine.file_graph
        report = TargetReport(self.target, self.title, facts.version, len(graph.nodes), arena_bytes=facts.arena_bytes)
        if facts.arena_bytes is not None:
            report.resolver = sorted({node.op for node in graph.walk()})
        if facts.placement is not None:
            reasons = facts.placement.reasons
            left = [node for node in graph.nodes if node.outputs and node.output.name in reasons]
            report.accelerated = max(report.operators - facts.placement.on_cpu, 0)
            report.on_cpu = [subject.operator(node, reasons[node.output.name]) for node in left]
            if facts.placement.on_cpu:
                self.evidence.gaps.append(placement(report))
        return report

    def _judge(self, subject: Subject, found: list[Values], report: TargetReport) -> None:
        decisions = any(subject.wanted[0][tensor].dtype.kind != "f" for tensor in subject.outputs)
        outcome = ResultCheck(subject, found).judge(outputs_prove_little=decisions or bool(self.outputs.constant()))
        report.summary, report.fault = outcome.summary, outcome.fault
        if self.model.lite and any(map(_is_dynamic, subject.engine.file_graph.inputs)):
            report.summary += ", at a batch of 1 only"
        self.evidence.warnings += [f"on {self.title}, {warning}" for warning in outcome.warnings]
        if outcome.wrong:
            hint = _OVERFLOW if self.target == "openvino" and _has_int8_weights(subject, outcome.fault) else ""
            self.evidence.differences.append(f"{self.model} is wrong on {self.title}: {outcome.summary}{hint}")
        elif outcome.doubtful:
            self.evidence.doubts.append(f"on {self.title}, {outcome.summary}")
