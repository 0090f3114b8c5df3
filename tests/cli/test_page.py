"""The HTML report, as a real browser draws it."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image
from support.commands import padconv_command
from support.nets import padded
from support.running import convert

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome")
def test_a_border_fault_shows_on_the_right_sides(tmp_path):
    a, b = (padded(tmp_path / f"{mode}.onnx", mode, shape="1,2,18,19") for mode in ("reflect", "edge"))
    page, shot = tmp_path / "report.html", tmp_path / "shot.png"
    assert padconv_command("verify", a, convert(b), "--html", page).code == 1
    offline = "--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"
    flags = ["--headless", "--disable-gpu", "--window-size=1100,700", f"--user-data-dir={tmp_path / 'p'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # Chromium does not start as root with its sandbox
        flags.append("--no-sandbox")
    subprocess.run([BROWSER, *offline, *flags, f"--screenshot={shot}", page.as_uri()], check=True, timeout=120)
    hot = (np.asarray(Image.open(shot).convert("RGB")) == (0x7A, 0x0C, 0x0C)).all(axis=2)
    top, left = (int(hot.any(axis=axis).argmax()) for axis in (1, 0))
    cells = hot[top + 7 : top + 288 : 14, left + 7 : left + 288 : 14][:19, :19]  # the first map has 20 by 20 cells
    assert cells[:2].mean() > 0.8 and cells[:, 0].mean() > 0.8 and not cells[3:, 2:].any()
