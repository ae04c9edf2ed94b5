"""Gives the callers of a model's layers the code that fuses them, and takes it away."""

from __future__ import annotations

import warnings
from typing import Any
from weakref import WeakValueDictionary

from torch import nn

from .._fusion import derived, ops
from .._fusion.patterns import ADD, DEPTHWISE
from .._fusion.rewrite import classes
from ..modules import Fusable, Fusion
from .forecast import Forecast, Outcome, forecast

# A derived class keeps its base alive, and so the id in its key valid.
_classes: WeakValueDictionary[Any, type[nn.Module]] = WeakValueDictionary()


def _fused_class(base: type[nn.Module]) -> type[nn.Module]:
    key = (id(base), *((id(method), source) for _, method, source in classes.methods(base)))
    cls = _classes.get(key)
    if cls is None:
        cls = _classes[key] = derived.derive(base, (), classes.members(base), new_fused_module)
    return cls


def _install(owner: nn.Module) -> None:
    for module in (owner, *owner.children()):
        ops.learn(type(module))
    owner.__class__ = _fused_class(derived.base_class(owner))


def _activation(outcome: Outcome) -> str | None:
    return next((step for step in outcome.steps if step not in (ADD, DEPTHWISE)), None)


def _fusion(layer: Fusable, seen: Forecast) -> Fusion | None:
    outcomes = seen.outcomes.get(layer, set())
    rebuilt = any(outcome.read_by_producer and ADD not in outcome.steps for outcome in outcomes)
    steps = {step for outcome in outcomes for step in outcome.steps}
    if getattr(layer, "_activation", None) or not (
        steps or rebuilt or layer in seen.after_depthwise
    ):
        return None
    names = set(map(_activation, outcomes))
    activation = names.pop() if len(names) == 1 else None
    return Fusion(activation, ADD in steps, DEPTHWISE in steps, rebuilt, layer in seen.rearranged)


def foresee(model: nn.Module, save_memory: bool = False) -> Forecast:
    try:
        return forecast(model, save_memory)
    except Exception as error:  # the analysis meets arbitrary code, and is only a gain in speed
        warnings.warn(
            f"mkldnn_bn could not follow this model's code, and fuses none of it: {error!r}",
            stacklevel=4,
        )
        return Forecast()


def fuse(model: nn.Module, save_memory: bool) -> None:
    seen = foresee(model, save_memory)
    for module in model.modules():
        if isinstance(module, Fusable):
            module._fusion = _fusion(module, seen)
        elif module in seen.owners and not classes.obstacle(derived.base_class(module)):
            _install(module)


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Fusable):
            module._fusion = None
        elif type(module) is not derived.base_class(module):
            module.__class__ = derived.base_class(module)


def _loading_class(base: type[nn.Module]) -> type[nn.Module]:
    def __setstate__(self: nn.Module, state: Any) -> None:
        self.__class__ = base
        self.__setstate__(state)
        if not classes.obstacle(base):
            _install(self)

    cls = _classes.get(id(base))
    if cls is None:
        cls = _classes[id(base)] = derived.derive(
            base, (), {"__setstate__": __setstate__}, new_fused_module
        )
    return cls


def new_fused_module(base: Any) -> nn.Module:
    """An empty module that fuses itself once it has its state, from its class as that is then.

    So a pickle holds no code. Pickles name this function, so it must stay here.
    """
    return object.__new__(_loading_class(base))
