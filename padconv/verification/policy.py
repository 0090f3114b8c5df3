"""How far two results may be apart, with the reason for each limit. A step is one unit of a quantised tensor."""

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
    # Added to that. The kernels' series for sigmoid, tanh and erf are good to about 1e-7, however small the result.
    atol: float = 1e-6
    # A value this many times the tensor's median, such as a mask's -1e9, loosens no limit but its own.
    outlier: float = 1000
    # In a segment, each channel is judged by its own largest value, but by no less than this share of the tensor's.
    channel_floor: float = 3e-3
    # Replaces `rtol` in a segment that rounds to float16. That has eleven bits, so this is eight roundings.
    half_rtol: float = 4e-3

    # Quantised segments.

    # Real values are float32, so a difference of one step can measure a little more.
    step_slack: float = 0.02
    # Each operator of a segment may round the other way by one step, up to this many steps in all.
    most_steps: int = 3
    # LiteRT computes these with tables or fixed-point series. The figures are steps for 8-bit and for 16-bit results.
    approximated_steps: Mapping[str, tuple[int, int]] = field(default_factory=_approximated_steps)
    # Against a float model, a quantised result has to resolve that model's values into at least this many steps.
    least_span: float = 2

    # Errors that point one way. The figures for 8-bit results are for each step that the segment is allowed.

    # The mean error in steps, and its part that grows with the value. Runtimes break ties differently, and in the mean
    # of two values every other result is a tie, which makes 0.25.
    bias: float = 0.35
    # The same for a convolution or matrix product, which has next to no ties.
    weighted_bias: float = 0.15
    # The same where one model rounds twice, as after a table with a fixed scale. The second rounding of two close
    # scales moves neighbouring values alike, by up to half a step.
    requantized_bias: float = 0.5
    # A mean of n errors gets this many steps over the square root of n on top: four standard deviations.
    bias_chance: float = 1.5
    # How far a float16 operator's gain may be from 1: rounding a factor moves it by up to 4.9e-4.
    half_gain: float = 6e-4
    # Its mean error, as a share of its values. This is more, since a rounded constant may cancel against the input.
    half_offset: float = 1.5e-3
    # Either counts only if it is this many times the rest of the error,
    dominance: float = 2
    # and only if this many channels carry the signal, since the rounded weights of a single one do scale it. A few
    # channels may agree by chance, so this many need three times that dominance.
    least_channels: int = 4

    # Rounding noise, which is measured by running a model with each operator's rounding errors imitated.

    # Beyond the limits above, a result may be off by this many times the noise, and never by more.
    noise_factor: float = 3
    # If the noise explains an output's error, but the error is this share of the output, nothing is established.
    drowned: float = 0.5

    # Outputs that were stored with a sample.

    # Another framework computed them, and ONNX's own test runner allows this share.
    stored_rtol: float = 1e-3
    # The same for a quantised or float16 output, since runtimes drift apart from end to end.
    stored_rtol_low_precision: float = 0.1

    # A target's engine in its default precision of 16 bits.

    # An output may be off by this share of its largest value,
    float16_safe: float = 0.05
    # plus this many times the distance between two correct runs in float32.
    engine_drift: float = 3
