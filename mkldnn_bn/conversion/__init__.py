"""Whole-model operations."""

from .converting import convert, revert
from .explaining import explain
from .freezing import freeze, unfreeze
from .frozen import register_frozen
from .report import Report

__all__ = ["Report", "convert", "explain", "freeze", "register_frozen", "revert", "unfreeze"]
