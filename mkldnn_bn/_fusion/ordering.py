"""What becomes of pending values when other code is about to run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from ..layout import PLAIN_TYPES
from . import reasons
from .lazy import Convolution, PendingNorm, force, give_way, take

_CONTAINERS = (tuple, list, dict, range, torch.Size, nn.ModuleList, nn.ModuleDict)
# Looking at one of these runs none of the user's code.
_INERT = (bool, int, float, str, slice, type(None), torch.dtype, torch.device, *_CONTAINERS)


class Ordering:
    def __init__(self) -> None:
        self._pending: list[Any] = []

    def _waiting(self) -> list[Any]:
        self._pending = [held for held in self._pending if held.value is None]
        return self._pending

    def flush_ordered(self, *spared: Any) -> None:
        """Something is about to be computed, which cannot affect a pending value.

        A rank with a hook runs the code as it was written. Were the other ranks to run a
        synchronised layer later, their collectives would pair with the wrong ones.
        """
        for held in self._waiting() if self._pending else ():
            if held.is_urgent() and not any(held is each for each in spared):
                if isinstance(held, PendingNorm) and held.communicates:
                    reasons.note(held.layer, reasons.SYNCHRONISED)
                held.compute()

    def flush_for_side_effects(self, *, writes: bool) -> None:
        self.flush_ordered()
        for held in self._pending:
            if held.value is None:
                give_way(held, writes=writes)

    def _take(self, value: Any, *, any_layout: bool = False) -> tuple[Any, bool]:
        """`take`, for an op that reads nothing but the tensor."""
        tensor, private = take(value, any_layout=any_layout)
        for held in () if private else self._pending:
            if isinstance(held, PendingNorm) and held.shares_statistics_with(tensor):
                give_way(held, writes=False)
        return tensor, private

    def barrier(self, value: Any = None) -> Any:
        """Unknown code runs next."""
        if self._pending:
            self.flush_for_side_effects(writes=True)
        return value

    def read(self, value: Any) -> Any:
        """An operator or a test is applied to `value` next."""
        if self._pending and type(value) not in _INERT and not _is_inert_module(value):
            self.flush_for_side_effects(writes=type(value) not in PLAIN_TYPES)
        return value

    def owner(self, value: Any, name: str) -> Any:
        """The attribute `name` of `value` is looked up next."""
        if self._pending and type(value) not in _INERT and not _has_plain_attribute(value, name):
            self.flush_for_side_effects(writes=True)
        return value

    def attribute(self, value: Any, name: Any, *default: Any) -> Any:
        return getattr(self.owner(value, str(name)), name, *default)

    def compute(self, function: Any, left: Any, right: Any) -> Any:
        return function(self.read(left), self.read(right))

    def iterate(self, values: Iterable[Any]) -> Iterable[Any]:
        if type(values) in _CONTAINERS or _is_inert_module(values):
            return values
        return self._iterate(values)

    def _iterate(self, values: Iterable[Any]) -> Iterator[Any]:
        for value in self.barrier(values):
            yield value
            self.barrier()

    def close(self, value: Any = None) -> Any:
        """Nothing may stay pending: the method ends, or the context changes."""
        for held in self._pending:
            held.compute()
        self._pending = []
        return force(value)

    def peek(self, value: Any, convolved: bool = False) -> Any:
        """Something with the shape, dtype and device of `value`.

        With `convolved`, the image may be of another size.
        """
        if convolved and isinstance(value, Convolution) and value.value is None:
            return self.peek(value.input)
        pending = isinstance(value, PendingNorm) and value.value is None
        return value.operands.input if pending else take(value)[0]


def _is_inert_module(value: Any) -> bool:
    """A module whose truth, length, items and iteration are torch's own."""
    if isinstance(value, nn.Sequential):
        cls = type(value)
        return (
            cls.__iter__ is nn.Sequential.__iter__ and cls.__getitem__ is nn.Sequential.__getitem__
        )
    special = ("__bool__", "__len__", "__iter__", "__getitem__")
    return isinstance(value, nn.Module) and not any(hasattr(type(value), name) for name in special)


def _has_plain_attribute(value: Any, name: str) -> bool:
    """Whether looking it up runs no code, and gives no running statistic."""
    if isinstance(value, nn.Module):
        member = getattr(type(value), name, None)
        return (
            type(value).__getattr__ is nn.Module.__getattr__
            and (member is None or type(member) in _INERT or isinstance(member, FunctionType))
            and name not in ("running_mean", "running_var", "num_batches_tracked")
            and not name.startswith("__")
        )
    return type(value) in PLAIN_TYPES or isinstance(value, ModuleType)
