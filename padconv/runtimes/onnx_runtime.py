"""ONNX Runtime on the CPU."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from padconv.runtimes.session import Kernels, LoadError, RunError, refusing
from padconv.schemas.graph import Array

_FATAL_ONLY = 4
_OLDEST_OPSET = 9  # an older model is probed at this opset, because only opsets that are too new matter
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def is_unicode(path: Path) -> bool:
    """Return whether the path can be encoded as UTF-8, as some libraries require. A POSIX name may be any bytes."""
    try:
        str(path).encode()
    except UnicodeEncodeError:
        return False
    return True


@cache
def loads_opset(opset: int) -> bool:
    """Return whether ONNX Runtime loads this opset. It refuses newer ones, even if no operator has changed."""
    import onnxruntime as ort
    from onnx import TensorProto, helper

    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "probe", [x], [y])
    opsets = [helper.make_opsetid("", max(opset, _OLDEST_OPSET))]
    try:
        with refusing(LoadError):
            model = helper.make_model_gen_version(graph, opset_imports=opsets)
            ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    except LoadError:
        return False
    return True


class OnnxSession:
    """A loaded model. `inputs` names the inputs to feed, for a model in which some have default values."""

    def __init__(self, path: Path, kernels: Kernels = "default", inputs: Sequence[str] = (), threads: int = 1) -> None:
        with refusing(LoadError, path):
            import onnxruntime as ort

            options = ort.SessionOptions()
            options.intra_op_num_threads = threads
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # other jobs may need the cores
            options.log_severity_level = _FATAL_ONLY
            options.enable_cpu_mem_arena = False  # an arena would keep the memory of each session's largest run
            if kernels == "plain":
                options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            model: str | bytes = str(path)
            if not is_unicode(path):
                model = path.read_bytes()
                options.add_session_config_entry(_DATA_FOLDER, os.fsencode(path.parent))
            self.session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
            self.names = list(inputs) or [port.name for port in self.session.get_inputs()]

    def run(self, feeds: Sequence[Array]) -> list[Array]:
        with refusing(RunError):
            return list(self.session.run(None, dict(zip(self.names, feeds, strict=True))))
