"""Arm's Ethos-U, through the Vela compiler: `--target ethos-u`. What the NPU does not take runs on TFLite Micro."""

from __future__ import annotations

from dataclasses import replace

from padconv.converters.passes.legalize import npu_forms
from padconv.converters.targets import micro

PROFILE = replace(micro.PROFILE, lowerings=(*micro.PROFILE.lowerings, npu_forms.LOWERINGS))
