"""Rewrites that keep results and make a graph leaner. `schedule.py` says in which order they run."""
