"""The entry point of the `padconv` command."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
from typing import NoReturn

_VERIFYING = ("tflite2onnx", "onnx2tflite", "verify")


def _interrupt(*_: object) -> NoReturn:
    raise KeyboardInterrupt


def main() -> NoReturn:
    # Starting a pool of BLAS threads would take longer than the little linear algebra in a conversion.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    signal.signal(signal.SIGTERM, _interrupt)  # so that a cancelled job cleans up as Ctrl-C does
    # The process is short and nearly all of its objects stay alive, so collecting garbage would only cost time.
    gc.set_threshold(200_000)
    arguments = sys.argv[1:]
    with contextlib.ExitStack() as stack:
        # Loading the runtimes takes longer than converting a small model, so that starts before anything is imported.
        if arguments[1:] and arguments[0] in _VERIFYING and {"--no-verify", "--help", "-h"}.isdisjoint(arguments):
            from padconv.runtimes.process import VERIFIER, started_ahead

            stack.enter_context(started_ahead([VERIFIER]))
        from padconv.cli.commands import run

        code = run(arguments)
    gc.freeze()
    sys.exit(code)
