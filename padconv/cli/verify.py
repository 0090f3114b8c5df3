"""`padconv verify`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from padconv.cli import flags
from padconv.cli.report_files import ReportFiles
from padconv.cli.terminal import emit_json, progress_bar, say
from padconv.reports.text import report_lines, tally
from padconv.schemas.options import verify_options


def _mapping(_: click.Context, __: click.Parameter, texts: Sequence[str]) -> dict[str, str]:
    if bad := [text for text in texts if "=" not in text]:
        raise click.BadParameter(f"'{bad[0]}' is not NAME_IN_A=NAME_IN_B")
    return {a: b for a, _equals, b in (text.partition("=") for text in texts)}


@click.command(
    epilog="\b\nExamples:\n  padconv verify model.tflite model.onnx --html report.html\n"
    "  padconv verify models/ --junit results.xml"
)
@click.argument("a", type=flags.PATH)
@click.argument("b", type=flags.PATH, required=False)
@click.option("--samples", type=int, metavar="N", help="How many inputs to generate (default: chosen for the model).")
@click.option("--seed", default=0, metavar="N", help="The seed of the generated inputs (default: 0).")
@flags.size_flags
@flags.target_flag("tflite", "onnx")
@click.option("--rtol", type=float, help="The error allowed, as a share of each output's largest value.")
@click.option("--atol", type=float, help="The error allowed on top of that, in real units.")
@click.option(
    "--map", "mapping", metavar="A=B", multiple=True, callback=_mapping, help="Pair an input or output. Repeatable."
)
@click.option(
    "--transposed",
    metavar="NAME",
    multiple=True,
    help="This input or output has its channels on another axis in B, though the shapes are equal. Repeatable.",
)
@flags.member_flag
@flags.signature_flag
@flags.verification_flags
@flags.jobs_flag
@click.option("--save-repro", type=flags.PATH, metavar="DIR", help="On a mismatch, save a small case here.")
@click.option("--junit", type=flags.PATH, metavar="FILE", help="Write a JUnit XML report.")
@flags.html_flag
@click.option("--markdown", type=flags.PATH, metavar="FILE", help="Write a summary in Markdown, for a CI job.")
@flags.json_flag
@flags.debug_flag
@click.pass_obj
def verify(
    settings: flags.Settings, /, a: Path, b: Path | None, member: str | None, jobs: int, as_json: bool, **chosen: Any
) -> int:
    """Check that two models give the same results.

    A and B may be of either format, from any converter. Without B, the model of the same name beside A is taken.
    A folder, or two, stands for every such pair in it.
    """
    from padconv.schemas.report import Report, worst
    from padconv.workflows.verify import compare_files, compare_pairs, find_pairs

    settings.exit_code_without_memory = 4
    options, many = verify_options({**chosen, "detail": chosen["html"] is not None}), a.is_dir()
    files = ReportFiles(chosen["junit"], chosen["html"], chosen["markdown"])
    files.check(a, b, options.inputs)
    reports: list[Report] = []
    if many:
        for report in compare_pairs(find_pairs(a, b, options.target), options, jobs, a):
            reports.append(report)
            if not as_json:
                say(*report_lines(report, brief=True))
    else:
        with progress_bar() as progress:
            reports.append(compare_files(a, b, options, member, progress))
        if not as_json:
            say(*report_lines(reports[0]))
    files.write(reports)
    code = worst(report.exit_code for report in reports)
    if as_json:
        emit_json({"exit_code": code, "reports": [r.to_dict() for r in reports]} if many else reports[0].to_dict())
    elif many:
        say(tally(reports))
    return code
