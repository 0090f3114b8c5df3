"""OpenVINO on the CPU, in float32, reading the ONNX file itself."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from padconv.runtimes.engines.base import Engine, Facts, Log, import_engine
from padconv.schemas.graph import Array

# Left alone, it computes in bfloat16 or float16 on processors that have them.
_SETTINGS = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}


def _openvino() -> Any:
    """Importing it imports its converter, which reports that over the network. Neither part is let in."""
    os.environ["CI"] = "true"  # its own switch for telemetry
    for module in ("openvino_telemetry", "openvino.tools.ovc"):
        sys.modules[module] = None  # type: ignore[assignment]
    return import_engine("openvino", "openvino")


class OpenVino(Engine):
    title = "OpenVINO"
    format = "onnx"

    @classmethod
    def require(cls) -> None:
        _openvino()

    def __init__(self, path: Path, log: Log) -> None:
        super().__init__(path, log)
        openvino = _openvino()
        # Named, since it would choose the front end by the file's suffix.
        frontend = openvino.frontend.FrontEndManager().load_by_framework("onnx")
        model = openvino.Model(frontend.convert(frontend.load(str(path))))
        self.compiled = openvino.Core().compile_model(model, "CPU", _SETTINGS)

    def run(self, feeds: Sequence[Array]) -> list[Array]:
        results = self.compiled(list(feeds))
        return [np.array(results[port]) for port in self.compiled.outputs]

    def facts(self) -> Facts:
        return Facts(_openvino().__version__.split("-")[0])

    @classmethod
    def explain(cls, message: str, log: str) -> str:
        """The cause comes after a trail of the source lines that passed it on."""
        lines = [line.strip() for line in message.splitlines()]
        causes = [line for line in lines if line and not line.startswith(("Exception from ", "Check '"))]
        return " ".join(causes) or message
