"""Gives the callers of a model's layers the code that fuses them, and takes it away."""

from __future__ import annotations

import ast
import inspect
from functools import cache
from typing import Any

from torch import nn

from .._fusion import derived, runtime
from .._fusion.rewrite import edits
from .._fusion.rewrite.sites import Site, plan, sites_of
from .._fusion.rewrite.source import Edit, Source
from ..modules import Fusion, Layer

_classes: dict[Any, type[nn.Module]] = {}


def _fused_class(base: type[nn.Module], sites: list[Site]) -> type[nn.Module]:
    by_source: dict[Source, dict[ast.AST, Edit]] = {}
    for site in sites:
        if site.source is not None:
            by_source.setdefault(site.source, {}).update(site.edits)
    key = (base, *((source, frozenset(changes)) for source, changes in by_source.items()))
    if key not in _classes:
        namespace: dict[str, Any] = {} if by_source else {"forward": runtime.sequential_forward}
        for source, changes in by_source.items():
            for name in dir(base):
                if inspect.getattr_static(base, name, None) is source.function:
                    namespace[name] = source.recompile(
                        {**changes, source.definition: edits.import_helpers}
                    )
        _classes[key] = derived.derive(base, (), namespace, new_fused_module)
    return _classes[key]


def _install(owner: nn.Module, sites: list[Site]) -> None:
    if sites and not isinstance(owner, Layer):
        owner.__class__ = _fused_class(derived.base_class(owner), sites)


def fuse(model: nn.Module) -> None:
    by_owner: dict[nn.Module, list[Site]] = {}
    for site in plan(model):
        if isinstance(site.outcome, Fusion):
            by_owner.setdefault(site.owner, []).append(site)
            for layer in site.layers:
                layer._fusion = site.outcome
    for owner, sites in by_owner.items():
        _install(owner, sites)


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Layer):
            module._fusion = None
        elif type(module) is not derived.base_class(module):
            module.__class__ = derived.base_class(module)


@cache
def _loading_class(base: type[nn.Module]) -> type[nn.Module]:
    def __setstate__(self: nn.Module, state: Any) -> None:
        self.__class__ = base
        self.__setstate__(state)
        try:
            sites = sites_of(self)
        except AttributeError:  # a child that refers back to this module is not loaded yet
            return
        fused = [site for site in sites if isinstance(site.outcome, Fusion)]
        _install(self, [site for site in fused if all(layer._fusion for layer in site.layers)])

    return derived.derive(base, (), {"__setstate__": __setstate__}, new_fused_module)


def new_fused_module(base: Any) -> nn.Module:
    """An empty module that fuses itself once it has its state, from its class as that is then.

    So a pickle holds no code. Pickles name this function, so it must stay here.
    """
    return object.__new__(_loading_class(base))
