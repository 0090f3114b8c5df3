"""What the samples of a verification exercised, and what they did not."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

CaseKind: TypeAlias = Literal["branch", "loop", "bound", "suppression", "output"]


@dataclass
class CoverageCase:
    """Something that a model does only for some inputs."""

    kind: CaseKind
    model: Literal["A", "B"]
    operator: str  # empty for an output
    name: str  # of the node, or of the output
    case: str  # such as "the else branch" or "the upper bound 6"

    def __str__(self) -> str:
        return f"{self.case} of {self.operator or 'output'} '{self.name}'"


@dataclass
class CoverageReport:
    exercised: int = 0  # the number of cases that ran, those of `fed_directly` among them
    fed_directly: list[CoverageCase] = field(default_factory=list)  # reached only by feeding their operators
    gaps: list[CoverageCase] = field(default_factory=list)  # never reached
