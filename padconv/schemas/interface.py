"""A model's inputs and outputs, as the user narrows them: sizes pinned, and outputs chosen."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping, Sequence

from padconv.schemas.errors import InvalidInputError
from padconv.schemas.graph import Graph, SymbolicDim, Tensor


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in names) or "none"


def find_input(inputs: Sequence[Tensor], name: str, aliases: Mapping[str, str]) -> Tensor:
    """The input with this name or signature name. The empty name means the only input."""
    if not name and len(inputs) == 1:
        return inputs[0]
    for wanted in (name, aliases.get(name)):
        for tensor in inputs:
            if tensor.name == wanted:
                return tensor
    problem = f"no input is called '{name}'" if name else "the shape needs an input's name"
    raise InvalidInputError(f"{problem}; the inputs are {listed(t.name for t in inputs)}")


def fits(tensor: Tensor, shape: Sequence[int]) -> bool:
    if not tensor.ranked:
        return True
    return len(shape) == tensor.rank and all(
        isinstance(n, SymbolicDim) or n == m or m < 0 for n, m in zip(tensor.shape, shape)
    )


def pin(graph: Graph, shapes: Mapping[str, Sequence[int]], aliases: Mapping[str, str]) -> None:
    """Give dynamic dimensions their sizes. A size of -1 leaves one as it is."""
    for name, shape in shapes.items():
        tensor = find_input(graph.inputs, name, aliases)
        if not fits(tensor, shape):
            raise InvalidInputError(
                f"input '{tensor.name}' has the shape {list(tensor.shape)}, which {list(shape)} does not fit"
            )
        declared = tensor.shape if tensor.ranked else [SymbolicDim() for _ in shape]
        tensor.shape, tensor.ranked = tuple(old if n < 0 else int(n) for old, n in zip(declared, shape)), True


def cut(graph: Graph, names: Sequence[str]) -> None:
    """End the graph at these tensors. Inputs that nothing needs any more go too."""
    tensors = {tensor.name: tensor for tensor in graph.tensors()}
    for name in names:
        if name not in tensors:
            near = difflib.get_close_matches(name, list(tensors)[:20000], 3, 0.4) or [t.name for t in graph.outputs]
            raise InvalidInputError(f"no tensor is called '{name}'; the nearest names are {listed(near)}")
    graph.outputs = [tensors[name] for name in dict.fromkeys(names)]
    graph.prune()
    needed = {*graph.outputs, *(tensor for node in graph.nodes for tensor in node.reads())}
    graph.inputs = [tensor for tensor in graph.inputs if tensor in needed]
