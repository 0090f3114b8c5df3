"""Find inputs that both models take, and run both on them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from padconv.runtimes.runner import LoadError, RunError
from padconv.schemas.graph import SymbolicDim
from padconv.verification.inputs import generated
from padconv.verification.inputs.generated import Generator, Shapes, Sizing
from padconv.verification.inputs.given import given_samples
from padconv.verification.matching.links import Link, Pair
from padconv.verification.side import Side, Values

STEPS_WITH_STATE = 24


@dataclass
class Trial:
    """One sample, and what each model made of it."""

    sample: Values
    a: Values
    b: Values

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {tensor.name: list(value.shape) for tensor, value in self.sample.items()}


class Refusal(Exception):
    """A model does not run. With `wrong`, that alone shows that the two differ."""

    def __init__(self, side: Side, cause: RunError, where: str = "", wrong: bool = False) -> None:
        verb = "does not load" if isinstance(cause, LoadError) else f"does not run{where}"
        super().__init__(f"{side} {verb}: {cause}")
        self.side, self.cause, self.wrong = side, cause, wrong


def format_shapes(shapes: Shapes) -> str:
    return ", ".join(f"'{tensor.name}' {list(shape)}" for tensor, shape in shapes.items())


class Trials:
    def __init__(self, pair: Pair, links: Sequence[Link]) -> None:
        self.pair, self.links, self.options = pair, links, pair.a.options
        self.stateful = pair.a.stateful or pair.b.stateful
        self.warnings: list[str] = []

    def run(self) -> list[Trial]:
        """Where a model does not run, its next way of running is tried. The first refusal is the one reported."""
        first: dict[Side, Refusal] = {}
        while True:
            try:
                self.warnings = []
                return self._given() if self.options.inputs else self._generated()
            except Refusal as refusal:
                first.setdefault(refusal.side, refusal)
                if refusal.wrong or not refusal.side.fall_back():
                    raise (refusal if refusal.wrong else first[refusal.side]) from None

    def _both(self, samples: Sequence[Values]) -> list[Trial]:
        a, b = self.pair.a, self.pair.b
        where = f" on {format_shapes({t: v.shape for t, v in samples[0].items()})}"
        try:
            ours = a.run(samples)
        except RunError as error:
            raise Refusal(a, error, where) from error
        try:
            theirs = b.run([self.pair.feeds(self.links, sample) for sample in samples])
        except RunError as error:
            raise Refusal(b, error, where, wrong=self.pair.strict) from error
        return [Trial(*each) for each in zip(samples, ours, theirs)]

    def _given(self) -> list[Trial]:
        assert self.options.inputs is not None
        return self._both(given_samples(self.pair, self.links, self.options.inputs))

    def _some(self, samples: Sequence[Values]) -> list[Trial]:
        """The samples that run. Made-up integers may be invalid, so not all of them have to."""
        if self.stateful or not self.generator.domains:
            return self._both(samples)
        found, refusals = [], []
        for sample in samples:
            try:
                found += self._both([sample])
            except Refusal as refusal:
                if refusal.wrong or isinstance(refusal.cause, LoadError):
                    raise
                refusals.append(refusal)
        if not found:
            raise refusals[0]
        if refusals:
            self.warnings.append(f"{len(refusals)} of {len(samples)} generated samples were left out: {refusals[0]}")
        return found

    def _first_that_runs(
        self, attempts: Iterable[tuple[Sizing, Shapes, tuple[int, int] | None]], numbers: range
    ) -> tuple[list[Trial], Sizing, tuple[int, int] | None]:
        refusals = []
        for sizing, shapes, integers in attempts:
            try:
                return self._some([self.generator.sample(shapes, n, integers) for n in numbers]), sizing, integers
            except Refusal as refusal:
                if refusal.wrong or isinstance(refusal.cause, LoadError):
                    raise
                refusals.append(refusal)
        if not refusals:
            raise Refusal(self.pair.a, LoadError("its inputs are too large to generate; pass --inputs"))
        raise next((refusal for refusal in refusals if refusal.side is self.pair.b), refusals[0])

    def _sized(self, sizings: Iterable[Sizing], seen: list[Shapes]) -> Iterator[tuple[Sizing, Shapes]]:
        for sizing in sizings:
            shapes = sizing.shapes(self.declared)
            if shapes not in seen and not generated.too_large(shapes, self.declared):
                seen = [*seen, shapes]
                yield sizing, shapes

    def _generated(self) -> list[Trial]:
        self.generator = Generator(self.pair, self.links, self.options.seed)
        self.declared = generated.declared_shapes(self.links)
        count = max(self.options.samples or 3, STEPS_WITH_STATE if self.stateful else 0)
        ranges = generated.INTEGER_RANGES if self.generator.domains else [None]
        attempts = ((*sized, integers) for integers in ranges for sized in self._sized(generated.sizings(), []))
        trials, sizing, integers = self._first_that_runs(attempts, range(count))
        shapes = sizing.shapes(self.declared)
        if self.stateful:
            return trials
        if any(x.dtype.kind == "f" and not np.isfinite(x).all() for trial in trials for x in trial.a.values()):
            trials += self._both([self.generator.sample(shapes, count, integers, positive=True)])
        if any(isinstance(n, SymbolicDim) for shape in self.declared.values() for n in shape):
            trials += self._second_size(sizing, shapes, integers, range(count + 1, count + 1 + max(count // 3, 1)))
        return trials

    def _second_size(
        self, first: Sizing, shapes: Shapes, integers: tuple[int, int] | None, numbers: range
    ) -> list[Trial]:
        """One size cannot catch a dimension that a converter has baked in."""
        others = list(self._sized(first.others(), [shapes]))
        try:
            return self._first_that_runs(((*sized, integers) for sized in others), numbers)[0]
        except Refusal as refusal:
            alone = refusal.side is self.pair.b or (not self.pair.strict and self._b_runs(others, integers))
            if alone:
                refusal.wrong = True
                refusal.args = (f"{refusal}; the other model does",)
                raise
        self.warnings.append(
            f"the dynamic dimensions were tried at one size only, as A runs at no other: {format_shapes(shapes)}"
        )
        return []

    def _b_runs(self, others: Sequence[tuple[Sizing, Shapes]], integers: tuple[int, int] | None) -> bool:
        for _, shapes in others:
            try:
                return bool(self.pair.b.run([self.pair.feeds(self.links, self.generator.sample(shapes, 0, integers))]))
            except RunError:
                continue
        return False
