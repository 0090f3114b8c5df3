"""The child process in which the runtimes run, so that a crash or an endless loop there is only a message here."""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import IO, Any, Self

from padconv.formats.containers.source import Source
from padconv.schemas.errors import PadconvError
from padconv.schemas.options import VerifyOptions
from padconv.schemas.report import Report

# ONNX Runtime's telemetry is on by default: it uses the network, and leaves files in the home and temporary folders.
_QUIET = {"OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class Origin:
    """How padconv made B from A. With it nothing is guessed, and a B that does not run is wrong."""

    outputs: tuple[str, ...] = ()
    moved: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    a: Source
    b: Source
    options: VerifyOptions
    origin: Origin | None = None


@dataclass(frozen=True)
class Stage:
    """What the child is about to do, and the report that stands if it never says more."""

    doing: str
    share: float
    if_crashed: Report
    if_late: Report


class Child:
    def __init__(self, progress: Callable[[str, float], None] | None) -> None:
        self.progress = progress
        self.process: subprocess.Popen[bytes] | None = None
        self.closed = False

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self.closed = True
        self._stop()

    def _start(self) -> None:
        self.scratch = tempfile.TemporaryDirectory(prefix="padconv-", ignore_cleanup_errors=True)
        # The child finds every module where this process does, and none in the working folder that it does not.
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "padconv.verification.worker", self.scratch.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**_QUIET, **environment},
        )
        self.messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_relay, args=(self.process.stdout, self.messages), daemon=True).start()

    def _stop(self) -> int:
        process, self.process = self.process, None
        if process is None:
            return 0
        process.kill()
        status = process.wait()
        with contextlib.suppress(OSError):  # it died before it read its job
            assert process.stdin is not None
            process.stdin.close()
        self.scratch.cleanup()
        return status

    def run(self, job: Job) -> Report:
        if self.closed:
            raise PadconvError("verification was stopped")
        if self.process is None:
            self._start()
        assert self.process is not None and self.process.stdin is not None
        with contextlib.suppress(OSError):  # a child that is dead already is reported below
            pickle.dump(job, self.process.stdin)
            self.process.stdin.flush()
        blank = Report(job.a.label, job.b.label)
        stage, deadline = Stage("starting", 0, blank, blank), time.monotonic() + job.options.timeout
        while True:
            try:
                message = self.messages.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                self._stop()
                cause = f"the time limit of {job.options.timeout:g} s passed while {stage.doing}; raise --timeout"
                return _cut_short(stage.if_late, cause)
            if message is None:
                return _cut_short(stage.if_crashed, f"the runtime crashed ({_cause(self._stop())}) while {stage.doing}")
            if isinstance(message, PadconvError):
                raise message
            if isinstance(message, Report):
                return message
            stage = message
            if self.progress:
                self.progress("verifying", stage.share)


def _relay(pipe: IO[bytes], messages: queue.SimpleQueue[Any]) -> None:
    with pipe, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(pipe))
    messages.put(None)


def _cause(status: int) -> str:
    return signal.strsignal(-status) or f"signal {-status}" if status < 0 else f"exit status {status}"


def _cut_short(report: Report, cause: str) -> Report:
    """A verdict that was reached already stands, and gains a warning."""
    if report.summary:
        report.warnings.append(cause)
    else:
        report.summary = cause
    return report
