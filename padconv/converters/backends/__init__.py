"""From IR operators to a file's own operators."""
