"""Find the values that an integer input may take, from the operators that read it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from padconv.formats import op_roles
from padconv.schemas.graph import DType, Node, Tensor
from padconv.verification.inputs import operands
from padconv.verification.inputs.uses import Uses

_NO_LIMIT = 2**30  # exporters write a type's largest value where there is none
_ORDINARY = 100  # the largest magnitude of generated integers that no operator limits
_MOST_COMPARED = 1024


@dataclass
class Domain:
    low: int
    high: int
    limited: bool = False  # an operator limits the range, so no larger value may be tried
    indexes: bool = False
    counts: bool = False  # it determines a size, or a loop's trip count
    vocabulary: int = 0  # the number of rows of the constant table that it indexes, or of its one-hot classes
    distinct: bool = False  # the values must all differ, as axes and scatter indices do
    compared: list[int] = field(default_factory=list)  # values on either side of each comparison in the model

    def narrow(self, low: int, high: int) -> None:
        self.low = min(max(self.low, low), self.high)
        self.high = max(min(self.high, high), self.low)


def domain_of(tensor: Tensor, dtype: DType, uses: Uses) -> Domain:
    bounds = np.iinfo(dtype)
    domain = Domain(max(bounds.min, -(2**31)), min(bounds.max, 2**31 - 1))
    copies, wrapped = [tensor], set[Tensor]()
    for copy in copies:
        copies += [passed for passed in uses.passed_to.get(copy, ()) if passed not in copies]
        for node in uses.users.get(copy, ()):
            if node.subgraphs() and copy not in uses.sizes:
                continue
            for position in (place for place, operand in enumerate(node.inputs) if operand is copy):
                if _narrow_to_operand(domain, node, position):
                    domain.limited |= copy not in wrapped
                    continue
                domain.compared += _tested_values(node)
                if _keeps_values(node) and node.output not in copies:
                    copies += node.outputs
                    if copy in wrapped or node.op in operands.REMAINDERS:
                        wrapped.update(node.outputs)
    if not (domain.indexes or domain.vocabulary) and dtype.itemsize > 1:
        domain.narrow(-_ORDINARY, _ORDINARY)
    low, high = (domain.low, domain.high) if domain.indexes else (bounds.min, bounds.max)
    domain.compared = [n for n in dict.fromkeys(domain.compared) if low <= n <= high]
    return domain


def joint_domain(a: Domain, b: Domain) -> Domain:
    """Return A's domain, or B's if only B has a limit or B's table is larger: A's table may have been cut short."""
    takes_b = (b.limited and not a.limited) or b.vocabulary > a.vocabulary > 0
    domain = b if takes_b else a
    compared = [n for n in a.compared + b.compared if not domain.indexes or domain.low <= n <= domain.high]
    return replace(domain, compared=list(dict.fromkeys(compared)))


def _narrow_to_operand(domain: Domain, node: Node, position: int) -> bool:
    """Narrow `domain` to what this operand allows. Returns False if it allows any value."""
    if operands.is_index(node, position):
        domain.narrow(0, operands.rows_of(node, position) - 1)
        domain.indexes = True
        if node.op in operands.LOOKUPS and operands.table_of(node, position).data is not None:
            domain.vocabulary = domain.high + 1
        domain.distinct |= node.op in ("ScatterElements", "Scatter")
    elif operands.is_axis(node, position):
        domain.narrow(0, 0)
        domain.distinct = True
    elif node.op in op_roles.PADS and position == 1:
        domain.narrow(0, 2)
    elif operands.is_size(node, position):
        domain.narrow(1, 3)
    elif position == op_roles.DIVISOR_AT.get(node.op):
        domain.narrow(1, 9)
    elif node.op in ("Pow", "POW"):  # an overflow, or a root of a negative number, is undefined
        domain.narrow(-9 if node.input(1).dtype.kind in "iu" else 0, 9)
    elif node.op in ("OneHot", "ONE_HOT"):
        domain.narrow(0, int(node.input(1).scalar() or 2) - 1)
        domain.vocabulary = domain.high + 1
    else:
        return False
    return True


def _tested_values(node: Node) -> list[int]:
    if node.op in operands.CASTS:
        return [0, 1] if operands.cast_type(node) == "bool" else []
    if node.op not in operands.EQUALITIES | operands.THRESHOLDS:
        return []
    constants = [x for x in map(operands.constant_of, node.inputs) if x is not None]
    values = [int(n) for x in constants for n in np.unique(x[np.abs(x.astype(float)) < _NO_LIMIT])[:_MOST_COMPARED]]
    if node.op in operands.EQUALITIES:
        return values
    return [value + offset for value in values for offset in (-1, 0, 1)]


def _keeps_values(node: Node) -> bool:
    """Return whether the result keeps the input's values, apart from the wrapping of negative indices."""
    if node.op in operands.CASTS:
        return operands.cast_type(node) != "bool"
    if node.op.upper() in ("ADD", "SUB"):
        return all(tensor.data is None for tensor in node.inputs)
    return node.op in op_roles.COPIES or node.op in operands.SELECTS or node.op in operands.REMAINDERS
