"""Notes what Python values hold, and later puts that back."""

from __future__ import annotations

import copy
import operator
import re
import threading
from collections import deque
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from .. import _compat

# Arrays and random generators, by name, since numpy may be absent.
_COPIED = re.compile(r"(numpy|torch|random)\b.*\.(ndarray|Generator|RandomState|Random)")
# Other threads may be changing an object that has one of these.
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Event)


class Undo(ExitStack):
    """Containers and objects stay themselves, since closures and hooks' handles may refer to them
    too. The tensors, arrays and generators in them are replaced with copies until the exit."""

    def __init__(self) -> None:
        super().__init__()
        self._stand_ins: dict[int, Any] = {}

    def protect(self, value: Any, depth: int = 0) -> Any:
        """Returns what is to take its place. `depth` is the levels of objects to enter."""
        if id(value) not in self._stand_ins:
            self._stand_ins[id(value)] = value  # for a cycle
            self._stand_ins[id(value)] = self._stand_in(value, depth)
        return self._stand_ins[id(value)]

    def protect_parameter(self, parameter: Tensor) -> Tensor:
        """It stays itself, with a copy of its values and no gradient."""
        self._stand_ins[id(parameter)] = parameter
        for kind in _compat.TENSOR_HOOKS:
            self.callback(_refill_hooks, parameter, kind, dict(getattr(parameter, kind) or {}))
        self.callback(_refill, vars(parameter), dict(vars(parameter)))
        self.callback(_reset, parameter, "requires_grad", parameter.requires_grad)
        if parameter.is_leaf:
            self.callback(_reset, parameter, "grad", parameter.grad)
            parameter.grad = None
        self.callback(setattr, parameter, "data", parameter.data)
        parameter.data = parameter.data.clone()  # Embedding(max_norm=...) changes its own
        return parameter

    def _stand_in(self, value: Any, depth: int) -> Any:
        if isinstance(value, nn.Parameter):
            return self.protect_parameter(value)
        if isinstance(value, Tensor):
            return value.detach().clone().requires_grad_(value.is_leaf and value.requires_grad)
        if _COPIED.fullmatch(f"{type(value).__module__}.{type(value).__name__}"):
            return copy.deepcopy(value)
        if isinstance(value, tuple):
            items = [self.protect(each, depth) for each in value]
            is_same = all(map(operator.is_, items, value))
            return value if is_same else getattr(value, "_make", type(value))(items)
        if isinstance(value, (dict, list, deque, set)):
            self.callback(_refill, value, dict(value) if isinstance(value, dict) else list(value))
            self._protect_items(value, depth)
        elif isinstance(value, nn.Module):
            self.callback(_reset, value, "__class__", value.__class__)
            # Its helpers, and no deeper: a trainer would lead to data sets and loggers.
            self.protect(vars(value), 1)
            if not isinstance(buffers := _compat.buffers(value), dict):  # TorchScript's
                for name, buffer in buffers.items():
                    self.callback(buffers.__setitem__, name, buffer)
                    buffers[name] = self.protect(buffer)
        elif depth > 0 and _can_be_entered(value):
            self.protect(vars(value), depth - 1)
        return value

    def _protect_items(self, container: Any, depth: int) -> None:
        items = container.items() if isinstance(container, dict) else enumerate(container)
        for key, item in [] if isinstance(container, set) else list(items):
            if (stand_in := self.protect(item, depth)) is not item:
                container[key] = stand_in


def _can_be_entered(value: object) -> bool:
    if isinstance(value, ModuleType) or type(getattr(value, "__dict__", None)) is not dict:
        return False
    return not any(isinstance(each, _LOCKS) for each in vars(value).values())


def _reset(owner: object, name: str, value: object) -> None:
    if getattr(owner, name) is not value:
        setattr(owner, name, value)


def _refill(container: Any, before: Any) -> None:
    """One that has not changed is left alone, as it may be immutable."""
    now, old = (
        [*each, *each.values()] if isinstance(each, dict) else each for each in (container, before)
    )
    if len(now) == len(old) and all(map(operator.is_, now, old)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in before.items():  # transformers' outputs refuse `update`
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(before)


def _refill_hooks(tensor: Tensor, kind: str, before: dict[int, Any]) -> None:
    if (hooks := getattr(tensor, kind)) is not None:
        _refill(hooks, before)
