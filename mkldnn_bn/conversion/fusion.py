"""Gives the callers of a model's layers the code that fuses them, and takes it away."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

from torch import nn
from torch.jit import ScriptModule

from .._fusion import derived, ops, stock_norms
from .._fusion.rewrite import classes
from .._stages import winograd
from ..modules import Fusable, FusionSettings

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


def is_fusable(module: nn.Module) -> bool:
    return isinstance(module, Fusable) or type(module) in stock_norms.ADAPTERS


def _callers(model: nn.Module) -> Iterator[nn.Module]:
    """The modules whose code may handle a layer's input or output."""
    below = {module: list(module.modules())[1:] for module in model.modules()}
    norms = {m for m in below if any(map(is_fusable, below[m]))}
    beside = {child for module in norms for child in module.children()}
    for module, others in below.items():
        if isinstance(module, (Fusable, ScriptModule)) or not others or not norms:
            continue
        if module in norms:
            yield module
        elif type(module).forward is not nn.Sequential.forward:  # which its caller looks into
            leaves = [each for each in others if not below[each]]
            if module in beside or all(ops.describer(type(leaf)) for leaf in leaves):
                yield module


def obstacles(model: nn.Module) -> dict[nn.Module, str | None]:
    """Each module that is worth rewriting, and why it cannot be if it cannot."""
    kinds = {derived.base_class(module) for module in model.modules()}
    compared = {name for cls in kinds for name in classes.compared_by_type(cls)}
    for cls in kinds:
        ops.learn(cls)

    exact = "the model may test its exact type; use isinstance"
    callers = [m for m in _callers(model) if type(m).forward is not nn.Module.forward]
    of_class = {
        cls: exact if cls.__name__ in compared else classes.obstacle(cls)
        for cls in set(map(derived.base_class, callers))
    }
    patched = "its forward is patched"
    return {
        m: patched if "forward" in vars(m) else of_class[derived.base_class(m)] for m in callers
    }


def fuse(model: nn.Module, settings: FusionSettings) -> None:
    try:
        for module, obstacle in obstacles(model).items():
            if obstacle is None:
                _install(module)
    except Exception as error:  # the analysis meets arbitrary code, and is only a gain in speed
        warnings.warn(
            f"mkldnn_bn could not follow this model's code, and fuses none of it: {error!r}",
            stacklevel=3,
        )
        unfuse(model)
        return
    for module in model.modules():
        if isinstance(module, Fusable):
            module._fusion = settings
        elif is_fusable(module) and module is not model:
            vars(module)[stock_norms.SETTINGS] = tuple(settings[1:])


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(stock_norms.SETTINGS, None)
        if isinstance(module, Fusable):
            module._fusion = None
        elif type(module) is not derived.base_class(module):
            module.__class__ = derived.base_class(module)


def _refused_winograd(module: Any) -> bool:
    """Pickles once kept `winograd=False` on the norm layers alone."""
    for each in module.modules() if hasattr(module, "_modules") else ():
        settings = vars(each).get("_fusion") or vars(each).get(stock_norms.SETTINGS)
        if settings and settings[-1] == ("winograd",):
            return True
    return False


def _loading_class(base: type[nn.Module]) -> type[nn.Module]:
    def __setstate__(self: nn.Module, state: Any) -> None:
        self.__class__ = base
        self.__setstate__(state)
        if any(map(_refused_winograd, vars(self)["_modules"].values())):
            winograd.allow_for(self, False)
        if why := classes.obstacle(base):
            warnings.warn(f"This copy of {base.__name__} runs unfused: {why}.", stacklevel=2)
        else:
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
