"""What running and comparing found, as plain figures. `verdict.decide` sees nothing else."""

from __future__ import annotations

from dataclasses import dataclass, field

from padconv.verification.metrics import Gap


@dataclass(frozen=True)
class OutputGap:
    """How far one output is from the reference's, on the sample where that is worst."""

    name: str
    gap: Gap
    step: float | None = None
    rounding: float | None = None  # how far rounding alone moves the reference's own; measured if the gap fails
    last_limit: float = 0  # what the operator that computes it is allowed
    sample: str = ""


@dataclass(frozen=True)
class Bias:
    """Which way an operator's errors point: in steps, or for floats as shares of the values' size."""

    offset: float  # the mean error
    gain: float  # the part of the error that grows with the value
    scatter: float  # in steps the mean absolute error; for floats what remains beside offset and gain
    count: int  # of independent values
    channels: int
    by_channel: tuple[tuple[float, int], ...] = ()  # the offset and the count of each that has an offset


@dataclass(frozen=True)
class OperatorGap:
    """How far one operator's result is from the reference's, when both had the same inputs."""

    operator: str
    gap: Gap
    step: float | None = None
    weighted: bool = False  # a convolution or a matrix product, whose rounding grows with its length
    squashes: bool = False  # a sigmoid or its like, whose error is absolute
    cancels: bool = False  # its limit was raised by what a nudge does to it
    roundings: int = 1  # how many operators it stands for, of which each may round
    bias: Bias | None = None


@dataclass
class Evidence:
    reference: str = "A"  # what messages call the first model
    samples: int = 0
    sizes: int = 1  # how many sets of input shapes the samples had
    explicit: bool = False  # the user stated a tolerance, so the outputs alone decide
    low_precision: bool = False  # quantised or float16, so that right models drift apart from end to end
    double: bool = False  # a model computes in float64, so that float32's rounding explains nothing
    strict: bool = False

    outputs: list[OutputGap] = field(default_factory=list)
    operators: list[OperatorGap] = field(default_factory=list)  # empty if inner tensors could not be compared
    fault: str = ""  # the first operator that is past its limit, in words
    without_numbers: list[str] = field(default_factory=list)  # outputs that were NaN or infinite throughout
    says_little: bool = False  # every output was constant
    hint: str = ""  # follows the summary of a mismatch

    # The findings of checks that stand by themselves, each as one line.
    differences: list[str] = field(default_factory=list)  # any of these is a mismatch
    doubts: list[str] = field(default_factory=list)  # any of these leaves the pair unverified
    gaps: list[str] = field(default_factory=list)  # what no sample exercised; like a warning, it fails only --strict
    warnings: list[str] = field(default_factory=list)

    def failing(self) -> list[OutputGap]:
        return [output for output in self.outputs if not output.gap.passed]
