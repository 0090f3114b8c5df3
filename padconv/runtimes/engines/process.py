"""An engine in a process of its own. It may crash or hang there, and the next model gets a new process."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from padconv.runtimes.engines.base import EngineMissing, Facts
from padconv.runtimes.session import LoadError, RunError
from padconv.schemas.errors import one_line
from padconv.schemas.graph import Array

_SHORTEST_LIMIT = 0.01  # seconds; the timer takes no less
_MESSAGE_LENGTH = 240


class EngineTimeout(Exception):
    """The time limit has passed, and the engine was stopped."""


class EngineProcess:
    """Holds one model at a time. `timeout` is for all that it is asked, together; `scratch` gets its files."""

    def __init__(self, timeout: float = 600, scratch: Path | None = None) -> None:
        self.deadline = time.monotonic() + timeout
        self.folder = tempfile.TemporaryDirectory(prefix="padconv-", dir=scratch, ignore_cleanup_errors=True)
        self.process: subprocess.Popen[bytes] | None = None
        self.engine = ""
        self.loaded: tuple[str, Path] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self.folder.cleanup()

    def require(self, engine: str) -> None:
        """Raises EngineMissing unless the engine, a key of `catalogue.ENGINES`, can run here."""
        self.engine = engine
        try:
            self._ask("require", None, RunError)
        except RunError as error:
            raise EngineMissing(f"the engine for {engine} does not start: {error}") from error

    def load(self, engine: str, path: Path) -> None:
        self.require(engine)
        self.loaded = None
        self._ask("load", Path(path).absolute(), LoadError)
        self.loaded = engine, path

    def run(self, feeds: Sequence[Array]) -> list[Array]:
        return list(self._ask("run", [np.asarray(feed, order="C") for feed in feeds], RunError))

    def facts(self) -> Facts:
        facts: Facts = self._ask("facts", None, LoadError)
        if facts.placement and facts.placement.on_cpu:
            with contextlib.suppress(RunError):  # the count still stands
                facts = replace(facts, placement=self._ask("probe", None, RunError) or facts.placement)
        return facts

    def _ask(self, action: str, argument: object, failure: type[RunError]) -> Any:
        process = self.process or self._start()
        assert process.stdin is not None and process.stdout is not None
        seconds = max(self.deadline - time.monotonic(), _SHORTEST_LIMIT)
        try:
            pickle.dump((action, self.engine, argument, seconds), process.stdin)
            process.stdin.flush()
            outcome, value = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self._stop()
            if time.monotonic() >= self.deadline:
                raise EngineTimeout from None
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise failure(f"it crashes ({cause})") from None
        if outcome == "missing":
            raise EngineMissing(value)
        if outcome == "failed":
            raise failure(one_line(value, _MESSAGE_LENGTH).rstrip(".") or "it gives no reason")
        return value

    def _start(self) -> subprocess.Popen[bytes]:
        log = Path(self.folder.name, "log")
        # It finds every module where this process does, and none in the working folder that this one does not.
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with log.open("wb") as file:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "padconv.runtimes.engines.host", str(log)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                env=environment,
            )
        return self.process

    def _stop(self) -> int:
        process, self.process, self.loaded = self.process, None, None
        if process is None:
            return 0
        process.kill()
        with contextlib.suppress(OSError):  # a request may be left in the pipe
            process.communicate()
        return process.wait()
