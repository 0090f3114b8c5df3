"""`--save-repro`: the smallest two sub-models that still differ, and their inputs. `docs/reports.md` has the format."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from padconv.formats.samples import write_sample
from padconv.formats.staging import check_writable, staged, writing
from padconv.runtimes.runner import rewired
from padconv.runtimes.session import Values
from padconv.schemas.graph import Array, Graph, Tensor
from padconv.schemas.report import Report
from padconv.verification.compare.layerwise import Finding
from padconv.verification.matching.links import Link, Pair
from padconv.verification.models import ComparedModel

FORMAT_VERSION = 1


def _part(model: ComparedModel, starts: dict[Tensor, str], end: Tensor, values: Values) -> Graph | None:
    """The operators from `starts` to `end`, with their inputs named as given; None if they need any other."""
    ports = {t: _port(model, t, name, values[t]) for t, name in starts.items()}
    graph = rewired(model.graph, ports, list(ports.values()), [end])
    graph.nodes = [node for node in graph.needed([end]) if node.outputs]
    if not model.lite:
        end.dtype, end.shape, end.ranked = values[end].dtype, values[end].shape, True
    return graph if graph.nodes and not graph.captures() else None


def _port(model: ComparedModel, tensor: Tensor, name: str, value: Array) -> Tensor:
    return replace(
        tensor.like(), name=name, shape=value.shape, ranked=True, dtype=tensor.dtype if model.lite else value.dtype
    )


def _parts(pair: Pair, inputs: Sequence[Link], finding: Finding) -> Iterator[tuple[Graph, Graph, Values]]:
    """The failing operators alone, and then everything up to them."""
    link = finding.check.link
    nearest = [finding.links.get(tensor) for tensor in finding.check.start]
    for starts in ([k for k in nearest if k] if all(nearest) else [], inputs):
        a = _part(pair.a, {k.a: k.a.name for k in starts}, link.a, finding.a)
        b = _part(pair.b, {k.b: k.a.name for k in starts}, link.b, finding.b)
        if a and b:
            yield a, b, {k.a: finding.a[k.a] for k in starts}


def save_repro(
    folder: Path,
    pair: Pair,
    inputs: Sequence[Link],
    samples: Sequence[Values],
    finding: Finding | None,
    report: Report,
    differ: Callable[[Path, Path, Path], bool],
) -> str:
    """A smaller pair is kept only if `differ` confirms it. Returns what to tell the user."""
    names = [f"a.{pair.a.source.format}", f"b.{pair.b.source.format}"]
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    given = [pair.a.source.path, pair.b.source.path, *filter(None, [pair.options.inputs])]
    for name in (*names, "inputs.npz", "model_inputs.npz", "repro.json"):
        check_writable(folder / name, *given)
    with staged(folder / "repro.json") as record, writing(folder):
        a, b, feeds, whole = (record.with_name(name) for name in (*names, "inputs.npz", "model_inputs.npz"))
        stacked = {link.a.name: np.stack([sample[link.a] for sample in samples]) for link in inputs}
        sample = {name: stack[0] if len(stack) == 1 else stack for name, stack in stacked.items()}
        write_sample(whole, sample)
        for a_part, b_part, values in _parts(pair, inputs, finding) if finding else ():
            pair.a.runner.write(a_part, a)
            pair.b.runner.write(b_part, b)
            write_sample(feeds, {tensor.name: value for tensor, value in values.items()})
            if differ(a, b, feeds):
                break
        else:
            for model, path in ((pair.a, a), (pair.b, b)):
                model.runner.write(model.graph, path, model.model.metadata)
            write_sample(feeds, sample)
        content = {"format_version": FORMAT_VERSION, "a": names[0], "b": names[1], "inputs": feeds.name}
        record.write_text(json.dumps({**content, "model_inputs": whole.name, "report": report.to_dict()}, indent=2))
    return (
        f"to see it again, run: padconv verify {folder / names[0]} {folder / names[1]} --inputs {folder / feeds.name}"
    )
