"""The tables of this folder leave no TFLite operator out."""

import test_tflite_control as control
import test_tflite_detection as detection
import test_tflite_elementwise as elementwise
import test_tflite_layers as layers
import test_tflite_moves as moves
import test_tflite_pads as pads
import test_tflite_recurrent as recurrent

from padconv.converters import ops, registry  # noqa: F401 (importing ops fills the tables)


def test_every_operator_has_a_row():
    rows = [row for module in (control, detection, elementwise, layers, moves, pads, recurrent) for row in module.ROWS]
    assert {op for row in rows for op in row.ops.split()} | set(control.STATE_OPERATORS.split()) == set(
        registry.from_tflite
    )


def test_there_are_at_least_140_builtins():
    assert sum(not op.startswith("CUSTOM:") for op in registry.from_tflite) >= 140
