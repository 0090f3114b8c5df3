"""The engines by name. Importing this imports none of their libraries."""

from __future__ import annotations

from padconv.runtimes.engines.base import Engine
from padconv.runtimes.engines.ethos_u import EthosU
from padconv.runtimes.engines.gpu import Gpu, HalfGpu
from padconv.runtimes.engines.micro import Micro
from padconv.runtimes.engines.opencv import OpenCv
from padconv.runtimes.engines.openvino import OpenVino

ENGINES: dict[str, type[Engine]] = {
    "gpu": Gpu,
    "gpu-fp16": HalfGpu,
    "micro": Micro,
    "ethos-u": EthosU,
    "openvino": OpenVino,
    "opencv": OpenCv,
}
