"""The errors that padconv raises on purpose. Each carries the exit code of the command line."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from padconv.schemas.report import Report

_MOST_REASONS = 2


class PadconvError(Exception):
    """The base of every error that padconv raises on purpose."""

    exit_code = 2


class InvalidInputError(PadconvError):
    """A file is damaged, illegal or no model at all, or an argument makes no sense."""


class InvalidNodeError(InvalidInputError):
    """A fault of a file whose message names its node."""


@dataclass(frozen=True)
class Blocker:
    """One kind of operator that cannot be converted: how often it occurs, one of its nodes, and why."""

    operator: str
    node: str
    reason: str = ""
    count: int = 1

    def __str__(self) -> str:
        return f"{self.operator} x{self.count} (node '{self.node}')" + (f": {self.reason}" if self.reason else "")


class UnsupportedError(PadconvError):
    """The model is valid, but padconv cannot convert it exactly."""

    exit_code = 3

    def __init__(self, message: str, blockers: tuple[Blocker, ...] = (), nodes: frozenset[str] = frozenset()) -> None:
        super().__init__(message)
        self.blockers = blockers
        self.nodes = nodes  # the label of every blocked node; a blocker names only one of its kind

    @classmethod
    def listing(cls, found: Iterable[Blocker], nodes: Iterable[str] = ()) -> UnsupportedError:
        """One error that names every blocker, with those of a kind counted together."""
        counts: Counter[tuple[str, str]] = Counter()
        first: dict[tuple[str, str], str] = {}
        labels = set(nodes)
        for blocker in found:
            counts[blocker.operator, blocker.reason] += blocker.count
            first.setdefault((blocker.operator, blocker.reason), blocker.node)
            labels.add(blocker.node)
        blockers = tuple(Blocker(op, first[op, reason], reason, count) for (op, reason), count in counts.items())
        return cls(f"unsupported operators: {'; '.join(map(str, _by_operator(blockers)))}", blockers, frozenset(labels))


def _by_operator(blockers: Sequence[Blocker]) -> list[Blocker]:
    """A reason may name a tensor, and so differ for each node. Past a few, an operator's first stands for all."""
    groups: dict[str, list[Blocker]] = {}
    for blocker in blockers:
        groups.setdefault(blocker.operator, []).append(blocker)
    shown = []
    for group in groups.values():
        shown += group if len(group) <= _MOST_REASONS else [replace(group[0], count=sum(b.count for b in group))]
    return shown


class DynamicShapeError(UnsupportedError):
    """It would convert with its sizes fixed. The pipeline adds the flags that fix them."""


@dataclass
class Refusals:
    """What blocks a graph, gathered while a walk goes on past each unsupported node."""

    blockers: list[Blocker] = field(default_factory=list)
    nodes: set[str] = field(default_factory=set)
    dynamic: bool = False

    def add(self, error: UnsupportedError, operator: str, node: str) -> None:
        self.blockers += error.blockers or [Blocker(operator, node, str(error))]
        self.nodes |= {node, *error.nodes}
        self.dynamic |= isinstance(error, DynamicShapeError)

    def raise_if_any(self) -> None:
        if self.blockers:
            raise (DynamicShapeError if self.dynamic else UnsupportedError).listing(self.blockers, self.nodes)


class InternalError(PadconvError):
    """A bug in padconv, and no fault of the user's file."""

    exit_code = 5

    @classmethod
    def of(cls, error: BaseException) -> InternalError:
        cause = one_line(f"{type(error).__name__}: {error}", 160)
        return cls(f"this is a bug in padconv ({cause}); please report it, with what --debug prints")


@contextmanager
def owning_bugs() -> Iterator[None]:
    """A file's faults are checked for and named, so any exception that is not the system's is padconv's own."""
    try:
        yield
    except (PadconvError, OSError, MemoryError, Warning):
        raise
    except Exception as error:
        raise InternalError.of(error) from error


class MismatchError(PadconvError):
    """The converted model does not give the source's results, so it was not written."""

    exit_code = 1

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


def one_line(text: object, limit: int = 300) -> str:
    """Another library's message, fit to be part of ours."""
    line = " ".join(str(text).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."
