"""Reads a metric's values from what a command prints, logs to W&B or writes to a file.

Output passes three stages. `scanning` finds the metric's numbers in one line. `printed` waits until
a progress bar, a running mean or a table is final, and gives each value its step. `line_kinds`
leaves out remarks that repeat a value, and notices several series under one name.

`held_out` and `late_evaluations` check printed and `logged` values alike. `misreadings` and
`missing_values` word what has gone wrong, and the setting that mends it.
"""
