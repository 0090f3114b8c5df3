"""Run a float model and a quantised one on the same samples, and report how far apart they are."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from padconv.reports.cost import decibels
from padconv.reports.text import counted
from padconv.runtimes.session import RunError
from padconv.schemas.cost import Cost, Footprint
from padconv.schemas.errors import UnsupportedError
from padconv.schemas.report import Report
from padconv.verification.cost.classes import holds_classes
from padconv.verification.cost.figures import Figures
from padconv.verification.cost.layers import layer_costs
from padconv.verification.cost.request import CostRequest
from padconv.verification.cost.streams import Streams
from padconv.verification.cost.timing import run_times
from padconv.verification.findings import Finding, difference, doubt, warning
from padconv.verification.inputs.running import Refusal, Trial
from padconv.verification.inputs.trials import Trials
from padconv.verification.matching.interface import InterfaceMismatch
from padconv.verification.matching.wiring import first_run
from padconv.verification.models import ComparedModel
from padconv.verification.opening import open_pair
from padconv.verification.pair import Pair
from padconv.verification.request import Stage
from padconv.verification.verdict import conclude

_TRACED_SAMPLES = 8  # each costs half a run of the float model for every layer


def measure(job: CostRequest, scratch: Path, send: Callable[[Stage], None]) -> Report:
    with np.errstate(all="ignore"):
        return _measure(job, scratch, send)


def _measure(job: CostRequest, scratch: Path, send: Callable[[Stage], None]) -> Report:
    report = Report(job.a.label, job.b.label)
    blank = replace(report)

    def announce(model: ComparedModel) -> None:
        send(Stage(f"running {model}", 0.5, blank, blank))

    try:
        pair = open_pair(job, scratch, announce)
        if job.origin is None and _coarseness(pair.a) > _coarseness(pair.b):
            pair = open_pair(_swapped(job), scratch, announce)
            report.a, report.b = report.b, report.a
        report.cost = _cost(job, pair, report)
    except InterfaceMismatch as error:
        return conclude(report, [difference(str(error))], False, "")
    except (UnsupportedError, Refusal) as error:
        return conclude(report, [doubt(str(error))], False, "")
    cost, strict = report.cost, job.options.strict and job.origin is None
    figure = (
        f"output '{cost.worst.name}' has an SQNR of {decibels(cost.worst.sqnr)} on {counted(cost.samples, 'sample')}"
    )
    agreement = figure if cost.min_sqnr is None else f"{figure}, and no output is below {cost.min_sqnr:g} dB"
    return conclude(report, [*_findings(cost, figure), *map(warning, report.warnings)], strict, agreement)


def _coarseness(model: ComparedModel) -> tuple[int, bool, bool]:
    """Return how coarsely a model is quantised. The finer of two models is the reference."""
    return len(model.quants), model.is_quantized, bool(model.half_tensors)


def _swapped(job: CostRequest) -> CostRequest:
    mapping = {second: first for first, second in job.options.mapping.items()}
    return replace(job, a=job.b, b=job.a, options=replace(job.options, mapping=mapping))


def _cost(job: CostRequest, pair: Pair, report: Report) -> Cost:
    search = Trials(pair)
    (inputs, outputs, batch), batches, guesses = first_run(pair, search)
    report.warnings += [finding.text for finding in guesses]
    trials: Iterable[Trial] = itertools.chain(batch, itertools.chain.from_iterable(batches))
    streams = Streams(pair, inputs, outputs, job.indices) if job.options.inputs else None
    if streams is not None and streams.applies:
        trials, outputs = streams.trials(), streams.results
    figures = {link: Figures(has_classes=holds_classes(link.a)) for link in outputs}
    traced: list[Trial] = []
    for trial in trials:
        for link, each in figures.items():
            each.add(*pair.comparable(link, trial.a[link.a], trial.b[link.b]))
        if len(traced) < _TRACED_SAMPLES and trial.shapes == (traced or [trial])[0].shapes:
            traced.append(trial)
        report.samples += 1
    report.inputs = [pair.match(link) for link in inputs]
    remarks = streams.samples if streams is not None and streams.applies else search
    report.notes += remarks.notes
    report.warnings += remarks.warnings
    costs = [each.of_output(link.a.name) for link, each in figures.items()]
    cost = Cost(report.samples, "given" if job.options.inputs else "generated", costs, [], job.options.min_sqnr)
    if job.by_layer:
        try:
            cost.layers = layer_costs(pair, inputs, list(figures), traced, job.layer_names)
        except (RunError, UnsupportedError) as error:
            report.notes.append(f"the layers' own losses could not be measured: {error}")
    if job.timed:
        times = run_times(pair, traced[0].sample, pair.feeds(inputs, traced[0].sample))
        cost.unquantized, cost.quantized = map(_footprint, (pair.a, pair.b), times)
    return cost


def _footprint(model: ComparedModel, seconds: float) -> Footprint:
    return Footprint(sum(path.stat().st_size for path in {model.source.path, *model.model.data_files}), seconds)


def _findings(cost: Cost, figure: str) -> Iterator[Finding]:
    """Every output needs the float model's shape, and an SQNR that meets the goal. `figure` describes the worst."""
    for output in (output for output in cost.outputs if output.wrong_shape):
        yield difference(
            f"quantisation changes the shape of output '{output.name}': {output.wrong_shape}; "
            "if the shape depends on the values, end the model before that point with --outputs"
        )
    if cost.min_sqnr is not None and cost.worst.sqnr < cost.min_sqnr:
        advice = "use a more precise scheme, or name the layers that lose most in --keep-float"
        if cost.data == "generated":
            advice = "these were random values, so measure it on real ones with --inputs"
        yield difference(f"{figure}, below the {cost.min_sqnr:g} dB goal (--min-sqnr sets it); {advice}")
    for output in (output for output in cost.outputs if math.isnan(output.sqnr)):
        yield doubt(
            f"the SQNR of output '{output.name}' could not be measured: the float model gives only NaN or "
            f"infinity on {counted(cost.samples, 'sample')}; pass other samples with --inputs"
        )
