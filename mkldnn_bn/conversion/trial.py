"""Runs a user's model without leaving a trace."""

from __future__ import annotations

import dataclasses
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import _compat
from . import layers
from .undo import Undo

_DEEPEST = 8  # the levels to which inputs and outputs are searched


def check_can_be_undone(model: nn.Module) -> None:
    layers.check_model(model)
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("model has lazy layers that are not initialised. Run it once first.")
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    if any(cls.__module__.startswith("torch.distributed.fsdp") for cls in classes):
        raise ValueError("model is sharded, so a pass cannot be undone. Pass it before sharding.")


def tensors_in(value: Any, depth: int = _DEEPEST) -> Iterator[Tensor]:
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
    with same_random_state(), Undo() as undo:
        undo.protect_model(model)
        yield


@contextmanager
def lent(inputs: Any) -> Iterator[Any]:
    """Gives inputs that the model may change: new tensors, and objects whose changes are undone."""
    with Undo() as undo:
        undo.protect_input(inputs, _DEEPEST)
        yield _compat.pytree.tree_map(undo.lend, inputs)


@contextmanager
def alone(model: nn.Module, inputs: tuple[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """For a pass that is undone, uncompiled and on this rank only. Gives the inputs for it."""
    with undone(model), lent(inputs) as own, torch.compiler.set_stance("force_eager"):
        isolate(model)
        yield own
