"""Fusion at run time: a layer's output is not computed until the code shows what it is for.

Rewritten code does everything through a `FusionContext`, which looks at the model as it is now.
It runs just what the original code ran wherever it finds something that it does not know: a hook,
a replaced activation, a function of the user's.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .._native.geometry import dense_geometry
from .._stages import planning
from .._stages.interface import Plan
from ..layout import PLAIN_TYPES, BlockedTensor, is_dense_cpu
from ..modules import Layer, Norm
from . import derived, ops, originals, reasons, squeeze
from .lazy import LAZY_TYPES, LazyValue, PendingNorm, PendingStage, force, take
from .ordering import Ordering
from .surroundings import Surroundings

__all__ = ["FusionContext", "force", "operator"]

Function = Callable[..., Any]
_TENSORS = (*PLAIN_TYPES, BlockedTensor)
_VALUES = (*LAZY_TYPES, *_TENSORS)


def sequential_forward(self, input):  # type: ignore[no-untyped-def]
    # Without annotations, as TorchScript wants Sequential's own forward.
    if not torch.jit.is_scripting():
        context = FusionContext()
        return context.close(context.chain(self, input))
    for module in self:
        input = module(input)
    return input


class FusionContext(Ordering):
    """The pending values of one call of a rewritten method, and of the modules that it enters."""

    _factor: weakref.ref[Tensor] | None = None
    _sum: squeeze.Sum | None = None

    # The consumers. Each is handed the only reference to a lazy value.

    def call(self, function: Any, value: object, /, *args: object, **kwargs: object) -> object:
        """`function(value, ...)`"""
        surroundings = self._surroundings or self._look_around()
        if not surroundings.fuses or type(value) not in _VALUES:
            return self._run(function, value, args, kwargs, reasons.WATCHED)
        if type(function) not in surroundings.roles and not isinstance(function, nn.Module):
            if isinstance(function, MethodType) and (lazy := derived.lazy_form(function.__func__)):
                return lazy(function.__self__, value, *args, **kwargs, _mkldnn_bn_context=self)
            op = ops.of_function(function, args, kwargs)
        elif (role := surroundings.role(function)).rewritten is not None:
            return role.rewritten(function, value, *args, **kwargs, _mkldnn_bn_context=self)
        elif role.is_hooked:
            return self._run(function, value, args, kwargs, reasons.HOOKED)
        elif args or kwargs:
            op = None
        elif role.produces:
            return self._produce(function, value, surroundings)
        elif role.is_norm:
            return self.layer(function, value)
        elif role.adapter is not None:
            return self.layer(role.adapter(function), value)
        elif role.is_sequential:
            return self.chain(function, value)
        else:
            op = role.describe(function) if role.describe else None

        if op is None or (op.ranks and self.peek(value).dim() not in op.ranks):
            return self._run(function, value, args, kwargs)
        if op.kind == ops.DROP:
            return self._run(function, value, args, kwargs, reasons.DROPPED)
        if op.module is not None:
            return self._produce(op.module, value, surroundings)
        if op.kind == ops.PASS:
            return value
        return self._activate(function, op, value, args, kwargs)

    def callee(self, owner: object, name: str) -> object:
        """`owner.name`, for `call`. Dynamo cannot tell the type of a tensor's method."""
        function = self.attribute(owner, name)
        hidden = torch.compiler.is_compiling() and isinstance(owner, Tensor)
        return (lambda *args, **kwargs: function(*args, **kwargs)) if hidden else function

    def method(self, value: object, name: str) -> object:
        """`value.name()`, where that is an activation."""
        function = getattr(Tensor, name)
        if _is_pending(value) and ops.of_function(function, (), {}) is not None:
            return self.call(function, value)
        return self._run_method(value, name, ())

    def statement(
        self, function: Function | str, value: object, /, *args: object, **kwargs: object
    ) -> None:
        """`function(value, ...)` for its effect on `value`, which is used again."""
        pending = isinstance(value, PendingNorm) and value.value is None
        if isinstance(function, str) and not pending:
            self._run_method(value, function, args)
            return
        callee: Any = getattr(Tensor, function) if isinstance(function, str) else function
        surroundings, op = self._surroundings or self._look_around(), None
        if pending and not isinstance(callee, nn.Module):
            op = ops.of_function(callee, args, kwargs)
        elif pending and (describe := surroundings.role(callee).describe) and not (args or kwargs):
            op = describe(callee)
        if op is not None and op.in_place:
            self.call(callee, value, *args, **kwargs)
        elif pending and callee is Tensor.add_ and len(args) == 1 and not kwargs:
            self.add(callee, value, args[0])
        else:
            self._run(callee, value, args, kwargs, reasons.USED_ELSEWHERE)

    def add(self, function: Function | str, left: object, right: object) -> object:
        """`function(left, right)`, for a function, or the name of a method, that may be a sum."""
        if isinstance(function, str) and type(self.peek(left)) is not Tensor:
            return self._run_method(left, function, (force(right),))
        add: Function = getattr(Tensor, function) if isinstance(function, str) else function
        known = isinstance(add, originals.FUNCTION_TYPES) and add in ops.ADDS
        surroundings = self._surroundings or self._look_around()
        if not (known and surroundings.fuses and originals.intact(ops.ADD_OPERATORS)):
            return self._run(add, left, (force(right, reasons.HOOKED),), {}, reasons.HOOKED)
        changes_other = ops.ADDS[add] and not (isinstance(left, LazyValue) and not left.escaped)
        reason = reasons.ADDED_IN_PLACE if changes_other else reasons.goes_to("a second sum")
        for value, other in ((left, right), (right, left)):
            if not isinstance(value, PendingNorm) or value.value is not None:
                continue
            if type(other) is int and other == 0 and add in (operator.add, operator.iadd):
                return value
            if changes_other or not value.takes_term():
                continue
            self.flush_ordered(value, other)
            is_branch = isinstance(other, PendingNorm) and other.takes_term()
            if misfit := value.misfit(other if is_branch else take(other)[0], value is left):
                reason = misfit
                break
            if value.takes_term():  # unless computing the other term computed this one
                value.add(other)
                return value
        left, right = force(left, reason), force(right, reason)
        if changes_other:
            self.barrier()
        return self.compute(add, left, right)

    def chain(self, modules: Iterable[nn.Module], value: object) -> object:
        for module in modules:
            value = self.call(module, value)
        return value

    def layer(self, layer: Norm, value: object) -> object:
        """`layer.forward(value)`"""
        surroundings = self._surroundings or self._look_around()
        fused, moments = surroundings.fuses and layer._fusion is not None, None
        if fused and type(value) is PendingStage and value.value is None:
            value.compute(reader=layer)
            moments = value.moments
        elif type(value) is PendingNorm:
            value.goes_on(reasons.goes_to("another layer"))
        input, private = take(value)
        if not isinstance(layer, Layer) and not layer._accepts(input):
            reasons.note(getattr(layer, "stock_layer", layer), reasons.UNUSUAL_INPUT)
            return self._run(layer, value, (), {})  # type: ignore[arg-type]
        self.flush_ordered(input)
        if self._pending:
            self.flush_ordered(layer._statistics())
            for each in self._pending if layer._communicates() else ():
                each.compute()
        if not surroundings.fuses or type(input) not in _TENSORS:
            value = layer._normalize(self.barrier(input))
        elif fused:
            value = PendingNorm(layer, input, private, moments, surroundings.mode)
            self._pending += [value]
        else:
            value = LazyValue(layer._normalize(input))
        followers = layer._followers()
        return self.chain(followers, value) if followers else value

    def _activate(
        self,
        function: Function,
        op: ops.OpInfo,
        value: object,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        if type(value) is PendingNorm and value.value is None:
            self.flush_ordered(value, value.term)
            if value.activate(op):
                return value
            value.goes_on(reasons.UNFIT_SLOPE)
        input, private = take(value)
        if op.in_place and not private:
            return self._run(function, value, args, kwargs)
        self.flush_ordered(input)
        return LazyValue(function(input, *args, **kwargs))

    def _produce(self, module: nn.Module, value: object, surroundings: Surroundings) -> object:
        """An op that only makes a new tensor, such as a convolution or a pool."""
        norm = value if type(value) is PendingNorm else None
        if surroundings.explains and norm is not None:
            norm.goes_on(reasons.goes_to(type(module).__name__))
        if type(module) in planning.READERS and not self._squeezes(module):
            plan = _plan(module, value, norm, surroundings)
            if type(plan) is Plan:
                self.flush_ordered(value)
                if norm is not None and norm.value is None:  # the stage sees to it from now on
                    self._pending = [each for each in self._pending if each is not norm]
                self._pending += [stage := PendingStage(module, plan, value)]
                return stage
            if surroundings.explains:
                reasons.note(module, str(plan))
        input = take(value)[0]
        self.flush_ordered(input)
        output = (self.averaging(module) if type(module) is nn.AdaptiveAvgPool2d else module)(input)
        if norm is not None:
            norm.was_read(output)
        return LazyValue(output) if type(output) is Tensor else output

    # Squeeze-and-excite.

    def factor(self, value: object) -> object:
        """Reads a variable that the code will multiply later, and whose mean it may take first."""
        tensor = force(value, reasons.USED_ELSEWHERE)
        surroundings = self._surroundings or self._look_around()
        suits = surroundings.fuses and surroundings.mode == "eager" and squeeze.suits(tensor)
        self._factor = weakref.ref(tensor) if suits else None
        return tensor

    def _squeezes(self, module: nn.Module) -> bool:
        return self._factor is not None and type(module) is nn.AdaptiveAvgPool2d

    def averaging(self, function: Function) -> Function:
        """`function`, which may be about to take that mean."""
        factor = None if self._factor is None else self._factor()
        return function if factor is None else partial(self._average, factor, function)

    def _average(self, factor: Tensor, function: Function, /, *args: Any, **kwargs: Any) -> object:
        surroundings = self._surroundings or self._look_around()
        eager = surroundings.fuses and surroundings.mode == "eager"
        found = squeeze.mean(factor, function, args, kwargs) if eager else None
        if found is None:
            return self.barrier(function)(*args, **kwargs)
        result, self._sum = found
        return result

    def compute(self, function: Function, left: object, right: object) -> object:
        result = super().compute(function, left, right)
        if function is operator.mul and self._sum and self._sum.follow(result, left, right):
            self._factor = self._sum = None
        return result

    # Unknown code.

    def _run(
        self,
        function: Function,
        value: object,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        reason: str = "",
    ) -> object:
        if not reason and type(value) is PendingNorm:
            reason = reasons.goes_to_callee(function)
        if not isinstance(function, nn.Module):
            function = self.averaging(function)
        return function(self.barrier(force(value, reason)), *args, **kwargs)

    def _run_method(self, value: object, name: str, args: tuple[object, ...]) -> object:
        return getattr(self.barrier(force(value, reasons.goes_to(f"`.{name}`"))), name)(*args)


def _is_pending(value: object) -> bool:
    return isinstance(value, LazyValue) and value.value is None


def _plan(
    module: nn.Module, value: object, norm: PendingNorm | None, surroundings: Surroundings
) -> Plan | str:
    """Computes `value`, unless it can be the stage's prologue."""
    if not surroundings.runs_stages:
        return reasons.NO_STAGES
    as_planar = False
    if norm is not None and norm.can_be_prologue():
        input, as_planar = norm.operands.input, norm.is_planar
        strides = dense_geometry(input.shape, input.stride(), input.dtype).strides
    elif is_dense_cpu(input := take(value)[0]):
        strides = input.stride()
    else:
        return reasons.NOT_DENSE
    return planning.plan_for(module, input, strides, surroundings.autocast, as_planar)
