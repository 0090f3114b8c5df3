"""Text and Markdown stay short, name the files, and keep names from a file as text."""

import os
import subprocess
import sys

import onnx
import pytest
from markdown_it import MarkdownIt
from support.commands import padconv_command
from support.making import onnx_file
from support.nets import padded
from support.running import convert

from padconv.reports.markdown import markdown_summary
from padconv.schemas.names import file_names
from padconv.schemas.report import Report


def test_a_pass_is_a_few_lines_however_many_outputs(tmp_path):
    nodes = " ".join(f"y{i} = Mul(x{i}, x{i})" for i in range(40))
    ports = [", ".join(f"float[2,3] {name}{i}" for i in range(40)) for name in "xy"]
    source = onnx_file(tmp_path / "m.onnx", f"({ports[0]}) => ({ports[1]}) {{ {nodes} }}")
    result = padconv_command("verify", source, lite := convert(source))
    assert (result.code, result.out.splitlines()[0]) == (0, f"{source} against {lite}")
    assert len(result.out.splitlines()) <= 4


def test_a_chained_name_is_short_in_text_and_whole_in_json(tmp_path):
    name = "model/pad/MirrorPad;model/pad/paddings;model/other/Const1"
    for mode in ("reflect", "edge"):
        model = onnx.load(path := padded(tmp_path / f"{mode}.onnx", mode))
        model.graph.node[0].output[0] = model.graph.output[0].name = name
        onnx.save(model, path)
    arguments = "verify", tmp_path / "reflect.onnx", tmp_path / "edge.onnx"
    text = padconv_command(*arguments).out
    assert "in reflect.onnx: Pad 'model/pad/MirrorPad;...'" in text and "Const1" not in text
    assert padconv_command(*arguments, "--json").json["fault"]["a"]["name"] == name


def test_files_of_one_name_are_told_apart_by_their_folders():
    assert file_names("a/old/m.onnx", "a/new/m.onnx") == (os.path.join("old", "m.onnx"), os.path.join("new", "m.onnx"))


def test_markdown_keeps_names_as_text():
    name = "<script>|[a](http://b) *c* `d`\n# e</code></pre>"
    report = Report(name, "b.tflite", "mismatch", f"output '{name}' differs", warnings=[name])
    page = MarkdownIt("commonmark").enable("table").render(markdown_summary([Report("a", "b", "verified"), report]))
    assert not any(tag in page for tag in ("<script", "<a ", "<em>", "<h1>"))
    assert page.count("<td>") == 8 and page.index("<strong>mismatch") < page.index("<td>verified")
    assert "&lt;script&gt;|[a](http://b) *c* `d`\\n# e" in page


def test_the_command_writes_the_summary(tmp_path):
    a, b = padded(tmp_path / "a.onnx"), padded(tmp_path / "b.onnx", "edge")
    assert padconv_command("verify", a, b, "--markdown", tmp_path / "summary.md").code == 1
    assert (tmp_path / "summary.md").read_text().startswith("## padconv: 1 mismatch\n")


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_pipe_does_not_change_the_exit_code(tmp_path, flags):
    model, (reading, writing) = padded(tmp_path / "a.onnx"), os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "padconv", "verify", model, model, *flags]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")
