"""`padconv inspect`, `padconv ops`, the help, and the docs that repeat them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.commands import padconv_command
from support.making import onnx_file
from support.nets import network, quantised
from support.running import convert

from padconv.cli.commands import cli
from padconv.converters import catalogue

ROOT = Path(__file__).parents[2]


def pads(path, *flags):
    found = padconv_command("inspect", path, "--json", *flags).json["pads"]
    return [(pad["operator"], pad["kind"], pad["mode"], pad["before"], pad["after"]) for pad in found]


def test_every_pad_is_shown_in_both_formats(tmp_path):
    source = network(tmp_path / "a.onnx")
    assert pads(source)[:3] == [
        ("Pad", "explicit", "reflect", [0, 0, 2, 2], [0, 0, 2, 2]),
        ("Conv", "implicit", "constant", [0, 0], [1, 1]),
        ("Pad", "explicit", "constant", [0, 0, 1, 1], [0, 0, 1, 1]),
    ]
    assert [pad[:3] for pad in pads(convert(source))[:2]] == [
        ("MIRROR_PAD", "explicit", "reflect"),
        ("CONV_2D", "implicit", "constant"),
    ]


def test_same_padding_depends_on_a_dynamic_size(tmp_path):
    source = network(tmp_path / "a.onnx", shape="N,3,H,W")
    assert pads(source)[1][3:] == ([None, None], [None, None])
    assert pads(source, "--input-shape", "1x3x21x26")[1][3:] == ([1, 0], [1, 1])


def test_computed_pads_are_shown_as_numbers(tmp_path):
    text = '(float[2,5] x) => (float[?,?] y) { p = Concat<axis=0>(a, a) y = Pad<mode="edge">(x, p) }'
    assert pads(onnx_file(tmp_path / "a.onnx", text, a=np.array([0, 3]))) == [
        ("Pad", "explicit", "edge", [0, 3], [0, 3])
    ]


def test_quantisation_and_counts(tmp_path):
    source = quantised(network(tmp_path / "a.onnx"), tmp_path / "q.onnx")
    for path, conv in ((source, "Conv"), (convert(source), "CONV_2D")):
        found = padconv_command("inspect", path, "--json").json
        assert found["quantization"] == "int8 activations, int8 per channel weights"
        assert (found["operators"][conv], found["inputs"][0]["shape"], found["blockers"]) == (4, [1, 3, 22, 26], [])


def test_blockers_are_shown_and_are_no_error(tmp_path):
    text = "(float[3,3] x) => (float y) { p = Pad(x, pads) y = Unknown(p) }"
    result = padconv_command("inspect", onnx_file(tmp_path / "a.onnx", text, pads=np.array([1, 0, 0, 1])))
    assert result.code == 0 and "Pad: constant 0 [(1, 0), (0, 1)] at 'p'" in result.out
    assert result.out.endswith("blockers:\n  Unknown x1 (node 'y'): not supported\n")


def test_ops_lists_both_directions():
    found = padconv_command("ops", "--json").json
    assert len(found["tflite2onnx"]["builtin"]) >= 140 and "Pad" in found["onnx2tflite"]["standard"]
    assert "MIRROR_PAD" in padconv_command("ops").out


def test_the_operators_page_is_current():
    assert (ROOT / "docs/operators.md").read_text() == catalogue.markdown()


@pytest.mark.parametrize("name", cli.commands)
def test_each_command_has_an_example_and_documented_flags(name):
    assert f"  padconv {name} " in padconv_command(name, "--help").out.split("Example")[1]
    documented = set(re.findall(r"--[a-z0-9-]+", (ROOT / "docs/cli.md").read_text()))
    assert {flag for p in cli.commands[name].params for flag in p.opts if flag.startswith("--")} <= documented


def test_the_shell_completes_commands_and_flags():
    def complete(words):
        shell = {"_PADCONV_COMPLETE": "bash_complete", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        return subprocess.check_output([sys.executable, "-m", "padconv"], env=os.environ | shell, text=True).split()

    assert complete("padconv tf") == ["plain,tflite2onnx"]
    assert complete("padconv verify --ju") == ["plain,--junit"]


def test_the_example_in_the_api_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, ROOT / "examples/make_model.py"], check=True)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)[1], {})
    assert (tmp_path / "phone.tflite").exists()
