"""Quantised operators that Vela declines as they stand, and places once `--target ethos-u` has rewritten them."""

import pytest
from support.engines import left_to_cpu, run_on
from support.quantizing import qdq_file, quant, stored
from support.running import assert_same, convert, run

BODIES = [
    'y = Pad<mode="edge">(x, pads)',
    'y = Pad<mode="wrap">(x, pads)',
    "y = ReduceMean(x, last)",
    "y = GlobalAveragePool(x)",
    "y = DepthToSpace<blocksize=2>(x)",
]


@pytest.mark.parametrize("body", BODIES)
def test_it_runs_wholly_on_the_npu(tmp_path, body):
    x, constants = stored(1, 8, 5, 6, dtype="int8"), quant("x", "int8", 0.05, -9) | quant("y", "int8", 0.05, -9)
    source = qdq_file(tmp_path / "m.onnx", body, x, pads=[0, 0, 1, 2, 0, 0, 0, 3], last=[3], **constants)
    converted, want = convert(source, target="ethos-u"), run(source, x, optimised=False)
    assert_same(run(converted, x), want, steps=1)
    assert_same(run_on("ethos-u", converted, x), want, steps=1)
    assert left_to_cpu("ethos-u", converted) == 0
    converted.unlink()
    assert left_to_cpu("ethos-u", convert(source, target="micro")) > 0, "Vela takes it now, so its rewrite can go"
