"""What `padconv inspect --target` adds: how the target's engine fares with a model, or with its conversion."""

from __future__ import annotations

from padconv.formats.containers.source import Source, scratch_folder
from padconv.schemas.errors import MismatchError, UnsupportedError
from padconv.schemas.options import TARGETS, ConvertOptions, VerifyOptions
from padconv.schemas.report import Report
from padconv.schemas.target_report import TargetInspection
from padconv.verification.job import Child, Job
from padconv.workflows.convert import convert_file


def inspect_target(source: Source, options: ConvertOptions) -> TargetInspection:
    """A model of the engine's format is run as it is. One of the other format is converted, and the result dropped."""
    assert options.target is not None
    converted = source.format != TARGETS[options.target]
    try:
        report = _verify(source, options, converted)
    except UnsupportedError as error:
        return TargetInspection(options.target, converted, "unsupported", str(error), None)
    return TargetInspection(options.target, converted, report.verdict, report.summary, report.target)


def _verify(source: Source, options: ConvertOptions, converted: bool) -> Report:
    check = VerifyOptions(
        samples=1,
        input_shapes=options.input_shapes,
        dims=options.dims,
        signature=options.signature,
        target=options.target,
    )
    if not converted:
        with Child(None) as child:
            return child.run(Job(source, source, check))
    with scratch_folder() as scratch:
        output = scratch / f"converted.{TARGETS[str(options.target)]}"
        try:
            report = convert_file(source, output, options, check).report
        except MismatchError as error:
            report = error.report
    assert report is not None
    return report
