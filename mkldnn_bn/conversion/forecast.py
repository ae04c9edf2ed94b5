"""Follows a model's code without running it, to see what `FusionContext` will be able to fuse.

This only chooses the modules to rewrite, and gives `layer.activation` and `explain` something to
say. Where it is wrong, something stays unfused: rewritten code checks everything on every call.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._fusion import context, derived, ops, originals, patterns, reasons
from .._fusion.patterns import ADD, DEPTHWISE
from .._fusion.rewrite import classes
from .._fusion.rewrite.source import source_of
from .._stages import depthwise
from ..modules import Fusable
from .walker import UNKNOWN, Values, Walker

_MAX_DEPTH = 64


class Outcome(NamedTuple):
    """What becomes of a layer's output on one path."""

    steps: tuple[str, ...]
    reason: str  # why no further step is fused
    read_by_producer: bool = False


@dataclass(frozen=True)
class LazyValue:
    """A value that only the context has: `layer`'s output after `steps`, or else a new tensor."""

    layer: Any = None
    steps: tuple[str, ...] = ()
    private: bool = True
    born: int = 0  # the length of the log then
    convolved: bool = False  # it is a depthwise convolution's output
    before: Any = None  # the layer before that convolution, for its output and the next layer's


@dataclass
class Forecast:
    outcomes: dict[Any, set[Outcome]] = field(default_factory=lambda: defaultdict(set))
    after_depthwise: set[Any] = field(default_factory=set)
    rearranged: set[Any] = field(default_factory=set)  # see `Fusion`
    owners: set[nn.Module] = field(default_factory=set)  # the modules to rewrite


def forecast(model: nn.Module, save_memory: bool = False) -> Forecast:
    seer = _Seer(model, save_memory)
    for module in model.modules():  # parents first, so most children have been entered
        if module not in seer.entered:
            reason = reasons.RETURNED if module is model else seer.homes.get(module)
            seer.force(seer.enter(module, {UNKNOWN}, {}), reason or reasons.UNREADABLE)
    return seer.result


