"""What quantisation cost: a quantised model against the float one. This is a measurement, and proves nothing."""
