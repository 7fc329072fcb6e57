"""Symbolic integers, on which code that is written for `int` runs once for all lengths."""
