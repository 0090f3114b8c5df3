"""From `--target` to a profile."""

from __future__ import annotations

from padconv.converters.targets import ethos_u, gpu, litert, micro, onnx_runtime, opencv, openvino
from padconv.converters.targets.profile import Profile
from padconv.schemas.model import Format

_DEFAULTS: dict[Format, Profile] = {"tflite": litert.PROFILE, "onnx": onnx_runtime.PROFILE}
_TARGETS: dict[str, Profile] = {
    "gpu": gpu.PROFILE,
    "micro": micro.PROFILE,
    "ethos-u": ethos_u.PROFILE,
    "openvino": openvino.PROFILE,
    "opencv": opencv.PROFILE,
}


def profile_for(output: Format, target: str | None) -> Profile:
    return _DEFAULTS[output] if target is None else _TARGETS[target]
