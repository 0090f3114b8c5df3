"""Settle by the values what names and shapes leave open between two models from anywhere."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from padconv.runtimes.session import RunError
from padconv.verification.inputs.trials import Trial
from padconv.verification.matching import interface
from padconv.verification.matching.links import Link, Pair
from padconv.verification.matching.pairing import distance

_CLOSE = 0.02  # outputs this near need no other wiring tried


def _outputs(pair: Pair, trials: Sequence[Trial]) -> tuple[float, list[Link]]:
    def apart(link: Link) -> float:
        step = pair.step(link) or 0
        return max(distance(*pair.comparable(link, t.a[link.a], t.b[link.b]), step) for t in trials[-3:])

    links = interface.output_links(pair, lambda tensor: trials[0].a[tensor].ndim, apart)
    return max(map(apart, links), default=0), links


def connect(
    pair: Pair, wirings: Sequence[list[Link]], trials: list[Trial]
) -> tuple[list[Link], list[Link], list[Trial], list[str]]:
    """The inputs' and outputs' links, the trials with them, and warnings about what was a guess."""
    inputs, (score, outputs) = wirings[0], _outputs(pair, trials)
    for other in wirings[1:]:
        if score < _CLOSE:
            break
        try:
            results = pair.b.runner.run([pair.feeds(other, trial.sample) for trial in trials])
        except (RunError, ValueError):
            continue
        tried = [replace(trial, b=result) for trial, result in zip(trials, results)]
        found = _outputs(pair, tried)
        if found[0] < score / 4:
            inputs, trials, (score, outputs) = other, tried, found
    shapes = trials[0].sample | trials[0].a
    guessed = [k for k in inputs + outputs if k.perm and shapes[k.a].transpose(k.perm).shape == shapes[k.a].shape]
    warnings = [f"'{link.b.name}' agrees only when transposed, which its shape does not show" for link in guessed]
    unnamed = [link for link in inputs if link.by == "shape"]
    if len({shapes[link.a].shape for link in unnamed}) < len(unnamed):
        inputs = [replace(link, by="value") if link in unnamed else link for link in inputs]
        warnings.append("inputs of one shape were paired by the results that they give; pass --map to be sure")
    return inputs, outputs, trials, warnings
