"""Keep track of which cases the samples have reached, in both models."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from padconv.runtimes.runner import Runner, forget_declared_shapes, rewired
from padconv.runtimes.session import RunError, Values
from padconv.schemas.coverage import CoverageCase, CoverageReport
from padconv.schemas.graph import ABSENT, Array, Graph, Node, SymbolicDim, Tensor
from padconv.verification.coverage.sites import Case, Site, SiteFinder, value_of
from padconv.verification.matching.links import Pair
from padconv.verification.models import ComparedModel


class ModelCoverage:
    def __init__(self, model: ComparedModel, dynamic: bool) -> None:
        self.model = model
        self.sites = SiteFinder(model.quants, dynamic).sites(model.graph, model.varying)
        self._probes: dict[object, tuple[Runner, Graph]] = {}

    def open_sites(self) -> list[Site]:
        return [site for site in self.sites if site.open]

    def observe(self, values: Values, sites: Sequence[Site] | None = None, fed_directly: bool = False) -> list[Site]:
        """Marks what these values show. Returns the sites at which they reached something new."""
        advanced = []
        for site in self.sites if sites is None else sites:
            if site.open and all(tensor in values for tensor in site.watched):
                cases = [case for case in site.cases if case.reached_in(values)]
                if [case for case in cases if self._reach(site, case, values, fed_directly)]:
                    advanced.append(site)
        return advanced

    def _reach(self, site: Site, case: Case, values: Values, fed_directly: bool) -> bool:
        new = not case.reached
        if new:
            case.reached, case.fed_directly = True, fed_directly
        if case.inner is not None and not self.model.states and any(inner.open for inner in case.inner_sites):
            with contextlib.suppress(RunError):  # what cannot be seen stays a gap
                seen = self._run_subgraph(site.node, case.inner, case.inner_sites, values)
                new |= bool(self.observe(seen, case.inner_sites, fed_directly))
        return new

    def probe(self, samples: Sequence[Values]) -> None:
        """Runs the model on these samples as far as its open sites, for as long as there are any."""
        graph, model = self.model.graph, self.model
        for run in [samples] if model.stateful else [[sample] for sample in samples]:
            if not (sites := self.open_sites()):
                return
            if graph not in self._probes:
                outputs = [*watched_by(sites, graph.inputs), *(output for output, _ in model.states.values())]
                self._add_probe(graph, replace(graph, outputs=list(dict.fromkeys(outputs))), model.runner)
            with contextlib.suppress(RunError):
                runner, probe = self._probes[graph]
                for sample, seen in zip(run, runner.run_graph(probe, run) if probe.outputs else run):
                    self.observe(sample | seen)

    def _add_probe(self, key: object, graph: Graph, runner: Runner) -> None:
        if not self.model.lite:
            forget_declared_shapes(graph.outputs)
        self._probes[key] = runner, graph

    def _run_subgraph(self, node: Node, inner: Graph, sites: Sequence[Site], outer: Values) -> Values:
        """A branch, or the first pass of a loop, as a model of its own."""
        given = {tensor: outer[tensor] for tensor in inner.captures()} | _arguments(node, inner, outer)
        if inner not in self._probes:
            ports = {tensor: self._port(tensor, value) for tensor, value in given.items()}
            runner = Runner(self.model, self.model.runner.scratch, self.model.runner.tflite_runtime)
            self._add_probe(inner, rewired(inner, ports, list(ports.values()), watched_by(sites, given)), runner)
        runner, probe = self._probes[inner]
        feeds = outer | dict(zip(probe.inputs, given.values()))
        return outer | given | (runner.run_graph(probe, [feeds])[0] if probe.outputs else {})

    def _port(self, tensor: Tensor, value: Array) -> Tensor:
        if self.model.lite:
            return tensor
        return Tensor(value.dtype, tuple(SymbolicDim() for _ in value.shape), f"{tensor.name}/given")


def watched_by(sites: Sequence[Site], known: Sequence[Tensor] | Values) -> list[Tensor]:
    return list(dict.fromkeys(tensor for site in sites for tensor in site.watched if tensor not in known))


def _arguments(node: Node, inner: Graph, outer: Values) -> Values:
    if node.op == "Loop":
        going = np.array(True) if node.input(1) is ABSENT else value_of(node.input(1), outer)
        values = [np.array(0, np.int64), going, *(value_of(tensor, outer) for tensor in node.inputs[2:])]
    else:
        values = [value_of(tensor, outer) for tensor in node.inputs[len(node.inputs) - len(inner.inputs) :]]
    if not all(isinstance(value, np.ndarray) for value in values):
        raise RunError("a subgraph takes a sequence")
    return dict(zip(inner.inputs, values))


class Coverage:
    def __init__(self, pair: Pair) -> None:
        self.pair = pair
        dynamic = all(any(port.size is None for port in model.inputs) for model in (pair.a, pair.b))
        self.a, self.b = ModelCoverage(pair.a, dynamic), ModelCoverage(pair.b, dynamic)

    def result(self, constant_outputs: Sequence[Tensor]) -> CoverageReport:
        """A conversion's own clips and branches follow from its source's, so only the source's are told."""
        varied = [tensor for tensor in self.pair.a.graph.outputs if tensor not in constant_outputs]
        report = CoverageReport(exercised=len(varied))
        report.gaps += [CoverageCase("output", "A", "", tensor.name, "a second value") for tensor in constant_outputs]
        models: dict[Literal["A", "B"], ModelCoverage] = {"A": self.a, "B": self.b}
        if self.pair.origin is not None:
            del models["B"]
        for letter, coverage in models.items():
            for node, case in _cases(coverage.sites):
                described = CoverageCase(case.kind, letter, node.op, node.label, case.text)
                report.exercised += case.reached
                if not case.reached:
                    report.gaps.append(described)
                elif case.fed_directly:
                    report.fed_directly.append(described)
        return report


def _cases(sites: Sequence[Site]) -> Iterator[tuple[Node, Case]]:
    """A subgraph that never ran stands for all that it holds."""
    for site in sites:
        for case in site.cases:
            yield site.node, case
            if case.reached:
                yield from _cases(case.inner_sites)
