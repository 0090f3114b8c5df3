"""The child's main program: take jobs from the parent, and answer each with stages and then a report."""

from __future__ import annotations

import os
import pickle
import queue
import shutil
import signal
import sys
import tempfile
import threading
import warnings
from pathlib import Path

from padconv.runtimes.process import Job
from padconv.schemas.errors import PadconvError, one_line
from padconv.schemas.report import Report


def _listen(jobs: queue.SimpleQueue[Job], scratch: Path) -> None:
    """The pipe closes when the parent dies, however it dies, and this process must not outlive it."""
    try:
        while True:
            jobs.put(pickle.load(sys.stdin.buffer))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)


def main(scratch: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then stops this process
    warnings.simplefilter("ignore")
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the runtimes print to standard output

    def send(message: object) -> None:
        answers.write(pickle.dumps(message))
        answers.flush()

    from padconv.runtimes.runner import preload
    from padconv.verification.verify import judge

    preload()
    jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(jobs, scratch), daemon=True).start()
    while True:
        job = jobs.get()
        try:
            with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
                answer: object = judge(job, Path(folder), send)
        except PadconvError as error:
            answer = error
        except Exception as error:
            cause = f"the comparison failed ({type(error).__name__}: {one_line(error)})"
            answer = Report(job.a.label, job.b.label, "unverified", cause)
        send(answer)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
