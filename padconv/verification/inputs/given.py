"""The user's own samples, as A takes them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from padconv.formats.samples import SampleInput, SampleSet
from padconv.verification.matching.links import Link, Pair
from padconv.verification.side import Values


def given_samples(pair: Pair, links: Sequence[Link], path: Path) -> list[Values]:
    inputs = [_described(pair, link) for link in links]
    return [sample.inputs for sample in SampleSet(path, inputs, pair.a.options.normalization)]


def _described(pair: Pair, link: Link) -> SampleInput:
    aliases = [name for name, tensor in pair.a.signature.inputs.items() if tensor == link.a.name]
    return SampleInput(
        link.a, [*aliases, link.b.name], pair.a.lite, pair.a.quants.get(link.a), link.perm, pair.b.quants.get(link.b)
    )
