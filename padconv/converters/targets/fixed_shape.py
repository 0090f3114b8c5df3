"""What the engines that plan every tensor before they run have in common."""

from __future__ import annotations

from padconv.converters.passes import simplify
from padconv.converters.passes.deduplicate import deduplicate
from padconv.converters.passes.legalize import refusals
from padconv.converters.passes.legalize.indices import NARROW_INDICES
from padconv.converters.passes.manager import Pass, rule_pass


def legalization(engine: str, *passes: Pass) -> tuple[Pass, ...]:
    """An engine's own passes on the IR, between those that all of them need."""
    return (
        refusals.fixed_inputs(engine),
        *passes,
        NARROW_INDICES,
        rule_pass("simplify", simplify.RULES),
        Pass("deduplicate", lambda graph, _: deduplicate(graph)),
        refusals.fixed_sizes(engine),
    )
