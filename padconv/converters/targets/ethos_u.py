"""Arm's Ethos-U, through the Vela compiler: `--target ethos-u`. What the NPU does not take runs on TFLite Micro."""

from __future__ import annotations

from padconv.converters.targets import micro

PROFILE = micro.PROFILE
