"""Find the sequence lengths at which a model's behaviour changes: the ends of position tables, and clamps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from padconv.formats import op_roles
from padconv.schemas.graph import Graph, Node, Tensor, name_set
from padconv.verification.inputs import operands

_COUNTERS = name_set("Range RANGE CumSum CUMSUM")
_SLICES = name_set("Slice SLICE STRIDED_SLICE")
_CLAMPS = operands.MINIMA | operands.REMAINDERS | operands.ORDERINGS | {"Clip", "Trilu"}
_WRAPS_AT = {"int8": 2**7, "uint8": 2**8}
_PAST_A_CLAMP = 3
_MOST_LENGTHS = 4
LONGEST = 2**16


@dataclass
class _Lengths:
    tables: set[int]  # the number of rows of each table that positions index
    clamps: set[int]  # the constants that positions or sizes are compared with, or divided by
    bounds: set[int]  # the constants at which a run-time tensor is sliced


def long_lengths(a: Graph, b: Graph, tried: int, most: int) -> tuple[list[int], set[int]]:
    """Return the lengths at which either model changes behaviour, longest first, and the row counts of B's tables."""
    of_a, of_b = _critical_lengths(a), _critical_lengths(b)
    # Some models start their positions at 2, and reserve the first rows for padding.
    tables = {min(rows - skipped, most) for rows in of_a.tables | of_b.tables for skipped in (0, 2)}
    past_clamps = {limit + _PAST_A_CLAMP for limit in of_a.clamps | of_b.clamps}
    lengths = [length for length in tables | past_clamps if tried < length <= most]
    return sorted(lengths, reverse=True)[:_MOST_LENGTHS], of_b.tables


def named_sizes(a: Graph, b: Graph) -> list[int]:
    """Return the sizes that either model holds as a constant, and those just past them.

    A size that only one model holds comes first, since an exporter may have taken it from its example input.
    """
    of_a, of_b = (found.clamps | found.bounds for found in map(_critical_lengths, (a, b)))
    sizes = sorted((n for n in of_a | of_b if n <= LONGEST), key=lambda n: (n in of_a and n in of_b, -n))
    return [n + more for n in sizes[: 2 * _MOST_LENGTHS] for more in (0, _PAST_A_CLAMP)]


def _critical_lengths(graph: Graph) -> _Lengths:
    found = _Lengths(set(), set(), set())
    counted = {tensor for tensor in graph.inputs if "position" in tensor.name}  # tensors that hold positions or sizes
    for node in graph.nodes:
        places = [place for place, tensor in enumerate(node.inputs) if tensor in counted]
        if node.op in operands.POSITION_TABLES:
            found.tables.update(_fixed_sizes(node.input(operands.POSITION_TABLES[node.op]))[:1])
        for place in places:
            found.tables.update(_table_rows(node, place))
        if places or node.op == "Trilu":
            found.clamps.update(_limits(node))
        for bounds in map(operands.constant_of, node.inputs[1:3] if node.op in _SLICES else ()):
            found.bounds.update(() if bounds is None else map(abs, bounds.reshape(-1).tolist()))
        looks_up = any(operands.is_index(node, place) or operands.is_size(node, place) for place in places)
        copies = 0 in places and node.op in op_roles.COPIES
        computes = bool(places) and not looks_up and _keeps_counts(node)
        if copies or computes or node.op in op_roles.SHAPE_READERS | _COUNTERS:
            counted.update(node.outputs)
    return found


def _keeps_counts(node: Node) -> bool:
    arithmetic = node.op.upper() in ("ADD", "SUB", "MUL", "ABS", "NEG")
    return arithmetic or node.op in op_roles.COPIES | _CLAMPS | operands.MAXIMA | operands.SELECTS


def _fixed_sizes(tensor: Tensor) -> list[int]:
    table = operands.stored_table(tensor)
    return [] if table.data is None else list(table.data.shape)


def _table_rows(node: Node, place: int) -> list[int]:
    if operands.is_index(node, place) and operands.table_of(node, place).data is not None:
        return [operands.rows_of(node, place)]
    if node.op not in _SLICES or not place or not (sizes := _fixed_sizes(node.input(0))):
        return []
    axes = operands.constant_of(node.input(3)) if node.op == "Slice" else None
    return sizes if axes is None else [sizes[axis % len(sizes)] for axis in axes.reshape(-1).tolist()]


def _limits(node: Node) -> Iterator[int]:
    if node.op in operands.CASTS and (limit := _WRAPS_AT.get(operands.cast_type(node))):
        yield limit
    if node.op in _CLAMPS:
        for constant in map(operands.constant_of, node.inputs):
            if constant is not None and constant.size == 1 and abs(constant.item()) < 2**31:
                yield int(abs(constant.item()))
