"""The group of commands, and the one place where errors become exit codes."""

from __future__ import annotations

import re
import traceback
from collections.abc import Sequence

import click

from padconv import __version__
from padconv.cli import convert, describe, verify
from padconv.cli.flags import ErrorStyle, debug_flag
from padconv.cli.terminal import complain, emit_json, error_content, say
from padconv.schemas.errors import InternalError, MismatchError, PadconvError, as_out_of_memory, one_line

INTERRUPTED = 130
_TEMPORARY = re.compile(r"[/\\](padconv-\w{8}|\.padconv-\w{12})([/\\]|$)")  # a scratch folder, or a draft's folder


@click.group(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    commands=[convert.tflite2onnx, convert.onnx2tflite, verify.verify, describe.inspect, describe.ops],
    epilog="""\b
Example:
  padconv tflite2onnx model.tflite

\b
Exit codes:
  0 verified   1 mismatch   2 bad usage or file   3 unsupported   4 could not verify   5 a bug in padconv

\b
Shell completion (or zsh_source, fish_source):
  eval "$(_PADCONV_COMPLETE=bash_source padconv)"
""",
)
@click.version_option(__version__, message="padconv %(version)s")
@debug_flag
def cli() -> None:
    """Convert models between TFLite and ONNX, and verify each conversion on both runtimes."""
    from padconv.runtimes.memory import check_memory_limit

    check_memory_limit()


def run(arguments: Sequence[str]) -> int:
    style = ErrorStyle(json="--json" in arguments)
    try:
        return int(cli.main(list(arguments), "padconv", standalone_mode=False, obj=style) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        return error.exit_code
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "padconv"
        return _fail(PadconvError(f"{one_line(error.format_message()).rstrip('.')}; see '{command} --help'"), style)
    except click.Abort:
        complain("interrupted")
        return INTERRUPTED
    except Exception as error:
        if style.debug:
            traceback.print_exc()
        return _fail(_explained(error), style)


def _explained(error: Exception) -> PadconvError:
    """Return the error to show for any exception that ends a command."""
    if shortage := as_out_of_memory(error):
        return shortage
    if isinstance(error, OSError):
        problem = f"{_file_of(error)}: {error.strerror or error}"
        return PadconvError(f"{problem}; check the disk and the permissions")
    return error if isinstance(error, PadconvError) else InternalError.of(error)


def _file_of(error: OSError) -> str:
    """Return the file to name in the message. One of padconv's temporary files is gone by now, so it is not named."""
    name = str(error.filename or "a file")
    return "a temporary file" if _TEMPORARY.search(name) else name


def _fail(error: PadconvError, style: ErrorStyle) -> int:
    if style.json:
        emit_json(error_content(error))
    complain(str(error))
    if isinstance(error, MismatchError) and error.report and not style.json:
        from padconv.reports.text import details

        say(*details(error.report), err=True)
    return error.exit_code
