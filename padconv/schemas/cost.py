"""What quantisation cost: how far a quantised model's results are from those of the float model."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class OutputCost:
    name: str
    sqnr: float  # in decibels, over all samples; infinite where the two models agree exactly
    cosine: float  # the mean over the samples
    top1: float | None  # the share of equal winners, for an output that holds one score for each class


@dataclass
class LayerCost:
    """The error that one layer adds by itself, when both models give it the same input."""

    name: str
    type: str
    sqnr: float


@dataclass
class Cost:
    samples: int
    data: str  # "held out" of calibration, "calibration" where too few were left, "given" or "generated"
    outputs: list[OutputCost] = field(default_factory=list)
    layers: list[LayerCost] = field(default_factory=list)  # in the order in which they run
    min_sqnr: float | None = None

    @property
    def worst(self) -> OutputCost:
        return min(self.outputs, key=lambda output: output.sqnr)

    def worst_layers(self, count: int) -> list[LayerCost]:
        return sorted(self.layers, key=lambda layer: layer.sqnr)[:count]
