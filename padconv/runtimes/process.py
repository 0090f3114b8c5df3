"""A child process for the runtimes, so that a crash or an endless loop there is only an exception here."""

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
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol, Self, TypeVar

from padconv.schemas.errors import PadconvError

# ONNX Runtime's telemetry is on by default: it uses the network, and leaves files in the home and temporary folders.
_QUIET = {"OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}

Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)


class Task(Protocol[Result_co]):
    """Work for the child. It is pickled on the way there, as its messages and its result are on the way back."""

    def run(self, scratch: Path, send: Callable[[Any], None]) -> Result_co: ...


@dataclass(frozen=True)
class Done:
    result: Any


class Crashed(Exception):
    """The child died. The text names the signal or the exit status."""


class TimedOut(Exception):
    """The child was stopped at its time limit."""


class Worker:
    """A context manager. The child starts at once, and imports the runtimes and `preload` while the caller goes on.

    When the context ends, the child has exited and holds no file.
    """

    def __init__(self, preload: Sequence[str] = ()) -> None:
        self.preload = preload
        self.process: subprocess.Popen[bytes] | None = None
        self.closed = False

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self.closed = True
        self.stop()

    def _start(self) -> subprocess.Popen[bytes]:
        self.scratch = tempfile.TemporaryDirectory(prefix="padconv-", ignore_cleanup_errors=True)
        # The child finds every module where this process does, and none in the working folder that it does not.
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "padconv.runtimes.worker", self.scratch.name, *self.preload],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**_QUIET, **environment},
        )
        self.messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_relay, args=(self.process.stdout, self.messages), daemon=True).start()
        return self.process

    def stop(self) -> int:
        """End the child and wait until it is gone, so that its files can be renamed or deleted on Windows too."""
        process, self.process = self.process, None
        if process is None:
            return 0
        process.kill()
        status = process.wait()
        with contextlib.suppress(OSError):  # it died before it read its task
            assert process.stdin is not None
            process.stdin.close()
        self.scratch.cleanup()
        return status

    def call(self, task: Task[Result], timeout: float, receive: Callable[[Any], None] = lambda _: None) -> Result:
        """The task's result. `receive` gets what it sends meanwhile. After a crash, the next call has a new child."""
        if self.closed:
            raise PadconvError("the runtimes were stopped")
        process = self.process or self._start()
        assert process.stdin is not None
        with contextlib.suppress(OSError):  # a child that is dead already is reported below
            pickle.dump(task, process.stdin)
            process.stdin.flush()
        deadline = time.monotonic() + timeout
        while True:
            try:
                message = self.messages.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                self.stop()
                raise TimedOut from None
            if message is None:
                raise Crashed(_cause(self.stop()))
            if isinstance(message, PadconvError):
                raise message
            if isinstance(message, Done):
                result: Result = message.result
                return result
            receive(message)


def _relay(pipe: IO[bytes], messages: queue.SimpleQueue[Any]) -> None:
    with pipe, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(pipe))
    messages.put(None)


def _cause(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    return signal.strsignal(-status) or f"signal {-status}"
