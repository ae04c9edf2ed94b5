"""Notes the state of a model and of its inputs, and later puts it back.

Containers are refilled and not replaced, since closures and hooks' handles may refer to them too.
"""

from __future__ import annotations

import copy
import operator
import re
from collections import deque
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from .. import _compat

_CONTAINERS = (dict, list, deque, set)
# By name, since numpy may be absent.
_GENERATOR = re.compile(r"(numpy|torch|random)\b.*\.(Generator|RandomState|Random)")
_CONCURRENCY = ("_thread", "threading", "multiprocessing", "queue")


class Undo(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[int, Any] = {}  # for each value, what takes its place
        self._modules: list[nn.Module] = []

    def protect_model(self, model: nn.Module) -> None:
        """Until the exit, it has copies of its tensors, arrays and generators."""
        for parameter in model.parameters():
            self._protect_parameter(parameter)
        for module in model.modules():
            self._protect(module)
        for module in self._modules:  # which grows by any module that a plain list holds
            self.callback(_reset, module, "__class__", type(module))
            self._protect(vars(module))
            if not isinstance(buffers := _compat.buffers(module), dict):  # in TorchScript
                for name, buffer in buffers.items():
                    self.callback(buffers.__setitem__, name, buffer)
                    buffers[name] = self._protect(buffer)

    def protect_attributes(self, module: nn.Module) -> None:
        """Its class too, but nothing inside the attributes."""
        self.callback(_reset, module, "__class__", type(module))
        self._refill_at_exit(vars(module))

    def protect_input(self, value: Any, depth: int) -> None:
        """Its containers and objects, to that many levels, but not its tensors' values."""
        if depth == 0 or id(value) in self._seen or issubclass(cls := type(value), nn.Module):
            return
        self._seen[id(value)] = value
        if issubclass(cls, _CONTAINERS):
            self._refill_at_exit(value)
        if issubclass(cls, (*_CONTAINERS, tuple)):
            for item in value.values() if issubclass(cls, dict) else value:
                self.protect_input(item, depth - 1)
        elif _is_ordinary_object(value):
            self.protect_input(vars(value), depth)

    def lend(self, input: Any) -> Any:
        """Returns what the model gets in its place."""
        if isinstance(input, Tensor):
            return input.detach().clone().requires_grad_(input.requires_grad).clone()
        if isinstance(input, nn.Module) and not any(map(nn.parameter.is_lazy, input.parameters())):
            self.protect_model(input)
        return _copy_of_data(input)

    def _refill_at_exit(self, container: Any) -> None:
        before = dict(container) if isinstance(container, dict) else list(container)
        self.callback(_refill, container, before)

    def _protect_parameter(self, parameter: Tensor) -> None:
        self._seen[id(parameter)] = parameter
        for kind in _compat.TENSOR_HOOKS:
            self.callback(_refill_hooks, parameter, kind, dict(getattr(parameter, kind) or {}))
        self._refill_at_exit(vars(parameter))
        self.callback(_reset, parameter, "requires_grad", parameter.requires_grad)
        if parameter.is_leaf:
            grad = parameter.grad
            # torch would not take back one that no longer fits.
            if grad is None or (grad.shape, grad.dtype) == (parameter.shape, parameter.dtype):
                self.callback(_reset, parameter, "grad", grad)
                parameter.grad = None
        self.callback(setattr, parameter, "data", parameter.data)
        parameter.data = parameter.data.clone()  # Embedding(max_norm=...) changes its own

    def _protect(self, value: Any) -> Any:
        """Returns what is to take its place."""
        if (key := id(value)) in self._seen:
            return self._seen[key]
        self._seen[key], cls = value, type(value)
        if issubclass(cls, nn.Module):
            self._modules.append(value)
        elif issubclass(cls, nn.Parameter):
            self._protect_parameter(value)
        elif issubclass(cls, Tensor):
            is_trained = value.is_leaf and value.requires_grad
            self._seen[key] = value.detach().clone().requires_grad_(is_trained)
        elif (own := _copy_of_data(value)) is not value:
            self._seen[key] = own
        elif cls is tuple or (issubclass(cls, tuple) and hasattr(cls, "_make")):
            if any(self._protect(item) is not item for item in value):
                self._seen[key] = getattr(cls, "_make", tuple)(map(self._protect, value))
        elif issubclass(cls, _CONTAINERS):
            self._refill_at_exit(value)
            items = value.items() if issubclass(cls, dict) else enumerate(value)
            for place, item in [] if issubclass(cls, set) else list(items):
                if (stand_in := self._protect(item)) is not item:
                    value[place] = stand_in
        elif _is_ordinary_object(value):
            self.callback(_unset_flags, vars(value), dict(vars(value)))
        return self._seen[key]


def _copy_of_data(value: Any) -> Any:
    """Of an array or a generator. Anything else is returned as it is."""
    name = f"{type(value).__module__}.{type(value).__name__}"
    if name == "numpy.ndarray":
        return value.copy("K")
    return copy.deepcopy(value) if _GENERATOR.fullmatch(name) else value


def _is_ordinary_object(value: object) -> bool:
    """It has attributes, and no lock or queue that would show that other threads use it."""
    cls = type(value)
    if not cls.__dictoffset__ or issubclass(cls, (type, ModuleType, Tensor)):
        return False
    return not any(
        type(v).__module__.partition(".")[0] in _CONCURRENCY for v in vars(value).values()
    )


def _unset_flags(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    """Another object may have set the model up, which is undone, and must then do so again. The
    rest of its state stays: rewinding an iterator's counters, say, would break it."""
    for name in attributes.keys() - before.keys():
        del attributes[name]
    attributes.update({name: v for name, v in before.items() if v is None or v is False})


def _reset(owner: object, name: str, value: object) -> None:
    if getattr(owner, name) is not value:
        setattr(owner, name, value)


def _refill(container: Any, before: Any) -> None:
    """One that has not changed is left alone, as it may be immutable."""
    now, old = ([*c, *c.values()] if isinstance(c, dict) else c for c in (container, before))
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
