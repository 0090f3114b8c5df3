"""Feed int64 inputs values that need more than 32 bits. OpenVINO, for one, silently computes int64 in 32 bits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from padconv.runtimes.session import RunError, Values
from padconv.schemas.graph import INT32, INT64, Tensor
from padconv.verification.checks.comparison import Comparison
from padconv.verification.inputs.running import Trial
from padconv.verification.inputs.uses import Uses
from padconv.verification.metrics import Tolerance
from padconv.verification.target.subject import Subject

# Each is added to a sample's values. The first fits in int32, but overflows it in a sum or a product.
_OFFSETS = (2**30 + 7, 2**31 + 1009, 2**40 + 12_345, -(2**35) - 77)


def wide_integer_fault(subject: Subject, trials: Sequence[Trial], compare_floats: bool) -> str | None:
    """Describe the first output that the engine gets wrong for wide int64 inputs, or return None if there is none."""
    for tensor, sample in _wide_samples(subject, trials):
        try:
            [wanted] = subject.model.runner.run([sample])
        except RunError:  # not a valid value for this input, such as an index beyond its table
            continue
        given = f"when {tensor.stored} input '{tensor.name}' holds {sample[tensor].flat[0]}"
        try:
            [trial] = subject.run([Trial(sample, wanted)])
        except RunError as error:
            return f"{given}, the engine fails: {error}"
        for link in subject.outputs:
            step = subject.pair.step(link)
            exact = step is None and wanted[link.a].dtype.kind != "f"
            tolerance = Tolerance() if exact else _coarse_tolerance(subject, step)
            comparison = Comparison(subject.pair, link, wanted[link.a], trial.b[link.b], tolerance)
            if (exact or compare_floats) and not comparison.passed:
                return f"{given}, output '{link.a.name}' differs: {comparison.describe()}"
    return None


def _coarse_tolerance(subject: Subject, step: float | None) -> Tolerance:
    """Return a loose tolerance.

    A truncated integer causes a gross error. The usual samples have already been held to the fine limits.
    """
    policy = subject.policy
    return Tolerance(policy.float16_safe, policy.most_steps * step if step else policy.atol, policy.outlier)


def _wide_samples(subject: Subject, trials: Sequence[Trial]) -> Iterator[tuple[Tensor, Values]]:
    """Widen one input at a time, so that an index input that rejects wide values does not hide the others."""
    counts, seen = Uses(subject.model.graph.nodes).sizes, set[Tensor]()  # a wide count would exhaust memory or time
    were_int64 = {tensor.name for tensor in subject.compared.a.inputs if tensor.stored == INT64}
    for sample in (trial.sample for trial in trials):
        for tensor, value in sample.items():
            narrowed = value.dtype == INT32 and tensor.name in were_int64
            if (narrowed or value.dtype == INT64) and value.size and tensor not in counts and tensor not in seen:
                seen.add(tensor)
                for offset in _OFFSETS[:1] if narrowed else _OFFSETS:
                    yield tensor, sample | {tensor: np.asarray(value + offset)}
