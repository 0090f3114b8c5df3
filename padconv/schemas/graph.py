"""The one graph type. It holds a TFLite file, an ONNX file, or the IR operators between them."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from padconv.schemas.errors import InvalidInputError, UnsupportedError
from padconv.schemas.quantization import Quantization

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

FLOAT: DType = np.dtype(np.float32)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
BOOL: DType = np.dtype(np.bool_)
OPAQUE: DType = np.dtype(object)  # strings, sequences, handles, and types that a file leaves unsaid


class SymbolicDim:
    """A dimension whose size is known only at run time. Two dimensions are equal if they are the same object."""

    __slots__ = ("_derived", "may_be_negative", "name", "origin")

    def __init__(self, name: str = "", origin: tuple[SymbolicDim, Hashable] | None = None) -> None:
        self.name = name
        self.origin = origin
        self.may_be_negative = False  # true of some arithmetic on sizes, and never of a tensor's own
        self._derived: dict[Hashable, SymbolicDim] = {}

    def derive(self, how: Hashable) -> SymbolicDim:
        """A size computed from this one. The same computation gives the same object."""
        if how not in self._derived:
            self._derived[how] = SymbolicDim(origin=(self, how))
        return self._derived[how]

    def __repr__(self) -> str:
        return self.name or "?"


Dim: TypeAlias = int | SymbolicDim
Shape: TypeAlias = tuple[Dim, ...]


def name_set(text: str) -> frozenset[str]:
    """Names of operators or types, written with spaces between them."""
    return frozenset(text.split())


def element_count(shape: Sequence[Dim]) -> int | None:
    known = [n for n in shape if isinstance(n, int)]
    return math.prod(known) if len(known) == len(shape) or 0 in known else None


@dataclass(eq=False, slots=True, repr=False)
class Tensor:
    """A value. With `quant` it is real-valued (`dtype` is float32), and `data` holds the stored integers."""

    dtype: DType
    shape: Shape
    name: str = ""
    data: Array | None = None
    quant: Quantization | None = None
    items: tuple[Dim | None, ...] | None = None  # what is known of each element of a small tensor of sizes
    producer: Node | None = None
    ranked: bool = True  # False where a file declares no shape
    variable: bool = False  # TFLite state that an operator updates in place

    @classmethod
    def constant(cls, value: Any, dtype: Any = None, quant: Quantization | None = None, name: str = "") -> Tensor:
        try:
            data = np.asarray(value, dtype)
        except OverflowError as error:  # the value comes from a file's sizes or attributes
            raise UnsupportedError(f"it needs a constant that {np.dtype(dtype or INT64)} cannot hold") from error
        return cls(FLOAT if quant else data.dtype, data.shape, name, data, quant)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int | None:
        return element_count(self.shape)

    @property
    def stored(self) -> DType:
        return self.quant.dtype if self.quant else self.dtype

    @property
    def op(self) -> str:
        return self.producer.op if self.producer else ""

    @property
    def value(self) -> Array:
        """The real value of a tensor that has to be constant."""
        if self.data is None:
            raise UnsupportedError(f"'{self.name}' is computed at run time, and only a constant works here")
        return self.quant.real(self.data) if self.quant else self.data

    def ints(self) -> list[int]:
        values = self.value
        if values.dtype.kind not in "biu" and not (values.dtype.kind == "f" and np.isfinite(values).all()):
            raise InvalidInputError(f"'{self.name}' does not hold whole numbers")
        return [int(n) for n in values.reshape(-1)]

    def scalar(self) -> Any:
        """The value of a constant with one element, or None."""
        return self.value.item() if self.data is not None and self.data.size == 1 else None

    def known_items(self) -> tuple[Dim | None, ...] | None:
        if self.data is not None and self.dtype.kind in "iu" and self.data.size <= 64:
            return tuple(self.data.reshape(-1).tolist())
        return self.items

    def like(self) -> Tensor:
        """A new tensor of the same name and type, which nothing produces yet."""
        return Tensor(self.dtype, self.shape, self.name, quant=self.quant, items=self.items, ranked=self.ranked)

    def __repr__(self) -> str:
        return f"{self.name or '_'}: {self.stored}{list(self.shape)}"


# An optional input that is left out, or an optional output that is not wanted.
ABSENT = Tensor(OPAQUE, ())


@dataclass(eq=False, slots=True, repr=False)
class Node:
    op: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    attrs: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    version: int = 0  # TFLite's operator version as read; 0 lets the writer choose

    def __post_init__(self) -> None:
        for tensor in self.outputs:
            if tensor is not ABSENT:
                tensor.producer = self

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def label(self) -> str:
        return self.name or next((t.name for t in self.outputs if t.name), self.op)

    def input(self, index: int) -> Tensor:
        return self.inputs[index] if index < len(self.inputs) else ABSENT

    def subgraphs(self) -> list[Graph]:
        return [value for value in self.attrs.values() if type(value) is Graph]

    def reads(self) -> list[Tensor]:
        """The inputs, and the outer tensors that the subgraphs of an ONNX file use directly."""
        found = [t for t in self.inputs if t is not ABSENT]
        for graph in self.subgraphs():
            found += graph.captures()
        return found

    def __repr__(self) -> str:
        return f"{self.outputs} = {self.op}({self.inputs}, {self.attrs})"


@dataclass(eq=False, slots=True, repr=False)
class Graph:
    """Nodes in an order in which they can run."""

    inputs: list[Tensor] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    name: str = ""

    def graphs(self) -> list[Graph]:
        """This graph and every graph inside it, each once."""
        found, seen = [self], {self}
        for graph in found:
            for node in graph.nodes:
                for inner in node.subgraphs():
                    if inner not in seen:
                        seen.add(inner)
                        found.append(inner)
        return found

    def walk(self) -> Iterator[Node]:
        return (node for graph in self.graphs() for node in graph.nodes)

    def tensors(self) -> list[Tensor]:
        """Every tensor that this graph names, each once, in order of appearance."""
        found = dict.fromkeys(self.inputs)
        for node in self.nodes:
            found.update(dict.fromkeys(node.inputs + node.outputs))
        found.update(dict.fromkeys(self.outputs))
        found.pop(ABSENT, None)
        return list(found)

    def captures(self) -> list[Tensor]:
        """The run-time tensors that this graph takes from the graphs around it."""
        own = {*self.inputs, *(t for node in self.nodes for t in node.outputs)}
        used = [*(t for node in self.nodes for t in node.reads()), *self.outputs]
        return [t for t in dict.fromkeys(used) if t not in own and t.data is None and not t.variable]

    def users(self) -> dict[Tensor, list[Node]]:
        found: dict[Tensor, list[Node]] = {}
        for node in self.nodes:
            for tensor in node.reads():
                found.setdefault(tensor, []).append(node)
        return found

    def needed(self, outputs: Sequence[Tensor], given: Sequence[Tensor] = ()) -> list[Node]:
        """The nodes that compute `outputs` from `given` and the inputs. A node with no result acts on state."""
        live, stop, kept = set(outputs), set(given), []
        for node in reversed(self.nodes):
            if not node.outputs or any(t in live and t not in stop for t in node.outputs):
                kept.append(node)
                live.update(node.reads())
        return kept[::-1]

    def prune(self) -> None:
        self.nodes = self.needed(self.outputs)
