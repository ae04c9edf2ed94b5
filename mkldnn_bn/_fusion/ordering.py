"""Tells the tape what kind of code runs next, so that nothing can notice that ops have waited."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..layout import PLAIN_TYPES
from . import reasons
from .planner import ANYTHING, LOOKS, WRITES
from .surroundings import Surroundings
from .tape import Lazy, Tape, force, grad_modes

T = TypeVar("T")
_CONTAINERS = (tuple, list, dict, range, torch.Size, nn.ModuleList, nn.ModuleDict)
_VIEWS: tuple[type, ...] = (type({}.items()), type({}.values()))  # as a ModuleDict gives
# Looking at one of these runs none of the user's code.
_INERT = (bool, int, float, str, slice, type(None), torch.dtype, torch.device, *_CONTAINERS)


class Ordering:
    def __init__(self) -> None:
        self.tape = Tape()
        self._surroundings: Surroundings | None = None  # None after code that could change them

    def _look_around(self) -> Surroundings:
        if self.tape.nodes and self.tape.is_stale():
            self.tape.before(ANYTHING)
        self.tape.modes = grad_modes()
        self._surroundings = Surroundings()
        return self._surroundings

    def barrier(self, value: Any = None) -> Any:
        """Unknown code runs next."""
        self.tape.before(WRITES)
        self._surroundings = None
        return value

    def read(self, value: T) -> T:
        """An operator or a test is applied to `value` next."""
        if self.tape.nodes and type(value) not in _INERT and not _is_inert_module(value):
            self.tape.before(LOOKS if type(value) in PLAIN_TYPES else WRITES)
        return value

    def owner(self, value: T, name: str) -> T:
        """The attribute `name` of `value` is looked up next."""
        if self.tape.nodes and type(value) not in _INERT:
            known = (self._surroundings or self._look_around()).plain_attributes
            if (type(value), name) in known or _has_plain_attribute(value, name):
                known[type(value), name] = None
            else:
                self.barrier()
        return value

    def attribute(self, value: object, name: str, *default: object) -> Any:
        return getattr(self.owner(value, str(name)), name, *default)

    def compute(self, function: Callable[..., object], left: object, right: object) -> object:
        return function(self.read(left), self.read(right))

    def iterate(self, values: Iterable[T]) -> Iterable[T]:
        if type(values) in _CONTAINERS or type(values) in _VIEWS or _is_inert_module(values):
            return values
        return self._iterate(values)

    def _iterate(self, values: Iterable[T]) -> Iterator[T]:
        for value in self.barrier(values):
            yield value
            self.barrier()

    def close(self, value: Any = None) -> Any:
        """Nothing may stay on the tape, because code that we do not follow runs next."""
        if self.tape.nodes:
            self.tape.run(ANYTHING, value.node if type(value) is Lazy else None, reasons.RETURNED)
        self._surroundings = None
        return force(value)

    def finish(self, value: Any = None) -> Any:
        """The outermost method returns `value`, so nothing else will be used again."""
        self.tape.held = []
        return self.close(value)


def _is_inert_module(value: object) -> bool:
    """A module whose truth, length, items and iteration are torch's own."""
    cls, stock = type(value), nn.Sequential
    if issubclass(cls, stock):
        return cls.__iter__ is stock.__iter__ and cls.__getitem__ is stock.__getitem__
    special = ("__bool__", "__len__", "__iter__", "__getitem__")
    return isinstance(value, nn.Module) and not any(hasattr(cls, name) for name in special)


def _has_plain_attribute(value: object, name: str) -> bool:
    """Whether looking it up runs no code, and gives no running statistic."""
    if isinstance(value, nn.Module):
        # Dynamo would take a rewritten method's descriptor for the function, and fail its guards.
        if is_dynamo_compiling() and name in getattr(type(value), "_mkldnn_bn_methods", ()):
            return False
        member = getattr(type(value), name, None)
        return (
            type(value).__getattr__ is nn.Module.__getattr__
            and (type(member) in _INERT or type(member) is FunctionType)
            and name not in ("running_mean", "running_var", "num_batches_tracked")
            and name[:2] != "__"
        )
    return type(value) in PLAIN_TYPES or isinstance(value, ModuleType)
