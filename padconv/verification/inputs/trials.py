"""Run both models on the user's samples, a batch at a time, or on generated ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from padconv.runtimes.session import Values
from padconv.schemas.names import listed
from padconv.verification.inputs import recipes, sizes
from padconv.verification.inputs.generated import Generator
from padconv.verification.inputs.running import Refusal, Trial, run_both
from padconv.verification.inputs.search import Search
from padconv.verification.models import ComparedModel
from padconv.verification.pair import Link, Pair

_BATCH_BYTES = 2**23  # of the samples and results that are in memory at once
_BATCH_SAMPLES = 256


class Trials:
    """The samples of one verification. `notes` and `warnings` are complete after the last batch."""

    links: Sequence[Link]  # of the inputs; set before the first batch, and again if that shows a better pairing

    def __init__(self, pair: Pair, admits: Callable[[sizes.Shapes], bool] = lambda _: True) -> None:
        self.pair, self.admits = pair, admits
        self.search: Search | None = None
        self.notes: list[str] = []
        self.warnings: list[str] = []

    def batches(self) -> Iterator[list[Trial]]:
        """Yield batches that have run. State is reset for each."""
        if self.pair.options.inputs:
            yield from self._given(self.pair.options.inputs)
            return
        search = self.search = Search(self.pair, self.links, self.admits)
        trials = _falling_back(search.run)
        self.notes, self.warnings = search.notes, search.warnings
        yield trials

    def at_other_sizes(self) -> Iterator[Trial]:
        """Yield generated samples of many sizes, those likeliest to show a fault first. They have not run yet."""
        return self.search.at_other_sizes() if self.search else iter(())

    def _given(self, path: Path) -> Iterator[list[Trial]]:
        from padconv.verification.inputs.given import given_samples, stored_outputs  # it loads the file readers

        samples = given_samples(self.pair, self.links, path)
        filler = _Filler(self.pair, self.links)
        pending: list[Trial] = []
        capacity = 0
        for number, sample in enumerate(samples):
            values = filler.filled(sample.inputs, number)
            pending.append(Trial(values, label=sample.label, expected=stored_outputs(self.pair, sample)))
            if not capacity:
                _falling_back(partial(run_both, self.pair, self.links, pending))
                held = sum(np.asarray(x).nbytes for each in pending for x in (*each.sample.values(), *each.a.values()))
                capacity = min(max(_BATCH_BYTES // (held + 1), 1), _BATCH_SAMPLES)
            if len(pending) == capacity or number == len(samples) - 1:
                self.notes, self.warnings = samples.notes + filler.notes(), samples.warnings
                yield run_both(self.pair, self.links, pending) if number else pending
                pending = []


class _Filler:
    """Generates the inputs that an image or a recording does not feed, such as a recurrent state."""

    def __init__(self, pair: Pair, links: Sequence[Link]) -> None:
        self.pair, self.links = pair, links
        self.generator: Generator | None = None

    def filled(self, given: Values, number: int) -> Values:
        missing = [link for link in self.links if link.a not in given]
        if not missing:
            return given
        self.generator = self.generator or Generator(self.pair, missing, self.pair.options.seed, wide=False)
        shapes = next(sizes.sizings()).shapes(sizes.declared_shapes(missing, {}, {}))
        values = given | self.generator.trial(shapes, number, recipes.UNIT).sample
        return {link.a: values[link.a] for link in self.links}

    def notes(self) -> list[str]:
        if self.generator is None:
            return []
        names = listed(each.link.a.name for each in self.generator.inputs)
        return [f"the files hold nothing for {names}, so generated values were fed there"]


def _falling_back(run: Callable[[], list[Trial]]) -> list[Trial]:
    """Call `run`, and retry with a model's fallback runner whenever it fails. Raises that model's first failure."""
    first: dict[ComparedModel, Refusal] = {}
    while True:
        try:
            return run()
        except Refusal as refusal:
            first.setdefault(refusal.model, refusal)
            if refusal.wrong or not refusal.model.runner.fall_back():
                raise (refusal if refusal.wrong else first[refusal.model]) from None
