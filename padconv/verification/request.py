"""What the caller asks of a verification, and what it hears while that runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from padconv.schemas.options import VerifyOptions
from padconv.schemas.report import Report
from padconv.verification.policy import Policy

if TYPE_CHECKING:  # these load NumPy, and the command line starts the child process before that
    from padconv.formats.source import Source
    from padconv.schemas.graph import Array

Sizes = tuple[tuple[int, ...], ...]  # the shapes of the inputs


@dataclass(frozen=True)
class Origin:
    """How padconv made B from A. With it nothing is guessed, and a B that does not run is wrong."""

    outputs: tuple[str, ...] = ()
    moved: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    retyped: bool = False  # the inputs and outputs were given another type on purpose
    source_nodes: Mapping[str, str] = field(default_factory=dict)  # the node of A that each tensor of B came from
    fixed_inputs: Mapping[str, Array] = field(default_factory=dict)  # the inputs of A that --set removed
    batch_inputs: Mapping[str, int] = field(default_factory=dict)  # the axes of A that --dynamic-batch made dynamic
    batch_outputs: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    a: Source
    b: Source
    options: VerifyOptions
    origin: Origin | None = None
    policy: Policy = field(default_factory=Policy)
    crashed_at: tuple[Sizes, ...] = ()  # generated sizes that are left out, since a runtime crashed on them


@dataclass(frozen=True)
class Stage:
    """What the child process is about to do, and the report that stands if it crashes or runs out of time there."""

    doing: str
    share: float
    if_crashed: Report
    if_late: Report
    sizes: Sizes | None = None  # set if a crash may be the runtime's answer to generated sizes that are not valid
