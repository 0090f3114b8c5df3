"""Run each model with its runtime's other kernels too: users do, and it shows how far a runtime is from itself."""

from __future__ import annotations

import math

from padconv.reports.text import amount, counted
from padconv.runtimes.runner import RunError
from padconv.schemas.errors import InvalidInputError
from padconv.schemas.report import Report
from padconv.verification.compare.outputs import OutputComparison, all_pass
from padconv.verification.matching.links import Link
from padconv.verification.side import Side

_OPTIMISER_STEPS = 4
_OPTIMISER_FACTOR = 10


def try_alternate_kernels(ends: OutputComparison, report: Report, agree: bool, low_precision: bool) -> str | None:
    """Adds notes and warnings. Returns a summary if a mismatch turns out to be a kernel's and not a model's."""
    pair, ours, theirs = ends.pair, [trial.a for trial in ends.trials], [trial.b for trial in ends.trials]
    for side in (pair.a, pair.b):
        if side.fell_back or not _is_telling(ends, side, agree, low_precision):
            continue
        try:
            others = ends.run_alternate_kernels(side)
        except RunError as error:
            if not side.lite:
                report.warnings.append(f"{side} runs only with ONNX Runtime's optimiser off: {error}")
            elif not side.exact:
                raise InvalidInputError(f"{side.source.label}: LiteRT does not run the model: {error}") from error
            continue
        drift = ends.drift(side, others)
        if side is pair.a:
            ends.spread = drift
        if not side.lite:
            _check_optimiser(ends, report, side, drift)
        elif not side.exact:
            report.notes.append(f"as it is, {side} is up to {max(drift.values()):.2g} from that form")
        elif not agree and not low_precision and ends.differ_only_at_nan():
            gaps = ends.between(others, theirs) if side is pair.a else ends.between(ours, others)
            if all_pass(gaps):
                report.warnings.append(f"XNNPACK treats NaN or infinity in {side} otherwise than LiteRT's own kernels")
                return f"the outputs agree on {counted(len(ours), 'sample')} with LiteRT's own kernels"
    return None


def _is_telling(ends: OutputComparison, side: Side, agree: bool, low_precision: bool) -> bool:
    if not side.exact or not agree:
        return True
    if side is ends.pair.a and low_precision:  # for its own spread
        return True
    return not side.lite and (side is ends.pair.b or not ends.pair.strict)  # the source of a conversion is not judged


def _check_optimiser(ends: OutputComparison, report: Report, side: Side, drift: dict[Link, float]) -> None:
    for link, moved in drift.items():
        gaps, step = ends.gaps[link], ends.pair.step(link)
        usual = max(*(gap.error for gap in gaps), ends.spread.get(link, 0) if side is ends.pair.b else 0)
        limit = usual + _OPTIMISER_STEPS * step if step else _OPTIMISER_FACTOR * max(usual, *(g.allowed for g in gaps))
        if math.isfinite(usual) and moved > limit:
            report.warnings.append(
                f"ONNX Runtime's optimiser, which is on by default, moves output '{link.a.name}' of {side} by "
                f"{amount(moved, step)}; the verdict holds with it off"
            )
            return
