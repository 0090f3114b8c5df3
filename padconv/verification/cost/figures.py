"""SQNR, cosine and top-1 agreement, summed over any number of samples."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from padconv.schemas.cost import OutputCost
from padconv.schemas.graph import Array


@dataclass
class Figures:
    signal: float = 0
    noise: float = 0
    cosines: float = 0
    samples: int = 0
    agreed: int = 0
    choices: int = 0

    def add(self, want: Array, got: Array) -> None:
        """A result of another size counts as lost. What the float model gives as no number is left out."""
        if want.shape != got.shape:
            want, got = np.append(want, np.zeros(got.size)), np.append(np.zeros(want.size), got)
        else:
            self._add_choices(want, got)
        known = np.isfinite(want)
        x, y = want[known].astype(np.float64), got[known].astype(np.float64)
        self.samples += 1
        if not np.isfinite(y).all():
            self.noise = math.inf
            return
        self.signal += float(x @ x)
        self.noise += float((x - y) @ (x - y))
        lengths = math.sqrt(float(x @ x) * float(y @ y))
        if lengths:
            self.cosines += float(x @ y) / lengths
        elif np.array_equal(x, y):
            self.cosines += 1

    def _add_choices(self, want: Array, got: Array) -> None:
        if want.dtype.kind != "f":  # the model has chosen already
            same = want == got
        elif (axis := _class_axis(want.shape)) is not None:
            same = want.argmax(axis) == got.argmax(axis)
        else:
            return
        self.agreed += int(np.count_nonzero(same))
        self.choices += same.size

    @property
    def sqnr(self) -> float:
        if not self.noise:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if ratio else -math.inf

    def of_output(self, name: str) -> OutputCost:
        top1 = self.agreed / self.choices if self.choices else None
        return OutputCost(name, self.sqnr, self.cosines / max(self.samples, 1), top1)


def _class_axis(shape: tuple[int, ...]) -> int | None:
    """The axis of a vector of scores, or of a batch of them. In any other shape it would be a guess."""
    first = 1 if len(shape) > 1 else 0
    long = [axis for axis in range(first, len(shape)) if shape[axis] != 1]
    return long[0] if len(long) == 1 and shape[long[0]] else None
