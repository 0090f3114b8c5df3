"""List the supported operators, for `padconv ops` and `docs/operators.md`."""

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

- [Branches, loops and sequences](control-flow.md) have their own page.
- Complex tensors convert inside a model, and not as its inputs or outputs.
- A model with more than 8 axes in an input or output runs on LiteRT's `Interpreter`. CompiledModel refuses it.
- A selection inside the model, such as a list of detections, may be empty. Do not feed an empty batch to a
  convolution, a pool or a product of two run-time matrices: XNNPACK fails on it, or returns a wrong shape.
  Nor feed sizes that leave a softmax an empty axis: LiteRT crashes there.
- The mean of no values is NaN in TFLite and 0 in ONNX Runtime. The ONNX standard leaves it undefined.
- Soft non-maximum suppression, `MaxRoiPool`, and `RoiAlign` with `sampling_ratio=0` become loops.
- An index that is out of range fails the run. A negative index counts from the end in a model from ONNX, and fails in
  a model from TFLite.
- Nearest `Resize` reads the same cells as ONNX Runtime, which treats a position within 1e-6 of a half as a tie.
- An antialiased `Resize` converts at static and at dynamic sizes. It becomes gathers and weighted sums.
- float64 keeps every bit in pads, slices, gathers and other moves, and in comparisons, `Abs`, `Neg`, `Sign`, `Min`,
  `Max` and `Clip`. TFLite has no other float64 arithmetic, so that runs in float32, and verification decides.

## Recurrent layers

TFLite's LSTM, RNN and SVDF keep their state from one call to the next. In ONNX each state becomes an input `NAME:in`
and an output `NAME:out`, which the [`padconv` record](files.md) lists. To stream, feed each output to its input in the
next call.

- For a TFLite layer that reads a whole sequence, the inputs default to zeros, so a program that treats each sequence
  alone feeds none. With `--target openvino` or `opencv` they have no default, as those engines make it a constant.
- For a TFLite layer that reads one step, and for an SVDF, the inputs are required. Start with zeros.
- Converted back to TFLite, the state is in variable tensors again, and `reset_all_variables` clears it. A plain float
  LSTM is TFLite's own operator. Other layers are ordinary operators, with two `SVDF` operators that load and store
  each state. With `--target gpu`, the state stays an input and an output.
- An ONNX `LSTM`, `GRU` or `RNN` starts afresh at each call. It becomes a `WHILE` loop, since CompiledModel and
  LiteRT.js refuse the variable tensors of TFLite's own LSTM. With `--target micro` or `ethos-u`, a plain LSTM becomes
  that operator.

A recurrent operator inside `IF` or `WHILE` is refused.

## Random operators

A random operator keeps its distribution, and its draws stay independent between operators, steps and calls. The
numbers are not the source's, as each runtime has its own generator. `Bernoulli` follows ONNX Runtime and the standard's
function body, which give 1 with probability 1 - p.

A seed makes each load of the model repeat its draws. A TFLite file with dynamic sizes or control flow has no seeds,
because LiteRT would restart the sequence at each resize. Such a model is refused if two of its operators share a seed.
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
