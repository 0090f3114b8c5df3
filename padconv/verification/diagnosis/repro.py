"""`--save-repro`: save two models that differ, and their inputs. `docs/reports.md` has the format."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from padconv.formats.samples import write_sample
from padconv.formats.staging import check_writable, staged, writing
from padconv.runtimes.copies import rewired
from padconv.runtimes.dataflow import Part
from padconv.runtimes.session import Values
from padconv.runtimes.unrounding import with_float_layers
from padconv.schemas.graph import Graph, Tensor
from padconv.schemas.report import Report
from padconv.verification.checks.examination import Examination
from padconv.verification.checks.segment_runs import Run
from padconv.verification.models import ComparedModel

FORMAT_VERSION = 1


def _part(model: ComparedModel, part: Part, names: Mapping[Tensor, str], end: Tensor, values: Values) -> Graph | None:
    """Return one side of a segment with its inputs named as given, or None if it takes a tensor that has no match."""
    if not part.nodes or any(tensor not in names and tensor in model.flow.sources for tensor in part.starts):
        return None
    ports = {t: Tensor.constant(values[t], name=t.name) for t in part.starts if t not in names}
    for tensor in (*names, end):
        value, name = values[tensor], names.get(tensor, tensor.name)
        dtype = tensor.dtype if model.lite else value.dtype
        ports[tensor] = replace(tensor, name=name, shape=value.shape, ranked=True, dtype=dtype)
    return with_float_layers(rewired(Graph(list(names), part.nodes, [end]), ports))


def _write_segment(run: Run, a: Path, b: Path, feeds: Path) -> bool:
    pair, segment, end = run.comparison.pair, run.segment, run.comparison.link
    a_part = _part(pair.a, segment.a, {link.a: link.a.name for link in run.starts}, end.a, run.a)
    b_part = _part(pair.b, segment.b, {link.b: link.a.name for link in run.starts}, end.b, run.b)
    if a_part is None or b_part is None:
        return False
    pair.a.runner.write(a_part, a)
    pair.b.runner.write(b_part, b)
    write_sample(feeds, {link.a.name: run.a[link.a] for link in run.starts})
    return True


def save_repro(
    folder: Path, examination: Examination, report: Report, differ: Callable[[Path, Path, Path], bool]
) -> str:
    """Save the failing segment if `differ` confirms it, or else the whole models. Returns a note for the user."""
    pair, inputs, run = examination.pair, examination.inputs, examination.fault and examination.fault.run
    trials = examination.failing_calls or (examination.ordinary if pair.stateful or not run else [run.trial])
    samples = [trial.sample for trial in trials if trial.shapes == trials[0].shapes]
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
        if not (run and _write_segment(run, a, b, feeds) and differ(a, b, feeds)):
            for model, path in ((pair.a, a), (pair.b, b)):
                model.runner.write(model.graph, path, model.model.metadata)
            write_sample(feeds, sample)
        content = {"format_version": FORMAT_VERSION, "a": names[0], "b": names[1], "inputs": feeds.name}
        record.write_text(json.dumps({**content, "model_inputs": whole.name, "report": report.to_dict()}, indent=2))
    return (
        f"to see it again, run: padconv verify {folder / names[0]} {folder / names[1]} --inputs {folder / feeds.name}"
    )
