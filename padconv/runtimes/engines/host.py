"""The main program of an engine's process: answer each request from `EngineProcess`."""

from __future__ import annotations

import faulthandler
import os
import pickle
import signal
import sys
import warnings
from pathlib import Path
from typing import Any

from padconv.runtimes.engines.base import Engine, EngineMissing, EngineRefusal, Log
from padconv.runtimes.engines.catalogue import ENGINES


class _Host:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.engine: Engine | None = None

    def answer(self, action: str, name: str, argument: Any) -> Any:
        if action == "require":
            return ENGINES[name].require()
        if action == "load":
            self.engine = None  # one model is in memory at a time
            self.engine = ENGINES[name](argument, self.log)
            return None
        assert self.engine is not None
        if action == "run":
            return self.engine.run(argument)
        return self.engine.facts() if action == "facts" else self.engine.probed_placement()


def main(log: Log) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for the engine to return
    warnings.simplefilter("ignore")
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the engines print to standard output too
    host = _Host(log)
    while True:
        try:
            action, name, argument, seconds = pickle.load(sys.stdin.buffer)
        except EOFError:
            os._exit(0)
        # This timer needs no interpreter lock, so it ends an engine that hangs, even after the parent has gone.
        faulthandler.dump_traceback_later(seconds, exit=True)
        log.clear()
        try:
            reply = ("done", host.answer(action, name, argument))
        except EngineMissing as error:
            reply = ("missing", str(error))
        except EngineRefusal as error:
            reply = ("failed", str(error))
        except Exception as error:  # the engines' errors share no narrower base
            reply = ("failed", ENGINES[name].explain(str(error), log.text()))
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(reply, answers)
        answers.flush()


if __name__ == "__main__":
    main(Log(Path(sys.argv[1])))
