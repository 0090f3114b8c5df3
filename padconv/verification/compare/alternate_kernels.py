"""Run each model with its runtime's other kernels too: users do, and it shows how far a runtime is from itself.

What they give never excuses a difference.
"""

from __future__ import annotations

import math

from padconv.reports.text import amount
from padconv.runtimes.session import RunError
from padconv.schemas.errors import InvalidInputError
from padconv.verification.compare.outputs import OutputComparison
from padconv.verification.compare.runtime_rounding import wrong_layer
from padconv.verification.evidence import Evidence
from padconv.verification.matching.links import Link, Pair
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
                is_conversion = outputs.pair.origin is not None and model is outputs.pair.b
                findings = evidence.differences if is_conversion else evidence.warnings
                findings.append(f"{model} runs only with ONNX Runtime's optimiser off: {error}")
            elif model.is_unrounded:
                raise InvalidInputError(f"{model.source.label}: LiteRT does not run the model: {error}") from error
            continue
        drift = outputs.drift(model, others)
        if model is outputs.pair.a:
            outputs.spread = drift
        if model.runner.can_run_rounded:
            notes.append(f"as it is, {model} is up to {max(drift.values()):.2g} from its unrounded form")
            _judge_rounding(outputs, model, drift, evidence)
        elif not model.lite:
            _judge_optimiser(outputs, model, drift, evidence)
    return notes


def _is_telling(outputs: OutputComparison, model: ComparedModel) -> bool:
    pair = outputs.pair
    if model.is_unrounded:
        return True
    if model is pair.a and (pair.low_precision or not outputs.explained_by_nudge()):  # for its own spread
        return True
    return not model.lite and _is_judged(pair, model)


def _is_judged(pair: Pair, model: ComparedModel) -> bool:
    """The source of a conversion is not."""
    return model is pair.b or pair.origin is None


def _judge_rounding(
    outputs: OutputComparison, model: ComparedModel, drift: dict[Link, float], evidence: Evidence
) -> None:
    pair = outputs.pair
    largest = {link: max(gap.largest for gap in outputs.gaps[link]) for link in drift}
    near = all(moved <= pair.policy.runtime_rounding * largest[link] for link, moved in drift.items())
    if near or not _is_judged(pair, model) or not model.rounding_layers:
        return
    samples = outputs.feeds(model)
    try:
        if wrong := wrong_layer(model, samples if pair.stateful else samples[:1], pair.policy):
            evidence.differences.append(wrong)
    except RunError as error:
        evidence.doubts.append(f"as it is, {model} is far from its unrounded form, and no layer runs alone: {error}")


def _judge_optimiser(
    outputs: OutputComparison, model: ComparedModel, drift: dict[Link, float], evidence: Evidence
) -> None:
    """Users get the optimiser by default, so a float model has to be right with it.

    What it does to quantised and float16 layers depends on the processor, and is a warning.
    """
    pair, policy = outputs.pair, outputs.pair.policy
    for link, moved in drift.items():
        gaps, step = outputs.gaps[link], pair.step(link)
        usual = max(gap.error for gap in gaps)
        if model is pair.b:
            usual = max(usual, outputs.spread.get(link, 0))
        allowed = max(gap.allowed for gap in gaps)
        limit = usual + policy.optimiser_steps * step if step else policy.optimiser_factor * max(usual, allowed)
        if not math.isfinite(usual) or moved <= limit:
            continue
        finding = (
            f"ONNX Runtime's optimiser, which is on by default, moves output '{link.a.name}' of {model} by "
            f"{amount(moved, step)}"
        )
        plain_floats = allowed and not (pair.low_precision or pair.explicit or model.is_quantized)
        if plain_floats and _is_judged(pair, model) and moved > policy.amplification * outputs.sensitivity.get(link, 0):
            evidence.differences.append(finding)
        else:
            evidence.warnings.append(f"{finding}; the verdict holds with it off")
        return
