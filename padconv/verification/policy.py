"""Every threshold of a verdict, with its reason. A "step" is one unit of a quantised tensor: its scale."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


def _approximated_steps() -> dict[str, tuple[int, int]]:
    return {
        "TANH": (1, 4),
        "SOFTMAX": (1, 32),
        "GELU": (1, 128),
        **dict.fromkeys(["RESIZE_BILINEAR", "EXP", "LOG", "RSQRT"], (2, 512)),
        **dict.fromkeys(["UNIDIRECTIONAL_SEQUENCE_LSTM", "LSTM"], (8, 8)),
    }


@dataclass(frozen=True)
class Policy:
    # Floats.

    # A share of the tensor's largest value. The runtimes' own kernels agree to about 1e-6 of it.
    rtol: float = 1e-4
    # On top of that. The kernels' series for sigmoid, tanh and erf are good to about 1e-7, however small the result.
    atol: float = 1e-6
    # A value this many times the tensor's median, such as a mask's -1e9, loosens no limit but its own.
    outlier: float = 1000
    # For `rtol` where float16 is involved: it has eleven bits, so this is eight roundings.
    half_rtol: float = 4e-3
    # ONNX Runtime keeps float16 tensors in float32 until they are read, so reading all may move an output this far.
    half_tracing_drift: float = 0.05

    # Quantised operators.

    # Real values are float32, so a difference of one step can measure a little more.
    step_slack: float = 0.02
    # Each operator may round otherwise by one step. For several whose inner results only one model has, at most this.
    most_steps: int = 3
    # LiteRT computes these with tables or fixed-point series. The figures are steps for 8-bit and for 16-bit results.
    approximated_steps: Mapping[str, tuple[int, int]] = field(default_factory=_approximated_steps)
    # What float32 loses in a sum, as a share of the input's step: it has 24 bits, and a stored value at most 16.
    sum_noise: float = 2**-8

    # Models that amplify rounding.

    # Rounding is imitated by moving each float by up to this many units in its last place.
    nudge_ulps: float = 4
    # A normalisation of nearly equal values loses bits. It may be off by this many times what a nudge does to it,
    cancellation_factor: float = 4
    # but by no more than this share of its largest value.
    most_cancelled: float = 0.01
    # An operator that is off by less than this share of its limit has merely rounded.
    plain_rounding: float = 0.1
    # Where one is off by more, an output may be off by this many times what a nudge does to the reference's own.
    amplification: float = 50
    # Where no inner tensor can be read, a gap of up to this many times that proves nothing, and a larger one fails.
    inconclusive_amplification: float = 4

    # ONNX Runtime's optimiser, which reorders sums and fuses integer operators.

    # It may move a float output by this many times the gap between the models or its limit, whichever is larger,
    optimiser_factor: float = 10
    # and a quantised one by this many steps more than the gap.
    optimiser_steps: float = 4

    # An output that all samples leave within this many times `atol`, or half a step, is constant.
    constant_band: float = 10
