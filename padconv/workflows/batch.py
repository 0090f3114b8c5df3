"""What one converting command stands for: a model, its signatures, a bundle's members, or a folder of models."""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from padconv.formats.containers.sniff import SAVED_MODEL
from padconv.formats.containers.source import Source, choose_member, naming, open_all
from padconv.schemas.errors import InvalidInputError, PadconvError, UnsupportedError, owning_bugs
from padconv.schemas.model import Format, other
from padconv.schemas.names import listed
from padconv.schemas.options import ConvertOptions, VerifyOptions
from padconv.schemas.report import Conversion
from padconv.workflows import paths
from padconv.workflows.convert import convert_file
from padconv.workflows.draft import Progress


@dataclass(frozen=True)
class Request:
    """A converting command's arguments."""

    kind: Format  # of the models that it takes
    model: Path
    output: Path | None
    force: bool
    member: str | None
    options: ConvertOptions
    check: VerifyOptions | None

    @property
    def may_replace(self) -> bool:
        return self.force or self.output is not None


@dataclass(frozen=True)
class Failure:
    """One of several conversions that wrote nothing. It hides no other."""

    source: str
    error: PadconvError


@dataclass(frozen=True)
class Task:
    source: Source
    output: Path
    options: ConvertOptions
    check: VerifyOptions | None

    def run(self, progress: Progress | None = None) -> Conversion:
        return convert_file(self.source, self.output, self.options, self.check, progress)

    def attempt(self, progress: Progress | None = None) -> Conversion | Failure:
        try:
            return self.run(progress)
        except PadconvError as error:
            return Failure(self.source.label, error)


@contextmanager
def planned(request: Request) -> Iterator[Task | list[Task]]:
    """The conversions of one file, with their outputs checked. A bundle's members last as long as the context."""
    with owning_bugs(), open_all(request.model) as sources:
        if "" in sources or request.member is not None:
            with naming(str(request.model)):
                source = choose_member(sources, request.member)
            paths.check_format(source, request.kind)
            tasks = _signature_tasks(request, source, request.output or paths.default_output(request.model, source))
            many, new_folders = len(tasks) > 1, []
        else:
            members = _member_outputs(request, sources)
            tasks = [task for source, output in members for task in _signature_tasks(request, source, output)]
            many, new_folders = True, [output for _, output in members if output != request.output]
        paths.check_distinct([task.output for task in tasks], request.model)
        with paths.folders_for(new_folders):
            for task in tasks:
                paths.check_output(task.output, request.model, request.may_replace)
            yield tasks if many else tasks[0]


def _signature_tasks(request: Request, source: Source, output: Path) -> list[Task]:
    keys = source.signature_keys() if request.options.signature is None else []
    if len(keys) < 2:
        return [Task(source, output, request.options, request.check)]
    if output.is_dir():
        output = output / paths.default_output(request.model, source).name
    return [
        Task(
            source,
            paths.with_signature(output, key),
            replace(request.options, signature=key),
            request.check and replace(request.check, signature=key),
        )
        for key in keys
    ]


def _member_outputs(request: Request, sources: Mapping[str, Source]) -> list[tuple[Source, Path]]:
    bundle, output, kind = request.model, request.output, other(request.kind)
    members = {name: source for name, source in sources.items() if source.format == request.kind}
    if not members:
        paths.check_format(next(iter(sources.values())), request.kind)
    if output is not None and paths.is_named_as_model(output, kind) and not output.is_dir():
        if len(members) > 1:
            raise InvalidInputError(f"{bundle}: name a folder with -o, or pass --member with one of: {listed(members)}")
        return [(source, output) for source in members.values()]
    folder = output or bundle.with_name(bundle.stem if bundle.suffix else f"{bundle.name}_{kind}")
    return [(source, folder / paths.renamed(Path(name), kind)) for name, source in members.items()]


def convert_folder(request: Request, jobs: int) -> Iterator[Conversion | Failure]:
    """The result for each model in a folder, in order. Each is written beside its source, or at its place below -o."""
    folder, kind = request.model, other(request.kind)
    models = paths.model_files(folder, request.kind)
    if not models:
        if (folder / "saved_model.pb").exists():
            raise InvalidInputError(f"{folder}: {SAVED_MODEL}")
        raise InvalidInputError(f"{folder}: this is a folder with no .{request.kind} file; name a model file")
    if request.member is not None:
        raise InvalidInputError(f"{folder}: this is a folder, not a bundle; leave out --member")
    if request.output is not None and paths.is_named_as_model(request.output) and not request.output.is_dir():
        raise InvalidInputError(f"{folder}: this is a folder, so -o has to name a folder too")
    outputs = [paths.renamed((request.output or folder) / model.relative_to(folder), kind) for model in models]
    paths.check_distinct(outputs, folder)
    requests = [
        replace(request, model=model, output=output if request.output else None)
        for model, output in zip(models, outputs)
    ]
    with paths.folders_for(outputs):
        for results in _on_all_cores(requests, min(jobs, len(requests))):
            yield from results


def _attempt(request: Request) -> list[Conversion | Failure]:
    try:
        with planned(request) as tasks:
            return [task.attempt() for task in (tasks if isinstance(tasks, list) else [tasks])]
    except PadconvError as error:
        return [Failure(str(request.model), error)]
    except MemoryError:
        return [_out_of_memory(request)]


def _out_of_memory(request: Request) -> Failure:
    problem = "its process was killed or ran out of memory; convert fewer at once with --jobs"
    return Failure(str(request.model), UnsupportedError(f"{request.model}: {problem}"))


def _on_all_cores(requests: Sequence[Request], jobs: int) -> Iterator[list[Conversion | Failure]]:
    if jobs == 1:
        yield from map(_attempt, requests)
        return
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start_worker)
    try:
        for request, future in [(request, pool.submit(_attempt_in_worker, request)) for request in requests]:
            try:
                yield future.result()
            except BrokenProcessPool:
                yield [_out_of_memory(request)]
    except BaseException:
        for worker in set(multiprocessing.active_children()) - others:
            worker.terminate()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then stops the workers


def _attempt_in_worker(request: Request) -> list[Conversion | Failure]:
    """A worker that is stopped during a conversion removes its draft first."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _attempt(request)
    except KeyboardInterrupt:
        os._exit(1)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
