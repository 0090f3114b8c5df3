"""The errors that padconv raises on purpose. Each carries the exit code of the command line."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from padconv.schemas.report import Report

# What Python and NumPy raise when a file's numbers contradict one another.
MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class PadconvError(Exception):
    """The base of every error that padconv raises on purpose."""

    exit_code = 2


class InvalidInputError(PadconvError):
    """A file is damaged, illegal or no model at all, or an argument makes no sense."""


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

    def __init__(self, message: str, blockers: tuple[Blocker, ...] = ()) -> None:
        super().__init__(message)
        self.blockers = blockers

    @classmethod
    def listing(cls, found: Iterable[Blocker]) -> UnsupportedError:
        """One error that names every blocker, with those of a kind counted together."""
        counts: Counter[tuple[str, str]] = Counter()
        nodes: dict[tuple[str, str], str] = {}
        for blocker in found:
            counts[blocker.operator, blocker.reason] += blocker.count
            nodes.setdefault((blocker.operator, blocker.reason), blocker.node)
        blockers = tuple(Blocker(op, nodes[op, reason], reason, count) for (op, reason), count in counts.items())
        return cls("unsupported operators: " + "; ".join(map(str, blockers)), blockers)


class DynamicShapeError(UnsupportedError):
    """It would convert with its sizes fixed. The pipeline adds the flags that fix them."""


class InternalError(PadconvError):
    """A bug in padconv, and no fault of the user's file."""

    exit_code = 5

    @classmethod
    def of(cls, error: BaseException) -> InternalError:
        cause = one_line(f"{type(error).__name__}: {error}", 160)
        return cls(f"this is a bug in padconv ({cause}); please report it, with what --debug prints")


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
