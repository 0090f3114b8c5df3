"""`padconv tflite2onnx` and `padconv onnx2tflite`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from padconv.cli import flags
from padconv.cli.report_files import ReportFiles
from padconv.cli.terminal import complain, emit_json, error_content, progress_bar, say, show_traceback
from padconv.reports.text import conversion_lines
from padconv.schemas.errors import InvalidInputError, MismatchError
from padconv.schemas.options import CONSUMERS, IO_TYPES, QDQ_TYPES, SCHEMES, conversion_options
from padconv.schemas.report import Conversion, Report, worst

if TYPE_CHECKING:
    from padconv.schemas.model import Format
    from padconv.workflows.batch import Failure, Task


def _names(_: click.Context, __: click.Parameter, texts: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for text in texts for name in text.split(","))


def _layouts(_: click.Context, __: click.Parameter, texts: Sequence[str]) -> dict[str, str]:
    return {name: layout.lower() for name, _colon, layout in (text.rpartition(":") for text in texts)}


_first_flags = flags.together(
    click.argument("model", type=flags.PATH),
    click.option(
        "-o", "--output", type=flags.PATH, metavar="PATH", help="Where to write (default: MODEL with the other suffix)."
    ),
    click.option("--force", is_flag=True, help="Let the default output replace an existing file."),
    flags.size_flags,
    click.option(
        "--outputs", metavar="NAME,...", multiple=True, callback=_names, help="End the model at these tensors."
    ),
    click.option(
        "--layout",
        metavar="[NAME:]nchw|nhwc",
        multiple=True,
        callback=_layouts,
        help="Give all image inputs and outputs, or the named one, this layout.",
    ),
    flags.member_flag,
    click.option(
        "--for", "for_", type=click.Choice(CONSUMERS), help="Write the conventions that this package expects."
    ),
)
_quantization_flags = flags.together(
    click.option("--quantize", type=click.Choice(SCHEMES), help="Quantise a float model."),
    click.option("--calibrate", type=flags.PATH, metavar="PATH", help="Samples for int8 and int16, as for --inputs."),
    click.option(
        "--keep-float", metavar="NAME,...", multiple=True, callback=_names, help="Leave these layers in float."
    ),
    click.option("--io-type", type=click.Choice(IO_TYPES), help="The type of a quantised model's inputs and outputs."),
    click.option("--dequantize", is_flag=True, help="Write a quantised model as a plain float one."),
)
_last_flags = flags.together(
    click.option("--no-verify", is_flag=True, help="Write the file without running it."),
    flags.verification_flags,
    flags.jobs_flag,
    flags.html_flag,
    flags.json_flag,
    flags.debug_flag,
)


@click.command(epilog="\b\nExample:\n  padconv tflite2onnx model.tflite --layout nchw -o model.onnx")
@_first_flags
@flags.target_flag("onnx")
@flags.signature_flag
@click.option("--opset", type=int, help="13 or later (default: the lowest from 18 up that the model needs).")
@click.option("--qdq-type", type=click.Choice(QDQ_TYPES), default="uint8", help="For 8-bit tensors (default: uint8).")
@_quantization_flags
@_last_flags
def tflite2onnx(**arguments: Any) -> int:
    """Convert a TFLite model to ONNX, and verify it.

    MODEL may be a bundle or a folder of models.
    """
    return _convert("tflite", **arguments)


@click.command(epilog="\b\nExample:\n  padconv onnx2tflite model.onnx --input-shape images:1,3,224,224")
@_first_flags
@flags.target_flag("tflite")
@click.option("--fp16", is_flag=True, help="Store float weights as float16.")
@_quantization_flags
@_last_flags
def onnx2tflite(**arguments: Any) -> int:
    """Convert an ONNX model to TFLite, and verify it.

    MODEL may be a bundle or a folder of models.
    """
    return _convert("onnx", **arguments)


def _convert(
    kind: Format,
    model: Path,
    output: Path | None,
    force: bool,
    member: str | None,
    no_verify: bool,
    jobs: int,
    html: Path | None,
    as_json: bool,
    **chosen: Any,
) -> int:
    from padconv.workflows.batch import Request, convert_folder, planned

    if html and no_verify:
        raise InvalidInputError("--html needs verification; leave out --no-verify")
    options, check = conversion_options({**chosen, "verify": not no_verify, "detail": html is not None})
    request, files = Request(kind, model, output, force, member, options, check), ReportFiles(html=html)
    files.check(model, output, chosen["inputs"])
    if model.is_dir():
        return _show_many(convert_folder(request, jobs), files, as_json)
    with planned(request) as tasks:
        if isinstance(tasks, list):
            return _show_many(map(_attempt, tasks), files, as_json)
        result = _attempt(tasks)
    files.write(_reports([result]))
    if not isinstance(result, Conversion):
        raise result.error
    if as_json:
        emit_json(result.to_dict())
    else:
        say(*conversion_lines(result))
    return result.exit_code


def _attempt(task: Task) -> Conversion | Failure:
    with progress_bar() as progress:
        return task.attempt(progress)


def _show_many(results: Iterable[Conversion | Failure], files: ReportFiles, as_json: bool) -> int:
    """Each result is shown as it comes."""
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
    files.write(_reports(seen))
    code = worst(content["exit_code"] for content in contents)
    if as_json:
        emit_json({"exit_code": code, "conversions": contents})
    return code


def _reports(results: Iterable[Conversion | Failure]) -> list[Report]:
    """A conversion that failed its verification has a report too."""
    holders = (result if isinstance(result, Conversion) else result.error for result in results)
    return [each.report for each in holders if isinstance(each, Conversion | MismatchError) and each.report is not None]
