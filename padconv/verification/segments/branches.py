"""Put the branches that a sample takes in place of their If operators, so that a model can be cut inside them."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from padconv.formats import op_roles
from padconv.runtimes.runner import Runner
from padconv.runtimes.session import Values
from padconv.runtimes.tracing import Excerpt
from padconv.schemas.graph import ABSENT, Graph, Node, Tensor
from padconv.verification.inputs.running import Trial
from padconv.verification.pair import Link, Pair

Taken = Mapping[Node, Graph]  # the branch that each If takes


class Path(NamedTuple):
    pair: Pair  # with the taken branches inlined
    trials: list[Trial]  # that take them
    nodes: set[Node]  # of the branches that no earlier path took


def taken_branches(runner: Runner, graph: Graph, choices: Sequence[Node], samples: Sequence[Values]) -> list[Taken]:
    """Have the runtime compute the conditions of these If operators for each sample. Raises RunError if it cannot."""
    conditions = [node.input(0) for node in choices]
    part = Graph(nodes=graph.needed(conditions), outputs=conditions)
    excerpt = Excerpt(runner, part.nodes, part.captures(), conditions)
    return [
        {node: node.attrs[op_roles.BRANCHES[node.op][not values[node.input(0)].all()]] for node in choices}
        for values in map(excerpt.run, samples)
    ]


def inlined(graph: Graph, taken: Taken) -> Graph:
    """Return a graph with each taken branch in place of its If. It shares its nodes and tensors with `graph`."""

    def copies(choice: Node, sources: Sequence[Tensor], results: Sequence[Tensor]) -> Iterator[Node]:
        for source, result in zip(sources, results):
            node = Node("Identity" if choice.op == "If" else "CAST", [source], [], name=choice.name)
            node.outputs = [result]  # set afterwards, so that the result keeps its producer
            yield from [node] * (result is not ABSENT)

    nodes: list[Node] = []
    for node in graph.nodes:
        if branch := taken.get(node):
            nodes += [*copies(node, node.inputs[1:], branch.inputs), *branch.nodes]
            nodes += copies(node, branch.outputs, node.outputs)
        else:
            nodes.append(node)
    return Graph(graph.inputs, Graph(nodes=nodes).needed(graph.outputs), graph.outputs, graph.name)


def paths(pair: Pair, inputs: Sequence[Link], trials: Sequence[Trial]) -> Iterator[Path]:
    """Yield each way through the If operators on which the trials take a new branch.

    Yields nothing if the models differ in how many branches depend on values: one may have a select in its place.
    """
    a, b = ([node for node in model.graph.nodes if node.op in op_roles.BRANCHES] for model in (pair.a, pair.b))
    by_value = [sum(node.input(0) in model.flow.varying for node in own) for model, own in ((pair.a, a), (pair.b, b))]
    branches = [branch for node in a + b for branch in node.subgraphs()]
    pending = {branch for branch in branches if any(node.op not in op_roles.PLUMBING for node in branch.nodes)}
    if not (pending and trials) or by_value[0] != by_value[1] or len(set(branches)) < len(branches) or pair.stateful:
        return
    in_a = taken_branches(pair.a.runner, pair.a.graph, a, [trial.sample for trial in trials])
    in_b = taken_branches(pair.b.runner, pair.b.graph, b, [pair.feeds(inputs, trial.sample) for trial in trials])
    for a_taken, b_taken in zip(in_a, in_b):
        if new := pending.intersection([*a_taken.values(), *b_taken.values()]):
            pending -= new
            path = copy.copy(pair)
            path.a, path.b = (m.with_graph(inlined(m.graph, t)) for m, t in ((pair.a, a_taken), (pair.b, b_taken)))
            alike = [trial for trial, *taken in zip(trials, in_a, in_b) if taken == [a_taken, b_taken]]
            yield Path(path, alike, {node for branch in new for node in branch.nodes})
