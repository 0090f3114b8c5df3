"""`padconv verify`."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from padconv.cli import flags
from padconv.cli.terminal import emit_json, progress_bar, say
from padconv.reports.text import report_lines
from padconv.schemas.errors import InvalidInputError
from padconv.schemas.options import VerifyOptions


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
@click.option("--samples", default=VerifyOptions.samples, metavar="N", help="How many inputs to generate (default: 3).")
@click.option("--seed", default=0, metavar="N", help="The seed of the generated inputs (default: 0).")
@flags.shape_flag
@click.option("--rtol", type=float, help="The error allowed, as a share of each output's largest value.")
@click.option("--atol", type=float, help="The error allowed on top of that, in real units.")
@click.option(
    "--map", "mapping", metavar="A=B", multiple=True, callback=_mapping, help="Pair an input or output. Repeatable."
)
@flags.member_flag
@flags.signature_flag
@flags.runtime_flags
@click.option("--jobs", type=click.IntRange(1), metavar="N", help="Pairs to run at once (default: one for each core).")
@click.option("--save-repro", "repro", type=flags.PATH, metavar="DIR", help="On a mismatch, save a small case here.")
@click.option("--junit", type=flags.PATH, metavar="FILE", help="Write a JUnit XML report.")
@click.option("--html", type=flags.PATH, metavar="FILE", help="Write a self-contained page with heat maps.")
@flags.json_flag
@flags.debug_flag
@click.pass_obj
def verify(
    settings: flags.Settings,
    /,
    a: Path,
    b: Path | None,
    member: str | None,
    jobs: int | None,
    junit: Path | None,
    html: Path | None,
    as_json: bool,
    **chosen: Any,
) -> int:
    """Check that two models give the same results.

    A and B may be of either format, from any converter. Without B, the model of the same name beside A is taken.
    A folder, or two, stands for every such pair in it.
    """
    from padconv.formats.staging import write_text
    from padconv.reports.html import html_page
    from padconv.reports.junit import junit_xml
    from padconv.schemas.report import Report, worst
    from padconv.workflows.verify import compare_files, compare_pairs, find_pairs

    settings.exit_code_of_failure = 4
    options, many = VerifyOptions(detail=html is not None, **chosen), a.is_dir()
    for path in filter(None, (junit, html)):
        _check_report_path(path, [given for given in (a, b, options.inputs) if given])
    reports: list[Report] = []
    if many:
        for report in compare_pairs(find_pairs(a, b), options, jobs or _cores(), a):
            reports.append(report)
            say(*() if as_json else report_lines(report, brief=True))
    else:
        with progress_bar() as progress:
            reports.append(compare_files(a, b, options, member, progress))
        say(*() if as_json else report_lines(reports[0]))
    for target, render in ((junit, junit_xml), (html, html_page)):
        if target is not None:
            write_text(target, render(reports))
    code = worst(report.exit_code for report in reports)
    if as_json:
        emit_json({"exit_code": code, "reports": [r.to_dict() for r in reports]} if many else reports[0].to_dict())
    elif many:
        say(", ".join(f"{count} {verdict}" for verdict, count in Counter(r.verdict for r in reports).items()))
    return code


def _check_report_path(path: Path, inputs: Sequence[Path]) -> None:
    from padconv.formats.staging import check_writable
    from padconv.workflows.verify import is_named_as_model

    check_writable(path, *inputs)
    if is_named_as_model(path) or path.suffix.lower() in (".npy", ".npz"):
        raise InvalidInputError(f"{path}: a report cannot take the name of a model or a sample; choose another path")


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
