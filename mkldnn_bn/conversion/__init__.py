"""Whole-model operations. Each works in place."""

from .converting import convert, revert
from .freezing import freeze, unfreeze
from .report import Report, explain

__all__ = ["Report", "convert", "explain", "freeze", "revert", "unfreeze"]
