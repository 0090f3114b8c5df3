"""What the operator tables support, for `padconv ops` and `docs/operators.md`."""

from __future__ import annotations

import textwrap

from padconv.converters import ops, registry  # noqa: F401 (importing ops fills the tables)
from padconv.formats.onnx.standard import operators_with_body
from padconv.formats.tflite.schema import CUSTOM_PREFIX

TITLES = {
    "builtin": "builtin operators",
    "custom": "custom operators",
    "standard": "standard operators",
    "contrib": "ONNX Runtime's operators",
    "by_definition": "through the standard's function body, where its parts are supported",
}
_PAGE = """# Operators

`python -m padconv.converters.catalogue > docs/operators.md` writes this page from the converter's own tables, and
`padconv ops` prints the same lists. A listed operator can still have a form that is refused; `padconv inspect MODEL`
names everything that blocks one model. Any other ONNX operator that the installed `onnx` package defines by a
function body converts through that body.

- A random operator keeps its distribution, and not its numbers. `Bernoulli` follows ONNX Runtime and the standard's
  function body, which give 1 with probability 1 - p, and a note says so.
- Complex tensors convert inside a model, and not as its inputs or outputs.
- Soft suppression, `MaxRoiPool`, and `RoiAlign` with `sampling_ratio=0` become loops.
- LiteRT's suppression repeats a box that has no area, and ONNX Runtime's does not.
"""


def supported() -> dict[str, dict[str, list[str]]]:
    lite, onnx = sorted(registry.from_tflite), sorted(registry.from_onnx)
    return {
        "tflite2onnx": {
            "builtin": [op for op in lite if not op.startswith(CUSTOM_PREFIX)],
            "custom": [op.removeprefix(CUSTOM_PREFIX) for op in lite if op.startswith(CUSTOM_PREFIX)],
        },
        "onnx2tflite": {
            "standard": sorted({"Constant", *(op for op in onnx if "." not in op)}),
            "contrib": [op for op in onnx if "." in op],
            "by_definition": [op for op in operators_with_body() if op not in onnx],
        },
    }


def markdown() -> str:
    sections = [
        f"\n## `{command}`: {TITLES[kind]} ({len(names)})\n\n{textwrap.fill(', '.join(names), 120)}\n"
        for command, kinds in supported().items()
        for kind, names in kinds.items()
        if kind != "by_definition"  # this list depends on the version of onnx
    ]
    return _PAGE + "".join(sections)


if __name__ == "__main__":
    print(markdown(), end="")
