"""Decide whether two results differ, and whether rounding can explain a difference."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fuzz.graphs.program import Op, Program, Rejected, Value
from fuzz.graphs.running import run_operator
from padconv.schemas.graph import Array, name_set

_RELATIVE_TOLERANCE = 2e-5  # of the largest expected value
_ABSOLUTE_TOLERANCE = 2e-6
FLOAT32_ROUNDING = 2e-6  # of the largest value that an operator reads or writes
_TRIALS = 24
_MARGIN = 2.5  # how many times a simulated error a real one may be
# Operators that never round.
_EXACT = name_set(
    "Transpose Reshape Flatten Squeeze Unsqueeze Pad Slice Split Concat Gather GatherND GatherElements Tile Expand "
    "DepthToSpace SpaceToDepth Trilu Identity Dropout Relu Clip Abs Neg Max Min MaxPool GlobalMaxPool ReduceMax "
    "ReduceMin Where TopK OneHot Cast Floor Ceil Round Sign Compress DequantizeLinear "
    "TRANSPOSE RESHAPE SQUEEZE EXPAND_DIMS PAD PADV2 MIRROR_PAD SLICE STRIDED_SLICE SPLIT SPLIT_V PACK UNPACK TILE "
    "CONCATENATION GATHER GATHER_ND REVERSE_V2 BROADCAST_TO DEPTH_TO_SPACE SPACE_TO_DEPTH SPACE_TO_BATCH_ND "
    "BATCH_TO_SPACE_ND MAX_POOL_2D RESIZE_NEAREST_NEIGHBOR MAXIMUM MINIMUM REDUCE_MAX REDUCE_MIN SELECT_V2 TOPK_V2 "
    "ONE_HOT CAST FLOOR CEIL ROUND SIGN NEG FILL ZEROS_LIKE DEQUANTIZE"
)
_LAYOUT = name_set("Transpose Reshape Flatten Squeeze Unsqueeze Identity")
_QUANTIZING = name_set("QuantizeLinear QLinearConv QLinearMatMul")
# TFLite prescribes the scales of these results, and those scales end one step below 1.
_LARGEST_QUANTIZED = {"Softmax": 255 / 256, "Sigmoid": 255 / 256, "Tanh": 127 / 128}
_INT16_STEPS = 8  # LiteRT's 16-bit kernels interpolate in tables, and are off by several steps
_TABLE_CORNER = 37  # steps of the input: a quarter of the table's spacing, times GELU's largest slope


def _error(got: Array, want: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(np.abs(got.astype(np.float64) - want), nan=np.inf, posinf=np.inf)


def _tolerance(want: Array) -> float:
    if want.dtype.kind == "f":
        return _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * float(np.abs(want).max(initial=0))
    return int(want.dtype.kind in "iu" and want.itemsize <= 2)  # one step of a quantised output


def difference(got: Array, want: Array) -> str | None:
    """How `got` differs from `want`, or None if they agree."""
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"expected {want.dtype}{list(want.shape)}, got {got.dtype}{list(got.shape)}"
    error = _error(got, want)
    if error.max(initial=0) <= _tolerance(want):
        return None
    worst = np.unravel_index(error.argmax(), error.shape)
    count = f"{(error > _tolerance(want)).sum()} of {error.size} values differ"
    return f"expected {want[worst]!s}, got {got[worst]!s} at {[*map(int, worst)]}; {count}"


def _int16_steps(runs: list[Array], op: Op | None) -> int:
    """By how many steps LiteRT's kernel may miss a 16-bit result."""
    # Its table has an entry for every 128 inputs, and interpolating cuts the corner where the result saturates.
    if op is not None and op.type == "GELU" and (x := op.inputs[0]) and x.quant and (result := op.outputs[0].quant):
        corner = int(_TABLE_CORNER * x.quant.step / result.step)
        return _INT16_STEPS + corner * any((y > np.iinfo(np.int16).max - corner).any() for y in runs)
    if op is None or op.type != "RESIZE_BILINEAR":
        return _INT16_STEPS
    # It holds the distance between two positions in 10 bits, and that error adds up along each side.
    drifts = (np.ptp(y.astype(np.int64)) * max(y.shape[1:3]) // 2**11 for y in runs if y.size)
    return _INT16_STEPS + int(max(drifts, default=0))


class Rounding:
    """Runs the source one operator at a time, with random errors of the size that each operator's rounding has.

    A comparison or a quantisation can turn a tiny error into a large one, and only a simulation shows where.
    `float_error` is the relative error of a float operator.
    """

    def __init__(self, program: Program, float_error: float) -> None:
        self.program, self.float_error, self.random = program, float_error, np.random.default_rng(0)
        self.largest: dict[Value | None, float] = {}
        for op in program.main.ops:
            if op.type in _LARGEST_QUANTIZED:
                self.largest[op.outputs[0]] = _LARGEST_QUANTIZED[op.type]
            elif op.type in _LAYOUT and op.inputs[0] in self.largest:
                self.largest[op.outputs[0]] = self.largest[op.inputs[0]]
        self.trials: list[dict[Value, list[Array]] | None] = []

    def explains(self, got: Array, output: Value, run: int) -> bool:
        """Whether some trial is about as far from the recorded value as `got` is, at its worst and on average."""
        want = output.runs[run]
        if got.dtype != want.dtype:
            return False
        for number in range(_TRIALS):
            if number == len(self.trials):
                self.trials.append(self._trial())
            trial = self.trials[number]
            if trial is None or trial[output][run].shape != want.shape:
                return True  # rounding decides a size
            if got.shape == want.shape:
                real, simulated = _error(got, want), _error(trial[output][run], want)
                if all(of(real) <= _tolerance(want) + _MARGIN * of(simulated) for of in (np.max, np.mean)):
                    return True
        return False

    def _trial(self) -> dict[Value, list[Array]] | None:
        """Every tensor's values, or None if an operator fails because rounding changed a size."""
        values: dict[Value, list[Array]] = {}
        rounds_everything = self.float_error > FLOAT32_ROUNDING
        for op in self.program.main.ops:
            operands = {x: values.get(x, x.runs) for x in op.reads()}
            if op.bodies() or rounds_everything:
                operands = {x: self._disturbed(x, runs, None, []) for x, runs in operands.items()}
            if op.type == "QuantizeLinear" and (largest := self.largest.get(op.inputs[0])):
                operands = {x: [np.minimum(array, largest) for array in runs] for x, runs in operands.items()}
            try:
                results = run_operator(self.program.format, self.program.opset, op, operands)
            except Rejected:
                return None
            for y, runs in zip(op.outputs, results):
                exact = op.type in _EXACT and not rounds_everything
                values[y] = runs if exact else self._disturbed(y, runs, op, [*operands.values()])
        return values

    def _disturbed(self, y: Value, runs: list[Array], op: Op | None, operands: Sequence[list[Array]]) -> list[Array]:
        if y.quant or (op and op.type in _QUANTIZING):
            steps, limits = _int16_steps(runs, op) if y.dtype == np.int16 else 1, np.iinfo(y.dtype)
            moved = (array + self.random.integers(-steps, steps + 1, array.shape) for array in runs)
            return [np.asarray(np.clip(array, limits.min, limits.max), y.dtype) for array in moved]
        if y.dtype.kind != "f":
            return runs
        floats = [array for each in (runs, *operands) for array in each if array.dtype.kind == "f"]
        scale = self.float_error * max(float(np.abs(array).max(initial=0)) for array in floats)
        return [np.asarray(array + scale * self.random.uniform(-1, 1, array.shape), y.dtype) for array in runs]
