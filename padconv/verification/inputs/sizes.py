"""Choose sizes for dynamic dimensions, guided by their names and consistent across inputs."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from padconv.runtimes.session import Values
from padconv.schemas.dim_names import evaluate_dim, variables_of
from padconv.schemas.graph import Dim, Node, SymbolicDim, Tensor
from padconv.verification.models import ComparedModel
from padconv.verification.pair import Link

Shapes = dict[Tensor, tuple[int, ...]]
Declared = Mapping[Tensor, Sequence[Dim]]
_MOST_ELEMENTS, _MOST_GUESSED = 2**28, 2**23
_LENGTHS = (64, 256, 512, 2048, 16000, 8, 3, 1)
_SWEPT = 40
_WIDE_BATCH = 6  # for a first axis that is not a batch
_THIRD_LENGTH = 3  # such as an image's channels


@dataclass(frozen=True)
class Sizing:
    """One choice of dynamic sizes: a batch, and lengths that differ unless the model needs a square input."""

    batch: int
    length: int
    other: int
    lengths_at: Literal["any axis", "the last axis", "every axis"]
    longer_by: int = 5  # added to the length for the second size
    faint: bool = False  # use small floats, because their values also determine the output's length

    def shapes(self, declared: Declared) -> Shapes:
        named: dict[str, int] = {}
        guesses = {tensor: self._guesses(shape) for tensor, shape in declared.items()}
        dims = [
            (dim.name, guess)
            for tensor, shape in declared.items()
            for dim, guess in zip(shape, guesses[tensor])
            if isinstance(dim, SymbolicDim) and dim.name
        ]
        for name, guess in dims:
            if variables_of(name) == [name]:
                named.setdefault(name, guess)
        for name, guess in dims:  # variables that appear only inside formulas
            named = dict.fromkeys(variables_of(name), guess) | named
        return {
            tensor: tuple(_size(dim, guess, named) for dim, guess in zip(shape, guesses[tensor]))
            for tensor, shape in declared.items()
        }

    def _guesses(self, shape: Sequence[Dim]) -> list[int]:
        lengths = [self.length, self.other]
        backwards = reversed(list(enumerate(shape)))
        sizes = [n if isinstance(n, int) else self._guess(axis, len(shape), n.name, lengths) for axis, n in backwards]
        return sizes[::-1]

    def _guess(self, axis: int, rank: int, name: str, lengths: list[int]) -> int:
        if self.lengths_at == "every axis":
            return self.length if axis or rank == 1 else self.batch
        if self.lengths_at == "the last axis":
            return self.length if 0 < axis == rank - 1 else self.batch
        if (axis == 0 and rank > 1) or "batch" in name.lower():
            return self.batch
        return lengths.pop(0) if lengths else _THIRD_LENGTH

    def others(self) -> Iterator[Sizing]:
        """Yield candidates for a second size. Odd lengths come first, because a stride pads them differently."""
        for batch in (self.batch + 1, self.batch):
            for more, other in ((self.longer_by, 13), (32, 64), (self.length, self.other), (0, 0)):
                yield replace(self, batch=batch, length=self.length + more, other=self.other + other)

    def sweep(self, named: Sequence[int]) -> Iterator[Sizing]:
        """Yield every length from 1 to well past the period of most strides, some long ones, and the `named` ones.

        One more and one less than a power of two come first: those stay odd however often they are halved.
        """
        critical = [(1, 1, 1), (1, 65, 63), (3, 63, 33), (1, 33, 31), (3, 2, 3), (1, 3, 2), (1, 300, 150)]
        every = [(3 if n % 8 == 4 else 1, n, (n + 6) % _SWEPT + 1) for n in range(1, _SWEPT + 1)]
        own = [(1, n, 12) for n in named if n > _SWEPT]
        large = [(9, 16, 16), (1, 150, 131), (70, 8, 8), (1, 520, 20), (1, 1030, 12)]
        for batch, length, other in (*critical, *every, *own, *large):
            yield replace(self, batch=batch, length=length, other=other)


SHORT = Sizing(1, 8, 12, "any axis")
SHORTEST = Sizing(1, 3, 4, "any axis", longer_by=1, faint=True)


def _size(dim: Dim, guess: int, named: Mapping[str, int]) -> int:
    size = evaluate_dim(dim.name, named) if isinstance(dim, SymbolicDim) and dim.name else None
    return guess if size is None or size < 0 else size


def sizings() -> Iterator[Sizing]:
    """Yield the sizes to try, the likeliest first. Those that make an image one row high come last."""
    yield from (Sizing(1, 64, other, "any axis") for other in (96, 48, 32))
    yield Sizing(_WIDE_BATCH, 16, 24, "any axis")
    for where in ("any axis", "every axis", "the last axis"):
        yield from (Sizing(1, length, length + min(length // 2, 32), where) for length in _LENGTHS)
    yield from (Sizing(3, length, length, "every axis") for length in range(4, 20))  # some need a certain remainder


def declared_shapes(
    links: Sequence[Link], implied: Mapping[tuple[Tensor, int], int], pinned: Mapping[str, int]
) -> dict[Tensor, Sequence[Dim]]:
    """Return the shapes of A's inputs, with the sizes that either model fixes or implies, and its dimension names."""
    found: dict[Tensor, list[Dim]] = {}
    named = dict(pinned)
    for link in links:
        shape = found[link.a] = list(link.a.shape if link.a.ranked or not link.b.ranked else link.b.shape)
        for axis, dim in enumerate(shape):
            opinions: list[Dim | None] = [dim, implied.get((link.a, axis))]
            if link.b.rank == len(shape):
                b_axis = link.perm.index(axis) if link.perm else axis
                opinions += [link.b.shape[b_axis], implied.get((link.b, b_axis))]
            sizes = [size for size in opinions if isinstance(size, int)]
            names = [each for each in opinions if isinstance(each, SymbolicDim) and each.name]
            shape[axis] = [*sizes, *names, dim][0]
            if sizes and names and variables_of(names[0].name) == [names[0].name]:
                named.setdefault(names[0].name, sizes[0])
    known = {*named, *(dim.name for shape in found.values() for dim in shape if isinstance(dim, SymbolicDim))}
    return {tensor: [_resolved(dim, named, known) for dim in shape] for tensor, shape in found.items()}


