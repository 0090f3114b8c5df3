"""One conversion from file to file: read, convert, write a draft, verify it, and only then put it in place."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from padconv.formats.containers.source import Source, naming
from padconv.formats.staging import check_writable, staged, write_model, writing
from padconv.runtimes.process import Child, Job, Origin
from padconv.schemas.errors import InvalidInputError, MismatchError
from padconv.schemas.interface import listed
from padconv.schemas.model import Format
from padconv.schemas.options import ConvertOptions, VerifyOptions
from padconv.schemas.report import Conversion

Progress = Callable[[str, float], None]
_NAMES = {"tflite": "a TFLite", "onnx": "an ONNX"}
_PACKED = (".gz", ".gzip", ".zip", ".task")


def other(kind: Format) -> Format:
    return "onnx" if kind == "tflite" else "tflite"


def renamed(path: Path, kind: Format) -> Path:
    """The path with this format's suffix. Any other suffix is part of the name, as in `mobilenet_1.0_224`."""
    for known in (_PACKED, (".tflite", ".lite", ".onnx")):
        path = path.with_suffix("") if path.suffix.lower() in known else path
    return path.with_name(f"{path.name}.{kind}")


def check_format(source: Source, expected: Format) -> None:
    if source.format != expected:
        command = f"{source.format}2{expected}"
        raise InvalidInputError(f"{source.label}: this is {_NAMES[source.format]} model; use 'padconv {command}'")


def check_free(target: Path) -> None:
    if os.path.lexists(target):
        raise InvalidInputError(f"{target} exists; pass --force to replace it, or -o to name another file")


def choose_target(model: Path, source: Source, output: Path | None, force: bool) -> Path:
    target = output or renamed(model, other(source.format))
    if output is None and (member := source.label.removeprefix(str(model))):
        target = renamed(model.with_name(Path(member[1:]).name), other(source.format))
    check_writable(target, model)
    if output is None and not force:
        check_free(target)
    return target


@contextmanager
def bundle_targets(
    bundle: Path, sources: Mapping[str, Source], kind: Format, output: Path | None, force: bool
) -> Iterator[list[tuple[Source, Path]]]:
    """Where each model of a bundle goes. A folder that is made for them and stays empty is removed again."""
    members = {name: source for name, source in sources.items() if source.format == kind}
    if not members:
        check_format(next(iter(sources.values())), kind)
    if output is not None and output.suffix.lower() == f".{other(kind)}" and not output.is_dir():
        if len(members) > 1:
            raise InvalidInputError(f"{bundle}: name a folder with -o, or pass --member with one of: {listed(members)}")
        check_writable(output, bundle)
        yield [(source, output) for source in members.values()]
        return
    folder = output or bundle.with_name(bundle.stem if bundle.suffix else f"{bundle.name}_{other(kind)}")
    targets = [(source, folder / renamed(Path(name), other(kind))) for name, source in members.items()]
    if len({target for _, target in targets}) < len(targets):
        raise InvalidInputError(f"{bundle}: two members would get one name; convert each with --member and -o")
    made: list[Path] = []
    try:
        for _, target in targets:
            if output is None and not force:
                check_free(target)
            made += [parent for parent in reversed(target.parents) if not os.path.lexists(parent)]
            with writing(target):
                target.parent.mkdir(parents=True, exist_ok=True)
            check_writable(target, bundle)
        yield targets
    finally:
        for parent in reversed(made):
            with suppress(OSError):  # it holds a model
                parent.rmdir()


@contextmanager
def _without_collector() -> Iterator[None]:
    """A graph is one live web of objects: scanning it for garbage makes time grow faster than its size."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def convert_file(
    source: Source, target: Path, options: ConvertOptions, check: VerifyOptions | None, progress: Progress | None = None
) -> Conversion:
    with ExitStack() as stack:
        # Started first, the child loads the runtimes while this process converts.
        child = stack.enter_context(Child(progress)) if check else None
        draft = stack.enter_context(staged(target))
        with _without_collector(), np.errstate(all="ignore"):
            conversion, origin = _write(source, target, draft, options, progress)
        if child and check:
            check = replace(check, input_shapes=options.input_shapes, signature=options.signature)
            converted = Source(draft, other(source.format), str(target))
            conversion.report = report = child.run(Job(source, converted, check, origin))
            if report.verdict == "mismatch":
                raise MismatchError(f"{source.label}: {report.summary}; nothing was written", report)
    return conversion


def _write(
    source: Source, target: Path, draft: Path, options: ConvertOptions, progress: Progress | None
) -> tuple[Conversion, Origin]:
    from padconv.converters.ir.builder import Context
    from padconv.converters.pipeline import convert

    context = Context(progress=progress) if progress else Context()
    context.progress("reading", 0)
    model = source.read()
    check_writable(target, *model.data_files)
    with naming(source.label):
        converted = convert(model, options, context)
        context.progress("writing", 0)
        with writing(target):
            write_model(converted.model, draft)
    notes = list(context.notes)
    if context.float_operators:
        counts = ", ".join(f"{op} x{count}" for op, count in context.float_operators.items())
        notes.append(f"these have no integer kernel, and run in float: {counts}")
    notes += [f"the weights are in {p.name}; keep it beside the model" for p in draft.parent.iterdir() if p != draft]
    after = sum(1 for _ in converted.model.graph.walk())
    conversion = Conversion(source.label, target, converted.operators_before, after, notes, None)
    return conversion, Origin(tuple(options.outputs), converted.moved)
