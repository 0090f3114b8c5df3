"""The child's main program: take tasks from the parent, and answer each with its messages and then its result."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import queue
import shutil
import signal
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from padconv.runtimes.process import Done, Task
from padconv.schemas.errors import InternalError, PadconvError

_RUNTIMES = ("onnxruntime", "ai_edge_litert.interpreter", "padconv.formats.onnx.read", "padconv.formats.tflite.read")


def _listen(tasks: queue.SimpleQueue[Task[object]], scratch: Path) -> None:
    """The pipe closes when the parent dies, however it dies, and this process must not outlive it."""
    try:
        while True:
            tasks.put(pickle.load(sys.stdin.buffer))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)


def _perform(task: Task[object], scratch: Path, send: Callable[[object], None]) -> Done | PadconvError:
    try:
        with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
            return Done(task.run(Path(folder), send))
    except PadconvError as error:
        return error
    except Exception as error:
        bug = InternalError.of(error)
        bug.add_note(f"In the process that runs the models:\n{traceback.format_exc()}")
        return bug


def main(scratch: Path, preload: Sequence[str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then stops this process
    warnings.simplefilter("ignore")
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the runtimes print to standard output

    def send(message: object) -> None:
        answers.write(pickle.dumps(message))
        answers.flush()

    for module in (*_RUNTIMES, *preload):
        with contextlib.suppress(ImportError):  # a runtime that is missing is reported when a model needs it
            importlib.import_module(module)
    tasks: queue.SimpleQueue[Task[object]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(tasks, scratch), daemon=True).start()
    while True:
        send(_perform(tasks.get(), scratch, send))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
