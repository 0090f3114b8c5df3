"""Pair the inputs and outputs of two models by their values, where names and shapes do not decide."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from padconv.runtimes.session import RunError, Values
from padconv.schemas.names import listed
from padconv.verification.findings import Finding, doubt
from padconv.verification.inputs.running import Trial
from padconv.verification.inputs.trials import Trials
from padconv.verification.matching import interface
from padconv.verification.metrics import dissimilarity
from padconv.verification.pair import Link, Pair, layouts

_CLOSE = 0.02  # if the outputs are this near, no other wiring is tried
_CLEARLY = 4  # times nearer, for a wiring that is less likely by its names and shapes
_TELLING_TRIALS = 3
_FLAGS_SHOWN = 4
_MOST_PROBES = 500


class Wiring(NamedTuple):
    """The links of the inputs and outputs, and the trials with them."""

    inputs: list[Link]
    outputs: list[Link]
    trials: list[Trial]


def first_run(pair: Pair, trials: Trials) -> tuple[Wiring, Iterator[list[Trial]], list[Finding]]:
    """Run the first batch, and pair the inputs and outputs. Also returns the later batches, and what was guessed."""
    batches = trials.batches()
    if pair.origin:
        inputs, outputs = interface.own_links(pair, pair.origin)
        trials.links = inputs
        return Wiring(inputs, outputs, next(batches)), batches, []
    wirings = interface.wirings(pair)
    trials.links = wirings[0]
    found = _connect(pair, wirings, next(batches))
    trials.links = found.inputs
    return found, batches, [doubt(text) for text in (*_guessed_order(pair, found), *_guessed_transposes(pair, found))]


def _connect(pair: Pair, wirings: Sequence[list[Link]], trials: list[Trial]) -> Wiring:
    """Return the wiring under which the outputs agree best. `trials` ran with the first of `wirings`."""
    inputs = wirings[0]
    least, outputs = _match_outputs(pair, trials)
    alternatives = _alternatives(pair, wirings, trials[0])
    while least >= _CLOSE and (other := next(alternatives, None)):
        try:
            apart, links = _match_outputs(pair, _rerun(pair, other, _telling(pair, trials)))
            if apart < least / _CLEARLY:
                trials = _rerun(pair, other, trials)
                inputs, outputs, least = other, links, apart
        except (RunError, ValueError):
            continue
    guessed = _interchangeable(inputs, trials[0].sample)
    inputs = [replace(link, by="value") if link in guessed else link for link in inputs]
    return Wiring(inputs, outputs, trials)


def _telling(pair: Pair, trials: Sequence[Trial]) -> Sequence[Trial]:
    return trials if pair.stateful else [trial for trial in trials if not trial.extreme][:_TELLING_TRIALS]


def _rerun(pair: Pair, inputs: Sequence[Link], trials: Sequence[Trial]) -> list[Trial]:
    results = pair.b.runner.run([pair.feeds(inputs, trial.sample) for trial in trials])
    return [replace(trial, b=result) for trial, result in zip(trials, results)]


def _match_outputs(pair: Pair, trials: Sequence[Trial]) -> tuple[float, list[Link]]:
    """Return the least distance between the models' outputs, and the links that give it."""
    trials = _telling(pair, trials)[-_TELLING_TRIALS:]

    def apart(link: Link) -> float:
        arrays = (pair.comparable(link, trial.a[link.a], trial.b[link.b]) for trial in trials)
        return max(dissimilarity(want, got, pair.step(link) or 0) for want, got in arrays)

    outputs = interface.output_links(pair, lambda tensor: trials[0].a[tensor].ndim, apart)
    return max(map(apart, outputs), default=0), outputs


def _alternatives(pair: Pair, wirings: Sequence[list[Link]], trial: Trial) -> Iterator[list[Link]]:
    yield from wirings[1:]
    if len(wirings) == interface.MOST_WIRINGS and (found := _Search(pair, wirings[0], trial.sample).run()):
        yield found


def _form(link: Link, sample: Values) -> tuple[object, ...]:
    return sample[link.a].shape, sample[link.a].dtype


def _interchangeable(inputs: Sequence[Link], sample: Values) -> list[Link]:
    """Return the inputs that were not paired by name, and that share their shape and type with another."""
    unnamed = [link for link in inputs if link.by == "shape"]
    forms = [_form(link, sample) for link in unnamed]
    return [link for link, form in zip(unnamed, forms) if forms.count(form) > 1]


