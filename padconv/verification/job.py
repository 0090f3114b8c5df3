"""A request to compare two files, and the child process that answers it. This is all that the caller imports."""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from padconv.runtimes.process import VERIFIER, Crashed, TimedOut, Worker
from padconv.schemas.errors import OutOfMemoryError
from padconv.schemas.report import Report
from padconv.verification.request import Request, Stage

_MOST_CRASHES = 12  # after each of which the check starts again


class Job(Request):
    def run(self, scratch: Path, send: Callable[[Stage], None]) -> Report:
        from padconv.verification.verify import judge  # only the child needs it

        gc.collect()  # the graphs of an earlier job hold cycles, which keep their files mapped
        return judge(self, scratch, send)


class Child(Worker):
    def __init__(self, progress: Callable[[str, float], None] | None) -> None:
        super().__init__(preload=[VERIFIER])
        self.progress = progress

    def run(self, job: Job) -> Report:
        blank = Report(job.a.label, job.b.label)
        stage = Stage("starting", 0, blank, blank)

        def advance(to: Stage) -> None:
            nonlocal stage
            stage = to
            if self.progress:
                self.progress("verifying", stage.share)

        limit = job.options.timeout
        try:
            return self.call(job, limit, advance)
        except Crashed as crash:
            if stage.sizes not in (None, *job.crashed_at) and len(job.crashed_at) < _MOST_CRASHES:
                return self.run(replace(job, crashed_at=(*job.crashed_at, stage.sizes or ())))
            return _cut_short(stage.if_crashed, f"the runtime crashed ({crash}) while {stage.doing}")
        except OutOfMemoryError as error:
            if stage.if_late.verdict == "mismatch":  # found before memory ran out
                return _cut_short(stage.if_late, str(error))
            return replace(stage.if_late, verdict="unverified", summary=f"while {stage.doing}: {error}")
        except TimedOut:
            cause = f"the time limit of {limit:g} s passed while {stage.doing}; raise --timeout"
            return _cut_short(stage.if_late, cause)


def _cut_short(report: Report, cause: str) -> Report:
    """Return the report of a check that did not end. It is unverified, unless it had found a mismatch."""
    if report.verdict == "mismatch" and report.summary:
        report.warnings.append(cause)
        return report
    return replace(report, verdict="mismatch" if report.verdict == "mismatch" else "unverified", summary=cause)
