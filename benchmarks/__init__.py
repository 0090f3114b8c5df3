"""Measurements on published models. `docs/performance.md` and `docs/verify.md` hold the figures."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
