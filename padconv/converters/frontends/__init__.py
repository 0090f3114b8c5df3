"""From a file's own operators to IR operators."""
