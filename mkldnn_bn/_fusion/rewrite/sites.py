"""Finds every place in a model that calls one of our layers, and what can be fused there."""

from __future__ import annotations

import ast
import inspect
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType

from torch import nn

from ... import _compat
from ...modules import Fusion, Layer
from .. import derived, runtime
from ..timm import WithDropAndAct
from . import chains
from .scope import Scope, calls, start_of
from .source import Edit, Source, source_of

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


def sites_of(owner: nn.Module) -> list[Site]:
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
    sites = [site for owner in model.modules() for site in sites_of(owner)]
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
