"""Plan and run the conversions of one command: a model, each of its signatures, a bundle's members, or a folder."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from padconv.formats.containers.sniff import SAVED_MODEL
from padconv.formats.source import Source, choose_member, open_all
from padconv.runtimes.pool import map_on_workers, usable_cores
from padconv.runtimes.process import Crashed, Worker
from padconv.schemas.errors import (
    InternalError,
    InvalidInputError,
    MismatchError,
    OutOfMemoryError,
    PadconvError,
    detecting_out_of_memory,
    naming,
    owning_bugs,
)
from padconv.schemas.model import Format, other
from padconv.schemas.names import listed
from padconv.schemas.options import ConvertOptions, VerifyOptions
from padconv.schemas.report import Conversion, Report
from padconv.schemas.settings import Settings
from padconv.workflows import paths
from padconv.workflows.configuration import Configuration, with_config
from padconv.workflows.convert import convert_file
from padconv.workflows.draft import Progress
from padconv.workflows.overwriting import Overwrite, check_output
from padconv.workflows.verify import report_of_error


@dataclass(frozen=True)
class Request:
    """A file or a folder to convert. For a file of a folder, it is also the task that a worker process runs."""

    kind: Format  # of the source models
    model: Path
    output: Path | None
    overwrite: Overwrite
    settings: Settings
    in_folder: bool = False
    output_is_folder: bool = False  # the model's file goes into `output`, which is created if need be

    def run(self, scratch: Path, send: Callable[[object], None]) -> list[Conversion | Failure]:
        return _attempt(self)


def request_for(model: Path, configuration: Configuration) -> Request:
    """Return the request for a file that the command line names."""
    assert configuration.converts is not None
    settings = configuration.for_models(model)
    output = settings.files.output
    request = Request(configuration.converts, model, output, Overwrite.of(settings.files.force, output), settings)
    if output is None or configuration.flags.get("output") is not None:
        return request
    # Whoever runs the command may never have read padconv.toml, so its `output` replaces only padconv's own files.
    overwrite = request.overwrite.for_derived_name()
    return replace(request, overwrite=overwrite, output_is_folder=not paths.is_named_as_model(output))


@dataclass(frozen=True)
class Failure:
    """A conversion that wrote nothing. It is a result and not an exception, so that the other models still convert."""

    source: str
    error: PadconvError

    @property
    def report(self) -> Report:
        found = self.error.report if isinstance(self.error, MismatchError) else None
        return report_of_error(self.source, "", self.error) if found is None else found


@dataclass(frozen=True)
class PlannedConversion:
    source: Source
    output: Path
    overwrite: Overwrite
    options: ConvertOptions
    check: VerifyOptions | None
    config: Path | None

    def attempt(self, progress: Progress | None = None) -> Conversion | Failure:
        try:
            with _naming_failures(self.source.label):
                conversion = convert_file(self.source, self.output, self.options, self.check, progress, self.overwrite)
        except PadconvError as error:
            error.args = (with_config(str(error), self.config),)
            return Failure(self.source.label, error)
        if conversion.report is not None:
            conversion.report.summary = with_config(conversion.report.summary, self.config)
        elif self.config is not None:
            conversion.notes.append(f"options were taken from {self.config}")
        return conversion


@contextmanager
def _naming_failures(label: str) -> Iterator[None]:
    """Put the model's name on the errors that may lack it: a lack of memory, and a bug."""
    with naming(label, only=(OutOfMemoryError, InternalError)), detecting_out_of_memory():
        yield


@contextmanager
def planned(request: Request) -> Iterator[PlannedConversion | list[PlannedConversion]]:
    """Yield the conversion of one file, or a list for a bundle or several signatures. The output paths are checked.

    A bundle's members stay unpacked while the context lasts.
    """
    member = request.settings.files.member
    with owning_bugs(), open_all(request.model) as sources:
        if "" in sources or member is not None:
            with naming(str(request.model)):
                source = choose_member(sources, member)
            paths.check_format(source, request.kind)
            output = default = paths.default_output(request.model, source)
            if request.output is not None:
                output = request.output / default.name if request.output_is_folder else request.output
            plan = _by_signature(request, source, output)
            many, new_folders = len(plan) > 1, [output] if request.output_is_folder else []
        else:
            members = _member_outputs(request, sources)
            plan = [each for source, output in members for each in _by_signature(request, source, output)]
            many, new_folders = True, [output for _, output in members if output != request.output]
        paths.check_distinct([each.output for each in plan], request.model)
        _check_c_arrays([each.options for each in plan], request.model)
        with paths.folders_for(new_folders):
            for each in plan:
                check_output(each.output, each.overwrite, request.model)
            yield plan if many else plan[0]


