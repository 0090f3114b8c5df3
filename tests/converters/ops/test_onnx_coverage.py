"""The tables of this folder leave out no ONNX operator that padconv lists."""

import importlib
from pathlib import Path

import onnx
from support.rows import Row

from padconv.converters import catalogue


def operators_in(graph):
    for node in graph.node:
        yield f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        for attribute in node.attribute:
            yield from operators_in(attribute.g)


def test_every_operator_has_a_row(tmp_path):
    """A module holds its rows in lists. It names in a `..._OPERATORS` string what only a runtime's tools can write."""
    modules = [importlib.import_module(path.stem) for path in Path(__file__).parent.glob("test_*.py")]
    members = [member for module in modules for member in vars(module).items()]
    tested = {op for name, value in members if name.endswith("_OPERATORS") for op in value.split()}
    rows = {id(row): row for _, value in members if isinstance(value, list) for row in value if isinstance(row, Row)}
    for row in rows.values():
        if row.suffix == "onnx":
            tested.update(operators_in(onnx.load(row.write(tmp_path)).graph))
    listed = catalogue.supported()["onnx2tflite"]
    assert {*listed["standard"], *listed["contrib"]} - tested == set()
