"""`padconv tflite2onnx` and `padconv onnx2tflite`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from padconv.cli import flags
from padconv.cli.terminal import complain, emit_json, error_content, progress_bar, say
from padconv.reports.text import conversion_lines
from padconv.schemas.errors import PadconvError
from padconv.schemas.options import ConvertOptions, VerifyOptions

if TYPE_CHECKING:
    from padconv.formats.containers.source import Source
    from padconv.schemas.model import Format
    from padconv.schemas.report import Conversion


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
    flags.shape_flag,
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
)
_last_flags = flags.together(
    click.option("--no-verify", is_flag=True, help="Write the file without running it."),
    flags.runtime_flags,
    flags.json_flag,
    flags.debug_flag,
)


@click.command(epilog="\b\nExample:\n  padconv tflite2onnx model.tflite --layout nchw -o model.onnx")
@_first_flags
@flags.signature_flag
@click.option("--opset", type=int, help="13 or later (default: the lowest from 18 up that the model needs).")
@click.option(
    "--qdq-type", type=click.Choice(["uint8", "int8"]), default="uint8", help="For 8-bit tensors (default: uint8)."
)
@click.option("--dequantize", is_flag=True, help="Write a quantised model as a plain float one.")
@_last_flags
def tflite2onnx(**arguments: Any) -> int:
    """Convert a TFLite model to ONNX, and verify it."""
    return _convert("tflite", **arguments)


@click.command(epilog="\b\nExample:\n  padconv onnx2tflite model.onnx --input-shape images:1,3,224,224")
@_first_flags
@click.option("--fp16", is_flag=True, help="Store float weights as float16.")
@_last_flags
def onnx2tflite(**arguments: Any) -> int:
    """Convert an ONNX model to TFLite, and verify it."""
    return _convert("onnx", **arguments)


def _convert(
    kind: Format,
    model: Path,
    output: Path | None,
    force: bool,
    member: str | None,
    no_verify: bool,
    inputs: Path | None,
    tflite_runtime: str,
    timeout: float,
    as_json: bool,
    **chosen: Any,
) -> int:
    from padconv.formats.containers.source import open_all, open_one
    from padconv.schemas.report import worst
    from padconv.workflows.convert import bundle_targets, check_format, choose_target, convert_file

    options = ConvertOptions(**chosen)
    check = None if no_verify else VerifyOptions(inputs=inputs, tflite_runtime=tflite_runtime, timeout=timeout)

    def one(source: Source, target: Path) -> Conversion:
        with progress_bar() as progress:
            conversion = convert_file(source, target, options, check, progress)
        if not as_json:
            say(*conversion_lines(conversion))
        return conversion

    def one_of_many(source: Source, target: Path) -> dict[str, Any]:
        try:
            return one(source, target).to_dict()
        except PadconvError as error:
            complain(str(error))
            return {"source": source.label, **error_content(error)}

    with open_all(model) as sources:
        if "" in sources or member is not None:
            with open_one(model, member) as source:
                check_format(source, kind)
                result = one(source, choose_target(model, source, output, force)).to_dict()
        else:
            with bundle_targets(model, sources, kind, output, force) as targets:
                results = [one_of_many(source, target) for source, target in targets]
            result = {"exit_code": worst(each["exit_code"] for each in results), "conversions": results}
    if as_json:
        emit_json(result)
    return int(result["exit_code"])
