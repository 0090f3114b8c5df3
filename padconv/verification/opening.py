"""Open the two models of a job, narrowed to the signature and the sizes that the user chose."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from padconv.formats.containers.source import naming
from padconv.runtimes.process import Job
from padconv.schemas.errors import UnsupportedError
from padconv.schemas.interface import pin
from padconv.verification.matching.interface import check_mapping
from padconv.verification.matching.links import Pair
from padconv.verification.side import Side


def open_pair(job: Job, scratch: Path, announce: Callable[[Side], None]) -> Pair:
    options = job.options
    a = Side("A", job.a, options, scratch, announce, job.origin.outputs if job.origin else ())
    b = Side("B", job.b, options, scratch, announce)
    pair = Pair(a, b, strict=job.origin is not None)
    if options.signature and not any(side.signature.key == options.signature for side in (a, b)):
        side = a if a.lite else b
        with naming(side.source.label):
            side.model.choose(options.signature)  # raises, with the keys that there are
    for name, shape in options.input_shapes.items():
        if owner := _owner(pair, name):
            with naming(owner.source.label):
                pin(owner.graph, {name: shape}, owner.signature.inputs)
    check_mapping(pair, options.mapping)
    for side in (a, b):
        for port in side.inputs:
            if port.stored.kind not in "biuf":
                raise UnsupportedError(f"no samples can be made for input '{port.name}' of {side} ({port.stored})")
    return pair


def _owner(pair: Pair, name: str) -> Side | None:
    """Which model a shape is for. A conversion has checked its names, so one that A lacks went with `--outputs`."""
    for side in (pair.a,) if pair.strict else (pair.a, pair.b):
        if name in side.signature.inputs or any(port.name == name for port in side.graph.inputs):
            return side
    return None if pair.strict and name else pair.a