def _check_c_arrays(options: Iterable[ConvertOptions], model: Path) -> None:
    headers = [os.path.realpath(each.c_array.parent / each.c_array.stem).casefold() for each in options if each.c_array]
    if len(set(headers)) < len(headers):
        advice = "convert one at a time, or give each its own c-array in padconv.toml"
        raise InvalidInputError(f"{model}: several models would be written to one --c-array file; {advice}")


def _by_signature(request: Request, source: Source, output: Path) -> list[PlannedConversion]:
    """Plan a file for each signature, if the model has several and the user chose none."""
    options, check, derived = request.settings.convert, request.settings.check, request.overwrite.for_derived_name()
    config = request.settings.config
    keys = source.signature_keys() if options.signature is None else []
    if len(keys) < 2:
        overwrite = request.overwrite if output == request.output else derived
        return [PlannedConversion(source, output, overwrite, options, check, config)]
    if output.is_dir():
        output = output / paths.default_output(request.model, source).name
    plan = []
    for key in keys:
        path = paths.with_signature(output, key)
        if request.in_folder and paths.with_signature(request.model, key).exists():
            raise paths.name_clash(request.model, path)
        own_check = check and replace(check, signature=key)
        plan.append(PlannedConversion(source, path, derived, replace(options, signature=key), own_check, config))
    return plan


def _member_outputs(request: Request, sources: Mapping[str, Source]) -> list[tuple[Source, Path]]:
    bundle, output, kind = request.model, request.output, other(request.kind)
    members = {name: source for name, source in sources.items() if source.format == request.kind}
    if not members:
        paths.check_format(next(iter(sources.values())), request.kind)
    if output is not None and paths.is_named_as_model(output, kind) and not output.is_dir():
        if len(members) > 1:
            advice = f"name a folder with -o, or pass --member with one of: {listed(members)}"
            raise InvalidInputError(f"{bundle}: the bundle holds several models; {advice}")
        return [(source, output) for source in members.values()]
    folder = output or bundle.with_name(bundle.stem if bundle.suffix else f"{bundle.name}_{kind}")
    return [(source, folder / paths.renamed(Path(name), kind)) for name, source in members.items()]


def convert_folder(folder: Path, configuration: Configuration) -> Iterator[Conversion | Failure]:
    """Yield the result for each model in a folder, in order. Each goes beside its source, or to its place below -o."""
    kind, files = configuration.converts, configuration.for_folder()
    assert kind is not None
    models = paths.model_files(folder, kind)
    if not models:
        if (folder / "saved_model.pb").exists():
            raise InvalidInputError(f"{folder}: {SAVED_MODEL}")
        raise InvalidInputError(f"{folder}: this is a folder with no .{kind} file; name a model file")
    if files.member is not None:
        raise InvalidInputError(f"{folder}: this is a folder, not a bundle; leave out --member")
    if files.output is not None and paths.is_named_as_model(files.output) and not files.output.is_dir():
        raise InvalidInputError(f"{folder}: this is a folder, so -o has to name a folder too")
    requests = [_request_in_folder(model, folder, files.output, configuration) for model in models]
    outputs = [each.output or paths.renamed(each.model, other(kind)) for each in requests]
    paths.check_distinct(outputs, folder)
    _check_c_arrays([each.settings.convert for each in requests], folder)
    jobs = min(files.jobs or usable_cores(), len(requests))
    with paths.folders_for(outputs):
        for results in map(_attempt, requests) if jobs == 1 else map_on_workers(_attempt_in, requests, _worker, jobs):
            yield from results


def _request_in_folder(model: Path, folder: Path, output_folder: Path | None, configuration: Configuration) -> Request:
    request = request_for(model, configuration)
    output, kind = configuration.own_output(model), other(request.kind)
    if output is None:
        output = output_folder and paths.renamed(output_folder / model.relative_to(folder), kind)
    elif not paths.is_named_as_model(output):
        output = paths.renamed(output / model.name, kind)
    overwrite = request.overwrite.for_derived_name()
    return replace(request, output=output, overwrite=overwrite, in_folder=True, output_is_folder=False)


def _attempt(request: Request) -> list[Conversion | Failure]:
    try:
        with _naming_failures(str(request.model)), planned(request) as plan:
            return [each.attempt() for each in (plan if isinstance(plan, list) else [plan])]
    except PadconvError as error:
        return [Failure(str(request.model), error)]


def _worker() -> Worker:
    return Worker([__name__], runtimes=False)


def _attempt_in(worker: Worker, request: Request) -> list[Conversion | Failure]:
    """If the worker dies, only this model fails. The next one gets a new process."""
    try:
        with _naming_failures(str(request.model)):
            try:
                return worker.call(request, None)
            except Crashed as crash:
                raise InternalError.of(crash) from crash
    except PadconvError as error:
        return [Failure(str(request.model), error)]
