"""The IR operators, by class. They have ONNX's names, and `shapes.py` gives each one's signature.

A tensor with `quant` holds real values that lie on its grid. `Requantize` moves a value to its output's grid, or
off any. `Raw` and `Real` reinterpret between such a value and its plain stored integers.
"""

from __future__ import annotations

from padconv.schemas.graph import ABSENT, Node, Tensor, name_set

UNARY = name_set(
    "Abs Neg Exp Log Sqrt Rsqrt Sin Cos Floor Ceil Round Sign Sigmoid Tanh Erf Not Elu Gelu HardSwish LeakyRelu Clip"
)
CONVERSIONS = name_set("Cast Requantize Raw Real")
COMPARISONS = name_set("Equal NotEqual Less LessOrEqual Greater GreaterOrEqual")
BINARY = COMPARISONS | name_set("Add Sub Mul Div FloorDiv Mod Pow Max Min And Or BitwiseXor RightShift PRelu Atan2")
ELEMENTWISE = UNARY | CONVERSIONS | BINARY | {"Where"}
REDUCTIONS = name_set("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd")
RESHAPES = name_set("Reshape Squeeze Unsqueeze")
# Each output element is a copy of an input element, so these keep a quantised tensor's grid.
MOVES = RESHAPES | name_set("Transpose Concat Split Slice Gather GatherND Tile Expand Pad DepthToSpace SpaceToDepth")
# These give the same result whether their input or their output is rounded to a grid.
SELECTIONS = MOVES | name_set("MaxPool Clip ReduceMax ReduceMin")
# These have their channels second, or last where the attribute `last` is set.
SPATIAL = name_set("Conv ConvTranspose MaxPool AveragePool Resize DepthToSpace SpaceToDepth LRN")

_ALL_DATA = BINARY | name_set("Concat MatMul Gemm Conv ConvTranspose Range LayerNormalization")
_DATA_POSITIONS = {"Where": (1, 2), "Pad": (0, 2), "ScatterND": (0, 2)}


def data_positions(node: Node) -> list[int]:
    """Which inputs hold the values that an operator works on, as against indices, sizes and conditions."""
    positions = range(len(node.inputs)) if node.op in _ALL_DATA else _DATA_POSITIONS.get(node.op, (0,))
    return [i for i in positions if node.input(i) is not ABSENT]


def data_inputs(node: Node) -> list[Tensor]:
    return [node.inputs[i] for i in data_positions(node)]


def spatial_axes(x: Tensor, nhwc: bool) -> range:
    return range(1, x.rank - 1) if nhwc else range(2, x.rank)


def channels_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def inverse(perm: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))
