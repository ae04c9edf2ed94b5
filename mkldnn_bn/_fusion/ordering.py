"""What becomes of pending values when other code is about to run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..layout import PLAIN_TYPES
from . import reasons
from .lazy import LazyValue, force
from .surroundings import Surroundings

T = TypeVar("T")
_CONTAINERS = (tuple, list, dict, range, torch.Size, nn.ModuleList, nn.ModuleDict)
_VIEWS: tuple[type, ...] = (type({}.items()), type({}.values()))  # as a ModuleDict gives
# Looking at one of these runs none of the user's code.
_INERT = (bool, int, float, str, slice, type(None), torch.dtype, torch.device, *_CONTAINERS)


class Ordering:
    def __init__(self) -> None:
        self._pending: list[LazyValue] = []
        self._surroundings: Surroundings | None = None  # None after code that could change them

    def _look_around(self) -> Surroundings:
        self._surroundings = Surroundings()
        return self._surroundings

    def flush_ordered(self, operand: object = None, other: object = None) -> None:
        """An op that we know runs next, on these operands. They alone are left as they are."""
        waiting: list[LazyValue] = []
        for value in self._pending:
            if (
                value.value is None
                and not value.can_wait
                and value is not operand
                and value is not other
            ):
                value.before_op(operand, other)
            waiting += [value] * (value.value is None)
        self._pending = waiting

    def flush_for_side_effects(self, *, writes: bool) -> None:
        for value in self._pending:
            if value.value is None:
                value.before_side_effects(writes=writes)
        self._pending = [value for value in self._pending if value.value is None]

    def barrier(self, value: Any = None) -> Any:
        """Unknown code runs next."""
        if self._pending:
            self.flush_for_side_effects(writes=True)
        self._surroundings = None
        return value

    def read(self, value: T) -> T:
        """An operator or a test is applied to `value` next."""
        if self._pending and type(value) not in _INERT and not _is_inert_module(value):
            self.flush_for_side_effects(writes=type(value) not in PLAIN_TYPES)
        return value

    def owner(self, value: T, name: str) -> T:
        """The attribute `name` of `value` is looked up next."""
        if self._pending and type(value) not in _INERT:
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

    def close(self, value: object = None) -> Any:
        """Nothing may stay pending: the method ends, or code that we do not follow begins."""
        if isinstance(value, LazyValue):
            value.goes_on(reasons.RETURNED)
        for each in self._pending:
            each.compute()
        self._pending, self._surroundings = [], None
        return force(value)

    @staticmethod
    def peek(value: object) -> Any:
        """Something with the shape, dtype and device of `value`."""
        return value.peek() if isinstance(value, LazyValue) else value


def _is_inert_module(value: object) -> bool:
    """A module whose truth, length, items and iteration are torch's own."""
    if isinstance(value, nn.Sequential):
        cls = type(value)
        return (
            cls.__iter__ is nn.Sequential.__iter__ and cls.__getitem__ is nn.Sequential.__getitem__
        )
    special = ("__bool__", "__len__", "__iter__", "__getitem__")
    return isinstance(value, nn.Module) and not any(hasattr(type(value), name) for name in special)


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
