"""Which branches, loops, bounds and suppressions of the two models the samples exercised."""