class _Search:
    """Pairs many inputs of one shape one at a time. The rest get equal values, so their order has no effect."""

    def __init__(self, pair: Pair, inputs: list[Link], sample: Values) -> None:
        self.pair, self.sample, self.probes = pair, sample, 0
        self.loose = _interchangeable(inputs, sample)
        self.named = [link for link in inputs if link not in self.loose]

    def run(self) -> list[Link] | None:
        try:
            found = self._extend([], self.loose)
        except (RunError, ValueError):
            return None
        return found and sorted(self.named + found, key=lambda link: self.pair.a.inputs.index(link.a))

    def _extend(self, settled: list[Link], rest: list[Link]) -> list[Link] | None:
        if not rest:
            return settled
        first, *others = rest
        common = {_form(link, self.sample): self.sample[link.a] for link in others}
        sample = self.sample | {link.a: common[_form(link, self.sample)] for link in others}
        want = self.pair.a.runner.run([sample])[0]
        for partner in rest:
            if _form(partner, self.sample) != _form(first, self.sample) or self.probes >= _MOST_PROBES:
                continue
            self.probes += 1
            chosen = [*settled, replace(partner, a=first.a)]
            left = [replace(first, a=link.a) if link is partner else link for link in others]
            inputs = self.named + chosen + left
            got = self.pair.b.runner.run([self.pair.feeds(inputs, sample)])[0]
            agree = _match_outputs(self.pair, [Trial(sample, want, got)])[0] < _CLOSE
            if agree and (found := self._extend(chosen, left)):
                return found
        return None


def _guessed_order(pair: Pair, wiring: Wiring) -> Iterator[str]:
    """Two swapped outputs look just like two reordered ones, and a program that goes by position gets them wrong."""
    trial = wiring.trials[0]
    values = trial.sample | trial.a
    for kind, links, ports in (
        ("inputs", wiring.inputs, pair.b.inputs),
        ("outputs", wiring.outputs, pair.b.graph.outputs),
    ):
        alike: dict[object, list[Link]] = {}
        for link in (link for link in links if link.by == "value"):
            alike.setdefault((_form(link, values), link.b.stored), []).append(link)
        for group in alike.values():
            if group != sorted(group, key=lambda link: ports.index(link.b)):
                flags = " ".join(f"--map {link.a.name}={link.b.name}" for link in group[:_FLAGS_SHOWN])
                yield (
                    f"the models agree only with the {kind} {listed(link.a.name for link in group)} in another order, "
                    f"which no name or shape shows; if that is meant, pass {flags}"
                )


def _guessed_transposes(pair: Pair, wiring: Wiring) -> list[str]:
    """Return a doubt if the models agree only after a transpose that no shape shows.

    A pad on the wrong axis looks the same. Another input or output whose shape shows the same move is evidence.
    """
    trial = wiring.trials[0]
    shapes = {tensor: value.shape for tensor, value in (trial.sample | trial.a).items()}
    moved = {link: link.perm for link in wiring.inputs + wiring.outputs if link.perm}
    unseen = [link for link, perm in moved.items() if tuple(shapes[link.a][axis] for axis in perm) == shapes[link.a]]
    if moved.keys().isdisjoint(wiring.inputs):  # then an output whose axis of size 1 moved may just be misshapen
        long = {link: [axis for axis in perm if shapes[link.a][axis] != 1] for link, perm in moved.items()}
        pooled = [link for link, axes in long.items() if len(axes) == 1 and moved[link] in layouts(4)]  # NHWC to NCHW
        unseen += [link for link, axes in long.items() if axes == sorted(axes) and link not in unseen + pooled]
    shown = [perm for link, perm in moved.items() if link not in unseen]
    guessed = [
        link.a.name
        for link in unseen
        if not interface.is_declared_transposed(pair, link) and not any(_same_move(moved[link], p) for p in shown)
    ]
    if not guessed:
        return []
    flags = " ".join(f"--transposed {name}" for name in guessed[:_FLAGS_SHOWN])
    return [
        f"the models agree only with {listed(guessed)} transposed, which no shape shows; "
        f"if {pair.b} has its channels on another axis there, pass {flags}"
    ]


def _same_move(perm: Sequence[int], other: Sequence[int]) -> bool:
    """Whether both take the channels to the front, or both to the back. With three axes these are one move."""
    return min(len(perm), len(other)) == 3 or (perm[-1] == 1) == (other[-1] == 1)
