"""Run tasks in a child process, so that a crash or an endless loop there is only an exception here.

This is the one protocol for child processes, and `worker.py` is the child's side of it. The parent writes a task and
its time limit to the child's standard input. The child answers on its standard output with any number of messages, and
then with `Done` or a `PadconvError`. All of these are pickled. When its standard input closes, the child exits.
"""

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
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol, Self, TypeVar

from padconv.formats import scratch
from padconv.runtimes.memory import out_of_memory_exit
from padconv.schemas.errors import OutOfMemoryError, PadconvError, detecting_out_of_memory, owning_bugs

VERIFIER = "padconv.verification.verify"  # the module that a child preloads to verify models
_RUNTIMES = ("onnxruntime", "ai_edge_litert.interpreter", "padconv.formats.onnx.read", "padconv.formats.tflite.read")
_PIPE_CLOSED = (EOFError, OSError, pickle.UnpicklingError)  # the last if it closes in the middle of a message
_EXIT_SECONDS = 10  # for a child that has closed its pipe to exit
_LOG_TAIL_BYTES = 1000  # how much of a dead child's output is searched for the cause
_DEFAULT_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    # Each run frees tensors that the next allocates again. With these, glibc keeps their pages and need not fault.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**27),
}
_ahead: dict[tuple[object, ...], Worker] = {}  # children that no task has yet, by what they load

Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)


class Task(Protocol[Result_co]):
    """Work for the child. `scratch` is an empty folder for this task, and `send` passes a message to the parent."""

    def run(self, scratch: Path, send: Callable[[Any], None]) -> Result_co: ...


@dataclass(frozen=True)
class Done:
    result: Any


class Crashed(Exception):
    """The child died. The text names the signal or the exit status."""


class TimedOut(Exception):
    """The child was stopped at its time limit."""


class Worker:
    """A context manager for one child process, which starts on entry and has exited when the context ends.

    While the caller goes on, the child imports the modules in `preload`, and the runtimes unless `runtimes` is false.
    """

    _folder: Path
    _messages: queue.SimpleQueue[Any]

    def __init__(self, preload: Sequence[str] = (), *, runtimes: bool = True, temporary: Path | None = None) -> None:
        self.preload = [*(_RUNTIMES if runtimes else ()), *preload]
        self.temporary = temporary  # where the child's scratch folder goes, if not into the system's temporary folder
        self.process: subprocess.Popen[bytes] | None = None
        self.closed = False
        self._lock = threading.RLock()  # in a pool, the main thread closes a worker that another thread is using

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self.closed = True
        self.stop()

    def _start(self) -> subprocess.Popen[bytes]:
        """Return the running child, after starting one if there is none."""
        with self._lock:
            if self.closed:
                raise PadconvError("the child process was stopped")
            if self.process is not None:
                return self.process
            with contextlib.suppress(KeyError):
                ahead = _ahead.pop((*self.preload, self.temporary))
                self._folder, self._messages, self.process = ahead._folder, ahead._messages, ahead._start()
                ahead.process = None
                return self.process
            self._folder = Path(tempfile.mkdtemp(prefix=scratch.PREFIX, dir=self.temporary))
            self._messages = queue.SimpleQueue()
            try:
                with detecting_out_of_memory():
                    process = self.process = _spawn(self._folder, self.preload)
                    threading.Thread(target=_relay, args=(process.stdout, self._messages), daemon=True).start()
            except BaseException:
                self.stop()
                scratch.remove(self._folder)
                raise
            return process

    def stop(self) -> tuple[int, str]:
        """Kill the child, and return its exit status and the end of its output.

        This waits until the child is gone, because Windows cannot rename or delete a file that is still open.
        """
        with self._lock:
            process, self.process = self.process, None
            if process is None:
                return 0, ""
            process.kill()
            status, output = process.wait(), b""
            with contextlib.suppress(OSError):  # it died before it read its task
                assert process.stdin is not None
                process.stdin.close()
            with contextlib.suppress(OSError), (self._folder / scratch.LOG).open("rb") as log:
                log.seek(max(log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
                output = log.read()
            scratch.remove(self._folder)
            return status, output.decode(errors="replace")

    def call(
        self, task: Task[Result], timeout: float | None, receive: Callable[[Any], None] = lambda _: None
    ) -> Result:
        """Run a task and return its result. `receive` gets the messages that the task sends meanwhile.

        Raises the task's PadconvError, or Crashed, TimedOut or OutOfMemoryError. After those three, the next call
        starts a new child.
        """
        process = self._start()
        assert process.stdin is not None
        deadline = None if timeout is None else time.monotonic() + timeout
        # The task is pickled by itself, so that the child can read it without importing its module yet.
        with contextlib.suppress(OSError):  # a child that is dead already is reported below
            pickle.dump((pickle.dumps(task), timeout), process.stdin)
            process.stdin.flush()
        while True:
            try:
                message = self._messages.get(timeout=None if deadline is None else max(deadline - time.monotonic(), 0))
            except queue.Empty:
                self.stop()
                raise TimedOut from None
            if message is None and deadline is not None and time.monotonic() > deadline:  # the child's own timer
                self.stop()
                raise TimedOut
            if isinstance(message, Done):
                result: Result = message.result
                return result
            if message is None:
                raise self._cause_of_death(process)
            if isinstance(message, OutOfMemoryError):
                self.stop()  # a failed allocation may leave a runtime, or an import, in any state
            if isinstance(message, PadconvError):
                raise message
            receive(message)

    def _cause_of_death(self, process: subprocess.Popen[bytes]) -> Exception:
        # The pipe closes just before the exit. Killing the child in between would replace its own exit status.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS)
        status, output = self.stop()
        cause = f"exit status {status}" if status >= 0 else signal.strsignal(-status) or f"signal {-status}"
        return out_of_memory_exit(status, output) or Crashed(cause)


@contextlib.contextmanager
def started_ahead(preload: Sequence[str]) -> Iterator[None]:
    """Start a child now, for the first Worker with this `preload` to take over. If that fails, it starts its own."""
    worker = Worker(preload)
    try:
        with contextlib.suppress(PadconvError, OSError):
            _ahead[*worker.preload, None] = worker.__enter__()
        yield
    finally:
        _ahead.clear()
        worker.stop()


def _spawn(folder: Path, preload: Sequence[str]) -> subprocess.Popen[bytes]:
    # With -P and this path, the child finds exactly the modules that this process does.
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    with (folder / scratch.LOG).open("wb") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "padconv.runtimes.worker", str(folder), *preload],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env={**_DEFAULT_ENVIRONMENT, **os.environ, "PYTHONPATH": search_path},
        )


def _relay(pipe: IO[bytes], messages: queue.SimpleQueue[Any]) -> None:
    """Move the child's messages into a queue, which can be read with a time limit. None marks the end of the pipe."""
    with pipe:
        try:
            with detecting_out_of_memory(), owning_bugs(), contextlib.suppress(*_PIPE_CLOSED):
                while True:
                    messages.put(pickle.load(pipe))
        except PadconvError as error:
            messages.put(error)
    messages.put(None)
