"""From files to results: one module for each command."""
