"""The tables of this folder leave no TFLite operator out."""

import importlib
from pathlib import Path

from support.rows import Row

from padconv.converters import ops, registry  # noqa: F401 (importing ops fills the tables)


def operators_in(module):
    """Those of each list of rows in a module, and those that it names in a `..._OPERATORS` string."""
    for name, value in vars(module).items():
        if isinstance(value, str) and name.endswith("_OPERATORS"):
            yield from value.split()
        elif isinstance(value, list):
            rows = [row for row in value if isinstance(row, Row) and row.suffix == "tflite"]
            yield from (op for row in rows for op in row.ops.split())


def test_every_operator_has_a_row():
    modules = [importlib.import_module(path.stem) for path in Path(__file__).parent.glob("test_*.py")]
    tested = {op for module in modules for op in operators_in(module)}
    assert set(registry.from_tflite) - tested == set()


def test_there_are_at_least_140_builtins():
    assert sum(not op.startswith("CUSTOM:") for op in registry.from_tflite) >= 140
