"""Decides which layers of a model are fused, and gives their callers the code that does it."""

from __future__ import annotations

import ast
import inspect
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from types import FunctionType
from typing import Any

from torch import nn

from .. import _compat
from .._fusion import derived, runtime
from .._fusion.rewrite import chains, edits
from .._fusion.rewrite.scope import Scope, calls, start_of
from .._fusion.rewrite.source import Edit, Source, source_of
from ..modules import Fusion, Layer
from .layers import WithDropAndAct

UNREADABLE = "the code that calls it cannot be read or rewritten"
REUSED = "it is called more than once"


@dataclass
class Site:
    """A place where `owner` calls one of `layers`, and either a fusion or the reason for none."""

    owner: nn.Module
    layers: list[Layer]
    outcome: Fusion | str
    source: Source | None = None
    edits: dict[ast.AST, Edit] = field(default_factory=dict)


def _after(following: list[nn.Module], watched: list[nn.Module]) -> Fusion | str:
    """The outcome for a layer whose output goes through `following` in order."""
    for module in following:
        watched = [*watched, module]
        if type(module) is not nn.Identity:
            name = runtime.activation_of(module)
            if name is None:
                break
            return chains.HOOKED if any(map(chains.is_hooked, watched)) else Fusion(name, False)
    return chains.NO_ACTIVATION


def _sequential_sites(owner: nn.Sequential) -> Iterator[Site]:
    children = list(owner)
    for index, child in enumerate(children):
        layer = runtime.last_layer(child)
        following = children[index + 1 :]
        # A layer at the end is for whoever calls this Sequential to fuse.
        if layer is not None and any(type(module) is not nn.Identity for module in following):
            yield Site(owner, [layer], _after(following, [child, layer]))


def _methods(cls: type[nn.Module]) -> Iterator[Source]:
    """`forward`, and the methods that it reaches through attributes."""
    names = ["forward"]
    for name in names:
        function = inspect.getattr_static(cls, name, None)
        if not isinstance(function, FunctionType) or function.__module__ is None:
            continue
        if function.__module__.startswith("torch.") or hasattr(function, "__wrapped__"):
            continue
        if source := source_of(function):
            yield source
            names += [other for other in function.__code__.co_names if other not in names]


def _method_sites(owner: nn.Module, source: Source) -> Iterator[Site]:
    scope = Scope(source, owner)
    taken: set[ast.AST] = set()
    for call in sorted(calls(source.definition), key=start_of):
        callees = scope.resolve(call.func)
        layers = [layer for layer in map(runtime.last_layer, callees) if layer is not None]
        if not layers:
            continue
        try:
            if len(layers) < len(callees):
                raise chains.Unfusable("it is one of several modules that the same code calls")
            if len(layers) == 1 and scope.in_loop(call) and isinstance(call.func, ast.Attribute):
                raise chains.Unfusable(REUSED)
            chain = chains.follow(scope, call)
            chains.check_unhooked([*callees, *layers])
            if taken & chain.edits.keys():
                raise chains.Unfusable("it is the residual of another layer")
        except chains.Unfusable as reason:
            yield Site(owner, layers, str(reason))
        else:
            taken |= chain.edits.keys()
            yield Site(owner, layers, Fusion(chain.activation, chain.residual), source, chain.edits)


def _uses_own_class(cls: type[nn.Module], source: Source) -> bool:
    """Whether a method does more with its class than read attributes, and so needs that class."""
    code = source.function.__code__
    if any(isinstance(inspect.getattr_static(cls, n, None), classmethod) for n in code.co_names):
        return True
    nodes = list(ast.walk(source.definition))
    read = {n.value for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Load)}
    forms = [form for me in code.co_varnames[:1] for form in (f"type({me})", f"{me}.__class__")]
    candidates = (n for n in nodes if isinstance(n, (ast.Call, ast.Attribute)) and n not in read)
    return any(ast.unparse(node) in forms for node in candidates)


def _sites(owner: nn.Module) -> list[Site]:
    base = derived.base_class(owner)
    if isinstance(owner, WithDropAndAct):
        return [Site(owner, [owner], _after([owner.drop, owner.act], []))]
    if not any(isinstance(module, Layer) for module in owner.modules() if module is not owner):
        return []
    if isinstance(owner, nn.Sequential) and runtime.is_sequential(owner):
        sites = list(_sequential_sites(owner))
    else:
        sites = [site for source in _methods(base) for site in _method_sites(owner, source)]
    if sites and (
        "forward" in vars(owner)
        or derived.is_patched(owner)
        or not derived.can_derive(base)
        or any(_uses_own_class(base, source) for source in _methods(base))
    ):
        return [Site(owner, site.layers, UNREADABLE) for site in sites]
    return sites


def _compared_by_type(model: nn.Module) -> set[str]:
    """The names in methods that could hold a test such as `type(child) is Block`."""
    classes = {derived.base_class(module) for module in model.modules()}
    used = [set(source.function.__code__.co_names) for cls in classes for source in _methods(cls)]
    return {name for names in used if names & {"type", "__class__"} for name in names}


def plan(model: nn.Module) -> list[Site]:
    """Every call of one of our layers that can be found in the model. Changes nothing."""
    sites = [site for owner in model.modules() for site in _sites(owner)]
    uses = Counter(layer for site in sites for layer in site.layers)
    homes = Counter(
        child for owner in model.modules() for child in _compat.children(owner).values()
    )
    compared = _compared_by_type(model)
    for site in sites:
        if any(uses[layer] > 1 or homes[layer] > 1 for layer in site.layers):
            site.outcome = REUSED
        elif any(layer._activation is not None for layer in site.layers):
            site.outcome = "it has an activation of its own"
        elif type(site.owner).__name__ in compared:
            site.outcome = "the model may test the exact type of the module that calls it"
    return sites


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
            sites = _sites(self)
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
