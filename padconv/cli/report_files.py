"""`--junit`, `--html` and `--markdown`: reports that a command writes beside what it prints."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from padconv.schemas.errors import InvalidInputError
from padconv.schemas.report import Report

_SAMPLE_SUFFIXES = (".npy", ".npz", ".pb")


@dataclass(frozen=True)
class ReportFiles:
    junit: Path | None = None
    html: Path | None = None
    markdown: Path | None = None

    def check(self, *others: Path | None) -> None:
        """Before any work is done. `others` are the files that a report must not replace."""
        from padconv.formats.staging import check_writable
        from padconv.workflows.paths import is_named_as_model

        for path in filter(None, (self.junit, self.html, self.markdown)):
            check_writable(path, *filter(None, others))
            if is_named_as_model(path) or path.suffix.lower() in _SAMPLE_SUFFIXES or path in others:
                raise InvalidInputError(f"{path}: a report cannot take the name of a model or a sample; choose another")

    def write(self, reports: Sequence[Report]) -> None:
        if not reports or self == ReportFiles():
            return
        from padconv.formats.staging import write_text
        from padconv.reports.html import html_page
        from padconv.reports.junit import junit_xml
        from padconv.reports.markdown import markdown_summary

        for path, render in ((self.junit, junit_xml), (self.html, html_page), (self.markdown, markdown_summary)):
            if path is not None:
                write_text(path, render(reports))
