"""Quantise a float graph of IR operators. `docs/quantization.md` describes the method."""
