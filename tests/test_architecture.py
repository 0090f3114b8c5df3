"""What docs/architecture.md says of imports."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1] / "padconv"
LAYERS = ["cli", "api", "workflows", "converters", "verification", "runtimes", "reports", "formats", "schemas"]


def imports_of(layer):
    """Each padconv module that a layer imports, also inside a function, with one file that does."""
    found = {}
    for path in (ROOT / layer).rglob("*.py") if (ROOT / layer).is_dir() else [ROOT / f"{layer}.py"]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("padconv"):
                found |= {f"{node.module}.{alias.name}": path.name for alias in node.names}
    return found


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_imports_point_down(layer):
    above = tuple(f"padconv.{name}." for name in LAYERS[: LAYERS.index(layer)])
    assert {name: file for name, file in imports_of(layer).items() if name.startswith(above)} == {}


def test_the_converter_and_the_verifier_know_nothing_of_each_other():
    assert any(name.startswith("padconv.formats.") for name in imports_of("converters"))
    assert not [name for name in imports_of("converters") if name.startswith("padconv.verification.")]
