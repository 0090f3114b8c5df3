"""Run each model with its runtime's other kernels too: users do, and it shows how far a runtime is from itself.

What they give never excuses a difference.
"""

from __future__ import annotations

import math

from padconv.reports.text import amount
from padconv.runtimes.session import RunError
from padconv.schemas.errors import InvalidInputError
from padconv.verification.compare.outputs import OutputComparison
from padconv.verification.evidence import Evidence
from padconv.verification.matching.links import Link
from padconv.verification.models import ComparedModel


def try_alternate_kernels(outputs: OutputComparison, evidence: Evidence) -> list[str]:
    """Adds to the evidence, and returns notes."""
    notes = []
    for model in (outputs.pair.a, outputs.pair.b):
        if model.runner.fallback or not _is_telling(outputs, model):
            continue
        try:
            others = model.runner.run_alternate_kernels(outputs.feeds(model))
        except RunError as error:
            if not model.lite:
                evidence.warnings.append(f"{model} runs only with ONNX Runtime's optimiser off: {error}")
            elif model.rewrites:
                raise InvalidInputError(f"{model.source.label}: LiteRT does not run the model: {error}") from error
            continue
        drift = outputs.drift(model, others)
        if model is outputs.pair.a:
            outputs.spread = drift
        if not model.lite:
            evidence.warnings += _optimiser_warnings(outputs, model, drift)[:1]
        elif model.rewrites:
            notes.append(f"as it is, {model} is up to {max(drift.values()):.2g} from that form")
    return notes


def _is_telling(outputs: OutputComparison, model: ComparedModel) -> bool:
    pair = outputs.pair
    if model.rewrites:
        return True
    if model is pair.a and (pair.low_precision or not outputs.agree):  # for its own spread
        return True
    is_source = model is pair.a and pair.origin is not None  # which is not judged
    return not model.lite and not is_source


def _optimiser_warnings(outputs: OutputComparison, model: ComparedModel, drift: dict[Link, float]) -> list[str]:
    pair, found = outputs.pair, []
    for link, moved in drift.items():
        gaps, step = outputs.gaps[link], pair.step(link)
        usual = max(gap.error for gap in gaps)
        if model is pair.b:
            usual = max(usual, outputs.spread.get(link, 0))
        if step:
            limit = usual + pair.policy.optimiser_steps * step
        else:
            limit = pair.policy.optimiser_factor * max(usual, *(gap.allowed for gap in gaps))
        if math.isfinite(usual) and moved > limit:
            found.append(
                f"ONNX Runtime's optimiser, which is on by default, moves output '{link.a.name}' of {model} by "
                f"{amount(moved, step)}; the verdict holds with it off"
            )
    return found
