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
    # `rtol` also holds for each slice along each axis, as a share of that slice's largest value. On top of that it gets
    # this many times what a nudge does to it, since it may be small only because large terms cancel,
    channel_noise: float = 8
    # and this share of the whole tensor's limit: about float32's last place in the largest value.
    channel_floor: float = 1e-3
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

    # A layer that rounds its float input to 8 bits at run time may be off by this share of its values, and beyond
    # that by `noise_factor` times what the coarsest such rounding does. Kernels measure about 1%.
    runtime_rounding: float = 0.05

    # Errors that point one way. The figures for 8-bit results are for each step that the operator is allowed.

    # The mean error in steps, and its part that grows with the value. Runtimes break ties differently, and in the mean
    # of two values every other result is a tie, which makes 0.25.
    bias: float = 0.35
    # The same for a convolution or matrix product, which has next to no ties.
    weighted_bias: float = 0.15
    # A mean of n errors gets this many steps over the square root of n on top: four standard deviations.
    bias_chance: float = 1.5
    # How far a float16 operator's gain may be from 1: rounding a factor moves it by up to 4.9e-4.
    half_gain: float = 6e-4
    # Its mean error, as a share of its values. This is more, since a rounded constant may cancel against the input.
    half_offset: float = 1.5e-3
    # Either counts only if it is this many times the rest of the error,
    dominance: float = 2
    # and only if this many channels carry the signal, since the rounded weights of a single one do scale it. Few may
    # agree by chance, so this many need three times that dominance.
    least_channels: int = 4
    # From end to end, an output may be off by this many times what random errors at the same operators do to it.
    noise_factor: float = 3
    # Beside a float model, a quantised tensor has to resolve that model's values into at least this many steps.
    least_span: float = 2

    # Models that amplify rounding.

    # Rounding is imitated by a nudge: each float moves by up to this share of itself, a few units in its last place.
    nudge: float = 2**-21
    half_nudge: float = 2**-9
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
    # Below this, `atol` would hide a fault of 0.1%, so the tensors before the output are examined too.
    faint: float = 1e-3

    # Outputs that were stored with a sample.

    # Another framework computed them, and ONNX's own test runner allows this share.
    stored_rtol: float = 1e-3
    # The same for a quantised or float16 model, whose runtimes drift apart from end to end.
    stored_rtol_low_precision: float = 0.1

    # Targets.

    # An engine's output may drift this many times as far as it does in a run whose every operator was within its limit.
    engine_drift: float = 3
    # float16 is safe for a model if it moves no output by more than this share of its largest value.
    float16_safe: float = 0.05