class _Seer:
    """The counterpart of `FusionContext`. Each value is the set of what it may be."""

    def __init__(self, model: nn.Module, save_memory: bool) -> None:
        self.result = Forecast()
        self.entered: set[nn.Module] = set()
        self.homes: dict[nn.Module, str] = {}  # why a child's caller is not followed
        self._save_memory = save_memory
        self._stack: list[nn.Module] = []
        self._log: list[nn.Module | None] = []  # whose code runs; None for unknown code
        self._obstacles: dict[type, str | None] = {}
        kinds = {derived.base_class(module) for module in model.modules()}
        self._compared = {name for cls in kinds for name in classes.compared_by_type(cls)}
        for cls in kinds:
            ops.learn(cls)

    def _involve(self, value: LazyValue) -> None:
        modules = [*self._log[value.born :], *self._stack[-1:]]
        self.result.owners.update(module for module in modules if module is not None)

    def _end(self, value: Any, reason: str, read_by_producer: bool = False) -> None:
        if not isinstance(value, LazyValue) or value.layer is None:
            return
        self.result.outcomes[value.layer].add(Outcome(value.steps, reason, read_by_producer))
        if read_by_producer:
            self._involve(value)

    def force(self, values: Values, reason: str) -> Values:
        for value in values:
            self._end(value, reason)
        return {UNKNOWN if isinstance(value, LazyValue) else value for value in values}

    def factor(self, values: Values) -> None:
        """These are read now and multiplied later, as in squeeze-and-excite."""
        if any(isinstance(value, LazyValue) and value.layer is not None for value in values):
            self.result.owners.add(self._stack[-1])

    def barrier(self) -> None:
        self._log.append(None)

    def _mark(self) -> int:
        self._log.extend(self._stack[-1:])
        return max(len(self._log) - 1, 0)

    def _step(self, value: Any, kind: str, reason: str) -> Any:
        """The value after a step, if the context could fuse that."""
        if not isinstance(value, LazyValue) or value.layer is None:
            return None
        if None in self._log[value.born :] and not value.private:
            reason = reasons.EXPOSED
        elif patterns.accepts([*value.steps, kind]):
            self._involve(value)
            steps = (*value.steps, kind)
            return LazyValue(
                value.layer, steps, value.private and kind != ADD, self._mark(), before=value.before
            )
        self._end(value, reason)
        return None

    def add(self, left: Values, right: Values, in_place: bool) -> Values:
        results: Values = set()
        for a in left:
            for b in right:
                if any(type(x) is int and x == 0 for x in (a, b)):
                    results.add(b if type(a) is int else a)
                elif in_place and not isinstance(a, LazyValue):
                    results |= {UNKNOWN} | self.force({b}, reasons.ADDED_IN_PLACE)
                else:
                    results.add(self._sum(a, b))
        return {value if isinstance(value, LazyValue) else UNKNOWN for value in results}

    def _sum(self, left: Any, right: Any) -> Any:
        reason = reasons.goes_to("a second sum")
        first = self._step(left, ADD, reason)
        second = self._step(right, ADD, reason)
        if first and second:
            self._end(second, reason)
        return first or second

    def call(
        self,
        functions: Values,
        values: Values,
        args: list[Values],
        kwargs: dict[str, Values],
        text: str,
    ) -> Values:
        self._mark()
        results: Values = set()
        for function in functions:
            if isinstance(function, nn.Module):
                results |= self._call_module(function, values, args, kwargs)
            elif inspect.ismethod(function) and function.__self__ in self._stack[-1:]:
                results |= self.walk(function.__self__, function.__func__, [values, *args], kwargs)
            else:
                meaning = ops.of_function(function, *_guess(args, kwargs))
                results |= self._apply(meaning, values, reasons.goes_to(text))
        return results

    def _call_module(
        self, module: nn.Module, values: Values, args: list[Values], kwargs: dict[str, Values]
    ) -> Values:
        name = type(module).__name__
        if not context.has_no_hooks(module) or derived.is_patched(derived.base_class(module)):
            self.barrier()
            self.force(
                self.enter(module, self.force(values, reasons.HOOKED), kwargs, args), reasons.HOOKED
            )
            return {UNKNOWN}
        meaning = None if args or kwargs else ops.of_module(module)
        if meaning is None:
            return self.enter(module, values, kwargs, args)
        if meaning.kind == ops.PRODUCER:
            return self._produce(module, values)
        return self._apply(meaning, values, reasons.goes_to(name))

    def _apply(self, meaning: ops.OpInfo | None, values: Values, reason: str) -> Values:
        if meaning is None:
            self.barrier()
            return {UNKNOWN} | self.force({v for v in values if isinstance(v, LazyValue)}, reason)
        if meaning.kind != ops.ACTIVATION:
            return values | (self.force(values, reasons.DROPPED) if meaning.may_drop else set())
        if meaning.in_place and not all(isinstance(value, LazyValue) for value in values):
            self.barrier()
        return {
            self._step(v, meaning.activation.name, reason) or LazyValue(born=self._mark())
            for v in values
        }

    def _produce(self, module: nn.Module, values: Values) -> Values:
        reason = reasons.goes_to(type(module).__name__)
        convolved, before = depthwise.suits(module), None
        for value in (each for each in values if isinstance(each, LazyValue)):
            if convolved and patterns.accepts([*value.steps, DEPTHWISE]):
                self._end(self._step(value, DEPTHWISE, reason), reason)
                before = value.layer
                continue
            self._end(value, reason, self._save_memory)
            if value.before is not None and depthwise.is_pointwise(module):
                self.result.rearranged.add(value.before)
                self._involve(value)
        return {LazyValue(born=self._mark(), convolved=convolved, before=before)}

    def _layer(self, layer: Any, values: Values) -> Values:
        results: Values = set()
        for value in values:
            self._end(value, reasons.goes_to("another layer"))
            private = isinstance(value, LazyValue)
            if private and value.convolved:
                self.result.after_depthwise.add(layer)
                self._involve(value)
            born = value.born if private and None not in self._log[value.born :] else self._mark()
            before = value.before if private and value.convolved else None
            results.add(LazyValue(layer, (), private, born, before=before))
        if getattr(layer, "_activation", None) is not None:
            return self.force(results, reasons.OWN_ACTIVATION)
        for follower in layer._followers():
            results = self.call({follower}, results, [], {}, type(follower).__name__)
        return results

    def _obstacle(self, module: nn.Module) -> str | None:
        cls = derived.base_class(module)
        if cls not in self._obstacles:
            self._obstacles[cls] = classes.obstacle(cls)
        if "forward" in vars(module):
            return "its forward is patched"
        if cls.__name__ in self._compared:
            return "the model may test its exact type; use isinstance"
        return self._obstacles[cls]

    def enter(
        self, module: nn.Module, values: Values, kwargs: dict[str, Values], args: Any = ()
    ) -> Values:
        """What the module's `forward` returns."""
        self.entered.add(module)
        name = type(module).__name__
        if isinstance(module, Fusable) and module._has_own_forward() and not args and not kwargs:
            return self._layer(module, values)
        why = None
        if (
            next(module.children(), None) is None
            or len(self._stack) > _MAX_DEPTH
            or module in self._stack
        ):
            reason = reasons.unknown_module(name)
        elif why := self._obstacle(module):
            reason = reasons.not_rewritten(name, why)
        elif context.is_sequential(module):
            self._stack.append(module)
            for child in module:  # type: ignore[attr-defined]
                values = self.call({child}, values, [], {}, "None")
            self._mark()
            self._stack.pop()
            return values
        else:
            base = derived.base_class(module)
            forward = inspect.getattr_static(base, "forward")
            if source_of(forward) and not originals.comes_from(forward, "torch"):
                return self.walk(module, forward, [values, *args], kwargs)
            reason = reasons.not_rewritten(
                name, why := "its forward is decorated, or its source cannot be read"
            )
            if not isinstance(module, (nn.ModuleList, nn.ModuleDict)):
                for _, method, _ in classes.methods(base):
                    self.force(self.walk(module, method, [], {}), reason)
            else:
                why = None
        if why:
            self.homes.update(dict.fromkeys(module.modules(), reason))
        self.barrier()
        return {UNKNOWN} | self.force({v for v in values if isinstance(v, LazyValue)}, reason)

    def walk(
        self, module: nn.Module, method: Any, args: list[Values], kwargs: dict[str, Values]
    ) -> Values:
        source = source_of(method)
        if source is None or len(self._stack) > _MAX_DEPTH or self._stack.count(module) > 3:
            self.barrier()
            return {UNKNOWN} | self.force(args[0] if args else set(), reasons.UNREADABLE)
        self._stack.append(module)
        self._mark()
        result = Walker(self, module, method, classes.flow_of(source)).run(args, kwargs)
        self._mark()
        self._stack.pop()
        return result


def _guess(args: list[Values], kwargs: dict[str, Values]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Arguments that are not known are taken to be numbers, which is what an activation's are."""

    def one(values: Values) -> Any:
        value = next(iter(values))
        return value if isinstance(value, (int, float, str, Tensor)) else 0.5

    return tuple(map(one, args)), {name: one(values) for name, values in kwargs.items()}
