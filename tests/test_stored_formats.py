"""What release 0.1.0 wrote still opens whole, and today's JSON still has every field that it had."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.commands import padconv_command
from support.running import assert_same, convert, read, run


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of the release's files, as the working folder."""
    shutil.copytree(Path(__file__).parent / "fixtures/release_0.1.0", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def fields(content, path=""):
    """The path of each field, with the JSON type of its value. Input names are data, not fields."""
    if isinstance(content, dict) and not path.endswith(("shapes[]", "operators", "border")):
        return {field for key, value in content.items() for field in fields(value, f"{path}.{key}")}
    if isinstance(content, list):
        return {(path, "list"), *(field for item in content for field in fields(item, f"{path}[]"))}
    return {(path, "number" if type(content) in (int, float) else type(content).__name__)}


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("mismatch.json", "verify edge.onnx reflect.tflite --save-repro again"),
        ("conversion.json", "tflite2onnx accumulator.tflite --force"),
        ("inspect.json", "inspect reflect.tflite"),
    ],
)
def test_json_keeps_its_fields(stored, name, command):
    then, now = json.loads((stored / name).read_text()), padconv_command(*command.split(), "--json").json
    assert fields(then) <= fields(now)
    assert (now["format_version"], now.get("exit_code")) == (1, then.get("exit_code"))


def test_a_saved_case_still_shows_its_fault(stored):
    record = json.loads((stored / "repro/repro.json").read_text())
    a, b, inputs = (stored / "repro" / record[key] for key in ("a", "b", "inputs"))
    again = padconv_command("verify", a, b, "--inputs", inputs, "--json", "--save-repro", "again").json
    assert (again["verdict"], again["fault"]["border"]) == ("mismatch", record["report"]["fault"]["border"])
    whole = padconv_command("verify", "edge.onnx", "reflect.tflite", "--inputs", f"repro/{record['model_inputs']}")
    assert whole.code == 1
    assert fields(record) <= fields(json.loads((stored / "again/repro.json").read_text()))


@pytest.mark.parametrize("name", ["accumulator.onnx", "accumulator_back.tflite"])
def test_the_record_opens_whole_and_travels_on(stored, name):
    converted = convert(stored / name)
    for model in (read(stored / name), read(converted)):
        [state] = model.metadata.states
        assert model.metadata.files == {"labels.txt": b"cat\ndog\n", "table": b"\xff\x00"}
        assert (model.metadata.entries["notes"], model.metadata.description) == (b"\x00\x01", "adds up its inputs")
        assert (state.input, state.output) == (model.graph.inputs[1].name, model.graph.outputs[1].name)
        assert_same([state.initial], [np.random.default_rng(0).standard_normal(2).astype(np.float32)], 0)
    assert_same(run(converted, np.float32([1, -2]), np.float32([3, 5])), [np.float32([4, 3])] * 2)
    assert padconv_command("verify", "accumulator.tflite", name).code == 0


def test_a_signature_and_properties_come_back(stored):
    [(signature, _)] = read(convert(stored / "accumulator.onnx")).signatures
    assert (signature.key, signature.inputs["step"], signature.outputs["total"]) == ("run", "x", "new")
    properties = {entry.key: entry.value for entry in onnx.load(convert(stored / "reflect.tflite")).metadata_props}
    assert properties["stride"] == "32"
