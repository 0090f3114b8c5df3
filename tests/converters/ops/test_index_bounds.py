"""An index that ONNX refuses at run time has to fail in TFLite too, and not read or write another cell."""

import numpy as np
import pytest
from support.making import onnx_file
from support.running import check, convert, data, run

from padconv import InvalidInputError

X = data(3, 4, 5)
# The operator, indices that are valid and negative ones among them, where one is changed, and its axis's length.
CASES = {
    "Gather": ("Gather<axis=1>(x, i)", [[0, -1], [3, -4]], (0, 0), 4),
    "GatherElements": ("GatherElements<axis=1>(x, i)", [[[0, -1], [-4, 3]], [[1, 2], [2, -2]]], (1, 0, 0), 4),
    "GatherND": ("GatherND(x, i)", [[1, -4], [-1, 3]], (0, 1), 4),
    "GatherND in batches": ("GatherND<batch_dims=1>(x, i)", [[0, 1], [-1, -5], [3, 4]], (1, 0), 4),
    "ScatterND": ("ScatterND(x, i, rows)", [[1, -4], [-1, 3]], (0, 1), 4),
    "ScatterND, adding": ('ScatterND<reduction="add">(x, i, rows)', [[0, -4], [-1, 3]], (0, 0), 3),
    "ScatterElements": ("ScatterElements<axis=2>(x, i, cells)", [[[0, -1], [4, -5]]], (0, 1, 0), 5),
}


@pytest.mark.parametrize("call, valid, place, length", CASES.values(), ids=CASES)
def test_an_index_out_of_range_fails_as_in_onnx(tmp_path, call, valid, place, length):
    valid = np.array(valid, np.int64)
    text = f"(float[3,4,5] x, int64{list(valid.shape)} i) => (y) {{ y = {call} }}"
    source = onnx_file(tmp_path / "m.onnx", text, rows=data(2, 5), cells=data(1, 2, 2))
    converted = check(source, X, valid)
    for index in (length, -length - 1, 3 * length):
        wrong = valid.copy()
        wrong[place] = index
        with pytest.raises(Exception, match=r"(?i)bounds|range|invalid ind"):
            run(source, X, wrong)
        with pytest.raises(RuntimeError, match="failed to invoke"):
            run(converted, X, wrong)


def test_a_constant_index_out_of_range_is_refused(tmp_path):
    source = onnx_file(tmp_path / "m.onnx", "(float[3,4,5] x) => (y) { y = Gather(x, i) }", i=np.int64(3))
    with pytest.raises(InvalidInputError, match="outside axis 0 of length 3"):
        convert(source)
