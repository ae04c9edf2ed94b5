"""Follows a model's code without running it, to name the activation that each layer will fuse.

This gives `layer.activation` its value, and steers nothing.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from .._fusion import derived, ops, surroundings
from .._fusion.rewrite import classes
from .._fusion.rewrite.source import source_of
from ..modules import Fusable
from .walker import UNKNOWN, Values, Walker

_MAX_DEPTH = 64


@dataclass(frozen=True)
class _Unseen:
    """A value that no other code has seen: `layer`'s output, or else some new tensor."""

    layer: Fusable | None = None
    added: bool = False
    private: bool = True  # no other code can reach the layer's operands
    barriers: int = 0  # how often unknown code had run when it was made


def forecast(model: nn.Module) -> dict[Fusable, str]:
    """The layers that fuse the same activation on every path. The callers must be rewritten."""
    seer = _Seer()
    for module in model.modules():  # parents first, so most children have been entered
        if module not in seer.entered:
            seer.force(seer.enter(module, {UNKNOWN}, {}))
    certain = {layer: names.pop() for layer, names in seer.outcomes.items() if len(names) == 1}
    return {layer: name for layer, name in certain.items() if name is not None}


class _Seer:
    """Each value is the set of what it may be."""

    def __init__(self) -> None:
        self.outcomes: dict[Fusable, set[str | None]] = defaultdict(set)
        self.entered: set[nn.Module] = set()
        self._stack: list[nn.Module] = []
        self._barriers = 0

    def force(self, values: Values, activation: str | None = None) -> Values:
        for value in values:
            if isinstance(value, _Unseen) and value.layer is not None:
                self.outcomes[value.layer].add(activation if self._is_pending(value) else None)
        return {UNKNOWN if isinstance(value, _Unseen) else value for value in values}

    def _is_pending(self, value: object) -> bool:
        if not isinstance(value, _Unseen) or value.layer is None:
            return False
        return value.private or value.barriers == self._barriers

    def _unknown_code(self, values: Values) -> Values:
        self._barriers += 1
        self.force(values)
        return {UNKNOWN}

    def add(self, left: Values, right: Values, in_place: bool) -> Values:
        results = {self._sum(a, b, in_place) for a in left for b in right}
        return {value if isinstance(value, _Unseen) else UNKNOWN for value in results}

    def _sum(self, left: Any, right: Any, in_place: bool) -> object:
        for value, other in ((left, right), (right, left)):
            if type(other) is int and other == 0:
                return value
            changes_other = in_place and not isinstance(left, _Unseen)
            if self._is_pending(value) and not value.added and not changes_other:
                self.force({other})
                return replace(value, added=True, private=False, barriers=self._barriers)
        return self.force({left, right}).pop()

    def call(
        self, functions: Values, values: Values, args: list[Values], kwargs: dict[str, Values]
    ) -> Values:
        results: Values = set()
        for function in functions:
            if isinstance(function, nn.Module):
                results |= self._call_module(function, values, args, kwargs)
            elif inspect.ismethod(function) and function.__self__ in self._stack[-1:]:
                results |= self.walk(function.__self__, function.__func__, [values, *args], kwargs)
            else:
                results |= self._apply(ops.of_function(function, *_guess(args, kwargs)), values)
        return results

    def _call_module(
        self, module: nn.Module, values: Values, args: list[Values], kwargs: dict[str, Values]
    ) -> Values:
        role = surroundings.Surroundings().role(module)
        if role.is_hooked:
            return self.force(self.enter(module, self._unknown_code(values), kwargs, args))
        if role.produces or role.adapter:
            self.force(values)
            return {_Unseen()}
        if role.describe is None or args or kwargs:
            return self.enter(module, values, kwargs, args)
        return self._apply(role.describe(module), values)

    def _apply(self, op: ops.OpInfo | None, values: Values) -> Values:
        if op is None:
            return self._unknown_code(values)
        if op.kind in (ops.PASS, ops.DROP):
            return values | (self.force(values) if op.may_drop else set())
        self.force(values, op.activation.name if op.kind == ops.ACTIVATION else None)
        self._barriers += op.in_place and not all(isinstance(v, _Unseen) for v in values)
        return {_Unseen()}

    def enter(
        self, module: nn.Module, values: Values, kwargs: dict[str, Values], args: Any = ()
    ) -> Values:
        """What the module's `forward` returns."""
        self.entered.add(module)
        role = surroundings.role_of(module)
        if isinstance(module, Fusable) and role.is_norm and not args and not kwargs:
            private = all(isinstance(value, _Unseen) for value in values)
            self.force(values)
            values = {_Unseen(module, False, private, self._barriers)}
            return self._chain(module, module._followers(), values)
        if len(self._stack) > _MAX_DEPTH or module in self._stack:
            return self._unknown_code(values)
        if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
            return self._chain(module, module, values)
        if not derived.is_derived(module):
            return self._unknown_code(values)
        base = derived.base_class(module)
        if source_of(forward := inspect.getattr_static(base, "forward")):
            return self.walk(module, forward, [values, *args], kwargs)
        for _, method, _ in classes.methods(base):  # which a decorated `forward` leads to
            self.force(self.walk(module, method, [], {}))
        return self._unknown_code(values)

    def _chain(self, owner: nn.Module, modules: Any, values: Values) -> Values:
        self._stack.append(owner)
        for module in modules:
            values = self.call({module}, values, [], {})
        self._stack.pop()
        return values

    def walk(
        self, module: nn.Module, method: Any, args: list[Values], kwargs: dict[str, Values]
    ) -> Values:
        source = source_of(method)
        if source is None or len(self._stack) > _MAX_DEPTH or self._stack.count(module) > 3:
            return self._unknown_code(args[0] if args else set())
        self._stack.append(module)
        result = Walker(self, module, method, classes.flow_of(source)).run(args, kwargs)
        self._stack.pop()
        return result


def _guess(args: list[Values], kwargs: dict[str, Values]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Arguments that are not known are taken to be numbers, which is what an activation's are."""

    def one(values: Values) -> Any:
        value = next(iter(values))
        return value if isinstance(value, (int, float, str, Tensor)) else 0.5

    return tuple(map(one, args)), {name: one(values) for name, values in kwargs.items()}
