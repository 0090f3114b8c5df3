"""One small model in each format, and the command run on it, for the tests of file handling."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from padconv.schemas.graph import Node
from support.commands import padconv_command
from support.making import constant, onnx_file, tensor, tflite_file
from support.running import assert_same, data, run

X, WEIGHTS = data(2, 40), data(40, 30)  # large enough for the readers and writers to stream
COMMANDS = {"onnx": "onnx2tflite", "tflite": "tflite2onnx"}
OTHER = {"onnx": "tflite", "tflite": "onnx"}
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, pipes or permissions")


def product(path, kind=None):
    """y = x @ WEIGHTS, in the format that the suffix names unless `kind` does."""
    if (kind or path.suffix[1:]) == "onnx":
        return onnx_file(path, "(float[2,40] x) => (float[2,30] y) { y = MatMul(x, w) }", w=WEIGHTS)
    x, y = tensor("x", X.shape), tensor("y", (2, 30))
    return tflite_file(path, [x], [Node("FULLY_CONNECTED", [x, constant(WEIGHTS.T)], [y])])


def assert_product(path):
    assert_same(run(path, X), [np.asarray(X @ WEIGHTS)])


def edit_onnx(path, change):
    """Rewrite the file after `change(model)`."""
    model = onnx.load(path, load_external_data=False)
    change(model)
    path.write_bytes(model.SerializeToString())
    return path


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def command(kind, *arguments):
    """The exit code and standard error of converting, unverified, from this format."""
    result = padconv_command(COMMANDS[kind], *arguments, "--no-verify")
    return result.code, result.err


def assert_refused(path, code, *phrases, kind=None, flags=()):
    """The command exits with `code` and one line that holds each phrase, and changes nothing in the folder."""
    before = contents(path.parent)
    status, message = command(kind or path.suffix[1:], path, *flags)
    assert (status, len(message.splitlines())) == (code, 1), message
    for phrase in phrases:
        assert phrase in message.replace(str(path.parent), "")
    assert contents(path.parent) == before


def python(*arguments, **environment):
    """Run another interpreter in the repository's root."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1", **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
