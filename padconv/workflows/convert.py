"""Convert one model: read it, write a draft, verify the draft, and only then move it into place."""

from __future__ import annotations

from contextlib import ExitStack, nullcontext
from pathlib import Path

from padconv.formats.scratch import is_temporary
from padconv.formats.source import Source
from padconv.formats.staging import drafting
from padconv.schemas.errors import InvalidInputError, MismatchError, owning_bugs
from padconv.schemas.model import other
from padconv.schemas.options import ConvertOptions, VerifyOptions
from padconv.schemas.report import Conversion
from padconv.schemas.targets import TARGET_FORMATS
from padconv.verification.job import Child, Job
from padconv.verification.request import Origin
from padconv.workflows import c_array
from padconv.workflows.adapting import adapting, check_for
from padconv.workflows.draft import Progress, converting, origin_of, read_source, write_draft
from padconv.workflows.overwriting import Overwrite, check_output, place_draft


def convert_file(
    source: Source,
    output: Path,
    options: ConvertOptions,
    check: VerifyOptions | None,
    progress: Progress | None = None,
    overwrite: Overwrite = Overwrite.NAMED,
) -> Conversion:
    """Convert `source`, and verify the result unless `check` is None."""
    if options.target is not None and other(source.format) not in TARGET_FORMATS[options.target]:
        raise InvalidInputError(f"{source.label}: --target {options.target} runs this format already; use 'verify'")
    inputs, force = (options.calibrate, options.labels, check.inputs if check else None), overwrite is Overwrite.FORCED
    check_output(output, overwrite, *inputs)
    if options.c_array:
        c_array.check_paths(options.c_array, force, source.path, *inputs)
    with owning_bugs(), drafting(output) as draft:
        # The child starts first, so that it loads the runtimes while this process converts. It ends before the draft
        # is renamed, which Windows cannot do while a runtime has the file open.
        with Child(progress) if check else nullcontext() as child:
            conversion = _write_and_verify(source, output, draft, options, check, child, progress)
        report = conversion.report
        if report is not None and is_temporary(output):
            report.b = output.name
        if report is not None and report.verdict == "mismatch":
            raise MismatchError(f"{source.label}: {report.summary}; nothing was written", report)
        with c_array.drafted(draft, conversion, options, force) if options.c_array else nullcontext():
            conversion.output = place_draft(draft, output, overwrite, unverified=report is not None and not report.ok)
    if report is not None and conversion.output != output:
        report.b = str(conversion.output)
        conversion.notes.append(f"{output} was kept, because the new file is unverified; pass --force to replace it")
    return conversion


def _write_and_verify(
    source: Source,
    output: Path,
    draft: Path,
    options: ConvertOptions,
    check: VerifyOptions | None,
    child: Child | None,
    progress: Progress | None,
) -> Conversion:
    with ExitStack() as stack:
        notes = []
        if options.for_:
            adapted = stack.enter_context(adapting(source, output, options))
            source, options, notes = adapted.source, adapted.options, adapted.notes
            check = check and check_for(adapted, check)
        if options.quantize:
            from padconv.workflows.quantize import quantize_file

            conversion = quantize_file(source, output, draft, options, check, child, progress)
        else:
            conversion, origin = _write(source, output, draft, options, progress)
            if child and check:
                converted = Source(draft, other(source.format), str(output))
                conversion.report = child.run(Job(source, converted, check, origin))
    conversion.notes += notes
    return conversion


def _write(
    source: Source, output: Path, draft: Path, options: ConvertOptions, progress: Progress | None
) -> tuple[Conversion, Origin]:
    from padconv.converters import pipeline
    from padconv.converters.ir.context import Context

    context = Context(progress=progress) if progress else Context()
    with converting(source):
        imported = pipeline.import_model(read_source(source, output, context), options, context)
        model = pipeline.export_model(imported, other(source.format), options, context)
        conversion = write_draft(model, imported, source, output, draft, options, context)
    return conversion, origin_of(model, imported, options)