def _resolved(dim: Dim, sizes: Mapping[str, int], names: Collection[str]) -> Dim:
    """Substitute the known sizes into a dimension's formula. `total_length` stands for `past_length + length`."""
    if isinstance(dim, int) or dim.name in sizes:
        return dim if isinstance(dim, int) else sizes[dim.name]
    rest = dim.name.removeprefix("total_")
    formula = f"past_{rest} + {rest}" if rest != dim.name and rest in names and f"past_{rest}" in names else dim.name
    if variables_of(formula) == [formula]:
        return dim
    size = evaluate_dim(formula, sizes)
    if size is not None and size >= 0:
        return size
    return SymbolicDim(re.sub(r"\w+", lambda word: str(sizes.get(word[0], word[0])), formula))


def is_dynamic(declared: Declared) -> bool:
    return any(isinstance(dim, SymbolicDim) for shape in declared.values() for dim in shape)


def too_large(shapes: Shapes, declared: Declared) -> bool:
    fixed = sum(math.prod(n for n in shape if isinstance(n, int)) for shape in declared.values())
    return sum(math.prod(shape) for shape in shapes.values()) > min(max(_MOST_GUESSED, 4 * fixed), _MOST_ELEMENTS)


def is_degenerate(model: ComparedModel, nodes: Sequence[Node], values: Values) -> bool:
    """Return whether the inputs' sizes leave one of these nodes' results empty, or a pool's window beyond its input."""
    flow = model.flow
    for node in nodes:
        for tensor in node.outputs:
            if (
                tensor in flow.varying
                and tensor not in flow.sized_by_values
                and getattr(values.get(tensor), "size", 1) == 0
            ):
                return True
        if (
            node.op.endswith("Pool")
            and not node.attrs.get("auto_pad", "").startswith("SAME")
            and node.input(0) in values
        ):
            kernel = np.array(node.attrs.get("kernel_shape", 1))
            padded = np.reshape(node.attrs.get("pads", [0, 0]), (2, -1)).sum(0) + values[node.input(0)].shape[2:]
            if ((kernel - 1) * node.attrs.get("dilations", 1) >= padded).any():
                return True
    return False


def format_shapes(shapes: Mapping[Tensor, Sequence[int]]) -> str:
    shown = [f"'{tensor.name}' {list(shape)}" for tensor, shape in shapes.items()]
    return ", ".join(shown[:4]) + (f" and {len(shown) - 4} more" if len(shown) > 4 else "")
