"""`padconv tflite2onnx` and `padconv onnx2tflite`."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import click

from padconv.cli import flags
from padconv.cli.report_files import check_reports, write_reports
from padconv.cli.terminal import complain, emit_json, error_content, progress_bar, say, show_traceback
from padconv.reports.text import conversion_lines
from padconv.schemas.option_table import OnnxToTFLiteFlags, TFLiteToOnnxFlags
from padconv.schemas.options import FileOptions
from padconv.schemas.report import Conversion, Report, worst

if TYPE_CHECKING:
    from padconv.formats.config import Config
    from padconv.schemas.model import Format
    from padconv.workflows.batch import Failure, PlannedConversion


@click.command(epilog="\b\nExample:\n  padconv tflite2onnx model.tflite --layout nchw -o model.onnx")
@click.argument("model", type=flags.PATH)
@flags.flags_of(TFLiteToOnnxFlags)
@flags.config_flags
def tflite2onnx(model: Path, as_json: bool, config: Path | None, no_config: bool, **given: object) -> int:
    """Convert a TFLite model to ONNX, and verify it.

    MODEL may be a bundle or a folder of models.
    """
    return _convert("tflite", model, TFLiteToOnnxFlags, given, flags.read_config_flags(config, no_config), as_json)


@click.command(epilog="\b\nExample:\n  padconv onnx2tflite model.onnx --input-shape images:1,3,224,224")
@click.argument("model", type=flags.PATH)
@flags.flags_of(OnnxToTFLiteFlags)
@flags.config_flags
def onnx2tflite(model: Path, as_json: bool, config: Path | None, no_config: bool, **given: object) -> int:
    """Convert an ONNX model to TFLite, and verify it.

    MODEL may be a bundle or a folder of models.
    """
    return _convert("onnx", model, OnnxToTFLiteFlags, given, flags.read_config_flags(config, no_config), as_json)


def _convert(
    kind: Format, model: Path, table: type, given: dict[str, object], config: Config | None, as_json: bool
) -> int:
    with ExitStack() as stack:
        progress = stack.enter_context(progress_bar())
        from padconv.workflows.batch import convert_folder, planned, request_for
        from padconv.workflows.configuration import Configuration

        configuration = Configuration(table, given, config, converts=kind)
        if model.is_dir():
            files = configuration.for_folder()
            check_reports(files, model, files.output, *configuration.named_files())
            return _show_many(convert_folder(model, configuration), files, as_json)
        request = request_for(model, configuration)
        files = request.settings.files
        check_reports(files, model, files.output, *configuration.named_files())
        plan = stack.enter_context(planned(request))
        if isinstance(plan, list):
            return _show_many(map(_attempt, plan), files, as_json)
        result = plan.attempt(progress)
    write_reports(files, _reports([result]))
    if not isinstance(result, Conversion):
        raise result.error
    if as_json:
        emit_json(result.to_dict())
    else:
        say(*conversion_lines(result))
    return result.exit_code


def _attempt(planned: PlannedConversion) -> Conversion | Failure:
    with progress_bar() as progress:
        return planned.attempt(progress)


def _show_many(results: Iterable[Conversion | Failure], files: FileOptions, as_json: bool) -> int:
    """Print each result as it comes, and return the worst exit code."""
    seen, contents = [], []
    for result in results:
        seen.append(result)
        if isinstance(result, Conversion):
            contents.append(result.to_dict())
            if not as_json:
                say(*conversion_lines(result))
        else:
            contents.append({"source": result.source, **error_content(result.error)})
            show_traceback(result.error)
            complain(str(result.error))
    write_reports(files, _reports(seen))
    code = worst(content["exit_code"] for content in contents)
    if as_json:
        emit_json({"exit_code": code, "conversions": contents})
    return code


def _reports(results: Iterable[Conversion | Failure]) -> list[Report]:
    """Return a report for each result that was verified or failed, so that the HTML page leaves out no failure."""
    reports = [result.report for result in results]
    return [report for report in reports if report is not None]
