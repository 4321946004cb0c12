"""Puts the parts together for one run: a whole sweep, or a single trial in the foreground."""
