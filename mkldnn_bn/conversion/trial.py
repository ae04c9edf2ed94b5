"""Runs a user's model without leaving a trace."""

from __future__ import annotations

import copy
import dataclasses
import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import _compat
from . import layers

_MODULES_OWN = frozenset(vars(nn.Module()))


def check_initialised(model: nn.Module) -> None:
    layers.check_model(model)
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("model has lazy layers that are not initialised. Run it once first.")


def copied(inputs: Any) -> Any:
    """With new tensors, which the model may change."""
    return _compat.pytree.tree_map_only(
        Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad).clone(), inputs
    )


def tensors_in(value: Any, depth: int = 8) -> Iterator[Tensor]:
    """Those in containers, and in the attributes of any object but a module."""
    if isinstance(value, Tensor):
        value = value.to_dense() if value.is_mkldnn else value
        yield torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
        return
    if isinstance(value, (Mapping, list, tuple)):
        parts = value.values() if isinstance(value, Mapping) else value
    elif callable(value) or isinstance(value, ModuleType):
        parts = []
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    else:
        parts = getattr(value, "__dict__", {}).values()
    for part in parts if depth else ():
        yield from tensors_in(part, depth - 1)


def isolate(model: nn.Module) -> None:
    """Stops a model from communicating, so that one rank can run it alone."""
    for module in model.modules():
        if layers.is_synchronised(module):
            vars(module)["_group"] = type(None)
        elif isinstance(module, DistributedDataParallel):
            vars(module)["forward"] = module.module


@contextmanager
def same_random_state() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        yield


@contextmanager
def undone(model: nn.Module) -> Iterator[None]:
    """Undoes whatever a forward pass does to the model and to the global random generators."""
    with ExitStack() as stack:
        stack.enter_context(layers.transaction(model, keep=False))
        stack.enter_context(same_random_state())
        for parameter in model.parameters():
            stack.enter_context(_restored(parameter))
        copies: dict[int, Any] = {}
        for module in model.modules():
            own = {name: value for name, value in vars(module).items() if name not in _MODULES_OWN}
            vars(module).update({name: _copied(value, copies) for name, value in own.items()})
            # Its children, parameters, buffers and hooks. Handles refer to these very containers.
            for name in _MODULES_OWN:
                if isinstance(members := vars(module).get(name), set):
                    stack.callback(_refill, members, set(members))
                elif hasattr(members, "items"):
                    stack.callback(_refill, members, dict(members.items()))
            buffers = _compat.buffers(module)
            for name, buffer in list(buffers.items()):
                if buffer is not None:
                    buffers[name] = _copied(buffer, copies)
        yield


@contextmanager
def _restored(parameter: Tensor) -> Iterator[None]:
    data, requires_grad, attributes = parameter.data, parameter.requires_grad, dict(vars(parameter))
    hooks = {kind: dict(getattr(parameter, kind) or {}) for kind in _compat.TENSOR_HOOKS}
    parameter.data = data.clone()  # Embedding(max_norm=...) changes its own
    try:
        yield
    finally:
        parameter.data = data
        if parameter.requires_grad != requires_grad:
            parameter.requires_grad = requires_grad
        _refill(vars(parameter), attributes)
        for kind, before in hooks.items():
            if (now := getattr(parameter, kind)) is not None:
                _refill(now, before)


@contextmanager
def alone(model: nn.Module, inputs: tuple[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """For a pass that is undone, uncompiled and on this rank only. Gives copies of the inputs."""
    with undone(model), torch.compiler.set_stance("force_eager"):
        isolate(model)
        yield copied(inputs)


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    """A copy of a tensor, array or generator, or a container of those. What was shared stays so."""
    if id(value) in copies or isinstance(value, nn.Parameter):
        return copies.get(id(value), value)
    if isinstance(value, Tensor):
        copies[id(value)] = value.detach().clone()
    elif isinstance(value, (list, dict, deque)):
        result = copies[id(value)] = copy.copy(value)
        for key in value if isinstance(value, dict) else range(len(value)):
            if (item := _copied(value[key], copies)) is not value[key]:
                result[key] = item
    elif isinstance(value, torch.Generator):
        copies[id(value)] = value.clone_state()
    elif type(value) is tuple:
        copies[id(value)] = tuple(_copied(item, copies) for item in value)
    elif isinstance(value, set) or type(value).__name__ == "ndarray":
        copies[id(value)] = value.copy()
    return copies.get(id(value), value)


def _refill(members: Any, before: Any) -> None:
    if isinstance(members, (dict, set)):
        members.clear()
        members.update(before)
    else:  # TorchScript's, whose names are fixed
        for name, value in before.items():
            members[name] = value
