"""Fusion at run time. `rewrite` makes the code that calls it."""
